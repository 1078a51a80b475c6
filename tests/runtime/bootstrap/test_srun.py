"""A real Slurm cluster of two nodes."""

import os
import shlex
import sys

import pytest
from runtime.bootstrap.hosts import FIRST, JOB, SECOND, Ended, open_mpi, why_no_open_mpi
from runtime.bootstrap.slurm import missing_programs, start_slurm

pytestmark = [
    pytest.mark.skipif(bool(missing_programs()), reason=f"no {', '.join(missing_programs())}"),
    pytest.mark.skipif(os.geteuid() != 0, reason="Slurm's daemons need root"),
]

ONE, TWO = [FIRST, FIRST], [FIRST, SECOND]
SCRIPT = shlex.join(JOB)
IN_A_TERMINAL = [sys.executable, "-c", "import pty, sys; sys.exit(pty.spawn(sys.argv[1:]) != 0)"]


@pytest.fixture(scope="module")
def slurm(hosts):
    return start_slurm(hosts)


def srun(places, *options):
    return [
        "srun",
        "-n",
        len(places),
        "-N",
        len(set(places)),
        "-w",
        ",".join(set(places)),
        *options,
    ]


def batch(hosts, slurm, script, submitter=()):
    """Run `script` as a batch job of two tasks on two nodes."""
    output, status = hosts.directory / "output", hosts.directory / "status"
    status.unlink(missing_ok=True)
    script = f"({script}); echo $? >{status}"
    # sbatch --wait polls every few seconds.
    sbatch = ["sbatch", "-N2", "-n2", "-o", output, "--wrap", script]
    submitted = hosts.run([*submitter, *sbatch], **slurm)
    assert submitted.status == 0, submitted.output
    waited = hosts.run(["sh", "-c", f"until [ -s {status} ]; do sleep 0.05; done"])
    return Ended(int(status.read_text()) if waited.status == 0 else None, output.read_text())


@pytest.mark.parametrize("plugin", ["none", "pmi2", "pmix"])
@pytest.mark.parametrize("places", [[SECOND, SECOND], [FIRST, FIRST, SECOND]])
def test_one_script_runs_with_any_mpi_plugin(hosts, slurm, places, plugin):
    if plugin not in hosts.run(["srun", "--mpi=list"], **slurm).output:
        pytest.skip(f"this Slurm has no {plugin}")
    hosts.run([*srun(places, f"--mpi={plugin}"), *JOB], **slurm).assert_job(places)


@pytest.mark.parametrize("places", [ONE, TWO])
def test_jobs_side_by_side_do_not_meet(hosts, slurm, company, places):
    jobs = [[*srun(places), *JOB, mark, company] for mark in (1, 2)]
    for mark, ended in enumerate(hosts.run_together(jobs, **slurm), 1):
        ended.assert_job(places, mark)


@pytest.mark.parametrize(
    "exports",
    [
        "WORLD_SIZE=$SLURM_NTASKS",
        f"WORLD_SIZE=$SLURM_NTASKS MASTER_ADDR={FIRST} MASTER_PORT=4321",
        "RANK=$SLURM_PROCID MASTER_PORT=4321",
        "RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS",
        f"RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS MASTER_ADDR={FIRST}",
    ],
)
def test_a_batch_script_exports_some_variables(hosts, slurm, exports):
    batch(hosts, slurm, f"export {exports}; srun {SCRIPT}").assert_job(TWO)


def test_each_task_sets_its_own_rank(hosts, slurm):
    task = f"RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS {SCRIPT}"
    hosts.run([*srun(TWO), "sh", "-c", task], **slurm).assert_job(TWO)


def test_a_batch_script_is_a_job_of_one(hosts, slurm):
    batch(hosts, slurm, SCRIPT).assert_job([FIRST])


def test_so_is_one_that_was_submitted_from_a_step(hosts, slurm):
    first_task = [*srun(ONE), "sh", "-c", '[ "$SLURM_PROCID" != 0 ] || "$@"', "sh"]
    batch(hosts, slurm, SCRIPT, first_task).assert_job([FIRST])


def test_so_is_a_command_of_an_interactive_shell(hosts, slurm):
    shell = f'[ "$SLURM_PROCID" != 0 ] || {{ set -m; {SCRIPT}; exit; }}'
    hosts.run([*IN_A_TERMINAL, *srun(ONE, "--pty"), "sh", "-c", shell], **slurm).assert_job([FIRST])


@pytest.mark.skipif(bool(why_no_open_mpi()), reason=str(why_no_open_mpi()))
def test_mpirun_in_an_allocation_ignores_its_daemons_step(hosts, slurm):
    mpirun = shlex.join(map(str, open_mpi(hosts)))
    batch(hosts, slurm, f"{mpirun} -n 2 --map-by node {SCRIPT}").assert_job(TWO)


def test_rank_0_on_a_later_node_is_found(hosts, slurm):
    step = [*srun([SECOND]), *JOB, ":", *srun([FIRST])[1:], *JOB]
    command = ["salloc", "-N2", "-n2", *step]
    hosts.run(command, **slurm).assert_job([SECOND, FIRST])
    hosts.run(command, MASTER_ADDR=SECOND, **slurm).assert_job([SECOND, FIRST])


def test_tasks_in_an_arbitrary_order(hosts, slurm):
    places = [SECOND, FIRST, SECOND, FIRST]
    command = ["srun", "-n4", "--distribution=arbitrary", "-w", ",".join(places), *JOB]
    hosts.run(command, **slurm).assert_job(places)


@pytest.mark.parametrize(("places", "how"), [(ONE, "arguments"), (TWO, "variables")])
def test_two_jobs_at_one_address_are_kept_apart(hosts, slurm, places, how):
    hosts.assert_kept_apart([srun(places)] * 2, places, how, **slurm)


def test_separate_steps_of_one_allocation_join(hosts, slurm):
    steps = (f"RANK={rank} srun -N1 -n1 -w {host} {SCRIPT}" for rank, host in enumerate(TWO))
    script = f"export WORLD_SIZE=2 MASTER_ADDR={FIRST}; {' & '.join(steps)} && wait $!"
    batch(hosts, slurm, script).assert_job(TWO)
