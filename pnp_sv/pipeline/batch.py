"""Many files: where each result goes, and what happens when one fails."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from pnp_sv.io import find_images
from pnp_sv.io.files import FORMATS, format_of, is_folder, split_path

logger = logging.getLogger("pnp_sv")


class Job(NamedTuple):
    source: Path
    target: Path


def check_output(path: Path, *, overwrite: bool, inputs: Iterable[Path | None] = ()) -> None:
    """Refuse, before any work, an output that would destroy something or cannot be made."""
    if path.exists():
        files = (split_path(given)[0] for given in inputs if given is not None)
        if any(file.exists() and _holds(path, file) for file in files):
            raise ValueError(f"{path} is an input; choose another output")
        if is_folder(path):
            raise ValueError(f"{path} is a folder; name a file")
        if not overwrite:
            raise ValueError(f"{path} exists; choose another output, or give --overwrite")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ValueError(f"cannot write {path}: {folder} is not a folder that may be written to")


def _holds(path: Path, file: Path) -> bool:
    return path.samefile(file) or (not is_folder(path) and path.resolve() in file.resolve().parents)


def plan(
    sources: Sequence[Path],
    output: Path,
    *,
    overwrite: bool,
    suffix: str | None = None,
    others: Sequence[Path | None] = (),
) -> tuple[list[Job], bool]:
    """The jobs, and whether they are a batch: many files, or a folder, going into a folder.

    In a batch each result keeps its input's name, with another ``suffix`` if one is given.
    ``others`` are further inputs, such as the PSF, which are neither processed nor overwritten.
    """
    reserved = {split_path(path)[0].resolve() for path in others if path is not None}
    found = dict.fromkeys(find_images(sources))
    files = [file for file in found if file in sources or file.resolve() not in reserved]
    if len(sources) == 1 and not is_folder(sources[0]) and output.suffix and not is_folder(output):
        format_of(output)
        check_output(output, overwrite=overwrite, inputs=[*files, *others])
        return [Job(files[0], output)], False

    if output.is_file() or (output.suffix.lower() in FORMATS and not is_folder(output)):
        raise ValueError(f"got {len(files)} images and the output {output}; name a folder for them")
    reserved |= {split_path(file)[0].resolve() for file in files}
    jobs: dict[str, Job] = {}
    for source in files:
        target = output / split_path(source)[0].name
        if suffix:
            target = target.with_suffix("." + suffix.lstrip("."))
            format_of(target)
        if target.resolve() in reserved:
            raise ValueError(f"{target} is an input; choose another output folder")
        # Without case, since some file systems ignore it.
        if (first := jobs.setdefault(target.name.casefold(), Job(source, target))).source != source:
            raise ValueError(f"{first.source} and {source} would both be written to {target}")
    return list(jobs.values()), True


def run_batch(
    jobs: Sequence[Job], work: Callable[[Path, Path], object], *, overwrite: bool, at_once: int = 1
) -> Counter[str]:
    """Do each job that is not done yet, and count those "written", "skipped" and "failed"."""

    def attempt(job: Job) -> str:
        if job.target.exists() and not overwrite:  # Writes are atomic, so that file is whole.
            return "skipped"
        try:
            work(*job)
            return "written"
        except (ValueError, OSError, MemoryError) as error:
            named = str(job.source) in str(error)
            logger.error("%s", error if named else f"{job.source}: {error}")
            return "failed"

    pool = ThreadPoolExecutor(at_once)
    try:
        return Counter(pool.map(attempt, jobs) if at_once > 1 else map(attempt, jobs))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # An interruption must not wait for all.
