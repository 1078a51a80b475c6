"""Runs a program on symbols, a chunk at a time, as the runtimes do with a large buffer."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from allsum.plans.msccl.algo import KINDS, Address, Algo, Step, ThreadBlock, locate
from allsum.plans.msccl.races import History

# The least that a connection holds under any protocol.
QUEUE_CHUNKS = 2

# A chunk's index in the whole buffer, with a bit for each rank whose input is in the sum. What no
# further addition can put right is a string that says why.
Value = tuple[int, int] | str
Cell = tuple[int, str, int]

_UNSET = "data that nothing wrote"


@dataclass(slots=True)
class _Queue:
    chunks: deque[tuple[Value, int]] = field(default_factory=deque)  # With the sending event.
    ends: list["_Thread"] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class _Thread:
    """A running block. `done` holds the last event of each finished step."""

    number: int
    rank: int
    index: int
    block: ThreadBlock
    inbox: _Queue
    outbox: _Queue
    done: list[int] = field(default_factory=list)
    chunk: int = 0
    event: int = 0
    waiters: list["_Thread"] = field(default_factory=list)


def interpret(program: Algo, in_place: bool) -> Iterator[str]:
    """Yield a deadlock, or else a race and the wrong results. The program must have no fault."""
    run = _Run(program, in_place)
    if stuck := run.until_blocked():
        yield f"deadlock: {'; '.join(stuck[:3])}" + (
            f"; and {len(stuck) - 3} more blocks wait" if len(stuck) > 3 else ""
        )
        return
    if race := run.history.first_race():
        first, second = map(run.place_of, race)
        yield f"race: nothing orders {first} and {second}, and one writes a chunk of the other's"
    yield from run.wrong_results()


class _Run:
    def __init__(self, program: Algo, in_place: bool) -> None:
        self._program, self.history = program, History()
        self._part = program.chunks // len(program.gpus)
        # In place, the smaller of input and output is this rank's part of the larger.
        self._inner = ("i" if program.collective == "all-gather" else "o") if in_place else None
        self._shift = 0 if program.collective == "all-reduce" else self._part
        self._memory: dict[Cell, Value] = {}
        self._threads: dict[tuple[int, int], _Thread] = {}
        queues: dict[tuple[int, int, int], _Queue] = {}
        for rank, gpu in enumerate(program.gpus):
            first = rank * self._part if program.collective == "all-gather" else 0
            for offset in range(program.buffer_chunks("i")):
                self._memory[self._cell(rank, ("i", offset))] = (first + offset, 1 << rank)
            for index, block in enumerate(gpu.blocks):
                inbox = queues.setdefault((block.recv, rank, block.channel), _Queue())
                outbox = queues.setdefault((rank, block.send, block.channel), _Queue())
                thread = _Thread(len(self._threads), rank, index, block, inbox, outbox)
                self._threads[rank, index] = thread
                inbox.ends.append(thread)
                outbox.ends.append(thread)
        self._ready = deque(self._threads.values())

    def until_blocked(self) -> list[str]:
        """Run until nothing can move. Return what each unfinished block waits for."""
        while self._ready:
            thread = self._ready.popleft()
            while len(thread.done) < len(thread.block.steps) and not self._obstacle(thread):
                self._advance(thread, thread.block.steps[len(thread.done)])
        return [
            f"{locate(t.rank, t.index, len(t.done))} waits for {self._obstacle(t)}"
            for t in self._threads.values()
            if len(t.done) < len(t.block.steps)
        ]

    def wrong_results(self) -> Iterator[str]:
        """Yield each output chunk that is wrong, and each input that should have been kept."""
        program, everyone = self._program, (1 << len(self._program.gpus)) - 1
        collective, outputs = program.collective, range(program.buffer_chunks("o"))
        for rank in range(len(program.gpus)):
            for offset in outputs:
                index = offset + rank * self._part * (collective == "reduce-scatter")
                due = index, (1 << index // self._part if collective == "all-gather" else everyone)
                found = self._memory.get(self._cell(rank, ("o", offset)), _UNSET)
                if found != due:
                    yield f"gpu {rank}: output chunk {offset} holds {_describe(found, due)}"
            first = rank * self._part * (collective == "all-gather")
            for offset in range(0 if self._inner else program.buffer_chunks("i")):
                if self._memory[rank, "i", offset] != (first + offset, 1 << rank):
                    yield f"gpu {rank}: input chunk {offset} is overwritten"

    def place_of(self, event: int) -> str:
        """Name the step that an event belongs to."""
        thread = list(self._threads.values())[self.history.blocks[event]]
        return locate(thread.rank, thread.index, sum(last < event for last in thread.done))

    def _obstacle(self, thread: _Thread) -> str | None:
        step = thread.block.steps[len(thread.done)]
        if step.after:
            other = self._threads[thread.rank, step.after[0]]
            if len(other.done) <= step.after[1]:
                if thread not in other.waiters:
                    other.waiters.append(thread)
                return f"step {step.after[1]} of tb {other.index}"
        kind = KINDS[step.kind]
        if kind.receives and not thread.inbox.chunks:
            return f"data from gpu {thread.block.recv}"
        if kind.sends and len(thread.outbox.chunks) == QUEUE_CHUNKS:
            return f"gpu {thread.block.send} to receive"
        return None

    def _advance(self, thread: _Thread, step: Step) -> None:
        kind, history = KINDS[step.kind], self.history
        value: Value | None = None
        sender = awaited = 0
        if kind.receives:
            value, sender = thread.inbox.chunks.popleft()
            self._ready.extend(end for end in thread.inbox.ends if end is not thread)
        if step.after:
            awaited = self._threads[thread.rank, step.after[0]].done[step.after[1]]
        thread.event = event = history.add(thread.number, thread.event, sender, awaited)
        source = self._cell(thread.rank, step.source, thread.chunk)
        target = self._cell(thread.rank, step.target, thread.chunk)
        if kind.reads:
            history.access(event, source, writes=False)
            value = _add(value, self._memory.get(source, _UNSET))
        if step.kind == "re":
            value = _add(value, self._memory.get(target, _UNSET))
        if value and kind.writes and not (step.kind == "cpy" and source == target):
            history.access(event, target, writes=True)
            self._memory[target] = value
        if value and kind.sends:
            thread.outbox.chunks.append((value, event))
            self._ready.extend(end for end in thread.outbox.ends if end is not thread)
        thread.chunk += 1
        if thread.chunk == step.count or step.kind == "nop":
            thread.chunk = 0
            thread.done.append(event)
            self._ready.extend(thread.waiters)
            thread.waiters.clear()

    def _cell(self, rank: int, address: Address, chunk: int = 0) -> Cell:
        buffer, offset = address
        if buffer == self._inner:
            return rank, "o" if buffer == "i" else "i", rank * self._shift + offset + chunk
        return rank, buffer, offset + chunk


def _add(first: Value | None, second: Value) -> Value:
    if first is None or isinstance(second, str):
        return second
    if isinstance(first, str):
        return first
    if first[0] != second[0]:
        return f"a sum of chunks {first[0]} and {second[0]}"
    if twice := first[1] & second[1]:
        return f"the input of gpu {twice.bit_length() - 1} twice"
    return first[0], first[1] | second[1]


def _describe(found: Value, due: tuple[int, int]) -> str:
    if isinstance(found, str):
        return found
    if found[0] != due[0]:
        return f"chunk {found[0]} of the buffer, not chunk {due[0]}"
    if missing := due[1] & ~found[1]:
        return f"nothing from gpu {missing.bit_length() - 1}"
    return f"input from gpu {(found[1] & ~due[1]).bit_length() - 1}, which does not belong there"
