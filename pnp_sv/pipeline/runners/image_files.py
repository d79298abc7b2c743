"""Reading a job's images, and writing its results."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL.ExifTags import Base as ExifTag

from pnp_sv.base.atomic import hidden_sibling, remove_path
from pnp_sv.io import Image, read_image, write_image
from pnp_sv.io.exif import exif_tags, orientation_exif
from pnp_sv.io.lazy import lazy_map
from pnp_sv.io.writing import value_scale
from pnp_sv.pipeline.batch import ResultFiles
from pnp_sv.pipeline.settings import ReadSettings


def read_input(path: Path, reading: ReadSettings, *, large: bool) -> Image:
    """Read an image, with the user's corrections. ``large`` is as for `read_image`."""
    image = read_image(path, axes=reading.axes, mosaic=reading.mosaic, large=large)
    return with_voxel_size(image, reading.voxel_size)


def with_voxel_size(image: Image, voxel_size: tuple[float, ...] | None) -> Image:
    """The image with (z, y, x) or (y, x), in µm, in place of the sizes that its file states."""
    if not voxel_size:
        return image
    *_, height, width = voxel_size
    z_step = voxel_size[0] if len(voxel_size) == 3 else image.metadata.z_step
    metadata = replace(image.metadata, pixel_size=(height, width), z_step=z_step)
    return replace(image, metadata=metadata)


def checkpoint_folder(target: Path) -> Path:
    """The hidden folder in which a result's finished blocks wait until it is written."""
    return hidden_sibling(target, "blocks")


def write_result(files: ResultFiles, result: Image, dtype: str | None) -> None:
    """Write a result, and its uncertainty if that goes into a separate file.

    Existing files are replaced, so the caller must hold the paths through a `Guard`.
    """
    if uncertainty_file := files.extras.get("uncertainty"):
        scale = value_scale(result, files.target, dtype)
        write_image(uncertainty_file, _uncertainty_image(result, scale), overwrite=True)
        result = replace(result, uncertainty=None)
    write_image(files.target, result, dtype=dtype, overwrite=True)
    remove_path(checkpoint_folder(files.target))


def _uncertainty_image(result: Image, scale: float) -> Image:
    """A result's standard deviations, with its geometry but without its encoding or its header.

    They are in the units of the result's file, whose values are multiplied by ``scale``.
    """
    deviations = lazy_map(result.uncertainty, np.float32, lambda values: values * scale)
    source = result.metadata
    native = {
        key: entry for key, entry in source.native.items() if not key.startswith(("fits", "photo"))
    }
    metadata = replace(
        source,
        history=(*source.history, "pnp-sv: one standard deviation of that result"),
        native=native,
        srgb=False,
        curve=None,
        icc_profile=None,
        black=None,
        white=result.white * scale,
        exif=orientation_exif(exif_tags(source.exif).get(ExifTag.Orientation)),
    )
    return Image(deviations, result.axes, metadata)
