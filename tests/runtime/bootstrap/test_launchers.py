"""Which variables win. The launchers' own are as Open MPI 4.1 and 5.0, MPICH and Slurm set them."""

import os
import sys

import pytest
from runtime.bootstrap.hosts import FIRST

from allsum import InputError
from allsum.runtime.bootstrap.launchers import JOB_PORTS, find_launch_info

TORCH = {"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "head", "MASTER_PORT": "1234"}
TORCHRUN = TORCH | {"LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_USE_AGENT_STORE": "True"}
OPEN_MPI = {
    "OMPI_COMM_WORLD_RANK": "2",
    "OMPI_COMM_WORLD_SIZE": "4",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
}
OPEN_MPI_4 = OPEN_MPI | {
    "PMIX_NAMESPACE": "3788046337",
    "OMPI_MCA_orte_hnp_uri": "3788046336.0;tcp://198.18.0.1,198.19.0.1:59369",
}
OPEN_MPI_5 = OPEN_MPI | {"PMIX_NAMESPACE": "prterun-gpu-07-26752@1", "PMIX_HOSTNAME": "gpu-07"}
HYDRA = {"PMI_RANK": "2", "PMI_SIZE": "4", "MPI_LOCALNRANKS": "2"}
FLUX = {"FLUX_TASK_RANK": "2", "FLUX_JOB_SIZE": "4", "FLUX_JOB_NNODES": "2", "FLUX_JOB_ID": "f2"}
HEAD = {"MASTER_ADDR": "head"}
SRUN = {
    "SLURM_PROCID": "3",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "n[08-09]",
    "SLURM_JOB_ID": "17",
    "SLURM_STEP_ID": "0",
}
SRUN_OF_ONE = SRUN | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_NUM_NODES": "1"}


@pytest.fixture
def invite(monkeypatch):
    def invite(variables, rank=None, size=None, address=None):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", variables)
            patch.setattr("allsum.runtime.bootstrap.launchers.borrow_store", lambda *_: None)
            return find_launch_info(rank, size, address)

    return invite


@pytest.mark.parametrize(
    ("variables", "rank", "hosts", "ports"),
    [
        (TORCHRUN | SRUN_OF_ONE, 1, ["head"], [1234]),
        (TORCH | OPEN_MPI_4, 1, ["head"], [1234]),
        (TORCH | {"MASTER_PORT": " "}, 1, ["head"], [29500]),
        (OPEN_MPI_4 | SRUN_OF_ONE, 2, ["198.18.0.1", "198.19.0.1"], JOB_PORTS),
        (OPEN_MPI_5, 2, ["gpu-07"], JOB_PORTS),
        (OPEN_MPI_5 | {"MASTER_ADDR": "[fd00::1]"}, 2, ["fd00::1"], JOB_PORTS),
        (HYDRA | SRUN_OF_ONE | {"MASTER_ADDR": "head"}, 2, ["head"], [29500]),
        ({"PMI_RANK": "2", "PMI_SIZE": "4", "MASTER_ADDR": "localhost"}, 2, ["localhost"], [29500]),
        (SRUN | {"PMI_RANK": "0", "PMI_SIZE": "1"}, 3, ["n08"], JOB_PORTS),
        (SRUN | {"MASTER_PORT": "1234"}, 3, ["n08"], [1234]),
        (SRUN | {"PMIX_RANK": "3", "PMIX_NAMESPACE": "slurm.pmix.17.0"}, 3, ["n08"], JOB_PORTS),
        (SRUN | {"PALS_RANKID": "3", "PALS_APID": "17"}, 3, ["n08"], JOB_PORTS),
        (FLUX | SRUN_OF_ONE | HEAD, 2, ["head"], JOB_PORTS),
        ({"MV2_COMM_WORLD_RANK": "2", "MV2_COMM_WORLD_SIZE": "4"} | HEAD, 2, ["head"], [29500]),
        ({"MPIRUN_RANK": "2", "MPIRUN_NPROCS": "4"} | HEAD, 2, ["head"], [29500]),
        ({"PALS_RANKID": "2", "PMI_SIZE": "4", "PALS_APID": "a"} | HEAD, 2, ["head"], JOB_PORTS),
        ({"PMIX_RANK": "2", "WORLD_SIZE": "4"} | HEAD, 2, ["head"], [29500]),
    ],
)
def test_the_innermost_launcher_is_believed(invite, variables, rank, hosts, ports):
    launch = invite(variables)
    assert (launch.rank, launch.size) == (rank, 4)
    assert [host for host, _ in launch.endpoint] == hosts
    assert all(port in ports for _, port in launch.endpoint)


def test_arguments_win(invite):
    launch = invite(TORCHRUN | OPEN_MPI_4 | SRUN, 5, 6, "[::1]:7")
    assert (launch.rank, launch.size, launch.endpoint) == (5, 6, (("::1", 7),))


def test_a_job_inside_a_task_keeps_its_own_ranks(invite):
    parent = {"SLURM_TASK_PID": str(os.getppid()), "SLURM_STEP_NUM_NODES": "1"}
    launch = invite(SRUN | parent | TORCH | {"RANK": "0"})
    assert (launch.rank, launch.endpoint) == (0, (("head", 1234),))


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        (SRUN | {"WORLD_SIZE": "8"}, "WORLD_SIZE is '8' but SLURM_STEP_NUM_TASKS is '4'"),
        (SRUN | {"WORLD_SIZE": "\x1b[2J"}, "WORLD_SIZE is '.x1b"),
        (OPEN_MPI_4 | {"RANK": "1"}, "RANK is '1' but OMPI_COMM_WORLD_RANK is '2'"),
        (SRUN | {"RANK": "1", "WORLD_SIZE": "8"}, "MASTER_ADDR"),
        (SRUN | {"MASTER_PORT": "65536"}, "MASTER_PORT"),
        (SRUN | {"MASTER_ADDR": "127.0.0.1"}, "several machines"),
        ({"PALS_RANKID": "0", "PALS_LOCAL_SIZE": "2"}, "PALS_RANKID, but not the job's size"),
        ({"PMIX_RANK": "0"}, "PMIX_RANK, but not the job's size"),
        ({"PMI_RANK": "1"}, "PMI_RANK, but not the job's size"),
        ({"FLUX_TASK_RANK": "0"}, "FLUX_TASK_RANK, but not the job's size"),
        ({"MV2_COMM_WORLD_RANK": "0"}, "MV2_COMM_WORLD_RANK, but not the job's size"),
        (SRUN_OF_ONE | {"PMIX_RANK": "1", "PMIX_NAMESPACE": "prte-a-1@2"}, "PMIX_RANK, but not"),
        (SRUN | {"SLURM_STEP_NUM_TASKS": "many"}, "SLURM_STEP_NUM_TASKS must be a whole number"),
        (OPEN_MPI, "MASTER_ADDR"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "OMPI_COMM_WORLD_RANK"),
        (HYDRA, "MASTER_ADDR"),
    ],
)
def test_what_cannot_work_is_refused(invite, variables, cause):
    with pytest.raises(InputError, match=cause):
        invite(variables)


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        (SRUN | {"SLURMD_NODENAME": "n09"}, "n08, does not resolve"),
        (OPEN_MPI_5 | {"PMIX_HOSTNAME": "gpu-08"}, "gpu-07, does not resolve"),
        (
            OPEN_MPI_5 | {"PMIX_NAMESPACE": f"prterun-{FIRST}-1@1", "OMPI_COMM_WORLD_RANK": "0"},
            "not on mpirun's machine",
        ),
    ],
)
def test_a_host_that_was_inferred_wrongly_is_not_waited_for_long(hosts, variables, cause):
    code = (
        "import allsum, allsum.runtime.bootstrap.root as r; r._INFERRED_NAME_S = 0.2; allsum.init()"
    )
    hosts.run([sys.executable, "-c", code], **variables).assert_refused(cause, "MASTER_ADDR")
