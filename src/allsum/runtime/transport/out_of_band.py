"""How ranks talk while their connections are being made: in rounds, through rank 0."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

Decide = Callable[[list[Any]], list[Any]]


class OutOfBand:
    """Every rank takes part in every round. Items and answers are anything that JSON holds."""

    rank: int
    size: int

    async def gather_scatter(self, item: Any, decide: Decide, *, last: bool = False) -> Any:
        """Rank 0 calls `decide` with everyone's item, for an answer to each. Return our own.

        After the `last` round nobody is watched any more.
        """
        raise NotImplementedError

    def spawn(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        """Start a task whose failure is everyone's."""

        def watch(task: "asyncio.Task[Any]") -> None:
            if not task.cancelled() and (error := task.exception()):
                self.fail(error)

        task = asyncio.create_task(work)
        task.add_done_callback(watch)
        return task

    def fail(self, error: BaseException) -> None:
        """End start-up on every rank, for an error outside the main task."""
        raise NotImplementedError

    def own_address(self) -> str | None:
        """Return this machine's address as the others have seen it, unless that was loopback."""
        raise NotImplementedError

    def round_trip_s(self) -> float:
        """Return about how long an answer from rank 0 takes at the least."""
        raise NotImplementedError

    async def gather(self, item: Any, *, last: bool = False) -> list[Any]:
        """Return every rank's item."""
        items: list[Any] = await self.gather_scatter(item, lambda all: [all] * self.size, last=last)
        return items

    async def deliver(self, letters: Iterable[tuple[int, Any]]) -> list[Any]:
        """Send (addressee, item) pairs, and return the (sender, item) pairs that are for us."""

        def sort(bags: list[Any]) -> list[Any]:
            boxes: list[list[Any]] = [[] for _ in bags]
            for sender, bag in enumerate(bags):
                for addressee, item in bag:
                    boxes[addressee].append((sender, item))
            return boxes

        received: list[Any] = await self.gather_scatter(list(letters), sort)
        return received
