"""The one guard on all that a command writes."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from pnp_sv.atomic import StrPath, atomic, beside, claimed, located
from pnp_sv.digest import content_hash
from pnp_sv.io.files import files_of, is_folder

_RECEIPTS = ".pnp-sv"


class Guard:
    """Keeps outputs off the ``inputs``, off others' files, and out of another run's way.

    Files are compared by what they are, and not by their names, so that no link or spelling gets
    past. Only ``overwrite`` lets a file be replaced that is not known to be ours.
    """

    def __init__(self, inputs: Iterable[StrPath | None] = (), *, overwrite: bool = False) -> None:
        self.overwrite = overwrite
        files = {Path(os.path.realpath(f)) for given in inputs if given for f in files_of(given)}
        self._inputs = set(map(_inode, files)) - {None}
        self._holders = set(map(_inode, {folder for file in files for folder in file.parents}))

    def check(self, path: Path) -> None:
        """Refuse an output that may never be written, whatever is asked."""
        place = located(path)
        if is_folder(place):
            raise ValueError(f"{path} is a folder; name a file")
        # A Zarr store is a folder, so an input can lie in an output, and an output in an input.
        around = {_inode(folder) for folder in (place, *place.parents)}
        if around & self._inputs or (place.is_dir() and _inode(place) in self._holders):
            raise ValueError(f"{path} is an input, or part of one; choose another output")
        folder = next(parent for parent in place.parents if os.path.lexists(parent))
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise ValueError(
                f"cannot write {path}: {folder} is not a folder that may be written to"
            )

    @contextmanager
    def writing(self, *paths: Path, job: str | None = None) -> Iterator[bool]:
        """Hold ``paths`` while their work is done. Yields whether all of it is done already.

        With the identity of a ``job``, each file gets a receipt, by which a later run knows it.
        """
        if len(set(map(located, paths))) < len(paths):
            raise ValueError(
                f"{' and '.join(map(str, paths))} are one file; give each its own name"
            )
        for path in paths:
            self.check(path)
        with ExitStack() as claims:
            done: dict[Path, bool] = {}
            for path in paths:
                claims.enter_context(claimed(path, witness=partial(self._witness, path, job, done)))
                done[path] = not self.overwrite and job is not None and _job_of(path) == job
                self._check_free(path, job, done[path])
            yield all(done.values())

    def _check_free(self, path: Path, job: str | None, ours: bool) -> None:
        if os.path.lexists(located(path)) and not (self.overwrite or ours):
            other = ", and is not from these inputs and settings" if job else ""
            raise ValueError(f"{path} exists{other}; choose another output, or give --overwrite")

    def _witness(self, path: Path, job: str | None, ours: dict[Path, bool], file: Path) -> None:
        """The receipt comes first, so that no file of a job is ever without one."""
        self._check_free(path, job, ours[path])  # Another program may have come in between.
        ours[path] = True
        if job is not None:
            with atomic(_receipt(path)) as receipt:
                receipt.write_text(json.dumps([job, content_hash(file)]), encoding="utf-8")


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


def _inode(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
