"""The harness fails a test whose rank dies, unless the rank killed itself on purpose."""

import atexit
import os
import signal
import threading
import time

import pytest
from runtime.ranks import Died, Processes, die


def killed_from_outside():
    os.system(f"kill -KILL {os.getpid()}")


def killed_after_returning():
    threading.Timer(0.1, killed_from_outside).start()


def terminated():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(10)


@pytest.mark.parametrize(
    "task", [(killed_from_outside,), (killed_after_returning,), (terminated,), (os._exit, 0)]
)
def test_an_unexpected_death_fails_the_test(task):
    with pytest.raises(AssertionError, match="process 0 died unexpectedly"), Processes() as job:
        job.start(*task)
        job.results()


def test_so_does_that_of_a_rank_whose_result_nobody_reads():
    with pytest.raises(AssertionError, match="process 0 died unexpectedly"), Processes() as job:
        job.start(terminated).join(30)


def test_a_rank_may_kill_itself():
    with Processes() as job:
        job.start(die)
        assert isinstance(job.results()[0], Died)


def touch_at_exit(path):
    atexit.register(path.touch)


def test_a_rank_can_exit_as_a_script_does(tmp_path):
    with Processes() as job:
        job.start(touch_at_exit, tmp_path / "done", finalize=True)
        job.results()
    assert (tmp_path / "done").exists()
