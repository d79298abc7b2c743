"""Writing that is safe against crashes and against a second writer."""

import os
import shutil
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

StrPath = str | os.PathLike[str]
Witness = Callable[[Path], object]

# What each thread has claimed, with the witness of each claim.
_claims: dict[tuple[int, Path], Witness | None] = {}


def located(path: StrPath) -> Path:
    """Where ``path`` lies: through all links and ``..`` but its last part, which is replaced."""
    path = Path(path)
    return Path(os.path.realpath(path.parent), path.name)


def beside(path: StrPath, ending: str) -> Path:
    """A hidden name that belongs to ``path``, and is short enough however long that is."""
    path = located(path)
    return path.with_name(f".{path.name[:50]}.{zlib.crc32(os.fsencode(path.name)):08x}.{ending}")


@contextmanager
def claimed(path: StrPath, *, wait: bool = False, witness: Witness | None = None) -> Iterator[None]:
    """Be the only writer of ``path``. The system ends the claim of a process that dies.

    ``witness`` is shown each finished file just before `atomic` gives it that name.
    """
    key = threading.get_ident(), located(path)
    if key in _claims:
        yield
        return
    file = beside(path, "lock")
    new_folders = [folder for folder in file.parents if not folder.exists()]
    with ExitStack() as stack:
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(file, blocking=wait))
        except filelock.Timeout:
            raise ValueError(f"another run is writing {path}; choose another output") from None
        except OSError as error:
            raise _unwritable(path, error) from error
        _claims[key] = witness
        try:
            yield
        finally:
            del _claims[key]
            with suppress(OSError):  # A folder that holds anything stays.
                file.unlink()
                for folder in new_folders:
                    folder.rmdir()


@contextmanager
def atomic(path: StrPath) -> Iterator[Path]:
    """Yield a temporary name beside ``path``, which becomes ``path`` if the block succeeds.

    The block makes a file there, or a folder.
    """
    target, partial, old = located(path), beside(path, "partial"), beside(path, "old")
    with claimed(path, wait=True):
        try:
            remove(partial)  # A killed run may have left one.
            yield partial
            if witness := _claims[threading.get_ident(), target]:
                witness(partial)
            if partial.is_file():
                with partial.open("r+b") as file:
                    os.fsync(file.fileno())
            if os.path.lexists(target) and (partial.is_dir() or target.is_dir()):
                remove(old)
                target.rename(old)  # Only a file can be renamed over a file.
            partial.replace(target)
            remove(old)
        except OSError as error:
            raise _unwritable(path, error) from error
        finally:
            remove(partial)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _unwritable(path: StrPath, error: OSError) -> OSError:
    place = located(path)
    return OSError(f"cannot write {place.name} in {place.parent}: {error.strerror or error}")
