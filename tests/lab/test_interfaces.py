"""Gloo and Open MPI get every interface that they can use, as the kernel's counters show."""

import json
from collections import Counter
from itertools import product
from pathlib import Path

import psutil
import pytest
from lab.support import ALLSUM, allsum, needs_mpi, needs_namespaces, needs_torch

from allsum.lab.bench import COLLECTIVES, Settings
from allsum.lab.bench.interfaces import interface_choices
from allsum.lab.bench.launched import start_setups
from allsum.lab.bench.sampler import SampleRequest
from benchmarks.harness.ranks import ROOT, emulated, run_python

SIZE = 3 << 20
SWITCH_AND_CABLE = {
    "ranks": ["a", "b", "c"],
    "switches": ["s"],
    "links": [{"between": list(end), "bandwidth": "1 Gbit/s"} for end in ["as", "bs", "cs", "ab"]],
}


def bytes_sent():
    """Return what each interface of the emulated machines has sent, by its name."""
    machines = {}
    for process in psutil.Process().children(recursive=True):
        if "allsum.lab.bench.worker" in process.cmdline():
            machines[Path(f"/proc/{process.pid}/ns/net").readlink()] = process.pid
    sent = Counter()
    for pid in machines.values():
        for line in Path(f"/proc/{pid}/net/dev").read_text().splitlines()[2:]:
            name, _, counters = line.partition(":")
            sent[name.strip()] += int(counters.split()[8])
    return sent


def sent_by(setup, collective, ranks):
    request = SampleRequest(collective, SIZE, tuple(range(ranks)), True, 1, setup.interfaces[-1])
    before = bytes_sent()
    assert not any(sample.wrong for sample in setup.sample(request))
    return bytes_sent() - before


@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        ("star:3", {}, ["routed"]),
        ("complete:4", {}, ["routed"]),
        ("star:3", {"forward": "none"}, ["routed", "link0"]),
        ("rails:3x2", {}, ["routed", "link0,link3"]),
        ("star:3,ports=2", {}, ["routed", "link0,link1"]),
        (SWITCH_AND_CABLE, {}, ["routed", "link0", "link0,routed"]),
    ],
)
def test_the_first_ranks_choices(source, options, expected):
    choices = interface_choices(emulated(source, **options))
    assert [choice[0] for choice in choices] == expected


@needs_namespaces
@pytest.mark.parametrize(
    "peer", [pytest.param("gloo", marks=needs_torch), pytest.param("mpi", marks=needs_mpi)]
)
def test_a_peer_shares_each_call_between_two_rails(peer):
    cluster = emulated("rails:2x2@1Gbit/s")
    rails = [("link0", "link1"), ("link2", "link3")]
    with start_setups(cluster, Settings(sizes=[SIZE], against=[peer])) as setups:
        both = [one for one in setups if ("link0,link2", "link1,link3") in one.interfaces]
        assert {one.library.removesuffix("-ring") for one in both} == {peer}
        plain_and_no_put = [one for one in both if one.library == peer]
        assert [one.note for one in plain_and_no_put] == {"gloo": [""], "mpi": ["", "no put"]}[peer]
        for setup, collective in product(plain_and_no_put, sorted(set(COLLECTIVES) - {"barrier"})):
            sent = sent_by(setup, collective, 2)
            first, second = (sum(sent[name] for name in rail) for rail in rails)
            assert min(first, second) > 0.4 * max(first + second, SIZE / 2), collective


@needs_namespaces
@needs_torch
def test_in_another_launchers_job_gloo_takes_the_list_that_it_is_given():
    bench = [*ALLSUM, "bench", "--against", "gloo", "--sizes", "2MiB", "--rounds", "1", "--json"]
    # Each rank's rails are link{rank} and link{rank + 2}. Rank 0 reports what the second sent.
    script = (
        "GLOO_SOCKET_IFNAME=link$RANK,link$((RANK + 2)) ALLSUM_NETWORK= ALLSUM_CACHE=off "
        'ALLSUM_INTERFACES=link$RANK "$@" && if [ $RANK = 0 ]; then grep link2 /proc/net/dev; fi'
    )
    result = allsum("run", "--emulate", "rails:2x2@1Gbit/s", "--", "sh", "-c", script, "sh", *bench)
    assert result.returncode == 0, result.stderr
    rows, _, counters = result.stdout.rpartition("link2:")
    assert [row["wrong"] for row in json.loads(rows)] == [0, 0]
    assert int(counters.split()[8]) > 2 << 20


DDP_STEP = """
import psutil, torch, torch.distributed as dist
from benchmarks.sections.torch_backend import data_parallel_on_gloo

dist.init_process_group("gloo")
rank, choice = dist.get_rank(), ("link0,link2", "link1,link3")
model = data_parallel_on_gloo(torch.nn.Linear(1024, 512, bias=False), choice)
model(torch.full((1, 1024), 1.0 + rank)).sum().backward()
assert model.module.weight.grad.eq(1.5).all()
dist.barrier()
counters = psutil.net_io_counters(pernic=True)
assert all(counters[name].bytes_sent > 1e6 for name in choice[rank].split(",")), counters
dist.destroy_process_group()
"""


@needs_namespaces
@needs_torch
def test_ddp_on_gloo_shares_its_one_bucket_between_two_rails():
    code = f"import sys; sys.path.append({str(ROOT)!r})\n{DDP_STEP}"
    run_python(emulated("rails:2x2@1Gbit/s"), "-c", code)
