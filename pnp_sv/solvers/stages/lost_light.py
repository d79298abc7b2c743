"""The ``lost_light`` stage: flux is conserved around each point, and over wide regions.

A fit with a wrong PSF misjudges a point's flux, and aperture photometry does not. Priors also
shrink peaks more than they fill dips. Both leave light in the residual, whose local sums are given
back to the scene. The constants of this module are heuristics.
"""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from pnp_sv.base.filters import ramp
from pnp_sv.kernels.smoothing import smooth
from pnp_sv.physics.data_step import safe_ratio
from pnp_sv.sensor.points import local_background_width
from pnp_sv.solvers.averages import local_mean
from pnp_sv.solvers.problems.image import ImageProblem

if TYPE_CHECKING:
    from pnp_sv.solvers.measurement import FrameMeasurement

# Extended light is conserved over regions of about this many pixels each way, in 2-D and in 3-D.
# They are smaller in a volume, whose points are not fitted apart.
_REGION_REACH = {2: 32, 3: 8}
# The correction of a point begins at the first SNR of its aperture, and is whole at the second.
_APERTURE_SNR = 2, 4
# The flux of a point, and of a region, changes by no more than these shares.
_MOST_POINT_CHANGE, _MOST_REGION_CHANGE = 0.5, 0.25


def with_conserved_flux(frame: "FrameMeasurement", problem: ImageProblem, x: Tensor) -> Tensor:
    """Scale the points and the extended light of x, so that the residual sums to zero locally."""
    if "lost_light" not in frame.assumptions.stages:
        return x
    sample, corrected, model = frame.sample, frame.corrected, frame.model
    # Both of these are at the scale of the user's y.
    residual = frame.unit * problem.residual(x)
    light = frame.unit * (x - problem.lower_bound).clamp_min(0)

    point_change = torch.zeros_like(light)
    if sample.points is not None:
        relative_change = _missing_point_flux(frame, model.to_array(residual))
        point_change = sample.points * model.to_scene(model.to_tensor(relative_change))
        residual = residual - model.A(point_change)

    # Pixels that a point dominates say little of the extended light.
    extended_share = (corrected.extended_variance + 1e-300) / (corrected.variance + 1e-300)
    weights = model.to_tensor(sample.measured * extended_share)
    reach = _REGION_REACH[x.ndim - 2]
    missing = local_mean(weights * residual, reach)
    present = local_mean(weights * model.A(light), reach)
    region_change = safe_ratio(missing, present).clamp(-_MOST_REGION_CHANGE, _MOST_REGION_CHANGE)
    return x + (point_change + light * model.to_scene(region_change)) / frame.unit


def _missing_point_flux(frame: "FrameMeasurement", residual: np.ndarray) -> np.ndarray:
    """Return the residual over the points' light, both summed in Gaussian apertures."""
    sample = frame.sample
    width = 3 * local_background_width(sample.model)
    missing = smooth(sample.measured * residual, width)
    present = smooth(sample.measured * sample.point_light, width)
    variance = smooth(sample.measured * frame.corrected.noise_variance, width)
    aperture_pixels = (2 * np.pi**0.5 * width) ** (missing.ndim - 1)
    snr = abs(missing) / np.sqrt(variance / aperture_pixels).clip(1e-300)
    share = ramp(snr, *_APERTURE_SNR) * missing / present.clip(1e-300)
    return share.clip(-_MOST_POINT_CHANGE, _MOST_POINT_CHANGE)
