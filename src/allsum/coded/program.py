"""Turns a schedule's proof into what one rank's coder runs (csrc/coded/coder.h)."""

from array import array
from collections import defaultdict

from allsum._core import coded as native
from allsum.coded.model import NO_PIECE, Schedule
from allsum.coded.proof import Deduction, deductions


def compile_program(schedule: Schedule, node: int) -> native.CoderProgram:
    """Return the program that takes the values of `node`'s files, and gives one of every file."""
    packets = [[piece for piece in row if piece != NO_PIECE] for row in schedule.terms.tolist()]
    slots = _fixed_slots(schedule, node)
    steps, last_use = _useful(packets, deductions(schedule), set(slots))
    given, wanted = 2 * len(schedule.held) * schedule.targets, 2 * schedule.medium.nodes
    free: list[int] = []
    freed_after: dict[int, list[int]] = defaultdict(list)
    decoded_by: dict[int, int] = {}
    scratch, words = 0, array("Q", [len(packets)])  # A list starts with its length.
    for number, terms in enumerate(packets):
        after = max(decoded_by.get(piece, 0) for piece in terms)
        words.extend([len(terms), *(slots[piece] for piece in terms), after, len(steps[number])])
        for step in steps[number]:
            if step.piece not in slots:
                if not free:
                    free.append(given + wanted + scratch)
                    scratch += 1
                slots[step.piece] = free.pop()
                freed_after[last_use[step.piece]].append(slots[step.piece])
            decoded_by[step.piece] = number + 1
            known = [slots[piece] for piece in step.terms if piece not in (step.piece, NO_PIECE)]
            words.extend([step.neighbour, slots[step.piece], len(known), *known])
        free += freed_after.pop(number, [])
    head = array("Q", [len(schedule.medium.neighbours()), given, wanted, scratch])
    return native.CoderProgram(bytes(head + words))


def _fixed_slots(schedule: Schedule, node: int) -> dict[int, int]:
    """Return where the pieces that `node` is given, or wants, lie in its arrays."""
    medium, targets = schedule.medium, schedule.targets
    given = len(schedule.held) * targets
    rows = {file * targets: given + medium.shift(file, node) for file in range(medium.nodes)}
    for place, file in enumerate(schedule.held):
        for target in range(targets):
            rows[file * targets + target] = place * targets + (target + node) % targets
    return {2 * value + half: 2 * row + half for value, row in rows.items() for half in (0, 1)}


def _useful(
    packets: list[list[int]], proof: list[Deduction], kept: set[int]
) -> tuple[list[list[Deduction]], dict[int, int]]:
    """Return each packet's deductions that are needed, and the last packet to use a piece."""
    last_use = {piece: number for number, terms in enumerate(packets) for piece in terms}
    steps: list[list[Deduction]] = [[] for _ in packets]
    for step in reversed(proof):
        if step.piece in kept or step.piece in last_use:
            steps[step.packet].append(step)
            for piece in step.terms:
                last_use[piece] = max(last_use.get(piece, 0), step.packet)
    return [each[::-1] for each in steps], last_use
