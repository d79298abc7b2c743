"""The one guard on all that a command writes."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from pnp_sv.base.atomic import StrPath, atomic, beside, claimed, located, move, remove
from pnp_sv.digest import content_hash
from pnp_sv.io.files import files_of, is_folder

_RECEIPTS = ".pnp-sv"


def side_files(path: Path) -> dict[str, Path]:
    """The files that can accompany an image or an operator, by what they hold."""
    if path.suffix.lower() == ".safetensors":
        return {
            "report": path.with_suffix(".report.png"),
            "sources": path.with_suffix(".sources.csv"),
        }
    endings = {"preview": "png", "report": "html", "uncertainty": "tif"}
    return {name: Path(f"{path}.{name}.{ending}") for name, ending in endings.items()}


class Guard:
    """Keeps outputs off the ``inputs``, off others' files, and out of another run's way.

    Files are compared by what they are, and not by their names, so that no link or spelling gets
    past. Only ``overwrite`` lets a file be replaced that is not known to be ours.
    """

    def __init__(self, inputs: Iterable[StrPath | None] = (), *, overwrite: bool = False) -> None:
        self.overwrite = overwrite
        files = {Path(os.path.realpath(f)) for given in inputs if given for f in files_of(given)}
        self._inputs = set(map(_identity, files)) - {None}
        self._holders = set(map(_identity, {folder for file in files for folder in file.parents}))

    def check(self, path: Path) -> None:
        """Refuse an output that may never be written, whatever is asked."""
        place = located(path)
        if is_folder(place):
            raise ValueError(f"{path} is a folder; name a file")
        if self._is_input(place):
            raise ValueError(f"{path} is an input, or part of one; choose another output")
        folder = next(parent for parent in place.parents if os.path.lexists(parent))
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise ValueError(
                f"cannot write {path}: {folder} is not a folder that may be written to"
            )

    @contextmanager
    def writing(self, *paths: Path, job: str | None = None) -> Iterator[bool]:
        """Hold ``paths`` while their work is done. Yields whether all of it is done already.

        The paths are one output, with the result first. None appears before all are written, and
        the `side_files` of an earlier result then go. With the identity of a ``job``, each file
        gets a receipt, by which a later run knows it.
        """
        if len(set(map(located, paths))) < len(paths):
            raise ValueError(
                f"{' and '.join(map(str, paths))} are one file; give each its own name"
            )
        for path in paths:
            self.check(path)
        sides = {side for path in paths for side in side_files(path).values()} - set(paths)
        sides = {side for side in sides if side.is_file() and not self._is_input(located(side))}
        output = _Output(paths, sides, job, self.overwrite)
        with ExitStack() as claims:
            for path in paths:
                claims.enter_context(claimed(path, publisher=partial(output.stage, path)))
            claims.callback(output.discard)
            yield output.begin()

    def _is_input(self, place: Path) -> bool:
        """A Zarr store is a folder, so an input can lie in an output, and an output in an input."""
        around = {_identity(folder) for folder in (place, *place.parents)}
        return bool(around & self._inputs) or (place.is_dir() and _identity(place) in self._holders)


class _Output:
    """Files that wait under hidden names until all are whole, and are then renamed together.

    Several renames are not one step, so a journal lists the files until the last is done. A run
    that finds a journal may replace what it lists. ``stale`` are an earlier result's side files.
    """

    def __init__(
        self, paths: Sequence[Path], stale: set[Path], job: str | None, overwrite: bool
    ) -> None:
        self.paths, self.stale, self.job, self.overwrite = paths, stale, job, overwrite
        self.journal = beside(paths[0], "journal")
        self.staged: dict[Path, Path] = {}
        self.ours: set[Path] = set()

    def begin(self) -> bool:
        """Refuse to replace what is not ours. Returns whether all the files are done already."""
        if self.job is not None and not self.overwrite:
            self.ours = {path for path in (*self.paths, *self.stale) if _job_of(path) == self.job}
        if self.ours >= set(self.paths):
            self.journal.unlink(missing_ok=True)
            return True
        self.stale -= self.ours
        with suppress(OSError, ValueError):
            unfinished = json.loads(self.journal.read_bytes())
            self.ours |= {path for path in (*self.paths, *self.stale) if _stamp(path) in unfinished}
        self._check_free()
        return False

    def stage(self, path: Path, file: Path) -> None:
        self.staged[path] = file.with_suffix(".staged")
        move(file, self.staged[path])
        if len(self.staged) == len(self.paths):
            self._publish()

    def discard(self) -> None:
        for file in self.staged.values():
            remove(file)

    def _check_free(self) -> None:
        for path in *self.paths, *sorted(self.stale):
            if self.overwrite or path in self.ours or not os.path.lexists(located(path)):
                continue
            other = ", and is not from these inputs and settings" if self.job else ""
            cause = ", and would pass for a part of the new result" if path in self.stale else other
            raise ValueError(f"{path} exists{cause}; choose another output, or give --overwrite")

    def _publish(self) -> None:
        """At no moment does a side file lie beside another result than its own."""
        self._check_free()  # Another program may have come in between.
        for path in self.paths if self.job is not None else ():
            with atomic(_receipt(path)) as receipt:
                content = content_hash(self.staged[path])
                receipt.write_text(json.dumps([self.job, content]), encoding="utf-8")
        if len(self.paths) > 1:
            listed = map(_stamp, [*self.staged.values(), *self.ours])
            with atomic(self.journal) as journal:
                journal.write_text(json.dumps(list(filter(None, listed))), encoding="utf-8")
        for path in *self.stale, *self.paths[1:]:
            remove(located(path))
        for path in self.paths:
            move(self.staged.pop(path), path)
        self.journal.unlink(missing_ok=True)
        self.ours, self.stale = set(self.paths), set()  # A checkpoint is written many times.


def _stamp(path: Path) -> list[int] | None:
    """What a file keeps when it is renamed."""
    try:
        status = located(path).stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def _job_of(path: Path) -> str | None:
    """The job that made this very file."""
    try:
        job, content = json.loads(_receipt(path).read_bytes())
        return job if content == content_hash(located(path)) else None
    except (OSError, ValueError):
        return None


def _receipt(path: Path) -> Path:
    file = beside(path, "json")
    return file.parent / _RECEIPTS / file.name.lstrip(".")


def _identity(path: Path) -> tuple[int, int] | str | None:
    """A file's inode or, on the network and cloud drives that number none, its real path."""
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path).casefold()
