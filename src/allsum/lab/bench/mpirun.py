"""Starts Open MPI's ranks where a cluster's ranks run."""

import math
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from allsum.errors import InputError
from allsum.lab.emulator.layout import interface_name
from allsum.lab.job import Cluster
from allsum.runtime.system import usable_cores

_SEGMENT_BYTES = "32768"

# From a root, the nearest thing to a ring is a pipelined chain.
RING = {
    "OMPI_MCA_coll_tuned_use_dynamic_rules": "1",
    "OMPI_MCA_coll_tuned_allreduce_algorithm": "ring",
    "OMPI_MCA_coll_tuned_allgather_algorithm": "ring",
    "OMPI_MCA_coll_tuned_reduce_scatter_algorithm": "ring",
    "OMPI_MCA_coll_tuned_bcast_algorithm": "pipeline",
    "OMPI_MCA_coll_tuned_bcast_algorithm_segmentsize": _SEGMENT_BYTES,
    "OMPI_MCA_coll_tuned_reduce_algorithm": "pipeline",
    "OMPI_MCA_coll_tuned_reduce_algorithm_segmentsize": _SEGMENT_BYTES,
}

# By default TCP carries a large message as one put, and a reply that the peer needs before it can
# send waits behind all of it. Sent in fragments, messages can flow both ways at once.
NO_PUT = {"OMPI_MCA_btl_tcp_flags": "send,inplace,need-ack,need-csum,hetero-rdma"}

# Open MPI allocates scratch space in each call. These make glibc keep it from call to call.
TUNED_MALLOC = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}


def require_open_mpi() -> None:
    """Raise `InputError` unless the mpirun on the PATH is Open MPI's."""
    if shutil.which("mpirun") is None:
        raise InputError("the peer mpi needs mpirun, which is missing (apt install openmpi-bin)")
    version = subprocess.run(["mpirun", "--version"], capture_output=True, text=True, timeout=60)
    if "Open MPI" not in version.stdout and "OpenRTE" not in version.stdout:
        raise InputError(f"the peer mpi needs Open MPI, and {shutil.which('mpirun')} is another")


def link_speeds(cluster: Cluster) -> dict[str, str]:
    """Return the variables by which Open MPI shares a message among interfaces of unequal speed."""
    links = cluster.emulation.network.links if cluster.emulation else ()
    speeds = {interface_name(index): link.bandwidth for index, link in enumerate(links)}
    speeds[cluster.interface] = max(speeds.values(), default=0)
    return {
        f"OMPI_MCA_btl_tcp_bandwidth_{name}": str(math.ceil(speed * 8e-6))
        for name, speed in speeds.items()
    }


def mpirun(cluster: Cluster, directory: Path, command: Sequence[str]) -> list[str]:
    """Return the mpirun command, to be run on rank 0's host. It keeps its files in `directory`."""
    settings = {
        "pml": "ob1",
        "btl": "self,vader,tcp" if cluster.emulation else "self,vader",
        "oob_tcp_if_include": cluster.interface,
        "mpi_yield_when_idle": str(int(cluster.size > len(usable_cores()))),
        # Nothing may outlive a killed job, so keep these out of /tmp and /dev/shm.
        "orte_tmpdir_base": str(directory),
        "btl_vader_backing_directory": str(directory),
    }
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    if cluster.emulation:
        # Each host gets a daemon of its own, as on a real cluster. So Open MPI shares memory
        # within a host only, and everything else crosses the shaped links.
        hosts, agent = directory / "hosts", directory / "agent"
        hosts.write_text("".join(f"{host}\n" for host in cluster.hosts))
        agent.write_text(f'exec {shlex.quote(sys.executable)} -P -m allsum.lab.rsh "$@"\n')
        settings |= {"plm_rsh_agent": f"sh {agent}", "plm_rsh_no_tree_spawn": "1"}
        # The daemons would map one machine's topology to the same address, and can crash.
        settings["rtc_hwloc_vmhole"] = "none"
        options += ["--hostfile", str(hosts), "--map-by", "seq"]
    for name, value in settings.items():
        options += ["--mca", name, value]
    return ["mpirun", "-n", str(cluster.size), *options, *command]
