"""Each reader on small files whose links are worked out by hand, and on public ones."""

import csv
import re
from collections import Counter
from pathlib import Path

import networkx as nx
import pytest
from network.samples import SAMPLES, arcs, both_ways, read

import allsum
from allsum.errors import InputError
from allsum.network import load_network

PUBLIC = Path(__file__).parents[3] / "shared/data/networks"
GBIT = 0.125  # In GB/s, as `arcs` gives speeds.


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="needs the public topology files")
def test_public_files_have_their_counts():
    for row in csv.DictReader((PUBLIC / "expected.tsv").read_text().splitlines(), delimiter="\t"):
        if row["note"].startswith(("REFUSE", "DISCONNECTED")):
            with pytest.raises(InputError, match=r"line 11.*'tbd'|'p0001'"):
                load_network(PUBLIC / row["path"], "1Gbit/s")
            continue
        network = load_network(PUBLIC / row["path"], "1Gbit/s")
        found = {"hosts": network.ranks, "switches": network.switches, "links": network.links}
        for key, items in found.items():
            assert row[key] in ("-", str(len(items))), (row["path"], key)


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="needs the public topology files")
def test_the_matrix_of_a_dgx_1_is_the_known_graph():
    network = load_network(PUBLIC / "nvidia-smi/dgx1-v100.txt", "25GB/s")
    assert Counter(network.links) == Counter(load_network(PUBLIC / "dgx1-v100.json").links)
    assert allsum.plan(network).rate == pytest.approx(24 / 7 * 25e9)


def test_nccl_keeps_to_nvlink_where_it_joins_all():
    network = read(SAMPLES["nccl"])
    assert arcs(network) == both_ways({"GPU0 GPU1": 80, "GPU1 GPU2": 40})
    assert any("20 GB/s" in text for text in network.assumptions)
    assert any("outside the file" in text for text in network.assumptions)


def test_nccl_machines_meet_through_their_nics():
    found = arcs(read(SAMPLES["nccl"], machines=2))
    one = {"GPU0 GPU1": 80, "GPU1 GPU2": 40, "CPU0 CPU1": 22, "GPU2 CPU1": 6}
    one |= {f"{end} PCI-0000:10:00.0": 24 for end in ("GPU0", "GPU1", "NIC0")}
    one |= {"PCI-0000:10:00.0 CPU0": 12}  # The Broadcom switch's inner level is gone.
    links = {re.sub(r"(\S+)", rf"m{m}/\1", pair): one[pair] for pair in one for m in (0, 1)}
    # Two functions of one card, and not the device that bonds them.
    assert found == both_ways(links | {"m0/NIC0 network": 25, "m1/NIC0 network": 25})


@pytest.mark.parametrize(
    ("gpu", "entry", "far", "speed"),
    [
        ('sm="90"', 'nvlink target="fffffff:ff:ff.0" count="18" tclass="0x068000"', "NVS", 370.8),
        ('sm="70"', 'nvlink target="9:0:0.0" count="3" tclass="0x068001"', "CPU", 60 + 12),
        ('sm="90"', 'c2c bw="44712" count="10"', "CPU", 447.12 + 12),
        ('sm="304" gcn="gfx942"', 'xgmi target="0:{}:0.0" count="1" tclass="0x120000"', "GPU", 48),
    ],
)
def test_nccl_kinds_of_link(gpu, entry, far, speed):
    devices = "".join(
        f'<pci busid="0:{i}:0.0"><gpu rank="{i}" {gpu}><{entry.format(1 - i)}/></gpu></pci>'
        for i in (0, 1)
    )
    found = arcs(read(f"<system><cpu>{devices}</cpu></system>"))
    assert [(b[:3], v) for (a, b), v in found.items() if a == "GPU0"] == [(far, speed)]


