"""What the command prints: one line for each event, and progress bars for long work."""

import io
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from typer.core import TyperGroup

from pnp_sv.base.resources import memory_errors


def say(message: object, *, error: bool = False) -> None:
    """Print one line. Control characters, which a file's name may hold, become spaces."""
    text = "".join(c if c.isprintable() else " " for c in str(message))
    print(text, file=sys.stderr if error else sys.stdout, flush=True)


class _NotePrinter(logging.Handler):
    """Prints each of the package's notes as one line on standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        kind = "error" if record.levelno >= logging.ERROR else "note"
        say(f"{kind}: {record.getMessage()}", error=True)


class OneLineErrors(TyperGroup):
    """Bad input ends a command with one line and a failing status, not with a traceback."""

    def main(self, *arguments: Any, **settings: Any) -> Any:
        """Make standard output escape what its encoding lacks, as standard error does."""
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        return super().main(*arguments, **settings)

    def invoke(self, ctx: Any) -> Any:
        logger = logging.getLogger("pnp_sv")
        handler = _NotePrinter()
        logger.addHandler(handler)
        try:
            with memory_errors(), warnings.catch_warnings():
                warnings.showwarning = lambda text, *_, **__: say(f"warning: {text}", error=True)
                return super().invoke(ctx)
        except (ValueError, OSError, MemoryError) as error:
            say(f"error: {str(error) or 'out of memory'}", error=True)
            raise typer.Exit(1) from None
        finally:
            logger.removeHandler(handler)


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the fraction done. Only a terminal's main thread shows a bar."""
    console = Console(stderr=True)
    name = TextColumn("{task.description}", markup=False)
    columns = name, BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    shown = console.is_terminal and threading.current_thread() is threading.main_thread()
    with Progress(*columns, console=console, transient=True, disable=not shown) as bar:
        task = bar.add_task(title, total=1)
        yield lambda fraction: bar.update(task, completed=fraction)


class TerminalObserver:
    """Shows the events of a running job, as the pipeline's `Observer`."""

    def progress(self, title: str) -> AbstractContextManager[Callable[[float], None]]:
        return progress_bar(title)

    def blur_estimated(self, name: str, summary: Sequence[str]) -> None:
        for line in summary:
            say(f"{name}: {line}")

    def wrote(self, paths: Sequence[Path]) -> None:
        say(f"wrote {', '.join(map(str, paths))}")
