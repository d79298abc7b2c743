"""Batches of images: where each result goes, which are done, and what happens when one fails."""

import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pnp_sv.base.atomic import resolve_parent
from pnp_sv.base.notes import Note
from pnp_sv.base.resources import memory_errors
from pnp_sv.digest import digest
from pnp_sv.io.files import files_of, find_images, is_folder, split_path
from pnp_sv.io.formats import extension, format_of, stem
from pnp_sv.io.writing import writable_format
from pnp_sv.pipeline.job import ImageJob
from pnp_sv.pipeline.outputs import Guard

_Status = Literal["written", "skipped", "failed"]


@dataclass(frozen=True)
class ResultFiles:
    """An image's file, the file for its result, and any further outputs by what they hold."""

    source: Path
    target: Path
    extras: Mapping[str, Path] = field(default_factory=dict)

    @property
    def outputs(self) -> list[Path]:
        return [self.target, *self.extras.values()]


@dataclass(frozen=True)
class Tally:
    """How many results were written, were skipped as already done, and failed."""

    written: int = 0
    skipped: int = 0
    failed: int = 0
    #: Whether the results went into a folder. Otherwise there is one, whose failure is raised.
    into_folder: bool = False

    @property
    def any_succeeded(self) -> bool:
        return self.written + self.skipped > 0


class ImageBatch:
    """A job's images, and where their results go: one file, or a folder under the images' names.

    Building a batch checks every output, so that a bad one is refused before any work is done.
    ``extras`` gives the further outputs that accompany the result at a path.

    Attributes:
        files: The files of each image.
        identity: A hash of all that decides the results, other than the images themselves. A single
            result has none, since it gets no receipt and is never skipped.
    """

    def __init__(
        self, job: ImageJob, extras: Callable[[Path], Mapping[str, Path]] = lambda target: {}
    ) -> None:
        output = job.output
        images = images_among(job.images, job.input_files)
        self.into_folder = _goes_into_folder(job.images, output.path)
        if self.into_folder:
            _check_folder(output.path, len(images))
        else:
            check_suffix(output.path, output.suffix)
        self.guard = Guard([*images, *job.input_files], overwrite=output.overwrite)

        self.files: list[ResultFiles] = []
        for image in images:
            if self.into_folder:
                target = output.path / _result_name(image, output.suffix)
                further = extras(target)
            else:
                target = output.path
                # A batch shares its operator, but that of a single image is one of its outputs.
                operator = {"operator": output.save_psf} if output.save_psf else {}
                further = {**extras(target), **operator}
            if output.suffix or not self.into_folder:
                writable_format(target, job.dtype)
            self.files.append(ResultFiles(image, target, further))
        self._check_outputs()
        self.identity = _job_identity(job) if self.into_folder else None

    def identity_with(self, images: Sequence[Path]) -> str:
        """The identity of work that depends on the job and on the content of these images."""
        return digest(self.identity, [_content(image) for image in images])

    def run(
        self,
        work: Callable[[ResultFiles], object],
        *,
        threads: int = 1,
        depends_on: Sequence[Path] = (),
    ) -> Tally:
        """Do the ``work`` for each result that is not done yet.

        In a folder, an image that fails does not stop the rest. If every result ``depends_on``
        some further images, it counts as done only while those are unchanged.
        """
        common = self.identity_with(depends_on) if depends_on else self.identity

        def write(files: ResultFiles) -> _Status:
            identity = common and digest(common, _content(files.source))
            with self.guard.writing(*files.outputs, identity=identity) as done:
                if not done:
                    work(files)
            return "skipped" if done else "written"

        def attempt(files: ResultFiles) -> _Status:
            try:
                with memory_errors():
                    return write(files)
            except (ValueError, OSError, MemoryError) as error:
                names_the_image = str(split_path(files.source)[0]) in str(error)
                text = str(error) if names_the_image else f"{files.source}: {error}"
                Note(text, level=logging.ERROR).log()
                return "failed"

        if not self.into_folder:
            counts = Counter(map(write, self.files))
        elif threads == 1:
            counts = Counter(map(attempt, self.files))
        else:
            pool = ThreadPoolExecutor(threads)
            try:
                counts = Counter(pool.map(attempt, self.files))
            finally:
                # After an interruption, do not wait for the images that remain.
                pool.shutdown(wait=False, cancel_futures=True)
        return Tally(counts["written"], counts["skipped"], counts["failed"], self.into_folder)

    def _check_outputs(self) -> None:
        """Refuse outputs that the guard forbids, and one name for the outputs of two images."""
        sources: dict[str, Path] = {}
        for files in self.files:
            for path in files.outputs:
                self.guard.check(path)
                # Names are compared without case, since some file systems ignore it.
                first = sources.setdefault(path.name.casefold(), files.source)
                if first != files.source:
                    raise ValueError(f"{first} and {files.source} would both be written to {path}")


def check_suffix(output: Path, suffix: str | None) -> None:
    """Refuse a ``--format`` that contradicts the name of a single ``output``."""
    if suffix and not output.name.lower().endswith(f".{suffix.lstrip('.').lower()}"):
        raise ValueError(
            f"got --format {suffix} and the output {output}; a file's name gives its format, so "
            "leave out --format, or name a folder"
        )


def images_among(sources: Sequence[Path], other_inputs: Iterable[Path]) -> list[Path]:
    """The images in these files and folders, each once.

    One of the ``other_inputs``, such as a mask, is passed over if it merely lies in such a folder.
    """
    named = set(sources)
    reserved = {os.path.realpath(file) for path in other_inputs for file in files_of(path)}
    candidates = dict.fromkeys(find_images(sources))
    files = [file for file in candidates if file in named or os.path.realpath(file) not in reserved]
    if not files:
        raise ValueError(f"{sources[0]} holds no image but those that the options name")
    return files


def _goes_into_folder(sources: Sequence[Path], output: Path) -> bool:
    several = len(sources) != 1 or is_folder(sources[0])
    return several or not output.suffix or is_folder(resolve_parent(output))


def _check_folder(output: Path, image_count: int) -> None:
    if not is_folder(output) and (output.is_file() or extension(output)):
        raise ValueError(
            f"got {image_count} images and the output {output}; name a folder for them"
        )


def _job_identity(job: ImageJob) -> str:
    # `digest` knows a file by its content alone. The name counts too, since the history records it.
    inputs = [(str(path), _content(path)) for path in job.input_files]
    return digest(job.result_settings(), inputs)


def _content(source: Path) -> Any:
    """The files that hold an image, and the name of its array there, for `digest` to hash."""
    return files_of(source), split_path(source)[1]


def _result_name(source: Path, suffix: str | None) -> str:
    """The name of an image's result in a folder.

    An instrument's format is only read, so the result gets another extension. Each scene of such a
    file gets a name that includes the scene's.
    """
    file, scene = split_path(source)
    substitute = format_of(file).output if extension(file) else None
    name = stem(file)
    if substitute and scene:
        name += re.sub(r"[^\w.-]+", "_", f"-{scene}")
    if suffix:
        return f"{name}.{suffix.lstrip('.')}"
    return name + substitute if substitute else file.name