def test_a_hint_file_warns_and_takes_an_override():
    hint = """<system><cpu numaid="0">
      <pci busid="0:1:0.0"/> <!-- GPU 0 -->
      <pci busid="0:2:0.0" class="0x030200"/>
      <pci busid="0:3:0.0"/> <!-- NIC 0 -->
    </cpu></system>"""
    assert arcs(read(hint)) == both_ways({"GPU0 CPU0": 12, "GPU1 CPU0": 12})
    assert any("hint file" in text for text in read(hint).assumptions)
    switched = read(hint, gpu="NVIDIA A100-SXM4", nvswitch=12)
    assert arcs(switched) == both_ways({"GPU0 NVSwitch": 240, "GPU1 NVSwitch": 240})


def test_nvidia_smi_shares_each_bus():
    network = read(SAMPLES["nvidia-smi"], gpu="V100")
    pcie = ["GPU0 PIX0", "GPU1 PIX0", "PIX0 CPU0", "GPU2 CPU0", "GPU3 CPU1"]
    assert arcs(network) == both_ways(dict.fromkeys(pcie, 12) | {"GPU0 GPU1": 40, "CPU0 CPU1": 10})
    cluster = arcs(read(SAMPLES["nvidia-smi"], gpu="V100", machines=2, nic="100Gbit/s"))
    assert (cluster["m1/NIC0", "m1/PIX0"], cluster["m1/NIC0", "network"]) == (12, 12.5)


