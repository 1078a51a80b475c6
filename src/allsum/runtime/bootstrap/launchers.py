"""Finds this process's rank, and where rank 0 listens, from arguments or a launcher's variables.

Launchers nest, and each leaves its variables to the next: srun starts torchrun and mpirun's
daemons. So only the innermost launcher's variables are used. All ranks must choose the same
endpoint, or they would wait for each other until the time-out.
"""

import contextlib
import hashlib
import operator
import os
import re
import socket
from collections.abc import Callable, Mapping
from typing import NamedTuple

from allsum.errors import InputError
from allsum.runtime.bootstrap.torch_store import TorchStore, borrow_store

MAX_RANKS = 4096
DEFAULT_PORT = 29500
# Below torch's default, Kubernetes' node ports and the ports that Linux gives to connections.
JOB_PORTS = range(20000, 29000)
SLURM_NAMESPACE = "slurm.pmix."  # Followed by the job and the step.

Address = tuple[str, int]
# Where rank 0 is found: at any of some addresses, at a Unix socket's name, or through a store.
Endpoint = tuple[Address, ...] | str | TorchStore
_Variables = Mapping[str, str]


class LaunchInfo(NamedTuple):
    """`job` is the launcher's name for the job, if the launcher also numbered the ranks."""

    rank: int
    size: int
    endpoint: Endpoint = ()
    job: str = ""
    inferred: str = ""  # What the addresses are, such as "mpirun's machine", if no user gave them.
    # Rank 0 runs elsewhere, and this rank is either rank 0 or the one that listens there for it.
    redirects: bool = False
    separate_jobs: bool = False  # The ranks were launched apart, and meet through a store.


class _Launcher(NamedTuple):
    """An mpirun or srun that started this process. `rank` and `size` are names of variables.

    `job` is the same on all ranks, differs from job to job, and is empty if there is no such name.
    `several_machines` is None if unknown. `locate` returns the machine that all ranks connect to.
    """

    rank: str
    size: str
    job: tuple[str, ...] = ()
    several_machines: bool | None = None
    locate: Callable[[_Variables], "_FirstMachine | None"] = lambda _: None


class _FirstMachine(NamedTuple):
    addresses: list[str]
    description: str
    redirects: bool = False


def find_launch_info(
    rank: int | None = None, size: int | None = None, address: str | Address | None = None
) -> LaunchInfo:
    """Arguments win over variables."""
    env = read_variables()
    launcher = _find_launcher(env)
    has_rank, has_size = rank is not None or "RANK" in env, size is not None or "WORLD_SIZE" in env
    if launcher and launcher.size not in env and not has_size:
        # Each process would be a job of one, and take its own data for the sum.
        hint = " (as under mpiexec -pmi-port)" if launcher.rank == "PMI_ID" else ""
        raise InputError(
            f"the launcher sets {launcher.rank}, but not the job's size{hint}: "
            "set WORLD_SIZE to the number of ranks, or pass size= to init()"
        )
    if not (has_rank or has_size or launcher) and address is None:
        return LaunchInfo(0, 1)
    rank_variable, size_variable = "RANK", "WORLD_SIZE"
    if launcher and (not (has_rank and has_size) or _rank_is_the_batch_scripts(env)):
        _check_agreement(rank, size, launcher, env)
        rank_variable = launcher.rank
        size_variable = launcher.size if launcher.size in env else "WORLD_SIZE"
    rank = _number("rank", rank, rank_variable, env)
    size = _number("size", size, size_variable, env)
    if not 1 <= size <= MAX_RANKS:
        raise InputError(f"a job has 1 to {MAX_RANKS} ranks, not {size}")
    if not 0 <= rank < size:
        raise InputError(f"rank {rank} is not in a job of {size}, whose ranks are 0 to {size - 1}")
    if size == 1:
        return LaunchInfo(0, 1)
    # Whoever sets rank, size and address may have made jobs of its own inside the launcher's.
    complete = has_rank and has_size and (address is not None or "MASTER_ADDR" in env)
    if launcher and (complete or env.get(launcher.size, str(size)) != str(size)):
        launcher = None
    launch = LaunchInfo(rank, size, job="/".join(launcher.job) if launcher else "")
    if address is not None:
        return launch._replace(endpoint=(parse_address(address),))
    if launcher:
        return _with_launcher_endpoint(launch, launcher, env)
    return launch._replace(endpoint=_master_endpoint(size, env))


