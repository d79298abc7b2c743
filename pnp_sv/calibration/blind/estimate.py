"""`estimate_blur`: check the images, and choose the way to estimate their blur."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from pnp_sv.base.notes import note
from pnp_sv.calibration.blind.from_points import estimate_from_points
from pnp_sv.calibration.blind.from_texture import estimate_from_texture
from pnp_sv.calibration.blind.raw_frames import chroma_carriers, mosaic_to_gray
from pnp_sv.calibration.blind.refinement import as_shift_varying, refine_operator
from pnp_sv.calibration.blind.samples import ImageSamples
from pnp_sv.calibration.pictures import nan_at_bad_pixels, screen
from pnp_sv.calibration.result import EstimateReport
from pnp_sv.physics import BlurOperator, Mosaic, PSFWarning, ShiftVaryingBlur
from pnp_sv.physics.checks import format_shape
from pnp_sv.physics.export import returns_linear_physics
from pnp_sv.solvers.arrays import Layout

# A frame needs this many pixels each way to be fitted at all, and about 200 to be fitted well.
_MIN_SIDE = 12
# A voxel of unknown size is taken to be this many times as deep as it is wide.
_DEFAULT_VOXEL_ASPECT = 3.0


@returns_linear_physics
@torch.no_grad()
def estimate_blur(
    y: Any,
    start: BlurOperator | Mosaic | None = None,
    *,
    mosaic: str | None = None,
    progress: Callable[[float], object] = lambda fraction: None,
) -> ShiftVaryingBlur:
    """Estimate a smooth field of PSFs from the images that it blurred.

    The field is calibrated on stars or beads where the images have them. Otherwise a lens with few
    parameters is fitted to edges and texture all over the frame. That fit errs on the narrow side:
    a sharp image gets hardly any blur, and its sharpest parts decide. ``report["estimate"]`` says
    what was used and how uncertain the result is. Solvers allow for that as the model's ``error``.

    Args:
        y: An image in any layout that a solver takes, or a list of images of one size through the
            same optics. Its values are in proportion to the light, with NaN for pixels to ignore.
            All its channels get one estimate, unless they show points.
        start: An operator that is nearly right, to be refined. One from a `SeidelLens` or a
            `Microscope` is refined in the parameters of those optics. If it is 3-D, ``y`` is a
            volume.
        mosaic: The pattern, as `Mosaic` takes it, if the images are raw frames of a colour camera.
        progress: A function that is called with the fraction of the work that is done.
    """
    if isinstance(start, Mosaic):
        mosaic, start = start.pattern, start.blur
    if not (start is None or isinstance(start, BlurOperator)):
        raise ValueError(
            f"got a {type(start).__name__} to start from; give an operator, such as "
            "ShiftVaryingBlur(psfs, shape=y.shape) or ShiftVaryingBlur.from_lens(lens, y.shape)"
        )
    images = _as_images(y, start, mosaic)
    screened = np.stack([nan_at_bad_pixels(screen(image)) for image in images])
    carriers = None
    if mosaic is not None:
        screened = mosaic_to_gray(screened, mosaic)
        carriers = chroma_carriers(mosaic)
        if start and start.channels == 3:
            # The gray frame is mostly green, so it takes the middle of three channels.
            screened = np.pad(screened, [(0, 0), (1, 1), (0, 0), (0, 0)], constant_values=np.nan)
    voxel_aspect = _DEFAULT_VOXEL_ASPECT
    if start and start.voxel_size:
        voxel_aspect = start.voxel_size[0] / start.voxel_size[-1]
    samples = ImageSamples.from_images(screened, carriers, voxel_aspect)

    with warnings.catch_warnings(action="ignore", category=PSFWarning):
        if samples is None:
            note("no part of the image shows a blur: all is blank, clipped or missing")
            identity = ShiftVaryingBlur(np.ones((1, 1)), images.shape[2:])
            unchanged = as_shift_varying(start) if start else identity
            report = unchanged.report | {"estimate": EstimateReport(evidence="none")}
            return unchanged.changed(report=report)
        if start is not None:
            return refine_operator(start, samples, progress)
        physics = estimate_from_points(images, samples.blocks, mosaic)
        return physics or estimate_from_texture(screened, samples, progress)


def _as_images(y: Any, start: BlurOperator | None, mosaic: str | None) -> np.ndarray:
    """Check the user's images, and stack them as ``(B, C, *space)`` in single precision."""
    frame = start.shape if start else None
    axes = len(frame) if frame else 2
    is_list_of_images = isinstance(y, list | tuple) and len(y) > 0 and np.ndim(y[0]) >= axes
    batches = [Layout.of(image, frame).pack(image) for image in (y if is_list_of_images else [y])]
    shapes = {batch.shape[1:] for batch in batches}
    if len(shapes) > 1:
        raise ValueError(f"got images of shapes {sorted(shapes)}; give images of one size")
    images = np.concatenate(batches, dtype=np.float32)
    channels, *shape = images.shape[1:]
    if len(shape) == 3 and start is None:
        raise ValueError(
            "got a volume, whose blur cannot be estimated from nothing; give a start, such as "
            "ShiftVaryingBlur.from_lens(Microscope(...), shape)"
        )
    if min(shape) < _MIN_SIDE:
        raise ValueError(
            f"got a frame of {format_shape(shape)}; a blur is estimated from at least {_MIN_SIDE} "
            "pixels each way"
        )
    if mosaic is not None and (channels > 1 or len(shape) > 2):
        raise ValueError(f"got y of shape {images.shape}; give mosaics as (H, W) or (B, 1, H, W)")
    if start and mosaic is None and start.channels not in (1, channels):
        raise ValueError(f"got {channels} channels in y, and {start.channels} in the operator")
    return images
