import re
import sys
from collections import Counter
from pathlib import Path

from lab.support import allsum

ROOT = Path(__file__).parents[2]


def test_the_example_counts_as_one_process_does():
    texts = [ROOT / "LICENSE", ROOT / "README.md"]
    script = ROOT / "examples/word_count.py"
    result = allsum("run", "-n", 4, "--", sys.executable, script, *texts)
    assert result.returncode == 0, result.stderr
    counts = Counter(re.findall(r"\w+", "\n".join(text.read_text() for text in texts).lower()))
    assert f"{counts.total()} words, {len(counts)} distinct" in result.stdout
    assert "transport: multicast" in result.stdout
    shown = re.findall(r"rank \d: (\w+) (\d+)", result.stdout)
    assert len(shown) == 12
    assert all(counts[word] == int(times) for word, times in shown)
