"""Where MPI would hang, crash or give a wrong result, and what allsum.mpi leaves out."""

import contextlib
import os
import pickle
import signal
import sys
import threading
import time
from unittest import mock

import numpy as np
import psutil
import pytest
from lab.support import allsum as command
from lab.support import python
from mpi import jobs
from mpi.cases import CASES
from mpi.support import around, numbers, refusal
from runtime import ranks
from runtime.ranks import caught

import allsum
from allsum.mpi.constants import ERR_OP

TWO = 2, None


def missing_parts(MPI):
    world, x = MPI.COMM_WORLD, np.zeros(3)
    uses = {
        "MPI.Win": lambda: MPI.Win.Create(x, comm=world),
        "MPI.File": lambda: MPI.File.Open(world, "data"),
        "MPI.Intracomm.Spawn": lambda: MPI.COMM_SELF.Spawn(sys.executable),
        "MPI.Intracomm.Create_graph": lambda: world.Create_graph([0], []),
        "MPI.Datatype.Create_darray": lambda: MPI.INT.Create_darray(),
    }
    for name, use in uses.items():
        with pytest.raises(NotImplementedError, match=rf"does not have {name}\."):
            use()
    assert not hasattr(MPI, "Win")
    return world.allreduce(1)


def test_what_is_missing_raises_by_name():
    assert jobs.run(missing_parts, TWO) == [2, 2]


def buffer_calls(MPI):
    called = []
    sys.addaudithook(lambda event, _: event == "pickle.find_class" and called.append(event))
    MPI.pickle.__init__(loads=called.append)
    world = MPI.COMM_WORLD
    with mock.patch.object(pickle, "loads", called.append):
        for name, case in CASES.items():
            if name.startswith(("messages.", "collectives.", "datatypes.")):
                case(MPI, world.Dup())
        data = pickle.dumps(Exception())
        world.Sendrecv(data, world.rank, recvbuf=(copy := bytearray(len(data))))
    assert copy == data and not called
    world.sendrecv(1, world.rank)
    return len(called)


def test_only_the_calls_for_objects_unpickle():
    assert jobs.run(buffer_calls, ranks.SHARED_MEMORY) == [1] * 4


def sum_of_mixed_types(MPI):
    from allsum.mpi.util.dtlib import from_numpy_dtype

    x = np.array([(200, 0.1)], [("count", "i8"), ("weight", "f8")])
    return refusal(MPI, MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, [x, from_numpy_dtype(x.dtype)])


def test_a_structure_of_mixed_types_is_not_added_as_bytes():
    assert jobs.run(sum_of_mixed_types, TWO) == [ERR_OP] * 2


def after_an_op_has_raised(MPI):
    """The root raises on rank 1's operand, and never takes rank 2's."""
    world = MPI.COMM_WORLD
    with contextlib.suppress(TypeError, allsum.PeerError):
        world.reduce([1, None, 100][world.rank])
    return caught(world.reduce, 1)


def test_an_op_that_raises_leaves_no_operand_for_the_next_reduction():
    for error in jobs.run(after_an_op_has_raised, (3, None)):
        assert isinstance(error, allsum.PeerError) and "TypeError" in str(error)


def differing(MPI):
    first, x = MPI.COMM_WORLD.rank == 0, np.zeros(4)
    calls = [
        lambda comm: comm.Allreduce(MPI.IN_PLACE, x[: 3 + first]),
        lambda comm: comm.Allreduce(MPI.IN_PLACE, x.view(int) if first else x),
        lambda comm: comm.Scan(MPI.IN_PLACE, x, MPI.MAX if first else MPI.SUM),
        lambda comm: comm.Bcast(x, comm.rank),
        lambda comm: comm.Gatherv(x[:3], [x.copy(), [3, 1]]),
        lambda comm: comm.bcast(1) if first else comm.Bcast(x[:1].view(int)),
        lambda comm: comm.gather(1) if first else comm.allgather(1),
        lambda comm: comm.allreduce(1, MPI.MAX if first else MPI.SUM),
    ]
    return {type(caught(call, MPI.COMM_WORLD.Dup())) for call in calls}


def test_ranks_that_make_different_calls_raise():
    assert jobs.run(differing, TWO) == [{allsum.MismatchError}] * 2


def out_of_bounds(MPI):
    world, x = MPI.COMM_WORLD, np.zeros(4)
    column = MPI.DOUBLE.Create_vector(3, 1, 2)
    for spec in [x, 5, MPI.DOUBLE], [x, (2, 3), MPI.DOUBLE], [x, 1, column], x[::2]:
        with pytest.raises(ValueError):
            world.Recv(spec)
    with pytest.raises(ValueError):
        world.Allgatherv(x[:2], [x, [2, 2], [0, 3], MPI.DOUBLE])
    with pytest.raises(TypeError, match="lower-case"):
        world.Bcast(np.array([None]))


def test_nothing_reaches_outside_a_buffer():
    jobs.run(out_of_bounds, TWO)


