"""Whole scripts under the real torchrun, and PyTorch's own tests."""

import contextlib
import importlib.util
import re
import runpy
import subprocess
import sys

import psutil
import pytest
from lab.support import ALLSUM, why_no_namespaces
from runtime.ranks import DEADLINE_S, ROOT, environment, free_address

torch = pytest.importorskip("torch")

EXAMPLE = ROOT / "examples/ddp_language_model.py"
SUITE = ROOT.parent / "shared/tools/run_torch_suite.py"

TORCH_SCRIPT = """
import os, signal, torch, torch.distributed as dist
dist.init_process_group("allsum")
x = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(x)
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
if attempt < int(os.environ["TORCHELASTIC_MAX_RESTARTS"]) and dist.get_rank() == 0:
    os.kill(os.getpid(), signal.SIGKILL)
dist.barrier()
dist.destroy_process_group()
dist.init_process_group("allsum")
dist.all_reduce(x)
import allsum
with allsum.init() as comm:
    os.write(1, f"{comm.rank}:{comm.all_gather(x.item()).sum()}:{attempt}\\n".encode())
dist.destroy_process_group()
"""
NUMPY_SCRIPT = """
import os, numpy, allsum
with allsum.init() as comm:
    total = comm.all_reduce(numpy.array(comm.rank + 1))
    os.write(1, f"{comm.rank}:{total}\\n".encode())
"""


def run_together(*commands):
    """Return the words that the commands print. Each must succeed."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    started = [subprocess.Popen(command, env=environment(), **pipes) for command in commands]
    try:
        outputs = [process.communicate(timeout=DEADLINE_S) for process in started]
    finally:
        for process in started:
            if process.poll() is None:
                for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.kill()
                process.communicate()
    assert [process.returncode for process in started] == [0] * len(started), outputs
    return " ".join(printed for printed, _ in outputs).split()


def torchrun(folder, script, nodes, per_node, *options):
    (path := folder / "script.py").write_text(script)
    command = [sys.executable, "-m", "torch.distributed.run", *options]
    command += [f"--nnodes={nodes}", f"--nproc-per-node={per_node}", "--local-addr=127.0.0.1"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_address()[1]}"]
    return sorted(run_together(*([*command, f"--node-rank={n}", path] for n in range(nodes))))


def test_torchrun_restarts_a_torch_script_whose_rank_was_killed(tmp_path):
    assert torchrun(tmp_path, TORCH_SCRIPT, 1, 2, "--max-restarts=1") == ["0:12:1", "1:12:1"]


def test_a_torch_script_on_two_nodes(tmp_path):
    """An agent on each of two emulated machines, which allsum is told nothing about."""
    if reason := why_no_namespaces():
        pytest.skip(reason)
    (path := tmp_path / "script.py").write_text(TORCH_SCRIPT)
    agent = (
        'unset ALLSUM_INTERFACES; exec "$0" -m torch.distributed.run --nnodes=2 --node-rank=$RANK '
        '--master-addr=$MASTER_ADDR --master-port=$MASTER_PORT "$1"'
    )
    machines = [*ALLSUM, "run", "--emulate", "line:2", "--hide-network", "--"]
    words = run_together([*machines, "sh", "-c", agent, sys.executable, path])
    assert sorted(words) == ["0:12:0", "1:12:0"]


@pytest.mark.parametrize(("nodes", "per_node"), [(1, 2), (2, 1)])
def test_a_numpy_script_under_torchrun(tmp_path, nodes, per_node):
    assert torchrun(tmp_path, NUMPY_SCRIPT, nodes, per_node) == ["0:3", "1:3"]


def example(backend, path):
    if backend == "gloo":
        # Gloo can deadlock when the last reference to its group goes with a DDP model. Keep it.
        torch.distributed.destroy_process_group = torch.distributed.barrier
    sys.argv = [str(EXAMPLE), "--backend", backend, "--steps", "50"]
    with open(path, "a") as file, contextlib.redirect_stdout(file):
        runpy.run_path(str(EXAMPLE), run_name="__main__")


def test_the_example_learns_as_it_does_under_gloo(torch_ranks, tmp_path):
    losses = {}
    for backend in ("allsum", "gloo"):
        torch_ranks(example, 2, backend, tmp_path / backend, backend=None)
        printed = (tmp_path / backend).read_text()
        losses[backend] = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    first, last = losses["allsum"]
    assert last < 0.7 * first
    assert losses["allsum"] == pytest.approx(losses["gloo"], rel=1e-4)


@pytest.mark.skipif(
    not (SUITE.exists() and importlib.util.find_spec("expecttest")),
    reason="no runner for PyTorch's suite, or no expecttest",
)
def test_a_part_of_pytorchs_own_suite():
    names = [
        "DistributedDataParallelCPU",
        "DistributedDataParallel_requires_grad",
        "all_gather_coalesced_simple",
        "all_reduce_coalesced_max",
        "barrier_timeout_full_group",
        "batch_isend_irecv_gloo_tags",
        "scatter_object_list",
        "get_future",
        "send_recv_any_source",
        "sparse_all_reduce_sum",
    ]
    chosen = f"^test_({'|'.join(names)})$"
    words = run_together(
        [sys.executable, SUITE, "allsum", "--import", "allsum.torch.backend", "-k", chosen]
    )
    assert f"{len(names)} passed, 0 failed" in " ".join(words)
