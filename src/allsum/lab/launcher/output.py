"""Passes on the output of many processes in whole lines, so that ranks do not garble each other."""

import os
import select
import selectors
import time
from collections.abc import Mapping
from dataclasses import dataclass

# A prompt or progress bar has no newline, so an unfinished line waits only this long.
_PARTIAL_LINE_SECONDS = 0.5
_READ_BYTES = 65536


@dataclass(slots=True)
class _LineBuffer:
    target: int
    held: bytes = b""
    since: float = 0.0

    def accept(self, data: bytes) -> None:
        """Write the lines that `data` completes, and hold the rest."""
        if end := data.rfind(b"\n") + 1:
            self.held += data[:end]
            self.flush()
        if not self.held:
            self.since = time.monotonic()
        self.held += data[end:]

    def flush(self) -> None:
        data, self.held = memoryview(self.held), b""
        while data:
            try:
                data = data[os.write(self.target, data) :]
            except BlockingIOError:
                select.select([], [self.target], [])


def relay(targets: Mapping[int, int]) -> None:
    """Copy each pipe to its target until all have ended. Closes the pipes."""
    with selectors.DefaultSelector() as selector:
        for pipe, target in targets.items():
            selector.register(pipe, selectors.EVENT_READ, _LineBuffer(target))
        while keys := list(selector.get_map().values()):
            timeout = _PARTIAL_LINE_SECONDS if any(key.data.held for key in keys) else None
            ready = {key.fd for key, _ in selector.select(timeout)}
            now = time.monotonic()
            for key in keys:
                if not _advance(key.fd, key.data, key.fd in ready, now):
                    selector.unregister(key.fd)
                    os.close(key.fd)


def _advance(pipe: int, stream: _LineBuffer, readable: bool, now: float) -> bool:
    """Move one stream on. Return whether it is still open."""
    try:
        if readable:
            data = os.read(pipe, _READ_BYTES)
            if not data:
                stream.flush()
                return False
            stream.accept(data)
        if stream.held and now - stream.since >= _PARTIAL_LINE_SECONDS:
            stream.flush()
    except OSError:
        # Our reader has gone. Closing the pipe tells the rank, as if it had written there itself.
        return False
    return True
