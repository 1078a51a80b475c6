import os
import signal

import psutil
import pytest
from lab.support import allsum, assert_all_end, json_lines, python, started

from allsum.cli import main

# Each rank leaves a child in a session of its own, the hardest kind to find again.
WITH_DAEMON = """
    import subprocess
    subprocess.Popen(["sleep", "300"], start_new_session=True)
    print("ready")
    time.sleep(300)
"""


def test_ranks_get_their_variables_and_only_rank_0_reads_stdin():
    code = "print(json.dumps(dict(os.environ, STDIN=sys.stdin.read())))"
    ranks = json_lines(allsum("run", "-n", 3, *python(code), input="hello"))
    ranks.sort(key=lambda variables: variables["RANK"])
    assert [(r["RANK"], r["LOCAL_RANK"], r["STDIN"]) for r in ranks] == [
        ("0", "0", "hello"),
        ("1", "1", ""),
        ("2", "2", ""),
    ]
    shared = {(r["WORLD_SIZE"], r["LOCAL_WORLD_SIZE"], r["MASTER_ADDR"]) for r in ranks}
    assert shared == {("3", "3", "127.0.0.1")}
    assert len({(r["MASTER_PORT"], r["ALLSUM_TOKEN"]) for r in ranks}) == 1


def test_lines_of_different_ranks_do_not_mix():
    code = """
        for i in range(500):
            print(rank, "a", i, "b", rank)
        print("no newline", end="", file=sys.stderr)
    """
    result = allsum("run", "-n", 3, *python(code))
    expected = [f"{rank} a {i} b {rank}" for rank in range(3) for i in range(500)]
    assert sorted(result.stdout.splitlines()) == sorted(expected)
    assert result.stderr == "no newline" * 3


def test_first_failure_is_named_and_the_rest_are_heard_then_ended():
    code = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if rank == 2:
            sys.exit(7)
        time.sleep(1 if rank == 0 else 300)
        sys.exit("my own error")
    """
    result = allsum("run", "-n", 3, *python(code))
    assert result.returncode == 1
    assert result.stderr.count("my own error") == 1
    assert "rank 2 exited with status 7" in result.stderr


def test_keep_going_lets_survivors_outlive_the_grace_period():
    code = """
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(3.5)
        print("survived")
    """
    result = allsum("run", "-n", 2, "--keep-going", *python(code))
    assert (result.returncode, result.stdout) == (1, "survived\n")
    assert "rank 1 was killed by signal 9" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_are_forwarded(number):
    code = f"""
        signal.signal({int(number)}, lambda *_: sys.exit(print("got it")))
        print("ready")
        time.sleep(300)
    """
    with started("run", "-n", 2, *python(code)) as launcher:
        assert [launcher.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        launcher.send_signal(number)
        assert launcher.communicate(timeout=30) == ("got it\n" * 2, "")
        assert launcher.returncode == 128 + number


@pytest.mark.parametrize("where", [("-n", 2), ("--emulate", "star:2")])
def test_nothing_outlives_a_killed_launcher(where, request):
    if "--emulate" in where:
        request.getfixturevalue("namespaces")
    interfaces = set(psutil.net_if_addrs())
    with started("run", *where, *python(WITH_DAEMON)) as launcher:
        assert [launcher.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        family = psutil.Process(launcher.pid).children(recursive=True)
        assert len(family) == 5
        assert set(psutil.net_if_addrs()) == interfaces
        os.killpg(launcher.pid, signal.SIGKILL)
        assert_all_end(family)


def test_a_killed_supervisor_ends_the_job():
    with started("run", "-n", 2, "--", "sh", "-c", "sleep 300 & echo ready; wait") as launcher:
        assert [launcher.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        (supervisor,) = psutil.Process(launcher.pid).children()
        family = supervisor.children(recursive=True)
        supervisor.kill()
        assert launcher.wait(30) == 1
        assert_all_end(family)


def test_a_closed_reader_ends_ranks_that_keep_writing():
    with started("run", "-n", 2, "--", "yes") as launcher:
        assert launcher.stdout.readline() == "y\n"
        launcher.stdout.close()
        assert launcher.wait(30) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-n 2", "no command"),
        ("-- true", "-n N or --emulate"),
        ("-n 0 -- true", "not 0"),
        ("-n 1000000 -- true", "1024"),
        ("-n 2 -- no-such-program", "no-such-program"),
        ("-n 2 --congestion cubic -- true", "--emulate"),
        ("-n 5 --emulate ring:4 -- true", "multiple"),
        ("--emulate ring:300 -- true", "at most 256"),
        ("--emulate ring:4@1kbit/s -- true", "links[0]"),
        ("--emulate ring:4 --mtu 10 -- true", "MTU"),
        ("--emulate missing.json -- true", "missing.json"),
    ],
)
def test_bad_input_names_its_cause(arguments, cause, capfd):
    assert main(["run", *arguments.split()]) == 2
    assert cause in capfd.readouterr().err
