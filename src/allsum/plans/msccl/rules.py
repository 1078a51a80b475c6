"""What a program must obey before it can run at all, and the limits of each runtime."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from allsum.plans.msccl.algo import KINDS, SPELLINGS, Algo, Gpu, Step, ThreadBlock, locate

MAX_COUNT = 71
MAX_CHANNELS = 32
PEERS_PER_CHANNEL = 32
MAX_OFFSET = 2**15 - 1
MAX_ELEMENTS = 4096  # Of the XML, in the part that one rank loads.


@dataclass(frozen=True, slots=True)
class Limits:
    """Steps in a block, and blocks on a GPU."""

    steps: int
    blocks: int


# The releases that load MSCCL XML. RCCL's builds leave it out from 2.28, and ROCm 7.13 removed it.
VERSIONS = {
    "microsoft": "microsoft/msccl 0.7 to 0.7.4",
    "azure": "Azure/msccl-executor-nccl on NCCL 2.17 to 2.23",
    "rccl": "RCCL 2.15.5 to 2.27.7 (ROCm 5.5 to 7.2) if built with MSCCL, and no later one",
}
# Each holds for all of those releases.
RUNTIMES = {"microsoft": Limits(256, 216), "azure": Limits(64, 1024), "rccl": Limits(64, 64)}
PORTABLE = Limits(64, 64)


def spelling_for(collective: str, runtime: str) -> str:
    """Return the runtime's word for the collective."""
    return SPELLINGS[collective][runtime != "microsoft"]


def excesses(program: Algo, limits: Limits) -> Iterator[str]:
    """Yield each limit that the program passes."""
    elements = max(sum(1 + len(block.steps) for block in gpu.blocks) for gpu in program.gpus)
    for used, limit, what in (
        (program.most_steps, limits.steps, "steps in a block"),
        (program.most_blocks, limits.blocks, "blocks on a GPU"),
        (program.channels, MAX_CHANNELS, "channels"),
        (elements + len(program.gpus) + 1, MAX_ELEMENTS, "XML elements for one rank"),
        (max(max(gpu.sizes.values()) for gpu in program.gpus), MAX_OFFSET, "chunks in a buffer"),
    ):
        if used > limit:
            yield f"{used:,} {what}, where the limit is {limit:,}"


def obstacles(program: Algo, runtime: str) -> Iterator[str]:
    """Yield the reasons why one runtime would not run the program."""
    yield from excesses(program, RUNTIMES[runtime])
    if program.spelling != (word := spelling_for(program.collective, runtime)):
        yield f'it needs coll="{word}"'
    steps = (step for gpu in program.gpus for block in gpu.blocks for step in block.steps)
    if any(step.after and step.after[0] > 127 for step in steps):
        yield "it cannot wait for a block above 127"
    if runtime == "microsoft":
        if program.max_bytes == 0:
            yield 'maxBytes="0" matches no size there'
    elif None in (program.out_of_place, program.min_bytes, program.max_bytes):
        yield "it needs outofplace, minBytes and maxBytes"


def faults(program: Algo) -> Iterator[str]:
    """Yield what is wrong for every runtime. A program with no fault is safe to interpret."""
    count = len(program.gpus)
    if program.chunks < 1 or (program.collective != "all-reduce" and program.chunks % count):
        yield f"nchunksperloop is {program.chunks}, which does not suit {count} GPUs"
    if program.out_of_place is False and not program.in_place:
        yield "inplace and outofplace are both 0, so no call matches"
    least, most = program.min_bytes or 0, program.max_bytes or 0
    if min(least, most) < 0 or 0 < most < least:
        yield f"no size lies between minBytes {least} and maxBytes {most}"
    for rank, gpu in enumerate(program.gpus):
        yield from (f"gpu {rank}: {fault}" for fault in _gpu_faults(program, gpu))
        for index, block in enumerate(gpu.blocks):
            if any(peer == rank or not -1 <= peer < count for peer in (block.send, block.recv)):
                yield f"{locate(rank, index)}: send and recv must each be another GPU, or -1"
            if not 0 <= block.channel < program.channels:
                yield f"{locate(rank, index)}: there is no channel {block.channel}"
            for number, step in enumerate(block.steps):
                if fault := _step_fault(gpu, block, step) or _wait_fault(gpu, block, number):
                    yield f"{locate(rank, index, number)}: {fault}"
    yield from _unmatched(program)