def beyond_open_mpi(MPI):
    world = MPI.COMM_WORLD
    world.Allreduce(MPI.IN_PLACE, half := np.ones(2, np.float16))
    world.Allreduce(MPI.IN_PLACE, x := np.roll([np.nan, 1], world.rank), MPI.MAX)
    assert half.tolist() == [2, 2] and np.isnan(x).all()


def test_half_floats_are_reduced_and_nan_is_kept():
    jobs.run(beyond_open_mpi, TWO)


def long_and_many(MPI):
    world = MPI.COMM_WORLD
    left, right = around(world)
    receive = world.irecv(source=left)
    world.send(numbers(world.rank, 500_000), right)
    assert (receive.wait() == numbers(left, 500_000)).all()
    for index in range(100):  # More than the receiver has room for.
        world.Send(np.full(5000, index), right)
    for index in range(100):
        world.Recv(y := np.empty(5000, int))
        assert (y == index).all()


@pytest.mark.parametrize("place", [TWO, ranks.RING])
def test_an_object_needs_no_buffer_and_small_sends_need_no_receiver(place):
    jobs.run(long_and_many, place)


def receives_while_it_computes(MPI, folder):
    world, sent = MPI.COMM_WORLD, folder / "sent"
    for _ in range(50):  # Calls in quick succession park the background thread.
        world.sendrecv(0, 1 - world.rank)
    if world.rank:
        world.Ssend(numbers(1, 300_000), 0)
        return sent.touch()
    request = world.Irecv(y := np.empty(300_000, int), 1)
    while not sent.exists():
        time.sleep(0.01)
    request.Wait()
    assert (y == numbers(1, 300_000)).all()


@pytest.mark.parametrize("place", [TWO, (2, "line:2")])
def test_a_receive_advances_with_no_call(place, tmp_path):
    jobs.run(receives_while_it_computes, place, tmp_path)


def waits_for(MPI, ending):
    world = MPI.COMM_WORLD
    twins = [world.Dup() for _ in range(4)]
    world.Barrier()
    if world.rank == 1:
        return ending(MPI)
    waits = [
        lambda comm: comm.recv(),
        lambda comm: comm.Probe(1),
        lambda comm: MPI.Request.waitany([comm.irecv(source=1), comm.irecv()]),
        lambda comm: comm.allreduce(1),
    ]
    return [caught(wait, comm) for wait, comm in zip(waits, twins, strict=True)]


def dies(MPI):
    ranks.die()


def finalizes(MPI):
    MPI.Finalize()


def returns(MPI):
    pass


@pytest.mark.parametrize("ending", [dies, finalizes, returns])
def test_waiting_for_a_rank_that_has_gone_raises(ending):
    for error in jobs.run(waits_for, TWO, ending)[0]:
        assert isinstance(error, allsum.PeerError) and error.ranks == [1]


def outlives_a_worker(MPI):
    world = MPI.COMM_WORLD
    if world.rank == 1:
        return world.send("last words", 0)
    if world.rank == 2:
        return world.send(world.recv(source=0), 0)
    assert world.recv(source=1) == "last words"
    requests = [world.irecv(source=1), world.irecv(source=2)]
    threading.Timer(0.5, world.send, ["echo", 2]).start()
    answer = MPI.Request.waitany(requests)
    requests[0].Cancel()
    requests[0].Wait()
    return answer


def test_a_receive_that_nobody_needs_is_no_fault():
    assert jobs.run(outlives_a_worker, (3, None))[0] == (1, "echo")


def shorten_timeout(comm, seconds):
    comm._communicator.timeout = seconds  # `rc.timeout` would hurry start-up too.
    return comm


def computes_then_deadlocks(MPI):
    world = MPI.COMM_WORLD
    comm = shorten_timeout(world.Dup(), 0.2)
    for call in comm.Barrier, lambda: comm.sendrecv(1, 1 - comm.rank):
        time.sleep(0.9 * comm.rank)
        call()
    world.Barrier()
    return caught(comm.recv, source=1 - comm.rank)


def test_only_a_deadlock_times_out():
    assert all(isinstance(e, allsum.TimeoutError) for e in jobs.run(computes_then_deadlocks, TWO))


def life_cycle():
    allsum.mpi.rc(initialize=False, finalize=False)
    from allsum.mpi import MPI

    states = [(MPI.Is_initialized(), MPI.Is_finalized())]
    for step in MPI.Init, MPI.Finalize:
        if step is MPI.Init:
            with pytest.raises(MPI.Exception, match="not initialized"):
                MPI.COMM_WORLD.Barrier()
        step()
        with pytest.raises(MPI.Exception):
            step()
        states.append((MPI.Is_initialized(), MPI.Is_finalized()))
    with contextlib.suppress(allsum.Error):
        MPI.COMM_WORLD.Barrier()
        states.append("it still works")
    return states, MPI.COMM_WORLD.size


