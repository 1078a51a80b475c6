"""Count words with a redundant map and a coded shuffle.

    allsum run -n 6 -- python examples/word_count.py README.md docs/*.md

The lines of the texts are dealt into as many files as there are ranks. Two ranks map each file,
and every word is added up on one rank, which its hash picks.
"""

import json
import re
import sys
import zlib
from collections import Counter
from pathlib import Path

import numpy as np

import allsum

if len(sys.argv) < 2:
    sys.exit(__doc__)
lines = [line for name in sys.argv[1:] for line in Path(name).read_bytes().splitlines()]

with allsum.init() as comm:

    def count(file: int) -> list[bytes]:
        """Return, for each rank, this file's counts of that rank's words."""
        text = b"\n".join(lines[file :: comm.size]).decode(errors="replace")
        shares: list[Counter[str]] = [Counter() for _ in range(comm.size)]
        for word in re.findall(r"\w+", text.lower()):
            # Not hash(), which differs between processes: both mappers must give the same bytes.
            shares[zlib.crc32(word.encode()) % comm.size][word] += 1
        return [json.dumps(share).encode() for share in shares]

    def add(shares: list[bytes]) -> Counter[str]:
        return sum((Counter(json.loads(share)) for share in shares), Counter())

    ring = allsum.coded.Ring(comm, load=min(2, comm.size), distance=1)
    counts = ring.map_reduce(count, add)

    words, distinct = comm.all_reduce(np.array([counts.total(), len(counts)]))
    for word, times in counts.most_common(3):
        print(f"rank {comm.rank}: {word} {times}")
    if comm.rank == 0:
        print(f"{words} words, {distinct} distinct")
        print(f"rank 0 broadcast {ring.traffic.broadcast_bytes} bytes; transport: {ring.transport}")
