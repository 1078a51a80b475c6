"""Open MPI's real mpirun, and MPICH's where it is installed."""

import shlex
import shutil
import tempfile

import pytest
from runtime.bootstrap.hosts import FIRST, JOB, SECOND, open_mpi, why_no_open_mpi

needs_open_mpi = pytest.mark.skipif(bool(why_no_open_mpi()), reason=str(why_no_open_mpi()))
needs_mpich = pytest.mark.skipif(not shutil.which("mpiexec.hydra"), reason="no mpiexec.hydra")

ONE, TWO = [FIRST, FIRST], [FIRST, SECOND]
# A shell that stays between the launcher and each rank.
WRAPPER = ["sh", "-c", '"$@"; exit', "sh"]


def mpirun(hosts, places, **variables):
    # Two mpiruns that share a directory race to create and remove it.
    directory = tempfile.mkdtemp(dir=hosts.directory)
    with open(f"{directory}/hosts", "w") as file:
        file.write("\n".join(places) + "\n")
    options = ["-n", len(places), "--hostfile", file.name, "--map-by", "seq"]
    exports = [word for pair in variables.items() for word in ("-x", "=".join(pair))]
    return ["env", f"TMPDIR={directory}", *open_mpi(hosts), *options, *exports]


def hydra(hosts, places):
    launcher = ["-launcher", "ssh", "-launcher-exec", hosts.ssh, "-iface", "routed"]
    return ["mpiexec.hydra", *launcher, "-hosts", ",".join(places), "-n", len(places)]


@needs_open_mpi
@pytest.mark.parametrize(
    ("places", "variables"),
    [
        ([FIRST, SECOND, SECOND, FIRST], {}),
        ([SECOND, SECOND], {}),
        ([SECOND, FIRST], {"MASTER_ADDR": SECOND, "MASTER_PORT": "4321"}),
    ],
)
def test_one_script_runs_anywhere(hosts, places, variables):
    hosts.run([*mpirun(hosts, places, **variables), *JOB]).assert_job(places)


@needs_open_mpi
@pytest.mark.parametrize(
    ("places", "variables"),
    [
        (ONE, {}),
        (ONE, {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}),
        (TWO, {}),
        (TWO, {"MASTER_ADDR": FIRST}),
    ],
)
def test_jobs_side_by_side_do_not_meet(hosts, company, places, variables):
    def job(mark):
        # Random names would give the same port once in 9,000 times, so these are fixed.
        name = f"PMIX_NAMESPACE=prterun-{FIRST}-{mark}@1"
        fixed = (
            ["env", "-u", "OMPI_MCA_orte_precondition_transports", name] if places == TWO else []
        )
        return [*mpirun(hosts, places, **variables), *fixed, *JOB, mark, company]

    for mark, ended in enumerate(hosts.run_together([job(1), job(2)]), 1):
        ended.assert_job(places, mark)


@needs_open_mpi
@pytest.mark.parametrize("places", [ONE, TWO])
def test_jobs_back_to_back_reuse_their_place(hosts, places):
    twice = f"{shlex.join(JOB)} 1 >/dev/null && {shlex.join(JOB)} 2"
    hosts.run([*mpirun(hosts, places), "sh", "-c", twice]).assert_job(places, 2)


@needs_open_mpi
@pytest.mark.parametrize(
    ("places", "variables", "cause"),
    [
        ([SECOND, FIRST], {}, "not on mpirun's machine"),
        (TWO, {"MASTER_ADDR": "localhost"}, "several machines"),
    ],
)
def test_an_unknown_address_ends_the_job(hosts, places, variables, cause):
    hosts.run([*mpirun(hosts, places, **variables), *JOB]).assert_refused(cause, "MASTER_ADDR")


@needs_mpich
def test_mpichs_jobs_side_by_side_do_not_meet(hosts, company):
    jobs = [[*hydra(hosts, ONE), *WRAPPER, *JOB, mark, company] for mark in (1, 2)]
    for mark, ended in enumerate(hosts.run_together(jobs), 1):
        ended.assert_job(ONE, mark)


@needs_mpich
def test_mpich_needs_an_address_to_span_machines(hosts):
    command = [*hydra(hosts, [SECOND, FIRST]), *JOB]
    hosts.run(command).assert_refused("MASTER_ADDR")
    hosts.run(command, MASTER_ADDR=SECOND).assert_job([SECOND, FIRST])


@pytest.mark.parametrize(
    "launcher",
    [pytest.param(mpirun, marks=needs_open_mpi), pytest.param(hydra, marks=needs_mpich)],
)
@pytest.mark.parametrize(("places", "how"), [(ONE, "variables"), (TWO, "arguments")])
def test_two_jobs_at_one_address_are_kept_apart(hosts, launcher, places, how):
    hosts.assert_kept_apart([launcher(hosts, places) for _ in range(2)], places, how)
