"""`actors.py SCENARIO...` starts a local Ray, and runs allsum's ranks as its actors."""

import gc
import os
import socket
import subprocess
import sys
import tempfile
import traceback

import numpy as np
import ray

import allsum

DEADLINE_S = 30
SIZE = 3
OTHER_DRIVER = """
import sys, allsum, ray

@ray.remote(num_cpus=0)
def join(address):
    try:
        allsum.init(rank=1, size=2, address=address).close()
    except allsum.InputError as error:
        return str(error)

ray.init(address=sys.argv[1])
print(ray.get(join.remote(sys.argv[2])))
"""


@ray.remote(num_cpus=0)
class Rank:
    def free_address(self):
        with socket.create_server(("", 0)) as server:
            return ray.util.get_node_ip_address(), server.getsockname()[1]

    def set_variable(self, name, value):
        os.environ[name] = value

    def join(self, rank, size, address, network=None):
        self.comm = allsum.init(network, rank=rank, size=size, address=address)

    def sum(self, values):
        # Ray hands over arrays that are read-only.
        return self.comm.all_reduce(values.copy())

    def sum_and_exit(self, values):
        self.sum(values)
        ray.actor.exit_actor()

    def sum_in_place(self, values):
        try:
            self.comm.all_reduce(values)
        except allsum.InputError as error:
            return error

    def recover(self):
        self.comm = self.comm.recover()
        return self.comm.rank, self.comm.size

    def close(self):
        self.comm.close()


def get(references):
    return ray.get(references, timeout=DEADLINE_S)


def join(actors, network=None):
    address = get(actors[0].free_address.remote())
    get([each.join.remote(rank, len(actors), address, network) for rank, each in enumerate(actors)])
    return actors


def values(rank):
    return np.arange(200_000) * (rank + 1)


def check_sum(actors):
    for total in get([each.sum.remote(values(rank)) for rank, each in enumerate(actors)]):
        np.testing.assert_array_equal(total, sum(map(values, range(len(actors)))))


def failure(reference):
    try:
        get(reference)
    except (allsum.Error, ray.exceptions.RayActorError) as error:
        return error
    raise AssertionError("the call did not raise")


def jobs_back_to_back(actors):
    for network in (None, f"ring:{SIZE}"):
        check_sum(join(actors, network))
        get([each.close.remote() for each in actors])
        actors = actors[::-1]


def a_read_only_argument(actors):
    errors = get([each.sum_in_place.remote(values(0)) for each in join(actors)])
    assert all(isinstance(error, allsum.InputError) for error in errors), errors


def a_killed_actor(actors):
    victim, *survivors = join(actors)
    calls = [each.sum.remote(values(0)) for each in survivors]
    ray.kill(victim)
    for error in map(failure, calls):
        assert isinstance(error, allsum.PeerError), error
        assert error.ranks == [0], error
    assert get([each.recover.remote() for each in survivors]) == [(0, 2), (1, 2)]
    check_sum(survivors)
    actors[0] = Rank.remote()
    check_sum(join(actors))


def an_exit_without_close(actors):
    """The rank that leaves is the one that the others need to reach each other."""
    first, leaver, last = join(actors, f"line:{SIZE}")
    left = leaver.sum_and_exit.remote(values(1))
    for total in get([first.sum.remote(values(0)), last.sum.remote(values(2))]):
        np.testing.assert_array_equal(total, sum(map(values, range(SIZE))))
    assert isinstance(failure(left), ray.exceptions.RayActorError)
    for error in map(failure, [each.sum.remote(values(0)) for each in (first, last)]):
        assert isinstance(error, allsum.PeerError), error
        assert error.ranks == [1], error
    actors[1] = Rank.remote()


def a_dropped_handle(actors):
    check_sum(join(actors))
    actors[-1] = Rank.remote()
    gc.collect()  # Tracebacks of earlier scenarios hold the handle too.
    for error in map(failure, [each.sum.remote(values(0)) for each in actors[:-1]]):
        assert isinstance(error, allsum.PeerError), error
        assert error.ranks == [SIZE - 1], error


def an_actor_of_another_job(actors):
    first, second = actors[:2]
    address = get(first.free_address.remote())
    waiting = first.join.remote(0, 2, address)
    cluster = ray.get_runtime_context().gcs_address
    driver = [sys.executable, "-c", OTHER_DRIVER, cluster, "{}:{}".format(*address)]
    output = subprocess.check_output(driver, text=True, timeout=DEADLINE_S)
    assert "another job" in output, output
    get([waiting, second.join.remote(1, 2, address)])
    check_sum([first, second])


def one_job_on_nodes_of_several_slurm_jobs(actors):
    get([each.set_variable.remote("SLURM_JOB_ID", str(job)) for job, each in enumerate(actors)])
    check_sum(join(actors))


def main(scenarios):
    ray.init(
        address="local",
        num_cpus=SIZE,
        object_store_memory=100 << 20,
        include_dashboard=False,
        _temp_dir=os.path.join(tempfile.gettempdir(), "ray"),
    )
    actors = [Rank.remote() for _ in range(SIZE)]
    for name in scenarios:
        try:
            globals()[name](actors)
            print(f"passed: {name}", flush=True)
        except Exception:
            traceback.print_exc()
            actors = [Rank.remote() for _ in range(SIZE)]
    ray.shutdown()


if __name__ == "__main__":
    main(sys.argv[1:])
