"""Latency, loss, IP versions, forwarding and the broadcast ring."""

import pytest
from lab.support import allsum, emulate, needs_namespaces

# Every rank sends COUNT numbered datagrams and lists what it hears from each other rank.
DATAGRAMS = """
import pathlib, struct
size, own = int(os.environ["WORLD_SIZE"]), address(next(iter(sent())))
udp = socket.socket(type=socket.SOCK_DGRAM)
udp.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 22)
udp.bind(("", 5001))
group, port = socket.inet_aton("224.0.0.200"), socket.inet_aton(own)
udp.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, group + port)
udp.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, port)
udp.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_LOOP, 0)
heard = {}

def listen(seconds):
    while select.select([udp], [], [], seconds)[0]:
        sender, number = struct.unpack_from("ii", udp.recv(2000))
        heard.setdefault(sender, []).append(number)

def meet(name):
    pathlib.Path(FOLDER, f"{name}{rank}").touch()
    while len(list(pathlib.Path(FOLDER).glob(f"{name}*"))) < size:
        listen(0.01)

meet("ready")
for number in range(COUNT):
    udp.sendto(struct.pack("ii", rank, number) + bytes(92), ("224.0.0.200", 5001))
    listen(0)
meet("done")
listen(0.5)
print(json.dumps([rank, heard, sum(sent().values())]))
"""


# IGMP's reports would take their chances too, at random moments. A link-local group needs none.
NO_REPORTS = "open('/proc/sys/net/ipv4/igmp_link_local_mcast_reports', 'w').write('0')"


def multicast(folder, network, count, *options, first=""):
    """Return what each rank heard from each other, and the bytes that left each."""
    folder.mkdir(exist_ok=True)
    code = f"{first}\nFOLDER, COUNT = {str(folder)!r}, {count}{DATAGRAMS}"
    _, heard, sent = zip(*sorted(emulate(network, code, *options)), strict=True)
    return [{int(sender): got for sender, got in each.items()} for each in heard], sent


@needs_namespaces
def test_latencies_add_up_along_a_path_and_bytes_cross_intact():
    code = """
        import random
        data = random.Random(1).randbytes(3_000_000)
        if rank == 0:
            end, trips = connect("198.19.0.2"), []
            for _ in range(8):
                start = time.monotonic()
                end.sendall(b"?"), end.recv(1)
                trips.append(time.monotonic() - start)
            end.sendall(data)
            end.recv(1)
            print(min(trips))
        else:
            end = server.accept()[0]
            for _ in range(8):
                end.sendall(end.recv(1))
            assert end.makefile("rb").read(len(data)) == data
    """
    network = "sites:2x1@1Gbit/s,latency=5ms,uplink=500Mbit/s,uplink-latency=20ms"
    (trip,) = emulate(network, code, "--mtu", 1500)
    assert 0.058 < trip < 0.12


@needs_namespaces
def test_frames_are_lost_duplicated_and_reordered_as_the_seed_says(tmp_path):
    def run(name, seed):
        chances = ["--loss", "10%", "--duplicate", "20%", "--reorder", "5%", "--seed", seed]
        return multicast(tmp_path / name, "line:2", 2000, *chances, first=NO_REPORTS)[0][0][1]

    numbers = run("first", 1)
    assert 1740 < len(set(numbers)) < 1860
    assert 290 < len(numbers) - len(set(numbers)) < 430
    assert numbers != sorted(numbers)
    assert sorted(run("again", 1)) == sorted(numbers) != sorted(run("other", 2))


@needs_namespaces
@pytest.mark.parametrize(("count", "distance"), [(6, 2), (4, 2)])
def test_a_broadcast_is_sent_once_and_heard_once_within_its_distance(tmp_path, count, distance):
    heard, sent = multicast(tmp_path, f"broadcast-ring:{count},distance={distance}", 100)
    for rank in range(count):
        near = {(rank + step) % count for step in range(-distance, distance + 1)} - {rank}
        assert {sender: sorted(got) for sender, got in heard[rank].items()} == {
            sender: list(range(100)) for sender in near
        }
        assert 100 * 142 <= sent[rank] < 105 * 142


