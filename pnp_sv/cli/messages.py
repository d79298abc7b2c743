"""What the command says: one line for each event, and progress bars for long work."""

import io
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from typer.core import TyperGroup

from pnp_sv.base.resources import memory_errors


def say(message: object, *, error: bool = False) -> None:
    """One line of plain text, whatever a file name holds."""
    text = "".join(c if c.isprintable() else " " for c in str(message))
    print(text, file=sys.stderr if error else sys.stdout, flush=True)


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        kind = "error" if record.levelno >= logging.ERROR else "note"
        say(f"{kind}: {record.getMessage()}", error=True)


class OneLineErrors(TyperGroup):
    """Bad input ends a command with one line and a failing status, not with a traceback."""

    def main(self, *arguments: Any, **settings: Any) -> Any:
        """A character that the output's code page lacks is escaped, as it is on standard error."""
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        return super().main(*arguments, **settings)

    def invoke(self, ctx: Any) -> Any:
        logger, handler = logging.getLogger("pnp_sv"), _Lines()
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
    """Yields a function that takes the share done. It shows on a terminal, from the main thread."""
    console = Console(stderr=True)
    name = TextColumn("{task.description}", markup=False)
    columns = name, BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    shown = console.is_terminal and threading.current_thread() is threading.main_thread()
    with Progress(*columns, console=console, transient=True, disable=not shown) as bar:
        task = bar.add_task(title, total=1)
        yield lambda fraction: bar.update(task, completed=fraction)
