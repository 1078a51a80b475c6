"""A Slurm cluster whose nodes are the two emulated hosts, with all its files in their scratch."""

import os
import shutil
import time

from runtime.bootstrap.hosts import FIRST, RSH, SECOND

PROGRAMS = ("munged", "slurmctld", "slurmd", "srun", "sbatch", "salloc", "sinfo")

# Each node claims more CPUs than it has, so that jobs can run side by side.
_CONFIGURATION = """\
ClusterName=test
SlurmctldHost={first}({first})
SlurmUser=root
AuthInfo=socket={directory}/munge
StateSaveLocation={directory}
SlurmdSpoolDir={directory}/%n
TmpFS={directory}/%n
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/%n.pid
SlurmctldLogFile={directory}/slurmctld.log
SlurmdLogFile={directory}/%n.log
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
ProctrackType=proctrack/pgid
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
MailProg=/bin/true
MpiDefault=none
NodeName={first},{second} CPUs=16
PartitionName=all Nodes=ALL Default=YES
"""


def missing_programs():
    return [name for name in PROGRAMS if not _find(name)]


def _find(name):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")


def start_slurm(hosts):
    """Start the daemons, and return the variable that Slurm's commands need."""
    directory = hosts.directory
    path, key = directory / "slurm.conf", directory / "key"
    path.write_text(_CONFIGURATION.format(directory=directory, first=FIRST, second=SECOND))
    key.touch(0o600)
    key.write_bytes(os.urandom(128))
    files = [f"--{name}-file={directory}/munge.{name}" for name in ("pid", "seed", "log")]
    munged = [_find("munged"), "--force", f"--socket={directory}/munge", f"--key-file={key}"]
    started = hosts.run([*munged, *files])
    assert started.status == 0, started.output
    variables = {"SLURM_CONF": str(path)}
    slurmds = [[*RSH, host, _find("slurmd"), "-N", host] for host in (FIRST, SECOND)]
    for commands in ([[_find("slurmctld"), "-c", "-i"]], slurmds):
        for started in hosts.run_together(commands, **variables):
            assert started.status == 0, started.output
    deadline = time.monotonic() + 40
    while hosts.run(["sinfo", "-h", "-o", "%D %t"], **variables).output.strip() != "2 idle":
        assert time.monotonic() < deadline, [log.read_text() for log in directory.glob("*.log")]
        time.sleep(0.1)
    return variables
