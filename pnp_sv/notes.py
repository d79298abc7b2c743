"""The package's messages, for a caller that reports them itself."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def note(message: str) -> None:
    """Log a warning, which `held_notes` gets even where the user has silenced the log."""
    logger = logging.getLogger("pnp_sv")
    if logger.isEnabledFor(logging.WARNING):
        logger.warning("%s", message)
    else:
        logger.filter(logging.makeLogRecord({"levelno": logging.WARNING, "msg": message}))


@contextmanager
def held_notes(
    beginning: str | tuple[str, ...] = "", *, said: bool = False
) -> Iterator[list[tuple[int, str]]]:
    """Keep back this thread's messages that have any such ``beginning``, with their levels.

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
