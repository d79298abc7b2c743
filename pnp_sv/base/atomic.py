"""Writing that is safe against crashes and against a second writer."""

import errno
import os
import shutil
import threading
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import filelock

StrPath = str | os.PathLike[str]
Publisher = Callable[[Path], object]

# What a file system answers that has no locks, or cannot flush a file.
_UNSUPPORTED = {errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL}


class _Claim(NamedTuple):
    partial: Path
    publisher: Publisher | None


# What each thread has claimed.
_claims: dict[tuple[int, Path], _Claim] = {}


def located(path: StrPath) -> Path:
    """Where ``path`` lies: through all links and ``..`` but its last part, which is replaced."""
    path = Path(path)
    return Path(os.path.realpath(path.parent), path.name)


def beside(path: StrPath, ending: str) -> Path:
    """A hidden name that belongs to ``path``, and is short enough however long that is."""
    path = located(path)
    return path.with_name(f".{path.name[:50]}.{zlib.crc32(os.fsencode(path.name)):08x}.{ending}")


@contextmanager
def claimed(
    path: StrPath, *, wait: bool = False, publisher: Publisher | None = None
) -> Iterator[None]:
    """Be the only writer of ``path``. The system ends the claim of a process that dies.

    A ``publisher`` is handed each file that `atomic` finishes, and moves it on in its own time.
    """
    key = threading.get_ident(), located(path)
    if key in _claims:
        yield
        return
    file, partial = beside(path, "lock"), beside(path, "partial")
    new_folders = [folder for folder in file.parents if not folder.exists()]
    with ExitStack() as stack:
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(file, blocking=wait))
        except filelock.Timeout:
            raise ValueError(f"another run is writing {path}; choose another output") from None
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise _unwritable(path, error) from error
            # Two writers cannot be kept apart, but each still has a whole file of its own.
            partial = beside(path, f"{uuid.uuid4().hex[:8]}.partial")
        _claims[key] = _Claim(partial, publisher)
        try:
            yield
        finally:
            del _claims[key]
            with suppress(OSError):  # A folder that holds anything stays.
                file.unlink(missing_ok=True)
                for folder in new_folders:
                    folder.rmdir()


@contextmanager
def atomic(path: StrPath) -> Iterator[Path]:
    """Yield a temporary name beside ``path``, which becomes ``path`` if the block succeeds.

    The block makes a file there, or a folder.
    """
    with claimed(path, wait=True):
        partial, publisher = _claims[threading.get_ident(), located(path)]
        try:
            remove(partial)  # A killed run may have left one.
            yield partial
            if partial.is_file():
                _flush(partial)
            if publisher:
                publisher(partial)
            else:
                move(partial, path)
        except OSError as error:
            raise _unwritable(path, error) from error
        finally:
            remove(partial)


def move(source: Path, path: StrPath) -> None:
    """Rename a file or a folder over whatever is at ``path``."""
    target, old = located(path), beside(path, "old")
    if os.path.lexists(target) and (source.is_dir() or target.is_dir()):
        remove(old)
        target.rename(old)  # Only a file can be renamed over a file.
    source.replace(target)
    remove(old)


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        try:
            os.fsync(file.fileno())
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _unwritable(path: StrPath, error: OSError) -> OSError:
    place = located(path)
    return OSError(f"cannot write {place.name} in {place.parent}: {error.strerror or error}")
