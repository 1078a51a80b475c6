"""A second opinion on MSCCL XML that shares no code with allsum: numbers, in a random order."""

from collections import Counter, defaultdict, deque
from xml.etree.ElementTree import fromstring

import numpy as np

from allsum.network import Link, Network

NVLINK = 25e9


def dgx1(order=range(8)):
    """Two fully joined quads, and a link across from each GPU. One ring of links is doubled."""
    double = [0, 3, 2, 1, 5, 6, 7, 4]
    single = [0, 1, 3, 7, 5, 4, 6, 2]
    links = [
        Link(order[a], order[b], width * NVLINK)
        for ring, width in ((double, 2), (single, 1))
        for a, b in zip(ring, ring[1:] + ring[:1], strict=True)
    ]
    return Network(tuple(f"gpu{index}" for index in range(8)), tuple(links))


def rate_of(xml, network):
    """The rate that direct links allow, from the chunks that the file sends over each."""
    algo, sent = fromstring(xml), Counter()
    for gpu in algo:
        for block in gpu:
            for step in block:
                if step.get("type").endswith("s"):
                    sent[int(gpu.get("id")), int(block.get("send"))] += int(step.get("cnt"))
    speeds = {pair: sum(link.bandwidth for link in network.arcs[pair]) for pair in sent}
    return int(algo.get("nchunksperloop")) / max(sent[pair] / speeds[pair] for pair in sent)


def computes_its_collective(xml, in_place, seed):
    algo, random = fromstring(xml), np.random.default_rng(seed)
    ranks, chunks, kind = len(algo), int(algo.get("nchunksperloop")), algo.get("coll")
    data = random.integers(1, 2**40, (ranks, chunks))
    buffers, expected = [], []
    for rank, gpu in enumerate(algo):
        mine = slice(rank * chunks // ranks, (rank + 1) * chunks // ranks)
        first, second = data[rank].copy(), random.integers(1, 2**40, chunks)
        second = first if in_place else second
        buffers.append(
            {
                "i": first[mine] if kind == "allgather" else first,
                "o": second if kind.startswith("all") else second[mine],
                "s": random.integers(1, 2**40, int(gpu.get("s_chunks"))),
            }
        )
        gathered = data[np.arange(chunks) * ranks // chunks, np.arange(chunks)]
        summed = data.sum(axis=0)
        expected.append({"allgather": gathered, "allreduce": summed}.get(kind, summed[mine]))
    finished = _run(algo, buffers, random)
    return finished and all(
        np.array_equal(held["o"], due) for held, due in zip(buffers, expected, strict=True)
    )


def _run(algo, buffers, random):
    queues, done = defaultdict(deque), Counter()

    def block_steps(rank, block):
        inbox = queues[int(block.get("recv")), rank, block.get("chan")]
        outbox = queues[rank, int(block.get("send")), block.get("chan")]
        for step in block:
            kind = step.get("type")
            while step.get("depid") != "-1" and done[rank, step.get("depid")] <= int(
                step.get("deps")
            ):
                yield False
            source, target = (buffers[rank][step.get(f"{side}buf")] for side in ("src", "dst"))
            for chunk in range(0 if kind == "nop" else int(step.get("cnt"))):
                receives, sends = kind[0] == "r" and kind != "re", kind[-1] == "s"
                while (receives and not inbox) or (sends and len(outbox) == 2):
                    yield False
                at, to = int(step.get("srcoff")) + chunk, int(step.get("dstoff")) + chunk
                value = inbox.popleft() if receives else 0
                value += 0 if kind in ("r", "rcs") else source[at]
                if kind not in ("s", "rrs"):
                    target[to] = value + (target[to] if kind == "re" else 0)
                if sends:
                    outbox.append(value)
                yield True
            done[rank, block.get("id")] += 1
            yield True

    running = [block_steps(rank, block) for rank, gpu in enumerate(algo) for block in gpu]
    while running:
        random.shuffle(running)
        moves = [next(block, None) for block in running]
        running = [block for block, move in zip(running, moves, strict=True) if move is not None]
        if running and not any(moves):
            return False
    return True