def read_variables() -> _Variables:
    """Return the environment. An empty variable counts as unset."""
    return {name: value.strip() for name, value in os.environ.items() if value.strip()}


def parse_address(address: str | tuple[str, int | str]) -> Address:
    """Read "host:port", "[::1]:port", "tcp://host:port" or a pair."""
    if isinstance(address, str):
        hostname, _, port = address.strip().removeprefix("tcp://").rpartition(":")
    elif isinstance(address, tuple | list) and len(address) == 2:
        hostname, port = str(address[0]), str(address[1])
    else:
        hostname = port = ""
    if not hostname or not (
        port.isascii() and port.isdecimal() and len(port) < 6 and 0 < int(port) < 65536
    ):
        raise InputError(f"{address!r} is not a host and a port, such as 'node1:{DEFAULT_PORT}'")
    try:
        if not is_numeric(hostname):
            hostname.encode("idna")
    except UnicodeError:
        raise InputError(f"{hostname!r} is not a valid host name") from None
    return hostname.strip("[]"), int(port)


def is_numeric(hostname: str) -> bool:
    """Whether it is an IPv4 address, and so can do without the resolver, which is slow to load."""
    try:
        return bool(socket.inet_pton(socket.AF_INET, hostname))
    except (OSError, ValueError):
        return False


def _check_agreement(
    rank: int | None, size: int | None, launcher: _Launcher, env: _Variables
) -> None:
    """Refuse a RANK or WORLD_SIZE that is about to be ignored, and says something else."""
    if (
        size is None
        and len({env[name] for name in ("WORLD_SIZE", launcher.size) if name in env}) > 1
    ):
        raise InputError(
            f"WORLD_SIZE is {env['WORLD_SIZE']!r} but {launcher.size} is {env[launcher.size]!r}: "
            "unset WORLD_SIZE, or set RANK in each process"
        )
    if rank is None and env.get("RANK", "0") not in ("0", env.get(launcher.rank)):
        raise InputError(
            f"RANK is {env['RANK']!r} but {launcher.rank} is {env.get(launcher.rank)!r}: "
            "unset RANK, or set WORLD_SIZE too"
        )


def _rank_is_the_batch_scripts(env: _Variables) -> bool:
    """`export RANK=$SLURM_PROCID` in a batch script gives 0 to every task that srun starts."""
    return (
        env.get("RANK") == "0"
        and env.get("SLURM_TASK_PID") == str(os.getpid())
        and env.get("SLURM_PROCID", "0") != "0"
        and env.get("WORLD_SIZE") == env.get("SLURM_STEP_NUM_TASKS")
    )


def _number(name: str, given: int | None, variable: str, env: _Variables) -> int:
    if given is None and variable not in env:
        raise InputError(f"the {name} is unknown: pass {name}= to init(), or set {variable}")
    try:
        return int(env[variable]) if given is None else operator.index(given)
    except (TypeError, ValueError):
        source, value = (variable, env[variable]) if given is None else (name, given)
        raise InputError(f"{source} must be a whole number, not {value!r}") from None


def _master_endpoint(size: int, env: _Variables) -> Endpoint:
    if "MASTER_ADDR" not in env:
        raise no_address("no launcher names it")
    master = _with_port(env["MASTER_ADDR"], DEFAULT_PORT, env)
    # torchrun's agent holds that port. On one machine we can do without importing torch.
    one_machine = env.get("LOCAL_WORLD_SIZE") == str(size)
    if one_machine and env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return _socket_name(str(master[1]), env.get("TORCHELASTIC_RUN_ID", ""))
    return borrow_store(*master) or (master,)


