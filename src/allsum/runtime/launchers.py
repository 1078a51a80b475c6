"""Who this process is, and where to meet the others, from arguments or a launcher's variables."""

import hashlib
import operator
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from allsum.errors import InputError

MAX_RANKS = 4096
DEFAULT_PORT = 29500

Address = tuple[str, int]


class Store(Protocol):
    """A key-value store that all ranks reach. A key may still hold an earlier job's value."""

    def set(self, key: str, value: bytes) -> None: ...
    def poll(self, key: str) -> bytes | None: ...


@dataclass(frozen=True, slots=True)
class Invitation:
    """`place` is rank 0's addresses, the name of a socket on this machine, or a store."""

    rank: int
    size: int
    place: tuple[Address, ...] | str | Store = ()


@dataclass(frozen=True, slots=True)
class _Launcher:
    rank: str
    size: str
    local_size: str
    job: tuple[str, ...]


# The first that is present wins: torchrun and mpirun are often started by srun. A batch script
# has SLURM_PROCID and SLURM_NTASKS too, but only a step's tasks have SLURM_STEP_NUM_TASKS.
_LAUNCHERS = (
    _Launcher("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", ("MASTER_PORT", "TORCHELASTIC_RUN_ID")),
    _Launcher(
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        ("PMIX_NAMESPACE", "PMIX_SERVER_URI2", "OMPI_MCA_ess_base_jobid"),
    ),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
    _Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
)


def find_invitation(
    rank: int | None,
    size: int | None,
    address: str | Address | None,
    borrowed_store: Callable[[Address], Store | None],
) -> Invitation:
    """Arguments win over variables. `borrowed_store` gives the store that holds a port, if any."""
    env = os.environ
    launcher = next((each for each in _LAUNCHERS if env.get(each.size)), _LAUNCHERS[0])
    if rank is None and size is None and address is None and not _any_set(launcher, env):
        return Invitation(0, 1)
    rank = _number("rank", rank, launcher.rank)
    size = _number("size", size, launcher.size)
    if not 1 <= size <= MAX_RANKS:
        raise InputError(f"a job has 1 to {MAX_RANKS} ranks, not {size}")
    if not 0 <= rank < size:
        raise InputError(f"rank {rank} is not in a job of {size}, whose ranks are 0 to {size - 1}")
    if size == 1:
        return Invitation(0, 1)
    if address is not None:
        return Invitation(rank, size, (parse_address(address),))
    return Invitation(rank, size, _place(launcher, size, env, borrowed_store))


def parse_address(address: str | Address) -> Address:
    """Read "host:port", "[::1]:port", "tcp://host:port" or a pair."""
    if isinstance(address, str):
        host, _, port = address.strip().removeprefix("tcp://").rpartition(":")
    elif isinstance(address, tuple | list) and len(address) == 2:
        host, port = str(address[0]), str(address[1])
    else:
        host = port = ""
    if not host or not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) < 65536:
        raise InputError(f"{address!r} is not a host and a port, such as 'node1:{DEFAULT_PORT}'")
    return host.strip("[]"), int(port)


def _any_set(launcher: _Launcher, env: Mapping[str, str]) -> bool:
    return bool(env.get(launcher.rank) or env.get(launcher.size))


def _number(name: str, given: int | None, variable: str) -> int:
    text = os.environ.get(variable, "")
    if given is None and not text:
        raise InputError(f"the {name} is unknown: pass {name}= to init(), or set {variable}")
    try:
        return int(text) if given is None else operator.index(given)
    except (TypeError, ValueError):
        source, value = (variable, text) if given is None else (name, given)
        raise InputError(f"{source} must be a whole number, not {value!r}") from None


def _place(
    launcher: _Launcher,
    size: int,
    env: Mapping[str, str],
    borrowed_store: Callable[[Address], Store | None],
) -> tuple[Address, ...] | str | Store:
    job = [env.get(name, "") for name in launcher.job]
    local = env.get(launcher.local_size) == str(size) or env.get("SLURM_STEP_NUM_NODES") == "1"
    if host := env.get("MASTER_ADDR", "").strip():
        try:
            master = parse_address((host, env.get("MASTER_PORT", "").strip() or DEFAULT_PORT))  # type: ignore[arg-type]
        except InputError as error:
            raise InputError(f"MASTER_ADDR and MASTER_PORT: {error}") from None
        # torchrun's agent holds that port. On one machine we can do without importing torch.
        if local and env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            return _socket_name(job)
        return borrowed_store(master) or (master,)
    if local and launcher is not _LAUNCHERS[0]:
        # MPICH names no job, but the ranks of one machine are children of one proxy.
        return _socket_name(job if any(job) else [str(os.getsid(os.getppid()))])
    hosts = _first_hosts(launcher, env)
    if not hosts:
        raise InputError(
            "rank 0's address is unknown: pass address= to init(), or set MASTER_ADDR and "
            "MASTER_PORT on every rank"
        )
    # PMIx's server differs from machine to machine, so only the job's name picks the port.
    port = env.get("MASTER_PORT") or 20000 + _digest([job[0], job[-1]]) % 12000
    return tuple(parse_address(f"{host}:{port}") for host in hosts)


def _first_hosts(launcher: _Launcher, env: Mapping[str, str]) -> list[str]:
    """Return the names or addresses of the machine where the launcher puts rank 0."""
    if launcher.rank.startswith("OMPI"):
        found = re.search(r"tcp://([0-9.,]+):", env.get("OMPI_MCA_orte_hnp_uri", ""))
        if found:
            return found[1].split(",")
    nodes = env.get("SLURM_STEP_NODELIST", "")
    if not nodes or launcher is _LAUNCHERS[0]:
        return []
    # "gpu[07-09,12]-ib,cpu1" begins with gpu07-ib.
    return [re.sub(r"\[(\d+)[^]]*\]", r"\1", nodes).split(",")[0]]


def _digest(job: list[str]) -> int:
    return int.from_bytes(hashlib.sha256(repr(job).encode()).digest()[:8])


def _socket_name(job: list[str]) -> str:
    return f"allsum-{os.getuid()}-{_digest(job):016x}"
