"""The loop that deblurring and simulating share: read an image, transform it, write the result."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pnp_sv.io import Image
from pnp_sv.io.writing import check_writable
from pnp_sv.physics import BlurOperator, load_operator
from pnp_sv.pipeline.batch import ImageBatch, ResultFiles, Tally
from pnp_sv.pipeline.blocks.assembly import result_template
from pnp_sv.pipeline.estimation import MAX_FRAMES, estimate_summary, evenly_spaced
from pnp_sv.pipeline.job import ImageJob
from pnp_sv.pipeline.operator_files import check_operator_name, save_operator
from pnp_sv.pipeline.operators import OperatorSource
from pnp_sv.pipeline.runners.image_files import read_input, write_result
from pnp_sv.pipeline.runners.observer import Observer
from pnp_sv.pipeline.runners.shared_operator import SharedOperator

#: Computes a result from its files, the image, the operator and the history's record of the blur.
Transform = Callable[[ResultFiles, Image, BlurOperator, dict[str, Any]], Image]


@dataclass(frozen=True)
class ImageLoop:
    """Gives each image of a job a separate result.

    Attributes:
        extras: Gives the further outputs that accompany the result at a path.
        large: Whether to accept planes that can only be worked on in blocks.
        threads: How many images to work on at once.
    """

    job: ImageJob
    source: OperatorSource
    transform: Transform
    observer: Observer
    extras: Callable[[Path], Mapping[str, Path]] = lambda target: {}
    large: bool = False
    threads: int = 1

    def run(self) -> Tally:
        operator_file = self.job.output.save_psf
        if operator_file:
            check_operator_name(operator_file)
        batch = ImageBatch(self.job, self.extras)
        if operator_file and batch.into_folder:
            return self._run_with_shared_operator(batch, operator_file)
        return self._run_batch(batch)

    def _run_with_shared_operator(self, batch: ImageBatch, operator_file: Path) -> Tally:
        """Use one operator for all the images, and save it unless every image fails."""
        samples = evenly_spaced([files.source for files in batch.files], MAX_FRAMES)
        identity = batch.identity_with(samples)
        with batch.guard.writing(operator_file, identity=identity) as already_saved:

            def build(*images: Image) -> BlurOperator:
                if already_saved:
                    return load_operator(operator_file)
                return observed_operator(self.source, images, "all images", self.observer)

            shared = SharedOperator(self.source, build, self._usable_images(samples))
            depends_on = samples if self.source.settings.is_estimated else []
            tally = self._run_batch(batch, shared, depends_on)
            if shared.reference and tally.any_succeeded and not already_saved:
                save_operator(shared.reference.physics, operator_file, shared.reference.metadata)
        return tally

    def _usable_images(self, paths: Sequence[Path]) -> list[Image]:
        """The images that can be read and suit the blur. The rest fail later, each in its turn."""
        images = []
        for path in paths:
            with suppress(ValueError, OSError):
                image = read_input(path, self.job.reading, large=self.large)
                self.source.given_operator(image)
                images.append(image)
        return images

    def _run_batch(
        self,
        batch: ImageBatch,
        shared: SharedOperator | None = None,
        depends_on: Sequence[Path] = (),
    ) -> Tally:
        job = self.job
        file_access = threading.Lock()  # Threads solve at once, but read and write one at a time.

        def process(files: ResultFiles) -> None:
            with file_access:
                image = read_input(files.source, job.reading, large=self.large)
                check_writable(files.target, result_template(image), job.dtype)
                if shared:
                    physics = shared.for_image(image)
                else:
                    name = files.source.name
                    physics = observed_operator(self.source, [image], name, self.observer)
                record = self.source.record(image)
            result = self.transform(files, image, physics, record)
            with file_access:
                if "operator" in files.extras:
                    save_operator(physics, files.extras["operator"], image.metadata)
                write_result(files, result, job.dtype)
                self.observer.wrote(files.outputs)

        return batch.run(process, threads=self.threads, depends_on=depends_on)


def observed_operator(
    source: OperatorSource, images: Sequence[Image], name: str, observer: Observer
) -> BlurOperator:
    """The images' operator. The observer hears an estimate's progress and findings, by ``name``."""
    if not source.settings.is_estimated:
        return source.operator(*images)
    with observer.progress(f"{name}: the blur") as progress:
        physics = source.operator(*images, progress=progress)
    observer.blur_estimated(name, estimate_summary(physics))
    return physics