def _gpu_faults(program: Algo, gpu: Gpu) -> Iterator[str]:
    for buffer in "io":
        if gpu.sizes[buffer] not in (0, due := program.buffer_chunks(buffer)):
            yield f"{buffer}_chunks is {gpu.sizes[buffer]}, not {due} or 0"
    if gpu.sizes["s"] < 0:
        yield "s_chunks is negative"
    for way in ("send", "recv"):
        ends = Counter((getattr(block, way), block.channel) for block in gpu.blocks)
        for (peer, channel), blocks in ends.items():
            if peer >= 0 and blocks > 1:
                yield f"{blocks} blocks have {way} {peer} on channel {channel}; only one may"
        for channel, peers in Counter(channel for peer, channel in ends if peer >= 0).items():
            if peers > PEERS_PER_CHANNEL:
                yield f"{peers} blocks {way} on channel {channel}; {PEERS_PER_CHANNEL} may"


def _step_fault(gpu: Gpu, block: ThreadBlock, step: Step) -> str | None:
    kind = KINDS[step.kind]
    if step.kind != "nop" and not 1 <= step.count <= MAX_COUNT:
        return f"cnt is {step.count}, not from 1 to {MAX_COUNT}"
    if (kind.sends and block.send < 0) or (kind.receives and block.recv < 0):
        return f"the block has no peer for a step of type {step.kind}"
    for used, (buffer, offset) in ((kind.reads, step.source), (kind.writes, step.target)):
        if used and not 0 <= offset <= gpu.sizes[buffer] - step.count:
            last = offset + step.count - 1
            return f"chunks {offset} to {last} are not all in the {gpu.sizes[buffer]} of {buffer!r}"
    return None


def _wait_fault(gpu: Gpu, block: ThreadBlock, number: int) -> str | None:
    step = block.steps[number]
    if step.after is None:
        # The runtimes fold each nop into the next step, and count steps by their dependencies.
        if step.kind == "nop" or (number and block.steps[number - 1].kind == "nop"):
            return "a nop, and the step after it, must each have a dependency"
        return None
    index, awaited = step.after
    if index >= len(gpu.blocks) or not 0 <= awaited < len(gpu.blocks[index].steps):
        return f"it waits for step {awaited} of tb {index}, which does not exist"
    other = gpu.blocks[index].steps[awaited]
    if not other.signals or other.kind == "nop":
        return f'it waits for step {awaited} of tb {index}, which is a nop or lacks hasdep="1"'
    return None


def _unmatched(program: Algo) -> Iterator[str]:
    """Both ends of a connection must list the same counts in the same order."""
    sent: dict[tuple[int, int, int], list[int]] = {}
    received: dict[tuple[int, int, int], list[int]] = {}
    for rank, gpu in enumerate(program.gpus):
        for block in gpu.blocks:
            for step in block.steps:
                if KINDS[step.kind].sends:
                    sent.setdefault((rank, block.send, block.channel), []).append(step.count)
                if KINDS[step.kind].receives:
                    received.setdefault((block.recv, rank, block.channel), []).append(step.count)
    for connection in sorted(sent.keys() | received.keys()):
        out, back = sent.get(connection, []), received.get(connection, [])
        if out != back:
            sender, receiver, channel = connection
            yield (
                f"on channel {channel}, gpu {sender} sends steps of {out} chunks, "
                f"but gpu {receiver} receives {back}"
            )
