"""Assigns messages to channels and thread blocks.

Every block keeps the order of the one list of messages, and waits only for earlier ones. So the
earliest unfinished message can always move, and the program cannot deadlock.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from allsum.plans.msccl.algo import Step, StepId, ThreadBlock
from allsum.plans.msccl.messages import Message
from allsum.plans.msccl.rules import MAX_CHANNELS, PEERS_PER_CHANNEL, PORTABLE

Pair = tuple[int, int]

_MESSAGES_PER_BLOCK = PORTABLE.steps - 4  # The rest is room for waits and copies.


def layouts(messages: Sequence[Message], ranks: int) -> Iterator[list[list[ThreadBlock]]]:
    """Yield each rank's blocks, in layouts that use ever more blocks, and then share them.

    One block does not fill a fast link, so a pair gets connections by its load. Each takes a
    stretch of the pair's messages, which lets successive slices of a large buffer overlap.
    """
    by_pair: dict[Pair, list[int]] = {}
    for index, message in enumerate(messages):
        by_pair.setdefault((message.sender, message.receiver), []).append(index)
    pairs = sorted(by_pair, key=lambda pair: (pair[0] - pair[1]) % ranks)
    senders, receivers = np.array(pairs).T
    lengths = np.array([len(by_pair[pair]) for pair in pairs])
    chunks = np.array([sum(messages[index].count for index in by_pair[pair]) for pair in pairs])

    def widths(load: int) -> list[int]:
        wanted = np.minimum(np.minimum(lengths, MAX_CHANNELS), -(-chunks // load))
        return list(np.maximum(wanted, -(-lengths // _MESSAGES_PER_BLOCK)).tolist())

    def blocks(load: int, shared: bool) -> int:
        ends = [np.bincount(side, widths(load), ranks) for side in (senders, receivers)]
        return int((np.maximum(*ends) if shared else ends[0] + ends[1]).max())

    loads = range(1, int(chunks.max()) + 1)
    most = PORTABLE.blocks
    for budget, shared in ((most // 2, False), (most, False), (most, True), (0, True)):
        fitting = bisect.bisect_left(loads, True, key=lambda load: blocks(load, shared) <= budget)
        if fitting < len(loads) or not budget:
            chosen = widths(loads[min(fitting, len(loads) - 1)])
            channels = _channels(by_pair, dict(zip(pairs, chosen, strict=True)))
            yield _assemble(messages, channels, ranks, shared)


def _channels(by_pair: dict[Pair, list[int]], widths: dict[Pair, int]) -> dict[int, int]:
    """Return the channel of each message."""
    sending, receiving = Counter[Pair](), Counter[Pair]()
    channels = {}
    for (sender, receiver), width in widths.items():
        channel = 0
        for stretch in np.array_split(by_pair[sender, receiver], width):
            while PEERS_PER_CHANNEL in (sending[sender, channel], receiving[receiver, channel]):
                channel += 1
            sending[sender, channel] += 1
            receiving[receiver, channel] += 1
            channels.update(dict.fromkeys(stretch.tolist(), channel))
            channel += 1
    return channels


def _assemble(
    messages: Sequence[Message], channels: dict[int, int], ranks: int, shared: bool
) -> list[list[ThreadBlock]]:
    peers: dict[Pair, tuple[set[int], set[int]]] = {}
    for index, message in enumerate(messages):
        peers.setdefault((message.sender, channels[index]), (set(), set()))[0].add(message.receiver)
        peers.setdefault((message.receiver, channels[index]), (set(), set()))[1].add(message.sender)
    gpus: list[list[ThreadBlock]] = [[] for _ in range(ranks)]
    senders, receivers = {}, {}
    for (rank, channel), (targets, sources) in sorted(peers.items()):
        sends = sorted(targets, key=lambda peer: (rank - peer) % ranks)
        receives = sorted(sources, key=lambda peer: (peer - rank) % ranks)
        padding = [] if shared else [-1] * len(sends)
        for send, recv in itertools.zip_longest(sends, padding + receives, fillvalue=-1):
            senders[rank, send, channel] = receivers[recv, rank, channel] = len(gpus[rank])
            gpus[rank].append(ThreadBlock(send, recv, channel))
    arrivals: list[StepId] = []
    for index, m in enumerate(messages):
        connection = m.sender, m.receiver, channels[index]
        sending = Step("s", m.source, m.target, m.count)
        _append(gpus[m.sender], senders[connection], sending, [arrivals[i] for i in m.before_send])
        receive = Step("rrc" if m.addend else "r", m.addend or m.source, m.target, m.count)
        needs = [arrivals[i] for i in m.before_receive]
        arrivals.append(_append(gpus[m.receiver], receivers[connection], receive, needs))
    return gpus


def _append(blocks: list[ThreadBlock], index: int, step: Step, needs: list[StepId]) -> StepId:
    """Add a step that waits for the last one needed of each other block."""
    steps = blocks[index].steps
    waits = [need for need in dict(sorted(needs)).items() if need[0] != index]
    for block, number in waits:
        blocks[block].steps[number].signals = True
    if waits:
        step.after = waits.pop()
    steps += [Step("nop", ("i", -1), ("o", -1), 0, wait) for wait in waits]
    steps.append(step)
    return index, len(steps) - 1
