"""`estimate_blur`: an operator from the blurred images alone, or one mended by them."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from pnp_sv.calibration.blind.evidence import Evidence, screened, without_pattern
from pnp_sv.calibration.blind.mending import as_psfs, mended
from pnp_sv.calibration.blind.points import from_points
from pnp_sv.calibration.blind.texture import from_texture
from pnp_sv.physics import BlurOperator, Mosaic, PSFWarning, ShiftVaryingBlur
from pnp_sv.physics.checks import format_shape
from pnp_sv.solvers.arrays import Layout

logger = logging.getLogger("pnp_sv")

_SMALLEST_SIDE = 12
# A voxel of unknown size is taken to be so many times as deep as wide.
_USUAL_ASPECT = 3.0


@torch.no_grad()
def estimate_blur(
    y: Any,
    start: BlurOperator | Mosaic | None = None,
    *,
    mosaic: str | None = None,
    progress: Callable[[float], object] = lambda fraction: None,
) -> ShiftVaryingBlur:
    """A smooth field of PSFs from the images that it blurred.

    It is calibrated on stars or beads where the images have them. Otherwise it is a lens of few
    parameters, fitted to edges and texture all over the frame. That errs narrow: a sharp image gets
    hardly any blur, and its sharpest parts decide. ``report["estimate"]`` says what was used and
    how sure the result is, and its ``error`` carries that into a solver.

    Args:
        y: An image in any layout that a solver takes, or a list of images of one size through the
            same optics. Its values are in proportion to the light, with NaN for pixels to ignore.
            All its channels get one estimate, unless they show points.
        start: An operator that is nearly right, to be mended. One from a `SeidelLens` or a
            `Microscope` is mended in its own parameters. If it is 3-D, ``y`` is a volume.
        mosaic: The pattern, as `Mosaic` takes it, if the images are raw frames of a colour camera.
    """
    if isinstance(start, Mosaic):
        start, mosaic = start.blur, start.pattern
    if not (start is None or isinstance(start, BlurOperator)):
        raise ValueError(
            f"got a {type(start).__name__} to start from; give an operator, such as "
            "ShiftVaryingBlur(psfs, shape=y.shape) or ShiftVaryingBlur.from_lens(lens, y.shape)"
        )
    images = _images(y, start, mosaic)
    gray, carriers = screened(images), None
    if mosaic is not None:
        gray, carriers = without_pattern(gray, mosaic)
        if start and start.channels == 3:  # A gray frame is mostly green.
            gray = np.pad(gray, [(0, 0), (1, 1), (0, 0), (0, 0)], constant_values=np.nan)
    voxel = start.voxel_size if start and start.voxel_size else (_USUAL_ASPECT, 1)
    evidence = Evidence.of(gray, carriers, voxel[0] / voxel[-1])

    with warnings.catch_warnings(action="ignore", category=PSFWarning):
        if evidence is None:
            logger.warning("no part of the image shows a blur: all is blank, clipped or missing")
            same = as_psfs(start) if start else ShiftVaryingBlur(np.ones((1, 1)), images.shape[2:])
            return same.changed(report=same.report | {"estimate": {"evidence": "none"}})
        if start is not None:
            return mended(start, evidence, progress)
        points = from_points(images, evidence.blocks.cuts, mosaic)
        return points or from_texture(gray, evidence, progress)


def _images(y: Any, start: BlurOperator | None, mosaic: str | None) -> np.ndarray:
    """As ``(B, C, *space)``."""
    frame = start.shape if start else None
    several = isinstance(y, list | tuple) and len(y) and np.ndim(y[0]) >= len(frame or "HW")
    parts = [Layout.of(part, frame).pack(part) for part in (y if several else [y])]
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        raise ValueError(f"got images of shapes {sorted(shapes)}; give images of one size")
    images = np.concatenate(parts, dtype=np.float32)
    channels, *shape = images.shape[1:]
    if len(shape) == 3 and start is None:
        raise ValueError(
            "got a volume, whose blur cannot be estimated from nothing; give a start, such as "
            "ShiftVaryingBlur.from_lens(Microscope(...), shape)"
        )
    if min(shape) < _SMALLEST_SIDE:
        raise ValueError(
            f"got a frame of {format_shape(shape)}; a blur is estimated from at least {_SMALLEST_SIDE} "
            "pixels each way"
        )
    if mosaic is not None and (channels > 1 or len(shape) > 2):
        raise ValueError(f"got y of shape {images.shape}; give mosaics as (H, W) or (B, 1, H, W)")
    if start and mosaic is None and start.channels not in (1, channels):
        raise ValueError(f"got {channels} channels in y, and {start.channels} in the operator")
    return images
