"""Carrying out a `DeblurJob` on images that a viewer holds in memory, whole or in part."""

import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pnp_sv.base.notes import collected_notes
from pnp_sv.digest import digest
from pnp_sv.io import Image, write_image
from pnp_sv.io.files import files_of
from pnp_sv.io.lazy import Box
from pnp_sv.physics import BlurOperator
from pnp_sv.pipeline.job import CalibrateJob, DeblurJob
from pnp_sv.pipeline.operator_files import save_operator
from pnp_sv.pipeline.regions import restore_region
from pnp_sv.pipeline.runners.deblurrer import Deblurrer, estimate_findings
from pnp_sv.pipeline.runners.image_files import with_voxel_size


class CachedBlur(NamedTuple):
    """An operator that a later run can use again, since an estimate or a calibration is slow.

    Attributes:
        record: What a result's history says of the blur.
        source_table: The table of a calibration's beads or stars, if there was one.
        data: The array of the image that the operator was made for.
        key: A hash of everything else that decided the operator.
    """

    physics: BlurOperator
    record: dict[str, Any]
    source_table: dict[str, list] | None
    data: Any
    key: str


class Restoration(NamedTuple):
    """A ``result`` whose first pixel lies at the index ``corner`` of the input's array."""

    result: Image
    corner: tuple[int, ...]
    blur: CachedBlur
    notes: list[str]


@dataclass(frozen=True)
class InMemoryJob:
    """A job whose input files are replaced by images, and whose result is returned, not written.

    Attributes:
        image: Stands for the one image that the ``job`` names.
        blur_image: Stands for the job's PSF file, or for the picture of the ``calibration``.
        calibration: The calibration that gives the job's operator.
    """

    job: DeblurJob
    image: Image
    blur_image: Image | None = None
    calibration: CalibrateJob | None = None

    def run(
        self,
        progress: Callable[[str, float], object],
        region: Box | None = None,
        cached: CachedBlur | None = None,
    ) -> Restoration:
        """Restore the image, or a ``region`` of its array. A ``cached`` blur serves if it fits.

        ``progress`` is called with the title of a step and the fraction of it that is done.
        """
        reading = self.job.reading
        image = replace(self.image, axes=(reading.axes or self.image.axes).upper())
        image = with_voxel_size(image, reading.voxel_size)
        with collected_notes() as notes:
            deblurrer = Deblurrer(self.job)
            key = self._blur_key()
            if cached and cached.data is image.data and cached.key == key:
                blur = cached
            else:
                blur = self._find_blur(deblurrer, image, key, partial(progress, "Finding the blur"))
            restore = partial(
                deblurrer.deblur,
                record=blur.record,
                name=self.job.images[0].name,
                progress=partial(progress, "Restoring"),
            )
            if region is None:
                result = restore(image, blur.physics)
                corner = (0,) * image.data.ndim
            else:
                result, corner = restore_region(image, blur.physics, region, restore)
        lines = [*estimate_findings(blur.physics, blur.record), *notes]
        return Restoration(result, corner, blur, list(dict.fromkeys(lines)))

    def _blur_key(self) -> str:
        """A hash of the settings, the files and the ``blur_image`` that decide the operator."""
        job = self.job
        blur = job.blurs[0]
        if self.blur_image is not None:
            content: Any = np.asarray(self.blur_image.data)
        else:
            content = files_of(blur.psf_file) if blur.psf_file else None
        # `digest` hashes the content of any path, so paths that only stand for images are left out.
        settings = asdict(blur) | {"psf": str(blur.psf)}
        calibration = None
        if self.calibration:
            calibration = asdict(self.calibration) | {"images": None, "output": None}
        return digest(settings, content, calibration, job.reading, job.mask, job.solver.saturation)

    def _find_blur(
        self, deblurrer: Deblurrer, image: Image, key: str, progress: Callable[[float], object]
    ) -> CachedBlur:
        """Build the operator. A ``blur_image`` goes through a file, as it would in the command."""
        settings = self.job.blurs[0]
        table = None
        with tempfile.TemporaryDirectory() as folder:
            picture = Path(folder, "layer.tif")
            if self.blur_image is not None:
                write_image(picture, replace(self.blur_image, uncertainty=None))
                settings = replace(settings, psf=picture)
            if self.calibration:
                operator_file = Path(folder, "blur.safetensors")
                table = _calibrate(self.calibration, picture, operator_file, progress)
                settings = replace(settings, psf=operator_file)
            source = deblurrer.operator_source(settings)
            physics = source.operator(image, progress=progress)
            return CachedBlur(physics, source.record(image), table, image.data, key)


def _calibrate(
    job: CalibrateJob, picture: Path, output: Path, progress: Callable[[float], object]
) -> dict[str, list] | None:
    """Save the operator that a picture gives. Returns the table of its sources, if it has any."""
    from pnp_sv.pipeline.runners.calibrate import fit_calibration

    calibration, frames = fit_calibration(job, [picture], progress)
    save_operator(calibration.physics, output, frames.metadata)
    return calibration.table() if job.target == "points" else None