def _with_launcher_endpoint(launch: LaunchInfo, launcher: _Launcher, env: _Variables) -> LaunchInfo:
    if launcher.several_machines is False:
        return launch._replace(endpoint=_socket_name(*launcher.job, env.get("MASTER_PORT", "")))
    port = JOB_PORTS[_digest(launcher.job) % len(JOB_PORTS)] if launcher.job else DEFAULT_PORT
    if hostname := env.get("MASTER_ADDR"):
        if launcher.several_machines and re.fullmatch(r"localhost|127\.[0-9.]+|\[?::1]?", hostname):
            raise no_address(f"MASTER_ADDR is {hostname}, but the job spans several machines")
        master = _with_port(hostname, port, env)
        return launch._replace(endpoint=borrow_store(*master) or (master,))
    first = launcher.locate(env)
    if not (first and first.addresses):
        raise no_address("this launcher does not name it")
    endpoint = tuple(_with_port(hostname, port, env) for hostname in first.addresses)
    return launch._replace(endpoint=endpoint, inferred=first.description, redirects=first.redirects)


def _with_port(hostname: str, default: int, env: _Variables) -> Address:
    try:
        return parse_address((hostname, env.get("MASTER_PORT", default)))
    except InputError as error:
        raise InputError(f"MASTER_ADDR and MASTER_PORT: {error}") from None


def no_address(cause: str) -> InputError:
    """Return the error that asks for MASTER_ADDR."""
    return InputError(
        f"rank 0's address is unknown: {cause}. Set MASTER_ADDR on every rank to an address of "
        "rank 0's machine, or pass address= to init()"
    )


def _digest(job: tuple[str, ...]) -> int:
    return int.from_bytes(hashlib.sha256(repr(job).encode()).digest()[:8])


def _socket_name(*job: str) -> str:
    return f"allsum-{os.getuid()}-{_digest(job):016x}"


def _find_launcher(env: _Variables) -> _Launcher | None:
    """Return the innermost launcher. Its size variable may be missing from `env`."""
    if "OMPI_COMM_WORLD_SIZE" in env or "OMPI_COMM_WORLD_RANK" in env:
        return _open_mpi(env)
    if "MPI_LOCALNRANKS" in env and "PMI_SIZE" in env:
        return _hydra(env)
    if "MV2_COMM_WORLD_RANK" in env:
        local, size = env.get("MV2_COMM_WORLD_LOCAL_SIZE"), env.get("MV2_COMM_WORLD_SIZE")
        job = _values(env, "MPIRUN_ID")
        several = local != size if job and local and size else None
        return _Launcher("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", job, several)
    if "FLUX_TASK_RANK" in env:
        # Nested instances repeat job ids, but each has its own folder of temporary files.
        job, nodes = _values(env, "FLUX_JOB_ID"), env.get("FLUX_JOB_NNODES")
        job += _values(env, "FLUX_JOB_TMPDIR") if nodes == "1" else ()
        return _Launcher("FLUX_TASK_RANK", "FLUX_JOB_SIZE", job, nodes != "1" if nodes else None)
    # A batch script has SLURM_PROCID and SLURM_NTASKS too. srun's MPI plugins add the variables of
    # PMI, PMIx or PALS, but srun may also have started only the daemons of another launcher.
    inner_pmix = not env.get("PMIX_NAMESPACE", SLURM_NAMESPACE).startswith(SLURM_NAMESPACE)
    inner = (inner_pmix and "PMIX_RANK" in env) or {"MPI_LOCALNRANKS", "PMI_ID"} <= env.keys()
    if "SLURM_STEP_NUM_TASKS" in env and not inner:
        return None if _is_outside_the_step(env) else _slurm(env)
    size = "MPIRUN_NPROCS" if "MPIRUN_NPROCS" in env else "PMI_SIZE"
    for rank in ("PMI_RANK", "PALS_RANKID", "PMIX_RANK", "MPIRUN_RANK", "PMI_ID", "ALPS_APP_PE"):
        if rank in env:
            return _Launcher(rank, size, _values(env, "PALS_APID", "PMIX_NAMESPACE"))
    return _Launcher("PMI_RANK", size) if size in env else None


def _values(env: _Variables, *names: str) -> tuple[str, ...]:
    return tuple(env[name] for name in names if name in env)


def _open_mpi(env: _Variables) -> _Launcher:
    # Version 4's namespace has 16 bits to tell jobs apart, but that version adds a random key.
    return _Launcher(
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        _values(env, "PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"),
        env.get("OMPI_COMM_WORLD_LOCAL_SIZE") != env.get("OMPI_COMM_WORLD_SIZE", ""),
        _mpirun_machine,
    )


