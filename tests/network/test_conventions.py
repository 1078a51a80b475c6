"""What titles, extra columns, roles and host ranges say about a network."""

import json

import pytest
from network.samples import SAMPLES, arcs, both_ways, read

from allsum.errors import InputError
from allsum.network.json_format import network_from_dict

MATRIX = "\nD\\D 0 1\n0 900 8\n1 6 900\n"


@pytest.mark.parametrize(
    ("title", "forth", "back"),
    [
        ("Peak copies (GB/s)", 8, 6),
        ("Copies from GPU to GPU in GB/s", 8, 6),
        ("Unidirectional P2P=Enabled Bandwidth Matrix (GB/s)", 8, 6),
        ("Bidirectional P2P=Enabled Bandwidth Matrix (GB/s)", 4, 3),
        ("Two-way total, GB/s", 4, 3),
        ("Bi-directional links, GB/s each way", 8, 6),
        ("memcpy GPU(row) <-> GPU(column) Total bandwidth (GB/s)", 4, 3),
        ("memcpy GPU(row) <-> GPU(column) bandwidth (GB/s)", 8, 6),
        ("memcpy GPU(row) -> GPU(column) bandwidth (GB/s)", 8, 6),
        ("memcpy GPU(row) <- GPU(column) bandwidth (GB/s)", 6, 8),
        ("GB/s, column \N{RIGHTWARDS ARROW} row", 6, 8),
        ("GB/s from column to row", 6, 8),
        ("GB/s from row to column", 8, 6),
        ("GB/s; rows are receivers", 6, 8),
        ("GB/s, source (row), destination (column)", 8, 6),
        ("GB/s, destination (row), source (column)", 6, 8),
    ],
)
def test_the_title_of_a_matrix(title, forth, back):
    assert arcs(read(title + MATRIX)) == {("0", "1"): forth, ("1", "0"): back}


@pytest.mark.parametrize(
    ("text", "speed"),
    [
        ("from,to,cables,GB/s\na,b,3,2", 6),
        ("from,to,GB/s,Number of links\na,b,2,3", 6),
        ("GB/s,to,from,cables\n2,b,a,3.0", 6),
        ("from,to,cables,total GB/s\na,b,3,2", 2),
        ("from,to,count,mean GB/s\na,b,30,2", 2),
        ("src_port,src,dst_port,dst,GB/s\ne0,a,e0,b,2\ne1,a,e1,b,3", 5),
        ("from,from_port,to,to_port,GB/s\na,1,b,2,2\nb,1,a,2,3", 5),
        ("from,from_port,to,to_port,GB/s\na,1,b,2,2\nb,2,a,1,2", 2),
        ("src,src_port,dst,dst_port,GB/s\na,40001,b,5201,2\na,40002,b,5201,4", 3),
        ("from,to,bidirectional GB/s\na,b,4", 2),
        *((f"from,to,speed\na,b,{x}", 5) for x in ("40G", "40 GbE", "40GE", "40GBASE-SR4")),
        (",a,b\na,,800M\nb,800M,", 0.1),
        ("ranks: [a, b]\nlinks: [{between: [a, b], bandwidth: 40G}]", 5),
    ],
)
def test_the_speed_between_two_hosts(text, speed):
    assert arcs(read(text)) == both_ways({"a b": speed})


@pytest.mark.parametrize("rest", ["bytes_per_s\na,b,2G", "speed,unit\na,b,2G,bytes/s"])
def test_a_suffix_under_a_unit_of_bytes_is_not_taken_for_bits(rest):
    with pytest.raises(InputError, match=r"line 2.*2G"):
        read("from,to," + rest)


def graph(node="", edge=""):
    nodes = f'node [ id 0 label "a" ] node [ id 1 label "b" {node} ]'
    return f'graph [ {nodes} edge [ source 0 target 1 bandwidth "1 GB/s" {edge} ] ]'


@pytest.mark.parametrize(
    "text",
    [
        "from,to,colour,GB/s\na,b,red,1",
        "GB/s,a,b,colour\na,,1,red\nb,1,,red",
        graph(node='colour "red"'),
        graph(edge='colour "red"'),
        graph(node="colour [ red 1 ]"),
        graph().replace("graph [", 'graph [ colour "red"'),
        SAMPLES["astra-sim"] + "colour: red",
        SAMPLES["graphml"].replace('target="3"', 'target="3" colour="red"'),
        SAMPLES["graphml"].replace("<edge", '<data key="colour">red</data><edge', 1),
        SAMPLES["node-link"].replace('"key"', '"colour"'),
        SAMPLES["node-link"].replace("{},", '{"colour": "red"},'),
        SAMPLES["node-link"].replace('"graph"', '"colour"'),
        '<system><cpu><pci class="0x030200" colour="red"/></cpu></system>',
        '<system><cpu><pci class="0x030200"/><colour/></cpu></system>',
        "graph { a [colour=red] }",
        "graph { colour=red a }",
    ],
)
def test_what_is_ignored_is_named(text):
    notes = [note for note in read(text, "1GB/s").assumptions if "ignored" in note]
    assert [note.partition(": ")[2] for note in notes] == ["'colour'"]


