"""Ranks of two jobs that share an address and a port must not be summed together."""

import sys

import pytest
from runtime.bootstrap.hosts import FIRST
from runtime.ranks import Processes, free_address

import allsum

SLURM = {"SLURM_JOB_ID": "17", "SLURM_STEP_ID": "0", "PMIX_NAMESPACE": "slurm.pmix.17.0"}
NEXT_STEP = SLURM | {"SLURM_STEP_ID": "1", "PMIX_NAMESPACE": "slurm.pmix.17.1"}
TOKEN = {"ALLSUM_TOKEN": "shared"}


def adds(value, options):
    try:
        with allsum.init(timeout=30, **options) as comm:
            return comm.all_gather(value).sum()
    except allsum.Error as error:
        return error


def start(job, value, rank, address, variables, explicit):
    if explicit:
        options = {"rank": rank, "size": 2, "address": address}
        return job.start(adds, value, options, variables=variables)
    names = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    own = dict(zip(names, map(str, (rank, 2, *address)), strict=True))
    return job.start(adds, value, {}, variables=variables | own)


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (SLURM, SLURM | {"SLURM_JOB_ID": "18"}),
        (SLURM | {"TORCHELASTIC_RUN_ID": "a"}, SLURM | {"TORCHELASTIC_RUN_ID": "b"}),
        ({"PMIX_NAMESPACE": "prterun-a-1@1"}, {"PMIX_NAMESPACE": "prterun-a-2@1"}),
        (SLURM, {"TORCHELASTIC_RUN_ID": "b"}),
    ],
)
def test_a_rank_of_another_job_is_refused_and_the_job_goes_on(ours, theirs, explicit):
    address = free_address()
    with Processes() as job:
        start(job, 1, 0, address, ours, explicit)
        start(job, 1000, 1, address, theirs, explicit)
        (refused,) = job.results(only=[1])
        assert isinstance(refused, allsum.InputError), refused
        assert "another job" in str(refused)
        start(job, 2, 1, address, ours, explicit)
        assert job.results(only=[0, 2]) == [3, 3]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (SLURM, NEXT_STEP),
        (SLURM, {}),  # Started through ssh.
        (SLURM | TOKEN, {"SLURM_JOB_ID": "18"} | TOKEN),
    ],
)
def test_ranks_of_one_job_join(first, second):
    address = free_address()
    with Processes() as job:
        start(job, 1, 0, address, first, False)
        start(job, 2, 1, address, second, False)
        assert job.results() == [3, 3]


def adds_under_torch(value, rank, path):
    import torch
    import torch.distributed as dist

    import allsum.torch

    try:
        dist.init_process_group("allsum", store=dist.FileStore(path, -1), rank=rank, world_size=2)
    except allsum.Error as error:
        return str(error)
    dist.all_reduce(total := torch.tensor(value))
    return total.item()


@pytest.mark.usefixtures("torch_ranks")
def test_a_rank_of_another_job_is_refused_under_torch(tmp_path):
    path = str(tmp_path / "store")
    with Processes() as job:
        job.start(adds_under_torch, 1, 0, path, variables=SLURM)
        job.start(adds_under_torch, 1000, 1, path, variables={"SLURM_JOB_ID": "18"})
        assert "another job" in job.results(only=[1])[0]
        job.start(adds_under_torch, 2, 1, path, variables=NEXT_STEP)
        assert job.results(only=[0, 2]) == [3, 3]


def test_two_torchruns_with_the_default_run_id_are_kept_apart(hosts):
    pytest.importorskip("torch")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=2"]
    launchers = [[*torchrun, f"--master-port={port}"] for port in (4401, 4402)]
    hosts.assert_kept_apart(launchers, [FIRST, FIRST], "arguments")


def test_two_jobs_of_allsum_run_are_kept_apart(hosts):
    run = [sys.executable, "-m", "allsum", "run", "-n", 2, "--"]
    hosts.assert_kept_apart([run, run], [FIRST, FIRST], "variables", "ALLSUM_TOKEN")