def _mpirun_machine(env: _Variables) -> _FirstMachine | None:
    """Only mpirun's own machine is named. If rank 0 fails for being elsewhere, the job is ended."""
    uri = env.get("OMPI_MCA_orte_hnp_uri", "")
    if found := re.search(r"tcp://([0-9.,]+):", uri):
        hostnames = [each for each in found[1].split(",") if not each.startswith("127.")]
        here = env.get("OMPI_MCA_orte_local_daemon_uri", uri) == uri
    elif found := re.fullmatch(r"[a-z]+-(.+)-\d+@\d+", env.get("PMIX_NAMESPACE", "")):
        hostnames = [found[1]]  # Version 5 names a job "prterun-HOST-PID@1".
        here = env.get("PMIX_HOSTNAME", found[1]) == found[1]
    else:
        return None
    if env.get("OMPI_COMM_WORLD_RANK") == "0" and not here:
        raise no_address(f"rank 0 runs on {socket.gethostname()}, not on mpirun's machine")
    return _FirstMachine(hostnames, "mpirun's machine")


def _hydra(env: _Variables) -> _Launcher:
    """MPICH's mpiexec names no job, but the ranks of one machine descend from one proxy."""
    if env["MPI_LOCALNRANKS"] != env["PMI_SIZE"]:
        return _Launcher("PMI_RANK", "PMI_SIZE", several_machines=True)
    return _Launcher("PMI_RANK", "PMI_SIZE", (str(hydra_proxy()[0]),), several_machines=False)


def hydra_proxy() -> tuple[int, str]:
    """Return the id of the MPICH proxy above this process, and the port of its mpiexec or ""."""
    import psutil

    proxy, found = psutil.Process(), None
    with contextlib.suppress(psutil.Error):
        while "MPI_LOCALNRANKS" in proxy.environ() and (parent := proxy.parent()):
            proxy = parent
        found = re.search(r"--control-port \S+:(\d+)", " ".join(proxy.cmdline()))
    return proxy.pid, found[1] if found else ""


def _slurm(env: _Variables) -> _Launcher:
    return _Launcher(
        "SLURM_PROCID",
        "SLURM_STEP_NUM_TASKS",
        _values(env, "SLURM_JOB_ID", "SLURM_STEP_ID"),
        env.get("SLURM_STEP_NUM_NODES") != "1",
        _first_node,
    )


def _is_outside_the_step(env: _Variables) -> bool:
    """Return whether this process has only inherited the variables of a step's first task."""
    task = env.get("SLURM_TASK_PID", "")
    if env.get("SLURM_PROCID") != "0" or not task.isdecimal():
        return False
    # With srun --pty the task leads a session, and a shell gives each command a process group.
    if "SLURM_PTY_PORT" in env and os.getsid(0) == int(task) != os.getpgid(0):
        return True
    import psutil

    # A job that was submitted from a step has its variables. Only the daemon's title tells.
    with contextlib.suppress(psutil.Error):
        daemon = psutil.Process(int(task)).parent()
        return daemon is not None and ".batch]" in " ".join(daemon.cmdline())
    return False


def _first_node(env: _Variables) -> _FirstMachine | None:
    """Task 0 may be on any node: by topology since Slurm 26.05, or in a heterogeneous step."""
    if "SLURM_STEP_NODELIST" not in env:
        return None
    # "gpu[07-09,12]-ib,cpu1" begins with gpu07-ib.
    first = re.sub(r"\[(\d+)[^]]*\]", r"\1", env["SLURM_STEP_NODELIST"]).split(",")[0]
    node, rank = env.get("SLURMD_NODENAME"), env.get("SLURM_PROCID")
    if rank == "0":
        redirects = node not in (None, first)
    elif tasks := env.get("SLURM_GTIDS"):  # The tasks of this node, in ascending order.
        redirects = node == first and rank == tasks.split(",")[0]
    else:
        redirects = node == first and env.get("SLURM_LOCALID") == "0"
    return _FirstMachine([first], "the step's first node", redirects)