@pytest.mark.parametrize(
    ("name", "ignored"),
    [
        ("slurm", "'LinkSpeed'"),
        ("nvidia-smi", "'NIC0', 'NUMA Affinity', 'GPU NUMA ID'"),
        ("simai", "'GPUs per server', 'GPU model'"),
        ("ibnetdiscover", "'vendid', 's', 'w', 'lid'"),
        ("topology.yaml", "'pods', 'racks', 'loop', 'any'"),
        ("iperf3", "'intervals'"),
        ("nvbandwidth", "'host_to_device_memcpy_ce', 'device_to_host_memcpy_ce'"),
    ],
)
def test_what_a_tool_writes_and_is_ignored_is_named(name, ignored):
    notes = [note for note in read(SAMPLES[name], "1GB/s").assumptions if "ignored" in note]
    assert [note.partition(": ")[2] for note in notes] == [ignored]


def test_roles_and_cables_in_a_graph():
    for role in 'type "Router"', 'role "spine"', 'kind "ToR switch"', 'layer "core"':
        assert read(graph(role)).switches == ("b",)
    for role in 'type "server" role "leaf"', 'type "printer"':
        assert read(graph(role)).ranks == ("a", "b")
    assert "'printer' marks a rank (1 node)" in read(graph('type "printer"')).assumptions
    assert arcs(read(graph(edge="cables 3"))) == both_ways({"a b": 3})


def test_host_ranges():
    text = "ranks: ['n[08-10]', 'g[0]']\nmachines: {m: ['n[08,09]']}\nlinks:\n"
    link = "- {between: ['n[08-10]', 'g[0]'], bandwidth: 1 GB/s}"
    network = read(text + link)
    assert network.ranks == ("n08", "n09", "n10", "g[0]")
    assert arcs(network) == both_ways({"m g[0]": 2, "n10 g[0]": 1})
    assert arcs(read("from,to,GB/s\nn[1-2],s,1")) == both_ways({"n1 s": 1, "n2 s": 1})
    with pytest.raises(InputError, match=r"line 4.*both ranges"):
        read(text + link.replace("g[0]", "n[08-09]"))
    with pytest.raises(InputError, match=r"line 1.*in quotes"):
        read("ranks: [n[1-4]]")
    assert network_from_dict({"ranks": ["n[1-4]"]}).ranks == ("n[1-4]",)  # As in a saved plan.


def test_a_name_that_looks_like_a_range_is_saved_as_one_name():
    network = read('graph { "n[1-3]" -- b [bandwidth="1 GB/s"] }')
    assert sorted(network.ranks) == ["b", "n[1-3]"]
    assert read(json.dumps(network.to_dict())) == network


def test_a_count_of_links_to_a_range():
    text = "ranks: n[1-3]\nswitches: [s]\nlinks:\n- {between: ['n[1-3]', s], bandwidth: 2 GB/s, "
    network = read(text + "count: 4, interfaces: {'n[1-2]': bond0}}")
    assert arcs(network) == both_ways({"n1 s": 8, "n2 s": 8, "n3 s": 8})
    assert [x.interfaces[0] for x in network.links] == ["bond0"] * 8 + [""] * 4
    for count, cause in ("0", "at least 1"), ("2.5", "whole number"), ("9" * 11, "limit"):
        with pytest.raises(InputError, match=f"line 4.*{cause}"):
            read(f"{text}count: {count}}}")


def test_a_file_says_whether_its_ranks_are_gpus():
    assert [read(f"{{ranks: [a], gpus: {x}}}").gpus for x in ("true", "false")] == [True, False]
    assert (read(SAMPLES["nccl"]).gpus, read(SAMPLES["json"]).gpus) == (True, False)


def test_cells_that_a_terminal_ran_together():
    text = SAMPLES["nvidia-smi"]
    assert read(text.replace("SYS  SYS", "SYSSYS").replace("NV2  PHB", "NV2PHB")) == read(text)