@needs_namespaces
def test_each_receiver_of_a_broadcast_loses_its_own_frames(tmp_path):
    heard, _ = multicast(tmp_path, "broadcast-ring:4", 1000, "--loss", "20%")
    left, right = set(heard[3][0]), set(heard[1][0])
    assert 740 < len(left) < 860
    assert 570 < len(left & right) < 710


@needs_namespaces
def test_a_rank_can_make_itself_deaf_to_multicast(tmp_path):
    first = "from allsum.lab import faults; faults.drop_multicast(rank, dropping=rank == 1)"
    heard, _ = multicast(tmp_path, "broadcast-ring:3", 5, first=first)
    assert [sorted(senders) for senders in heard] == [[1, 2], [], [0, 1]]


@needs_namespaces
def test_tcp_can_be_spared():
    code = """
        push("198.19.0.2", 1_000_000) if rank == 0 else drain()
        print(sum(sent().values()))
    """
    assert max(emulate("line:2@100Mbit/s", code, "--loss", "99%", "--spare-tcp")) > 1_000_000


@needs_namespaces
def test_one_transmitter_limits_all_that_a_node_sends():
    code = """
        if rank == 0:
            from concurrent.futures import ThreadPoolExecutor
            start = time.monotonic()
            list(ThreadPoolExecutor().map(push, ["198.19.0.2", "198.19.0.3"], [300_000] * 2))
            print(time.monotonic() - start)
        elif rank < 3:
            drain()
    """
    (seconds,) = emulate("broadcast-ring:4@2MB/s,latency=1ms", code)
    assert seconds > 0.28


REACH = """
import errno
server.close()
server = socket.create_server(("", 5002), family=socket.AF_INET6, dualstack_ipv6=True)

def reaches(host):
    while True:
        try:
            socket.create_connection((host, 5002), 30).close()
            return True
        except ConnectionRefusedError:
            time.sleep(0.01)
        except OSError as error:
            assert error.errno in (errno.ENETUNREACH, errno.EADDRNOTAVAIL)
            return False

if rank == 0:
    found = [reaches(host) for host in HOSTS]
    forwards = open("/proc/sys/net/ipv4/ip_forward").read() == "1\\n"
    print(json.dumps([os.environ["MASTER_ADDR"], found, forwards]))
    open(DONE, "w").close()
while not os.path.exists(DONE):
    time.sleep(0.02)
"""


@needs_namespaces
@pytest.mark.parametrize(
    ("ip", "forward", "expected"),
    [
        ("dual", "routed", "110 110"),
        ("dual", "all", "111 111"),
        ("dual", "none", "110 110"),
        ("6", "routed", "000 110"),
    ],
)
def test_which_addresses_are_in_reach(tmp_path, ip, forward, expected):
    """The neighbour's port, the far machine's routed address and its port, in each version."""
    hosts = ["198.18.0.2", "198.19.0.3", "198.18.0.6"]
    hosts += [f"2001:2::{host}" for host in hosts]
    code = f"HOSTS, DONE = {hosts}, {str(tmp_path / 'done')!r}{REACH}"
    options = ["--ip", ip, "--forward", forward, "--congestion", "reno"]
    ((master, found, forwards),) = emulate("line:3", code, *options)
    assert found == [digit == "1" for digit in expected.replace(" ", "")]
    assert master == ("2001:2::c613:1" if ip == "6" else "198.19.0.1")
    assert forwards == (forward != "none")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-n 2 --loss 1%", "--loss needs --emulate"),
        ("--emulate line:2 --loss 0.5", "with its sign"),
        ("--emulate line:2 --reorder 100%", "under 100%"),
        ("--emulate line:2,latency=2s", "longest is 1 s"),
        ("--emulate line:2 --ip 6 --mtu 1000", "from 1280"),
        ("--emulate broadcast-ring:6,distance=4", "from 1 to 3"),
        ("--emulate broadcast-ring:1000000", "at most 256"),
    ],
)
def test_bad_conditions_are_refused(options, cause):
    result = allsum("run", *options.split(), "--", "true")
    assert result.returncode == 2
    assert cause in result.stderr
