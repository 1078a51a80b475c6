"""Exit handlers and crashes, in scripts that import allsum only through `init_process_group`."""

import subprocess
import sys
import time
import traceback

import pytest
from runtime.ranks import DEADLINE_S, environment, free_address

import allsum

torch = pytest.importorskip("torch")
dist = torch.distributed

# One process imports torch, and forks the two ranks.
FORK = """
import atexit, datetime, os, signal, sys
def first_registered(): at_exit()
atexit.register(first_registered)
import torch, torch.distributed as dist
assert "allsum" not in sys.modules
children = []
for rank in range(2):
    if not (child := os.fork()):
        break
    children.append(child)
else:
    print("statuses", *(os.waitstatus_to_exitcode(os.wait()[1]) for _ in children), flush=True)
    os._exit(0)
signal.alarm(60)
dist.init_process_group(sys.argv[1], rank=rank, world_size=2, timeout=datetime.timedelta(hours=1))
"""
SUMS_AT_EXIT = """
group = dist.new_group()
def at_exit():
    dist.all_reduce(x := torch.tensor([rank + 1]))
    dist.all_reduce(x, group=group, async_op=True).get_future().wait()
    os.write(1, f"{x.item()} ".encode())
    if rank:
        dist.destroy_process_group()
"""
CRASH_THEN_DESTROY = """
at_exit = dist.destroy_process_group
dist.barrier()
if rank == 0:
    dist.all_reduce(torch.ones(1), async_op=True)
    raise ValueError("bad batch")
try:
    dist.recv(torch.ones(1), 0)
except RuntimeError as error:
    print(type(error).__name__, error.ranks, flush=True)
"""


def run_script(script, backend):
    host, port = free_address()
    variables = environment(MASTER_ADDR=host, MASTER_PORT=str(port))
    command = [sys.executable, "-c", FORK + script, backend]
    result = subprocess.run(
        command, stdout=subprocess.PIPE, text=True, env=variables, timeout=DEADLINE_S
    )
    return result.stdout.split()


@pytest.mark.parametrize("backend", ["gloo", "allsum"])
def test_an_exit_handler_from_before_the_imports_can_make_calls(backend):
    assert run_script(SUMS_AT_EXIT, backend)[-5:] == ["6", "6", "statuses", "0", "0"]


def test_a_crashed_rank_leaves_at_once_though_its_exit_handler_destroys_the_group():
    words = run_script(CRASH_THEN_DESTROY, "allsum")
    assert words[:3] == ["PeerError", "[0]", "statuses"] and sorted(words[3:]) == ["0", "1"]


def crash_through_finally(crash):
    group = dist.new_group()
    dist.barrier()
    if dist.get_rank() != 1:
        with pytest.raises(allsum.PeerError) as raised:
            dist.recv(torch.ones(1), 1)
        return raised.value.ranks
    with pytest.raises(allsum.TimeoutError, match="still pending") as raised:
        try:
            dist.all_reduce(torch.ones(1), group=group, async_op=True)
            dist.all_reduce(torch.ones(1), async_op=True).get_future()
            raise crash
        finally:
            dist.destroy_process_group()
    assert type(crash).__name__ in str(raised.value)
    assert f"{crash!s}\n" in "".join(traceback.format_exception(raised.value))
    return [1]


@pytest.mark.parametrize(
    ("crash", "network"), [(ValueError("bad batch"), None), (KeyboardInterrupt("^C"), "line:3")]
)
def test_so_does_one_that_destroys_it_in_a_finally(torch_ranks, crash, network):
    results = torch_ranks(crash_through_finally, 3, crash, timeout_s=3600, network=network)
    assert results == [[1]] * 3


def crash_with_nothing_pending():
    dist.barrier()
    if dist.get_rank() != 1:
        with pytest.raises(allsum.PeerError) as raised:
            dist.recv(torch.ones(1), 1)
        return raised.value.ranks
    with pytest.raises(ZeroDivisionError):
        try:
            return 1 / 0
        finally:
            dist.destroy_process_group()
    return [1]


def test_with_nothing_pending_a_relay_keeps_its_own_error(torch_ranks):
    assert torch_ranks(crash_with_nothing_pending, 3, timeout_s=3600, network="line:3") == [[1]] * 3


def polls_a_send_that_fails():
    dist.barrier()
    if dist.get_rank() == 1:
        dist.recv(torch.ones(1), 0, tag=1)
        return dist.destroy_process_group()
    work = dist.isend(torch.ones(1 << 20), 1)
    dist.send(torch.ones(1), 1, tag=1)
    while not work.is_completed():
        time.sleep(0.01)
    with pytest.raises(allsum.PeerError, match="may not have arrived") as raised:
        dist.destroy_process_group()
    return raised.value.ranks


def test_destroying_the_group_raises_for_a_failed_send_that_was_only_polled(torch_ranks):
    assert torch_ranks(polls_a_send_that_fails, 2) == [[1], None]


LATE_S = 4  # Longer than pending calls are given while an exception is being handled.


def relaying_from_a_handler():
    dist.barrier()
    if dist.get_rank() == 1:
        try:
            raise StopIteration
        except StopIteration:
            return dist.destroy_process_group()
    time.sleep(LATE_S)
    x = torch.tensor([dist.get_rank() + 7])
    dist.recv(x, 0) if dist.get_rank() else dist.send(x, 2)
    return x.item()


def test_a_rank_that_destroys_its_group_in_a_handler_goes_on_relaying(torch_ranks):
    assert torch_ranks(relaying_from_a_handler, 3, network="line:3") == [7, None, 7]


def exit_through_finally(status):
    time.sleep(LATE_S * dist.get_rank())
    with pytest.raises(SystemExit):
        try:
            dist.all_reduce(x := torch.ones(1), async_op=True)
            sys.exit(status)
        finally:
            dist.destroy_process_group()
    return x.item()


@pytest.mark.parametrize("status", [0, 1])
def test_sys_exit_still_waits_for_a_late_rank(torch_ranks, status):
    assert torch_ranks(exit_through_finally, 2, status) == [2, 2]
