import json
import os
import shutil
import subprocess
import sys
import textwrap

import pytest
from lab.support import SOCKETS, allsum, emulate, json_lines, needs_namespaces, needs_torch, python

pytestmark = needs_namespaces


def write_network(directory, ranks, switches, pairs):
    links = [{"between": list(pair), "bandwidth": "200 Mbit/s"} for pair in pairs]
    path = directory / "network.json"
    path.write_text(json.dumps({"ranks": list(ranks), "switches": list(switches), "links": links}))
    return path


def test_a_host_has_its_links_running_and_no_default_route():
    code = """
        stats = psutil.net_if_stats()
        print(json.dumps({
            "rank": rank,
            "host": socket.gethostname(),
            "routed": address("routed"),
            "links": {name: [stats[name].isup, stats[name].mtu] for name in sent()},
            "routes": [line.split()[1] for line in open("/proc/net/route")],
        }))
    """
    ranks = sorted(emulate("line:3", code, "-n", 6, "--mtu", 1500), key=lambda r: r["rank"])
    assert [r["routed"] for r in ranks] == [f"198.19.0.{host}" for host in (1, 1, 2, 2, 3, 3)]
    assert ranks[0]["links"] == {"link0": [True, 1500]}
    assert ranks[2]["links"] == {"link0": [True, 1500], "link1": [True, 1500]}
    assert all(r["host"] == r["routed"] and "00000000" not in r["routes"] for r in ranks)


def test_one_way_links_are_shaped_and_routed_the_long_way_round():
    code = """
        if rank == 0:
            drain()
        if rank == 1:
            start = time.monotonic()
            push("198.19.0.1", 500_000)
            print(json.dumps([time.monotonic() - start, sent()]))
    """
    ((seconds, sent),) = emulate("cycle:3@2MB/s", code)
    assert seconds > 0.23
    assert sent["link1"] > 500_000 > 50 * sent["link0"]


def test_each_port_on_one_switch_carries_its_own_address(tmp_path):
    network = write_network(tmp_path, "ab", "s", ["as", "as", "bs", "bs"])
    code = """
        if rank == 0:
            push("198.18.0.3", 100_000, source=address("link1"))
            push("198.18.0.4", 300_000, source=address("link0"))
            print(json.dumps(sent()))
        else:
            drain(), drain()
            counters = psutil.net_io_counters(pernic=True)
            print(json.dumps({name: counters[name].bytes_recv for name in sent()}))
    """
    first, second = emulate(network, code)
    hundreds = {name: count // 100_000 for name, count in (first | second).items()}
    assert hundreds == {"link0": 3, "link1": 1, "link2": 1, "link3": 3}


def test_a_loop_of_switches_carries_traffic_and_does_not_storm(tmp_path):
    pairs = ["ax", "by", "cz", "xy", "yz", "zx", "xy"]
    code = """
        others = [f"198.19.0.{host + 1}" for host in range(3) if host != rank]
        connections = [connect(host) for host in others] + [server.accept()[0] for _ in others]
        time.sleep(0.3)
        print(psutil.net_io_counters(pernic=True)[f"link{rank}"].packets_recv)
    """
    packets = emulate(write_network(tmp_path, "abc", "xyz", pairs), code)
    assert len(packets) == 3
    assert max(packets) < 500


def test_names_stay_text(tmp_path):
    names = ["$(touch pwned); a", "[red]../é\\ " * 5]
    network = write_network(tmp_path, names, ["-s `x`"], [(name, "-s `x`") for name in names])
    code = "print(os.environ['ALLSUM_NETWORK'])"
    told = json_lines(allsum("run", "--emulate", network, *python(code), cwd=tmp_path))
    assert [network["ranks"] for network in told] == [names, names]
    assert os.listdir(tmp_path) == ["network.json"]


def test_congestion_control_is_chosen_for_both_kinds_of_address():
    code = """
        if rank == 0:
            ends = [connect("198.19.0.2"), connect("198.18.0.2", address("link0"))]
        else:
            ends = [server.accept()[0], server.accept()[0]]
        for end in ends:
            name = end.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16)
            print(json.dumps(name.rstrip(bytes(1)).decode()))
    """
    assert emulate("line:2", code, "--congestion", "reno") == ["reno"] * 4
    result = allsum("run", "--emulate", "line:2", "--congestion", "nonesuch", "--", "true")
    assert result.returncode == 2
    assert "reno" in result.stderr


@pytest.mark.parametrize("network", ["line:2", "line:2,latency=1ms"])
def test_a_rank_can_silence_mend_and_pull_its_cable(network):
    code = """
        if rank == 0:
            from allsum.lab import faults

            end = connect("198.19.0.2")
            faults.drop_everything(0)
            end.sendall(b"?")
            silent = not select.select([end], [], [], 0.5)[0]
            carrier = psutil.net_if_stats()["link0"].isup
            faults.drop_everything(0, dropping=False)
            print(json.dumps([silent, carrier, end.recv(1).decode()]))
            faults.pull_cable(0)
        else:
            end = server.accept()[0]
            end.sendall(end.recv(1).replace(b"?", b"!"))
            while psutil.net_if_stats()["link0"].isup:
                time.sleep(0.01)
            print(json.dumps("carrier lost"))
    """
    assert sorted(emulate(network, code), key=str) == [[True, True, "!"], "carrier lost"]


@needs_torch
def test_a_plain_gloo_script_runs():
    code = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        x = torch.arange(3) + 10 * rank
        dist.all_reduce(x)
        print(x.tolist())
        dist.destroy_process_group()
    """
    assert json_lines(allsum("run", "--emulate", "line:2", *python(code))) == [[10, 12, 14]] * 2


def test_it_needs_no_root():
    """As root, drop to nobody, with the first interpreter of this version that nobody can run."""
    if os.geteuid() != 0 or not shutil.which("setpriv"):
        pytest.skip("needs root and setpriv; without root the other tests show the same")
    nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "env"]
    libraries = [path for path in sys.path if path and not path.startswith(sys.base_prefix + "/")]
    options = {"env": os.environ | {"PYTHONPATH": os.pathsep.join(libraries)}, "cwd": "/"}
    options |= {"capture_output": True, "text": True, "timeout": 60}
    probe = "import pyroute2, allsum.cli; from allsum.lab import linux; linux.isolate()"
    options["env"]["OPENBLAS_NUM_THREADS"] = "1"
    for interpreter in (sys.executable, "/usr/bin/python{}.{}".format(*sys.version_info)):
        if subprocess.run([*nobody, interpreter, "-c", probe], **options).returncode == 0:
            break
    else:
        pytest.skip("nobody may not run this Python or make a user namespace")
    del options["env"]["OPENBLAS_NUM_THREADS"]
    code = SOCKETS + textwrap.dedent("""
        if rank == 0:
            from allsum.lab import faults
            push("198.19.0.2", 1000)
            faults.pull_cable(0)
            print(json.dumps(open("/proc/self/uid_map").read().split()))
        else:
            drain()
    """)
    launch = [interpreter, "-m", "allsum", "run", "--emulate", "star:2,latency=1ms"]
    launch += ["--congestion", "reno"]
    result = subprocess.run([*nobody, *launch, "--", interpreter, *python(code)[2:]], **options)
    assert json_lines(result) == [["0", "65534", "1"]]
