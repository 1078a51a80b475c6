"""Starting the runtime's Python threads."""

import threading

from allsum.errors import ResourceError


def start_thread(thread: threading.Thread, rank: int) -> None:
    """Start `thread`, or raise `ResourceError` if the system has no room for it."""
    try:
        thread.start()
    except RuntimeError as error:
        raise ResourceError(
            f"rank {rank} could not start a thread ({error}). Check its limits on memory "
            "(ulimit -v) and on threads (ulimit -u)",
            [rank],
        ) from None
