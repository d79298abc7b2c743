"""Notes: what the package has to tell a user, as data that a caller can collect and report.

Every note is a record of the ``pnp_sv`` logger, so a program that collects none still shows them.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Self

_logger = logging.getLogger("pnp_sv")


class Topic(Enum):
    """What a note is about, for callers that treat some notes differently from the rest."""

    GENERAL = "general"
    #: How well one solve went. The solves of an image's planes and blocks are summarised together.
    DIAGNOSIS = "diagnosis"
    #: One of several fused frames. Every block would repeat such a note.
    FRAME = "frame"


class Note(str):
    """The text of a note, with its topic and its logging level."""

    topic: Topic
    level: int

    def __new__(cls, text: str, topic: Topic = Topic.GENERAL, level: int = logging.WARNING) -> Self:
        self = super().__new__(cls, text)
        self.topic, self.level = topic, level
        return self

    def log(self) -> None:
        """Log the note. `collected_notes` receives it even if the user has silenced the log."""
        details = {"note": self}
        if _logger.isEnabledFor(self.level):
            _logger.log(self.level, "%s", self, extra=details)
        else:
            _logger.filter(logging.makeLogRecord(details))


def note(text: str, topic: Topic = Topic.GENERAL) -> None:
    """Tell the user something, as a warning in the log."""
    Note(text, topic).log()


@contextmanager
def collected_notes(*topics: Topic, log: bool = False) -> Iterator[list[Note]]:
    """Collect this thread's notes on the ``topics``, or on all of them if none is named.

    They do not reach the log, or an enclosing collector, unless ``log`` is set.
    """
    notes: list[Note] = []
    thread = threading.get_ident()

    def passes(record: logging.LogRecord) -> bool:
        message = getattr(record, "note", None) or Note(record.getMessage(), level=record.levelno)
        if record.thread != thread or (topics and message.topic not in topics):
            return True
        notes.append(message)
        return log

    _logger.filters.insert(0, passes)  # The innermost collector sees each record first.
    try:
        yield notes
    finally:
        _logger.removeFilter(passes)
