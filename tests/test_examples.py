import re
import sys
from pathlib import Path

from lab.support import allsum

ROOT = Path(__file__).parent.parent


def error_of(output):
    return float(re.search(r"largest error in a weight: (\S+)", output)[1])


def test_least_squares():
    result = allsum("run", "-n", 3, "--", sys.executable, ROOT / "examples/least_squares.py")
    assert result.returncode == 0, result.stderr
    assert "6000 rows" in result.stdout
    assert error_of(result.stdout) < 0.01


def test_a_loop_survives_a_killed_rank():
    script = ROOT / "examples/survive.py"
    result = allsum("run", "-n", 4, "--keep-going", "--", sys.executable, script)
    assert re.search(r"lost rank 0; 3 go on from step (19|20)", result.stdout), result.stderr
    assert error_of(result.stdout) < 0.001
