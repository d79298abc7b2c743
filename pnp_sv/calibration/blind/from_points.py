"""Calibrate on stars or beads that happen to be in the image, if they are truly point sources."""

import warnings

import numpy as np
from scipy import ndimage

from pnp_sv.calibration.blind.crops import Crops
from pnp_sv.calibration.coverage import CoverageWarning
from pnp_sv.calibration.points.fit import fit_beads
from pnp_sv.calibration.points.sources import SourceVerdict
from pnp_sv.calibration.result import ChannelReport, EstimateReport
from pnp_sv.physics import ShiftVaryingBlur
from pnp_sv.physics.export import without_deepinv

# A calibration is slow, so it is tried only if the `blob_score` is above this.
_MIN_BLOB_SCORE = 0.25
# The sources count as points if at least this many share one shape, and if they outnumber the
# clumps. Beyond their noise they may differ by this fraction, since sharp ones are aliased.
_MIN_SOURCES = 10
_MAX_MISFIT = 0.35


def estimate_from_points(
    images: np.ndarray, blocks: Crops, mosaic: str | None
) -> ShiftVaryingBlur | None:
    """The operator from the sources in ``(B, C, H, W)`` images, or None if they are not points.

    The test is cross-validation: a smooth field of PSFs must predict sources that it has not seen.
    """
    if blob_score(blocks) < _MIN_BLOB_SCORE:
        return None
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            physics = without_deepinv(fit_beads)(images, mosaic=mosaic).physics
    except ValueError:
        return None
    channels: list[ChannelReport] = physics.report["channels"]
    points = min(channel["sources"].get(SourceVerdict.USED, 0) for channel in channels)
    clumps = max(channel["sources"].get(SourceVerdict.CLUMP, 0) for channel in channels)
    misfit = max(channel["misfit"] for channel in channels)
    if points < max(_MIN_SOURCES, clumps) or misfit > _MAX_MISFIT:
        return None

    # The calibration's warnings were held back until it was known that it would be used.
    for warning in caught:
        if issubclass(warning.category, CoverageWarning):
            warnings.warn(warning.message, stacklevel=2)
    # Wings that are too strong leave a dark ring around a bright star, so they are weakened by as
    # much as the sources differ from the fitted PSFs.
    psfs = physics.kernels.clamp_min(0) ** (1 + misfit)
    estimate = EstimateReport(evidence="points", points=points, doubt=misfit)
    return physics.changed(psfs=psfs, report=physics.report | {"estimate": estimate})


def blob_score(crops: Crops) -> float:
    """How much of the crops' curvature comes from bright round spots.

    The score is the mean of −trace · determinant of the Hessian, over the mean cube of its norm.
    It is 0.35 to 0.4 for a field of points, and 0 for edges, lines and noise.
    """
    pixels = crops.pixels.numpy()

    def derivative(order: tuple[int, int]) -> np.ndarray:
        return ndimage.gaussian_filter(pixels, 1.2, order, axes=(1, 2))[:, 3:-3, 3:-3]

    yy, xx, xy = derivative((2, 0)), derivative((0, 2)), derivative((1, 1))
    trace = yy + xx
    determinant = yy * xx - xy**2
    squared_norm = yy**2 + xx**2 + 2 * xy**2 + 1e-20
    scores = -(trace * determinant).sum((1, 2)) / (squared_norm**1.5).sum((1, 2))
    # In noise the mean is under 1.5 times the median, so such a crop gets next to no weight.
    sparsity = squared_norm.mean((1, 2)) / np.median(squared_norm, (1, 2))
    return float(np.average(scores, weights=(sparsity / 1.5 - 1).clip(1e-6, 1)))
