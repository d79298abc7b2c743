"""Writing files so that neither a crash nor a second writer can leave one half written."""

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
#: A function that takes over a finished temporary file, in place of the usual rename.
Publisher = Callable[[Path], object]

# A file system that cannot lock or flush a file answers with one of these errors.
_UNSUPPORTED = {errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL}
# At up to 4 bytes each, this many characters and an ending fit the usual limit of 255 bytes.
_KEPT_NAME_CHARACTERS = 50


class _WriteLock(NamedTuple):
    """Where the holder of a lock writes its output, and who takes over the finished file."""

    temporary: Path
    publisher: Publisher | None


# These are the locks that this process holds, by thread and by output path.
_locks: dict[tuple[int, Path], _WriteLock] = {}


def resolve_parent(path: StrPath) -> Path:
    """Return ``path`` with the links and ``..`` in its folder resolved.

    The last part is left alone, because writing replaces a link there and does not follow it.
    """
    path = Path(path)
    return Path(os.path.realpath(path.parent), path.name)


def hidden_sibling(path: StrPath, ending: str) -> Path:
    """Return a hidden name in the folder of ``path``, such as ``.a.tif.1c291ca3.lock``.

    A long name is cut short, and the checksum keeps apart two names that begin alike.
    """
    path = resolve_parent(path)
    checksum = zlib.crc32(os.fsencode(path.name))
    return path.with_name(f".{path.name[:_KEPT_NAME_CHARACTERS]}.{checksum:08x}.{ending}")


@contextmanager
def write_lock(
    path: StrPath, *, wait: bool = False, publisher: Publisher | None = None
) -> Iterator[None]:
    """Be the only writer of ``path`` during the block, and create its folder if need be.

    A thread may take the same lock again. The operating system frees the lock of a process that
    dies.

    Args:
        wait: Wait for another writer to finish, and do not raise a ``ValueError``.
        publisher: Receives the temporary file when `atomic` has finished it, and must move it
            away. That lets a caller publish several files together.
    """
    key = _lock_key(path)
    if key in _locks:
        yield
        return
    lock_file = hidden_sibling(path, "lock")
    temporary = hidden_sibling(path, "partial")
    new_folders = [folder for folder in lock_file.parents if not folder.exists()]
    with ExitStack() as stack:
        try:
            lock_file.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(lock_file, blocking=wait))
        except filelock.Timeout:
            raise ValueError(f"another run is writing {path}; choose another output") from None
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise _write_error(path, error) from error
            # Without locks, two writers cannot be kept apart. Separate temporary files at least
            # make sure that the output is one writer's complete file.
            temporary = hidden_sibling(path, f"{uuid.uuid4().hex[:8]}.partial")
        _locks[key] = _WriteLock(temporary, publisher)
        try:
            yield
        finally:
            del _locks[key]
            with suppress(OSError):  # rmdir fails on a folder that holds anything, which stays.
                lock_file.unlink(missing_ok=True)
                for folder in new_folders:
                    folder.rmdir()


@contextmanager
def atomic(path: StrPath) -> Iterator[Path]:
    """Yield a temporary name beside ``path``, and rename it to ``path`` if the block succeeds.

    The block may create a file or a folder under that name.
    """
    with write_lock(path, wait=True):
        temporary, publisher = _locks[_lock_key(path)]
        try:
            remove_path(temporary)  # A killed run may have left one.
            yield temporary
            if temporary.is_file():
                _flush_to_disk(temporary)
            if publisher:
                publisher(temporary)
            else:
                replace_path(temporary, path)
        except OSError as error:
            raise _write_error(path, error) from error
        finally:
            remove_path(temporary)


def replace_path(source: Path, path: StrPath) -> None:
    """Rename the file or folder ``source`` to ``path``, replacing whatever is there."""
    target = resolve_parent(path)
    displaced = hidden_sibling(path, "old")
    if os.path.lexists(target) and (source.is_dir() or target.is_dir()):
        # A rename can only replace a file by a file, so the target is moved aside first.
        remove_path(displaced)
        target.rename(displaced)
    source.replace(target)
    remove_path(displaced)


def remove_path(path: Path) -> None:
    """Delete a file, a link or a whole folder, if it exists. A link is never followed."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _lock_key(path: StrPath) -> tuple[int, Path]:
    return threading.get_ident(), resolve_parent(path)


def _flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        try:
            os.fsync(file.fileno())
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise


def _write_error(path: StrPath, error: OSError) -> OSError:
    """Restate ``error`` with the output's name, since the user never chose the temporary one."""
    target = resolve_parent(path)
    return OSError(f"cannot write {target.name} in {target.parent}: {error.strerror or error}")
