"""How a running job reports to the program that started it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol


class Observer(Protocol):
    """Receives a job's events, possibly from several threads. Warnings go by `note` instead."""

    def progress(self, title: str) -> AbstractContextManager[Callable[[float], object]]:
        """The context of one long step. It yields a function that takes the fraction done."""

    def blur_estimated(self, name: str, summary: Sequence[str]) -> None:
        """The blur of the image of this ``name`` was estimated, as the lines of text describe."""

    def wrote(self, paths: Sequence[Path]) -> None:
        """A result was written, with its further outputs."""
