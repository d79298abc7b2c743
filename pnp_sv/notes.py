"""The package's messages, for a caller that reports them itself."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def held_notes(beginning: str = "", *, said: bool = False) -> Iterator[list[tuple[int, str]]]:
    """Keep back this thread's messages of that ``beginning``, with their levels.

    With ``said``, they are passed on as well.
    """
    notes, thread, logger = [], threading.get_ident(), logging.getLogger("pnp_sv")

    def passes(record: logging.LogRecord) -> bool:
        if held := record.thread == thread and record.getMessage().startswith(beginning):
            notes.append((record.levelno, record.getMessage()))
        return said or not held

    logger.filters.insert(0, passes)  # The innermost caller comes first.
    try:
        yield notes
    finally:
        logger.removeFilter(passes)
