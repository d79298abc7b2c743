"""The guard through which every command writes, and the receipts that mark finished work."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from pnp_sv.base.atomic import (
    StrPath,
    atomic,
    hidden_sibling,
    remove_path,
    replace_path,
    resolve_parent,
    write_lock,
)
from pnp_sv.digest import content_hash
from pnp_sv.io.files import files_of, is_folder

_RECEIPTS_FOLDER = ".pnp-sv"


def side_files(path: Path) -> dict[str, Path]:
    """The files that can accompany an image or an operator, by what they hold."""
    if path.suffix.lower() == ".safetensors":
        return {
            "report": path.with_suffix(".report.png"),
            "sources": path.with_suffix(".sources.csv"),
        }
    extensions = {"preview": "png", "report": "html", "uncertainty": "tif"}
    return {name: Path(f"{path}.{name}.{ending}") for name, ending in extensions.items()}


class Guard:
    """Keeps outputs from replacing the ``inputs`` or other files, or clashing with other runs.

    Files are compared by their inodes, so that no link or spelling gets past. An existing file is
    replaced only with ``overwrite``, or if it is known to come from the same work.
    """

    def __init__(self, inputs: Iterable[StrPath | None] = (), *, overwrite: bool = False) -> None:
        self.overwrite = overwrite
        files = {Path(os.path.realpath(file)) for path in inputs if path for file in files_of(path)}
        folders = {folder for file in files for folder in file.parents}
        self._input_ids = set(map(_file_id, files)) - {None}
        self._input_folder_ids = set(map(_file_id, folders))

    def check(self, path: Path) -> None:
        """Refuse an output that may never be written, even with ``overwrite``."""
        location = resolve_parent(path)
        if is_folder(location):
            raise ValueError(f"{path} is a folder; name a file")
        if self._overlaps_input(location):
            raise ValueError(f"{path} is an input, or part of one; choose another output")
        folder = next(parent for parent in location.parents if os.path.lexists(parent))
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise ValueError(
                f"cannot write {path}: {folder} is not a folder that may be written to"
            )

    @contextmanager
    def writing(self, *paths: Path, identity: str | None = None) -> Iterator[bool]:
        """Hold ``paths`` while they are made. Yields whether they are all done already.

        The paths form one output, with the result first. None appears before all are written, and
        the `side_files` of an earlier result are then removed. With the ``identity`` of the work,
        each file gets a receipt, by which a later run recognises it as done.
        """
        if len(set(map(resolve_parent, paths))) < len(paths):
            raise ValueError(
                f"{' and '.join(map(str, paths))} are one file; give each its own name"
            )
        for path in paths:
            self.check(path)
        transaction = _Transaction(paths, self._stale_side_files(paths), identity, self.overwrite)
        with ExitStack() as claims:
            for path in paths:
                claims.enter_context(write_lock(path, publisher=partial(transaction.stage, path)))
            claims.callback(transaction.discard)
            yield transaction.begin()

    def _stale_side_files(self, paths: Sequence[Path]) -> set[Path]:
        """The side files that exist beside ``paths``, and are neither outputs nor inputs."""
        candidates = {side for path in paths for side in side_files(path).values()} - set(paths)
        return {
            side
            for side in candidates
            if side.is_file() and not self._overlaps_input(resolve_parent(side))
        }

    def _overlaps_input(self, location: Path) -> bool:
        """Whether a path is an input, lies in one or holds one. A Zarr store is a folder."""
        enclosing = {_file_id(path) for path in (location, *location.parents)}
        holds_input = location.is_dir() and _file_id(location) in self._input_folder_ids
        return bool(enclosing & self._input_ids) or holds_input


class _Transaction:
    """Files that wait under hidden names until all are complete, and are then renamed together.

    Several renames are not atomic, so a journal lists the files until the last is renamed. A run
    that finds a journal may replace the files that it lists.

    Attributes:
        stale: The side files of an earlier result, which are to be removed.
        staged: The hidden name of each path that has been written.
        replaceable: The existing files that are known to come from this same work.
    """

    def __init__(
        self, paths: Sequence[Path], stale: set[Path], identity: str | None, overwrite: bool
    ) -> None:
        self.paths = paths
        self.stale = stale
        self.identity = identity
        self.overwrite = overwrite
        self.journal = hidden_sibling(paths[0], "journal")
        self.staged: dict[Path, Path] = {}
        self.replaceable: set[Path] = set()

    def begin(self) -> bool:
        """Refuse to replace others' files. Returns whether all the paths are done already."""
        if self.identity is not None and not self.overwrite:
            self.replaceable = {
                path for path in self._affected() if _receipt_identity(path) == self.identity
            }
        if self.replaceable >= set(self.paths):
            self.journal.unlink(missing_ok=True)
            return True
        self.stale -= self.replaceable  # Side files from the same work still fit the result.
        with suppress(OSError, ValueError):
            interrupted = json.loads(self.journal.read_bytes())
            self.replaceable |= {path for path in self._affected() if _stamp(path) in interrupted}
        self._check_replaceable()
        return False

    def stage(self, path: Path, file: Path) -> None:
        """Take the finished ``file`` that is meant for ``path``. The last publishes them all."""
        self.staged[path] = file.with_suffix(".staged")
        replace_path(file, self.staged[path])
        if len(self.staged) == len(self.paths):
            self._publish()

    def discard(self) -> None:
        for file in self.staged.values():
            remove_path(file)

    def _affected(self) -> list[Path]:
        """The paths that publishing replaces or removes."""
        return [*self.paths, *sorted(self.stale)]

    def _check_replaceable(self) -> None:
        for path in self._affected():
            if (
                self.overwrite
                or path in self.replaceable
                or not os.path.lexists(resolve_parent(path))
            ):
                continue
            cause = ""
            if path in self.stale:
                cause = ", and would pass for a part of the new result"
            elif self.identity:
                cause = ", and is not from these inputs and settings"
            raise ValueError(f"{path} exists{cause}; choose another output, or give --overwrite")

    def _publish(self) -> None:
        """Rename the staged files, in an order that never leaves a side file by a wrong result."""
        self._check_replaceable()  # Another program may have written one in the meantime.
        if self.identity is not None:
            for path in self.paths:
                receipt = [self.identity, content_hash(self.staged[path])]
                _write_json(_receipt_path(path), receipt)
        if len(self.paths) > 1:
            stamps = map(_stamp, [*self.staged.values(), *self.replaceable])
            _write_json(self.journal, [stamp for stamp in stamps if stamp])
        for side_file in *self.stale, *self.paths[1:]:
            remove_path(resolve_parent(side_file))
        for path in self.paths:
            replace_path(self.staged.pop(path), path)
        self.journal.unlink(missing_ok=True)
        # The same paths may be written again, as a training's checkpoint is.
        self.replaceable = set(self.paths)
        self.stale = set()


def _write_json(path: Path, content: object) -> None:
    with atomic(path) as file:
        file.write_text(json.dumps(content), encoding="utf-8")


def _stamp(path: Path) -> list[int] | None:
    """A file's size and modification time, by which it is recognised after a rename."""
    try:
        status = resolve_parent(path).stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def _receipt_identity(path: Path) -> str | None:
    """The identity of the work that made a file, if it has a receipt and is unchanged since."""
    try:
        identity, content = json.loads(_receipt_path(path).read_bytes())
        return identity if content == content_hash(resolve_parent(path)) else None
    except (OSError, ValueError):
        return None


def _receipt_path(path: Path) -> Path:
    hidden = hidden_sibling(path, "json")
    return hidden.parent / _RECEIPTS_FOLDER / hidden.name.lstrip(".")


def _file_id(path: Path) -> tuple[int, int] | str | None:
    """A file's device and inode, or its real path on network and cloud drives that have none."""
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path).casefold()