def test_a_program_may_start_and_end_mpi_itself_with_no_launcher():
    with ranks.Processes() as processes:
        processes.start(life_cycle, finalize=True)
        assert processes.results() == [([(False, False), (True, False), (True, True)], 1)]


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [("world.Abort(7)", 7, "rank 1 called Abort(7)"), ("1 / 0", 1, "ZeroDivisionError")],
)
def test_one_rank_ends_the_job(ending, status, said):
    code = f"""
        from allsum.mpi import MPI
        world = MPI.COMM_WORLD
        world.Barrier()
        if rank == 1:
            print("unflushed")
            {ending}
        world.recv() if rank else time.sleep(100)
    """
    ended = command("run", "-n", 3, *python(code))
    assert ended.returncode == 1 and f"rank 1 exited with status {status}" in ended.stderr
    assert said in ended.stderr and "unflushed" in ended.stdout


def buffers_sends_and_loses_a_rank(MPI, method):
    world = MPI.COMM_WORLD
    pids = world.allgather(os.getpid())
    if world.rank:
        time.sleep(ranks.DEADLINE_S)
    for _ in range(100):  # More than the receiver has room for.
        getattr(world, method)(np.zeros(60_000, np.uint8), 2)
    os.kill(pids[1], signal.SIGKILL)
    return caught(MPI.Finalize)


@pytest.mark.parametrize("method", ["Send", "Bsend"])
@pytest.mark.parametrize("network", [None, "line:3"])
def test_finalize_raises_if_a_death_dropped_buffered_sends(method, network):
    with ranks.Processes() as job:
        jobs.start(job, buffers_sends_and_loses_a_rank, (3, network), method)
        (error,) = job.results(only=[0])
    assert "may not have arrived: rank 1 " in str(error)


def sends_as_rank_1_finalizes(MPI, receiver, sent):
    world, x = MPI.COMM_WORLD, np.zeros(60_000, np.uint8)
    if world.rank == 0:
        for _ in range(100):
            world.Send(x, receiver)
        sent.set()
    assert sent.wait(60)
    if world.rank == 2:
        caught(world.Recv, x, 1)
    try:
        MPI.Finalize()
    except allsum.PeerError as error:
        return error.ranks


@pytest.mark.parametrize(("receiver", "blamed"), [(1, None), (2, [1])])
def test_only_the_small_sends_to_a_finalized_rank_are_dropped_silently(receiver, blamed):
    sent = ranks.context.Event()
    with ranks.Processes() as job:
        jobs.start(job, sends_as_rank_1_finalizes, (3, None), receiver, sent)
        assert job.results(only=[0]) == [blamed]


def frees_a_communicator_after_its_send_failed(MPI):
    world = MPI.COMM_WORLD
    first, second = world.Dup(), world.Dup()
    if world.rank == 0:
        first.Bsend(np.zeros(100_000), 1)
    world.Barrier()
    first.Free()
    world.Barrier()  # By its end the send has failed.
    second.Free()
    return caught(MPI.Finalize).ranks if world.rank == 0 else MPI.Finalize()


def test_the_lost_send_of_a_freed_communicator_is_raised_by_finalize():
    with ranks.Processes() as job:
        jobs.start(job, frees_a_communicator_after_its_send_failed, TWO)
        assert job.results() == [[1], None]


def loses_a_rank_of_one_communicator(MPI, finalizing):
    world, x = MPI.COMM_WORLD, np.zeros(60_000, np.uint8)
    pair, pids = world.Split(world.rank == 1), world.allgather(os.getpid())
    if world.rank == 1:
        time.sleep(ranks.DEADLINE_S)
    if world.rank == 2:
        assert finalizing.wait(60)
        time.sleep(2)  # By then the sends on COMM_WORLD have failed.
        for _ in range(100):
            pair.Recv(x, 0)
        return "received"
    for comm in [world, pair] * 100:
        comm.Send(x, 1)
    os.kill(pids[1], signal.SIGKILL)
    finalizing.set()
    return caught(MPI.Finalize).ranks


def test_finalize_delivers_on_the_communicators_that_a_death_spares():
    finalizing = ranks.context.Event()
    with ranks.Processes() as job:
        jobs.start(job, loses_a_rank_of_one_communicator, (3, None), finalizing)
        assert job.results(only=[0, 2]) == [[1], "received"]


def loses_its_relay_while_finalizing(MPI):
    world = MPI.COMM_WORLD
    relay = psutil.Process(world.allgather(os.getpid())[1])
    if world.rank == 2:
        world.send(None, 0)
    if world.rank:
        time.sleep(ranks.DEADLINE_S)
    world.recv(source=2)
    relay.suspend()
    while relay.status() != psutil.STATUS_STOPPED:
        time.sleep(0.01)
    world.send(None, 2)
    threading.Timer(1, relay.kill).start()
    return caught(MPI.Finalize).ranks


def test_finalize_raises_for_a_message_that_dies_with_its_relay():
    with ranks.Processes() as job:
        jobs.start(job, loses_its_relay_while_finalizing, (3, "line:3"))
        assert job.results(only=[0]) == [[1]]
