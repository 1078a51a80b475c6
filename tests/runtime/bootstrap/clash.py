"""`clash.py MARK DIRECTORY HOW`: a rank of one of two jobs that are given the same address.

Rank 1 of job 2 comes to rank 0 of job 1 first. It must be refused, and job 1 must then start.
HOW is "arguments" or "variables": the way in which rank, size and address reach `init()`.
"""

import os
import sys
import time
from pathlib import Path

from job import RANKS, main

import allsum

HOST, PORT = "198.19.0.1", 4322


def take_part(mark, directory, how):
    rank = next(os.environ[name] for name in ("RANK", *RANKS) if name in os.environ)
    options = {"timeout": 40}
    if how == "arguments":
        options |= {"rank": int(rank), "size": 2, "address": (HOST, PORT)}
    else:
        os.environ |= {"RANK": rank, "WORLD_SIZE": "2", "MASTER_ADDR": HOST}
        os.environ["MASTER_PORT"] = str(PORT)
    refusal = Path(directory, "refusal")
    if (mark, rank) == ("2", "1"):
        try:
            allsum.init(**options).close()
            refusal.write_text("it joined")
        except allsum.Error as error:
            refusal.write_text(repr(error))
    elif mark == "1":
        while rank == "1" and not refusal.exists():
            time.sleep(0.01)
        main(mark, **options)


if __name__ == "__main__":
    take_part(*sys.argv[1:])