@pytest.mark.parametrize(
    ("count", "cell", "options", "switched"),
    [
        (8, "NV12", {}, True),
        (16, "NV6", {}, True),
        (3, "NV8", {}, True),
        (4, "NV4", {}, False),
        (4, "NV6", {}, False),
        (4, "NV6", {"gpu": "v100"}, True),
        (4, "NV6", {"nvswitch": 6}, True),
        (8, "NV4", {"nvswitch": 0}, False),
    ],
)
def test_equal_cells_are_a_switch_unless_they_fit_the_ports(count, cell, options, switched):
    names = [f"GPU{i}" for i in range(count)]
    rows = [" ".join([a, *("X" if a == b else cell for b in names)]) for a in names]
    network = read("\n".join([" ".join(names), *rows]), "1GB/s", **options)
    assert len(network.links) == (count if switched else count * (count - 1) // 2)
    assert {link.bandwidth / int(cell[2:]) for link in network.links} <= {1e9, 20e9}


def test_nvidia_smi_as_it_is_pasted():
    text = SAMPLES["nvidia-smi"]
    header, *rows = text.splitlines()
    for pasted in (
        text.replace("GPU0", "\x1b[4mGPU0", 1).replace("ID", "ID\x1b[0m", 1),
        text.replace("GPU0", "[4mGPU0", 1),
        text.replace("SYS ", "SYS\n"),
        " ".join(text.split()),
        "\n".join(rows),
        "\n".join(f"| {' | '.join(row.split())} |" for row in [header, "--- ---", *rows]),
        text + "\n GPU0 GPU1\nGPU0 X OK\nGPU1 OK X",
    ):
        assert read(pasted) == read(text)
    assert read("GPU0 CPU Affinity\nGPU0 X 0-7").ranks == ("GPU0",)


def test_slurm_trees():
    network = read(SAMPLES["slurm"], "8Gbit/s", uplink="4GB/s")
    hosts = dict.fromkeys(["n08 s0", "n09 s0", "n10 s0", "n12 s0", "m s0", "m s1"], 1)
    hosts |= dict.fromkeys(["r1n1 s1", "r1n2 s1", "r2n1 s1", "r2n2 s1"], 1)
    assert arcs(network) == both_ways(hosts | {"s0 top": 4, "s1 top": 4})


def test_slurm_blocks_meet_at_one_switch_and_say_so():
    network = read("BlockName=a Nodes=a,b\nBlockName=c Nodes=d\nBlockSizes=1,2", "1GB/s")
    assert arcs(network) == both_ways(
        dict.fromkeys(["a a~2", "b a~2", "d c", "a~2 root", "c root"], 1)
    )
    assert any("one switch joins them" in text for text in network.assumptions)


def test_scontrol_repeats_the_nodes_below_a_switch():
    text = "SwitchName=s Level=0 Nodes=n[1-2]\nSwitchName=t Level=1 Nodes=n[1-2] Switches=s"
    assert set(arcs(read(text, "1GB/s"))) == set(both_ways({"n1 s": 1, "n2 s": 1, "s t": 1}))


def test_astra_sim_is_a_product_of_graphs():
    network = read("topology: [Ring, FullyConnected]\nnpus_count: [5, 4]\nbandwidth: [2, 3]")
    product = nx.cartesian_product(nx.cycle_graph(5), nx.complete_graph(4))
    assert arcs(network) == both_ways(
        {
            f"npu{a + 5 * x} npu{b + 5 * y}": (2 if x == y else 3) * 2**30 / 1e9
            for (a, x), (b, y) in product.edges
        }
    )
    switched = read(SAMPLES["astra-sim"])
    assert Counter(link.latency for link in switched.links) == {50e-9: 3, 936.25e-9: 6}
    assert {a for a, b in arcs(switched) if b == "switch1.1"} == {"npu1", "npu3", "npu5"}


def test_simai_and_ns3():
    links = {"gpu0 nvswitch2": 300, "gpu1 nvswitch2": 300, "gpu0 switch3": 12.5 * GBIT}
    assert arcs(read(SAMPLES["simai"])) == both_ways(links)
    assert read(SAMPLES["simai"]).links[0].latency == 25e-9
    ns3 = read("3 1 2\n0\n0 1 8Gbps 1us 0\n0 2 8Gbps 1us 0.01\n1 2 8Gbps 1us 0\nFirst line: nodes")
    assert arcs(ns3) == both_ways({"gpu1 switch0": 1, "gpu2 switch0": 1})
    assert len(ns3.assumptions) == 2


@pytest.mark.parametrize("name", ["gml", "graphml"])
def test_graphs_of_sites(name):
    network = read(SAMPLES[name], "8Gbit/s")
    assert (network.ranks, network.switches) == (("A & B", "C (1)", "C (2)"), ("J",))
    assert sorted(link.bandwidth / 1e9 for link in network.links) == [2.5 * GBIT, 1, 1, 1.25]
    # A quarter of the equator is 10,008 km.
    assert network.links[0].latency == pytest.approx(10_008 * 5e-6, rel=1e-4)


@pytest.mark.parametrize("kind", [nx.Graph, nx.DiGraph, nx.MultiGraph, nx.MultiDiGraph])
def test_networkx_graphs_and_the_files_that_it_writes(kind):
    graph = kind()
    graph.add_node("s", type="switch")
    graph.add_edge("s", "a", bandwidth="2 GB/s", latency="3 us")
    graph.add_edge("a", "b", bandwidth_gbps=8.0, delay_ms=2.0)
    graph.add_edge("b", "s", capacity=3)
    network = load_network(graph, "5GB/s")
    links = {"s a": 2, "a b": 1, "b s": 3}
    one_way = {tuple(pair.split()): speed for pair, speed in links.items()}
    assert arcs(network) == (one_way if graph.is_directed() else both_ways(links))
    assert (network.switches, {x.latency for x in network.links}) == (("s",), {3e-6, 2e-3, 0})
    for write in nx.generate_gml, nx.generate_graphml:
        assert read("\n".join(write(graph)), "5GB/s") == network


def test_ibnetdiscover_in_both_layouts():
    network = read(SAMPLES["ibnetdiscover"])
    links = {"node2 leaf": 400 * GBIT, "node10 leaf": 25 * GBIT, "H-d leaf": 40 * GBIT}
    assert arcs(network) == both_ways(links)
    assert network.ranks == ("H-d", "node2", "node10")
    assert arcs(read(SAMPLES["ports"])) == both_ways({"a leaf": 50, "b leaf": 12.5})


MEASURED = {("a", "b"): 1.25, ("a", "c"): 2, ("b", "a"): 3, ("b", "c"): 4.5, ("c", "a"): 5}


@pytest.mark.parametrize(
    "text",
    [
        SAMPLES["matrix"],
        SAMPLES["pairs"],
        "a b c\na - 1.25 2\nb 3 - 4.5\nc 5 - -",
        "sep=;\n;;a;b;c;Remarks\n;c;5;0;\n;a;;1,250;2,000;new\n;b;3,000;;4,500",
        '"",a,b,c\na,,"1,25",2\nb,3,,"4,5"\nc,5',
        "Speeds in Mbit/s\n;a;b;c\na;;10.000,0;16.000\nb;24.000;;36 000\nc;40.000",
        'MB/s,a,b,c\na,,"1,250.0","2,000"\nb,"3,000",,"4,500"\nc,"5,000"',
        "| | a | b | c |\n|-|-|-|-|\n| a | X | 10 Gbps | 2 |\n| b | 3 | X | 4.5 |\n| c | 5 | | X |",
        "a,b,c\n0,1.25,2\n3,0,4.5\n5,0,0",
        "a,b,1.25\na,c,2\nb,a,3\nb,c,4.5\nc,a,5",
        "Rates from host to host\nfrom to bw\na b 1.25\na c 2\nb a 3\nb c 4.5\nc a 5",
        ",Speed,To,From\n0,1.25,b,a\n1,2,c,a\n2,3,a,b\n3,4.5,c,b\n4,1,a,c\n5,5,a,c\n6,6,a,c",
    ],
)
def test_spellings_of_a_csv(text):
    assert arcs(read(text, "25GB/s")) == MEASURED


def test_a_csv_of_gpus_is_not_nvidia_smi():
    assert arcs(read(",GPU0,GPU1\nGPU0,X,2\nGPU1,3,X", "1GB/s"))["GPU1", "GPU0"] == 3


def test_figures_hold_both_ways_unless_the_table_tells_directions_apart():
    links = {"a b": 1, "b c": 3, "c a": 2}
    assert arcs(read("GB/s,a,b,c\na,,1,2\nb,,,3\nc")) == both_ways(links)
    assert arcs(read("one,other,GB/s\na,b,1\nb,c,3\nc,a,2")) == both_ways(links)
    assert arcs(read("from,to,GB/s\na,b,1\nb,c,3\nc,a,2")) == both_ways(links)
    assert len(read("from,to,GB/s\na,b,1\nb,a,0\nb,c,3\nc,a,2").links) == 3
    assert len(read("GB/s,a,b,c\na,,1,\nb,,,3\nc,2").links) == 3


def test_a_host_limit_caps_the_sum_of_its_pairs():
    text = "GB/s,a,b,c\na,,1,1\nb,1,,1\nc,1,1,"
    assert allsum.plan(read(text), "broadcast").rate == pytest.approx(2e9)
    assert allsum.plan(read(text, host_limit="1GB/s"), "broadcast").rate == pytest.approx(1e9)


def test_yaml_keeps_names_as_written_and_all_of_a_link():
    network = read(SAMPLES["yaml"])
    assert network.ranks == ("no", "007", "1.10")
    assert [(x.bandwidth, x.streams, x.interfaces) for x in network.links] == [
        (3.125e8, 4, ("eth0", "")),
        (3.125e8, 1, ("", "")),
    ]
    assert read("{ranks: [a]}").ranks == ("a",)


def test_numbered_hosts_of_a_csv_keep_their_order():
    assert read("src,dst,GB/s\n10,2,1\n2,0,1").ranks == ("0", "2", "10")


@pytest.mark.parametrize(
    ("corner", "from_a"), [("", 1), ("from\\to", 1), ("dst\\src", 2), ("To / From (Gbit/s)", 2)]
)
def test_the_corner_of_a_matrix_tells_its_direction(corner, from_a):
    network = read(f"{corner},a,b\na,,1\nb,2,\n", "1Gbit/s")
    assert network.arcs[0, 1][0].bandwidth == from_a * 125e6
