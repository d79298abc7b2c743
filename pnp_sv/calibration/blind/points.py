"""The blur from stars or beads that happen to be in the image."""

import warnings

import numpy as np
from scipy import ndimage

from pnp_sv.calibration.blind.cuts import Cuts
from pnp_sv.calibration.coverage import CoverageWarning
from pnp_sv.calibration.points.fit import fit_beads
from pnp_sv.calibration.points.sources import Verdict
from pnp_sv.physics import ShiftVaryingBlur

# Sources are points if at least so many, and most of them, have one shape: to this share beyond
# their noise, which allows for the aliasing of sharp ones.
_FEWEST, _MISFIT = 10, 0.35
# A calibration is slow, so it is tried only if the pieces' `_spottiness` is above this.
_SPOTTY = 0.25


def from_points(y: np.ndarray, cuts: Cuts, mosaic: str | None) -> ShiftVaryingBlur | None:
    """The field of the sources in ``(B, C, H, W)`` images, if they are images of a point.

    The test is that of any calibration: a smooth field must predict sources that it has not seen.
    """
    if _spottiness(cuts) < _SPOTTY:
        return None
    try:
        with warnings.catch_warnings(record=True, action="always") as warned:
            physics = fit_beads(y, mosaic=mosaic).physics
    except ValueError:
        return None
    channels = physics.report["channels"]
    used = min(own["sources"].get(Verdict.USED, 0) for own in channels)
    unlike = max(own["sources"].get(Verdict.CLUMP, 0) for own in channels)
    misfit = max(own["misfit"] for own in channels)
    if used < max(_FEWEST, unlike) or misfit > _MISFIT:
        return None
    # Only now is the calibration used, and do its warnings concern the user.
    for warning in warned:
        if issubclass(warning.category, CoverageWarning):
            warnings.warn(warning.message, stacklevel=2)
    # Wings that are too strong leave a dark ring around a bright star, so they are weakened by as
    # much as the sources differ from the field.
    found = {"evidence": "points", "points": used, "doubt": misfit}
    psfs = physics.kernels.clamp_min(0) ** (1 + misfit)
    return physics.changed(psfs=psfs, report=physics.report | {"estimate": found})


def _spottiness(cuts: Cuts) -> float:
    """How much of the pieces' curvature is that of bright round spots: about 0.35 for a field of
    points, and 0 for edges, lines and noise.

    That is the third moment −trace · determinant of the Hessian. Pieces of noise count for little.
    """
    pixels = cuts.pixels.numpy()
    a, b, c = (
        ndimage.gaussian_filter(pixels, 1.2, order, axes=(1, 2))[:, 3:-3, 3:-3]
        for order in ((2, 0), (0, 2), (1, 1))
    )
    size = a**2 + b**2 + 2 * c**2 + 1e-20
    spots = -((a + b) * (a * b - c**2)).sum((1, 2)) / (size**1.5).sum((1, 2))
    structure = (size.mean((1, 2)) / np.median(size, (1, 2)) / 1.5 - 1).clip(1e-6, 1)
    return float(np.average(spots, weights=structure))
