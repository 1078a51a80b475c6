import json
from pathlib import Path

import pytest
from planning.reference import random_network

from allsum.errors import InputError
from allsum.network import load_network, parse_bandwidth, parse_duration, parse_size

EXAMPLE = Path(__file__).parents[2] / "examples/networks/three-machines.json"


@pytest.mark.parametrize(
    "text",
    [
        "2.5 Gbit/s",
        "2,5Gbps",
        "2500mbit",
        "2.5 Gb/s",
        "312.5 MB/s",
        "2,500,000 kbit/s",
        "2.5e9 bps",
    ],
)
def test_spellings_of_a_bandwidth(text):
    assert parse_bandwidth(text) == 312.5e6


@pytest.mark.parametrize(
    "text",
    ["25", "25G", "1 GB", "1 gb/s", "1,000 Mbit/s", "0 Gbps", "-1 Gbps", "nan Gbps", "1e999 Gbps"],
)
def test_a_doubtful_bandwidth_is_refused(text):
    with pytest.raises(InputError):
        parse_bandwidth(text)


def test_sizes_and_times():
    assert [*map(parse_size, ["64MiB", "64m", "64 MB", "1.5KiB", 8])] == [
        2**26,
        2**26,
        64e6,
        1536,
        8,
    ]
    assert [*map(parse_duration, ["20 us", "20µs", "1.5 msec", "0"])] == [2e-5, 2e-5, 1.5e-3, 0]


def test_a_network_survives_its_document():
    for network in [load_network(EXAMPLE), *map(random_network, range(20))]:
        assert load_network(json.loads(json.dumps(network.to_dict()))) == network


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    text = EXAMPLE.read_text().replace("\n", "\r\n").replace('"links"', '"Links"')
    (tmp_path / "n.json").write_bytes(text.encode(encoding))
    assert load_network(tmp_path / "n.json") == load_network(EXAMPLE)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('["b", "s"]', '["b", "x"]', r"links\[1\]: unknown name 'x'"),
        ('["b", "s"]', '["b", "b"]', r"links\[1\].*itself"),
        ('"switches": ["s"]', '"switches": ["a0"]', "'a0' is used twice"),
        ('"switches": ["s"]', r'"switches": ["s\u001b"]', r"switches\[0\]"),
        ('"b": ["b0", "b1"]', '"a": ["b0", "b1"]', "'a' appears twice"),
        ('"b": ["b0", "b1"]', '"b": ["b0", "a1"]', "'a1' is listed in"),
        ('"50 Mbit/s"', "50", r"links\[3\].*no unit"),
        ('"50 Mbit/s"', "NaN", r"links\[3\].*nan"),
        ('"latency"', '"latncy"', "did you mean 'latency'"),
        ('"between": ["c", "s"]', '"from": "c", "to": "s"', "no path leads.*'c0'"),
        ("}]}", "}", "cut off"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, old, new, cause):
    (tmp_path / "n.json").write_text(EXAMPLE.read_text().replace(old, new))
    with pytest.raises(InputError, match=f"n.json: .*{cause}"):
        load_network(tmp_path / "n.json")


def test_a_default_bandwidth_fills_gaps_only():
    links = [
        {"between": [0, 1]} | speed for speed in ({}, {"bandwidth": 7}, {"bandwidth": "1 B/s"})
    ]
    network = load_network({"ranks": [0, 1], "links": links}, "5 B/s")
    assert [link.bandwidth for link in network.links] == [5, 7, 1]
