"""A benchmark that starts its own ranks: one set of processes for each contender."""

import dataclasses
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from multiprocessing.connection import Connection, wait
from pathlib import Path

import psutil

from allsum.errors import Error, InputError
from allsum.lab import linux
from allsum.lab.bench import mpirun
from allsum.lab.bench.course import survey
from allsum.lab.bench.interfaces import InterfaceChoice, interface_choices
from allsum.lab.bench.race import Contender, Row, race
from allsum.lab.bench.sampler import Request, Sample
from allsum.lab.bench.settings import RING_COLLECTIVES, Settings
from allsum.lab.job import Cluster, Job, Process
from allsum.lab.launcher import Launch
from allsum.network import Network, format_size
from allsum.runtime.system import usable_cores

_TIMEOUT_SECONDS = 600
# A rank holds an input, a result, the expected result and the library's scratch space.
_BUFFERS = 4
_INTERPRETER_BYTES = 30 << 20


@dataclass(frozen=True, slots=True)
class _Team:
    """The processes of one library. They serve a contender for each choice of interfaces."""

    library: str
    pinned: bool
    variables: dict[str, str] = field(default_factory=dict)
    choices: Sequence[InterfaceChoice] = (InterfaceChoice(()),)
    note: str = ""


def bench_launched(cluster: Cluster, settings: Settings) -> Iterator[Row]:
    """Start every contender on `cluster`, and yield the rows as they are measured."""
    with start_contenders(cluster, settings) as contenders:
        course = survey(_shaped_network(cluster), cluster.size, settings.collectives)
        yield from race(contenders, course, settings)


@contextmanager
def start_contenders(cluster: Cluster, settings: Settings) -> Iterator[list[Contender]]:
    """Start the ranks of every library, and end them when the `with` block ends."""
    teams = _teams(cluster, settings)
    _check_memory(cluster, settings, len(teams))
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="allsum-"))
        servers, processes = [], []
        for number, team in enumerate(teams):
            directory = Path(scratch, str(number))
            servers.append(stack.enter_context(_listen(directory, cluster.size)))
            processes += _processes(team, number, cluster, directory)
        channels = stack.enter_context(ExitStack())  # Closed after the job has been ended.
        job = Job(processes, cluster.emulation, scratch=scratch)
        # The workers' output must not mix with the results.
        launch = stack.enter_context(Launch(job, stdout=2))
        contenders = []
        for team, server in zip(teams, servers, strict=True):
            workers = []
            for _ in range(cluster.size):
                _await(launch, server, team)
                workers.append(channels.enter_context(Connection(server.accept()[0].detach())))
            sample = partial(_sample, launch, workers, team)
            for choice in team.choices:
                note = ", ".join(filter(None, (choice.note, team.note)))
                contenders.append(Contender(team.library, sample, note, choice.names))
        yield contenders


def _shaped_network(cluster: Cluster) -> Network | None:
    """Return the emulated network, unless none of its links is shaped."""
    if cluster.emulation is None:
        return None
    linux.require()
    from allsum.lab.emulator.builder import MAX_SHAPED_BANDWIDTH

    network = cluster.emulation.network
    shaped = any(link.bandwidth <= MAX_SHAPED_BANDWIDTH for link in network.links)
    return network if shaped else None


def _teams(cluster: Cluster, settings: Settings) -> list[_Team]:
    cpu_bound, choices = _shaped_network(cluster) is None, interface_choices(cluster)
    # A hidden network is measured afresh, and does not end up in the user's cache.
    own = {"ALLSUM_CACHE": "off"}
    teams = [_Team("allsum", cpu_bound, own)]
    if "shared" in settings.against:
        teams.append(_Team("allsum-shared", cpu_bound, own))
    if "ring" in settings.against:
        teams.append(_Team("allsum-ring", cpu_bound, own | {"ALLSUM_ALGORITHM": "ring"}))
    if "gloo" in settings.against:
        teams.append(_Team("gloo", pinned=False, choices=choices))  # Its threads are slower pinned.
    if "mpi" in settings.against:
        mpirun.require_open_mpi()
        algorithms: dict[str, dict[str, str]] = {"mpi": {}}
        if set(settings.collectives) & set(RING_COLLECTIVES):
            algorithms["mpi-ring"] = mpirun.RING
        # Open MPI fixes its interfaces when it starts, so each choice needs its own processes.
        for (library, variables), choice in product(algorithms.items(), choices):
            if choice is not choices[0]:
                variables = variables | mpirun.link_speeds(cluster)
            if cpu_bound:
                teams.append(_Team(library, cpu_bound, variables, [choice]))
            note = "tuned malloc" if cpu_bound else ""
            teams.append(_Team(library, cpu_bound, variables | mpirun.TUNED_MALLOC, [choice], note))
    return teams


def _check_memory(cluster: Cluster, settings: Settings, teams: int) -> None:
    largest = max((size for _, size in settings.cases(cluster.size)), default=0)
    needed = cluster.size * teams * (_BUFFERS * largest + _INTERPRETER_BYTES)
    available = psutil.virtual_memory().available
    if needed > available:
        raise InputError(
            f"{cluster.size * teams} processes at {format_size(largest)} need about "
            f"{format_size(needed)} of memory, and {format_size(available)} is available"
        )


def _listen(directory: Path, backlog: int) -> socket.socket:
    try:
        directory.mkdir()
        path = str(directory / "socket")
        return socket.create_server(path, family=socket.AF_UNIX, backlog=backlog)
    except OSError as error:
        raise InputError(f"cannot make a socket in {directory} ({error}); set TMPDIR") from error


def _processes(team: _Team, number: int, cluster: Cluster, directory: Path) -> list[Process]:
    command = [sys.executable, "-P", "-m", "allsum.lab.bench.worker", team.library, str(directory)]
    if team.pinned:
        command += map(str, usable_cores())
    if team.library.startswith("mpi"):
        command = mpirun.mpirun(cluster, directory, command)
        variables = team.variables | {"OMP_NUM_THREADS": "1"}
        return [Process(f"{team.library}'s mpirun", command, variables, cluster.hosts[0])]
    return [
        dataclasses.replace(
            process,
            name=f"{team.library}'s {process.name}",
            variables=process.variables | team.variables,
            reads_stdin=False,
        )
        for process in cluster.ranks(command, number)
    ]


def _await(launch: Launch, source: socket.socket | Connection, team: _Team) -> None:
    """Wait until `source` is readable. Raise if the job ends first."""
    ready = wait([launch.channel, source], _TIMEOUT_SECONDS)
    if launch.channel in ready:
        launch.wait()
        raise Error("the benchmark's workers ended early")
    if not ready:
        raise Error(f"{team.library} did not answer within {_TIMEOUT_SECONDS} s")


def _sample(
    launch: Launch, workers: list[Connection], team: _Team, request: Request
) -> list[Sample]:
    samples = []
    try:
        for worker in workers:
            worker.send(request)
        for worker in workers:
            _await(launch, worker, team)
            samples.append(worker.recv())
    except (EOFError, ConnectionError):
        if launch.channel.poll(30):
            launch.wait()  # The supervisor knows who failed first, and how.
        raise Error(f"a worker of {team.library} ended early") from None
    return samples
