"""Many files: where each result goes, what counts as done, and what happens when one fails."""

import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pnp_sv.base.atomic import located
from pnp_sv.base.resources import memory_errors
from pnp_sv.digest import digest
from pnp_sv.io.files import files_of, find_images, is_folder, split_path
from pnp_sv.io.formats import extension, format_of, stem
from pnp_sv.io.writing import writable_format
from pnp_sv.pipeline.outputs import Guard

logger = logging.getLogger("pnp_sv")

Extras = Callable[[Path], dict[str, Path]]


class Job(NamedTuple):
    """``extras`` are further outputs by name, such as a preview."""

    source: Path
    target: Path
    extras: dict[str, Path]


class Batch:
    """Images, and where their results go: one file, or a folder in which they keep their names.

    Args:
        others: Further inputs by name, such as the PSF. They are not processed.
        settings: All else that decides a result.
        suffix: The extension of the results in a folder.
        extras: From the path of a result to those of its further outputs.
        operator: A file for the operator. Of a single result, it is one more further output.
    """

    def __init__(
        self,
        sources: Sequence[Path],
        output: Path,
        *,
        others: dict[str, Path],
        settings: dict[str, Any],
        overwrite: bool = False,
        suffix: str | None = None,
        extras: Extras = lambda target: {},
        operator: Path | None = None,
    ) -> None:
        files = images_among(sources, others.values())
        into_folder = not output.suffix or is_folder(located(output))
        self.single = len(sources) == 1 and not is_folder(sources[0]) and not into_folder
        if not self.single and not is_folder(output) and (output.is_file() or extension(output)):
            raise ValueError(
                f"got {len(files)} images and the output {output}; name a folder for them"
            )

        if self.single:
            check_suffix(output, suffix)
        kept = {"operator": operator} if self.single and operator else {}
        self.guard, self.jobs = Guard([*files, *others.values()], overwrite=overwrite), []
        taken: dict[str, Path] = {}
        for source in files:
            target = output if self.single else output / _result_name(source, suffix)
            if self.single or suffix:
                writable_format(target, settings.get("dtype"))
            self.jobs.append(Job(source, target, extras(target) | kept))
            for path in target, *self.jobs[-1].extras.values():
                self.guard.check(path)
                # Without case, since some file systems ignore it.
                if (first := taken.setdefault(path.name.casefold(), source)) != source:
                    raise ValueError(f"{first} and {source} would both be written to {path}")
        contents = {name: _content(path) for name, path in others.items()}
        self._common = None if self.single else digest(settings | contents)
        #: How many jobs were "written", "skipped" and "failed".
        self.count: Counter[str] = Counter()

    @contextmanager
    def sharing(self, path: Path, sources: Sequence[Path], *, decides: bool) -> Iterator[bool]:
        """Hold a further output that is made from ``sources``. Yields whether it is done already.

        If it ``decides`` the results, they count as done only with the same sources.
        """
        identity = digest(self._common, list(map(_content, sources)))
        self._common = identity if decides else self._common
        with self.guard.writing(path, job=identity) as done:
            yield done

    def run(self, work: Callable[[Job], object], at_once: int = 1) -> None:
        """Do each job that is not done yet. In a folder, one that fails does not stop the rest."""

        def do(job: Job) -> str:
            identity = self._common and digest(self._common, _content(job.source))
            with self.guard.writing(job.target, *job.extras.values(), job=identity) as done:
                if not done:
                    work(job)
            return "skipped" if done else "written"

        def attempt(job: Job) -> str:
            try:
                with memory_errors():
                    return do(job)
            except (ValueError, OSError, MemoryError) as error:
                named = str(split_path(job.source)[0]) in str(error)
                logger.error("%s", error if named else f"{job.source}: {error}")
                return "failed"

        if self.single or at_once == 1:
            self.count.update(map(do if self.single else attempt, self.jobs))
            return
        pool = ThreadPoolExecutor(at_once)
        try:
            self.count.update(pool.map(attempt, self.jobs))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # An interruption must not wait for all.


def check_suffix(output: Path, suffix: str | None) -> None:
    """Refuse a format that is not that of the one ``output``."""
    ending = f".{(suffix or '').lstrip('.').lower()}"
    if suffix and not output.name.lower().endswith(ending):
        raise ValueError(
            f"got --format {suffix} and the output {output}; a file's name gives its format, so "
            "leave out --format, or name a folder"
        )


def images_among(sources: Sequence[Path], others: Iterable[Path]) -> list[Path]:
    """Each image once. Those of the ``others``, such as a mask, that lie in a folder are none."""
    named = set(sources)
    reserved = {os.path.realpath(file) for path in others for file in files_of(path)}
    found = dict.fromkeys(find_images(sources))
    files = [file for file in found if file in named or os.path.realpath(file) not in reserved]
    if not files:
        raise ValueError(f"{sources[0]} holds no image but those that the options name")
    return files


def _content(source: Path) -> Any:
    """What `digest` needs to know an input by its content."""
    return files_of(source), split_path(source)[1]


def _result_name(source: Path, suffix: str | None) -> str:
    """An instrument's own format is not written, and each of its scenes gets a name of its own."""
    file, scene = split_path(source)
    output = format_of(file).output if extension(file) else None
    name = stem(file) + (re.sub(r"[^\w.-]+", "_", f"-{scene}") if output and scene else "")
    if suffix:
        return f"{name}.{suffix.lstrip('.')}"
    return name + output if output else file.name
