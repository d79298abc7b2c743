"""Light that a solution leaves in its residual, and where it belongs."""

import numpy as np
import torch
from torch import Tensor

from pnp_sv.base.filters import ramp, smooth
from pnp_sv.physics.data_step import safe_ratio
from pnp_sv.physics.model import ForwardModel
from pnp_sv.sensor import Sample
from pnp_sv.sensor.points import ground_width
from pnp_sv.sensor.reading import Reading
from pnp_sv.solvers.problem import local_mean

# Extended light is conserved over regions of about this many pixels each way, in an image and in a
# volume, whose points are not fitted by themselves.
_REGION = {2: 32, 3: 8}


def lost_light(
    sample: Sample, reading: Reading, model: ForwardModel, misfit: Tensor, light: Tensor
) -> Tensor:
    """The scene that explains the local sums of a ``misfit``, both at the scale of y.

    A fit with a wrong PSF misjudges a point's light, and an aperture does not. The rest goes to
    the extended ``light`` in proportion, since priors shrink peaks more than they fill dips.
    """
    used, found = sample.measured, torch.zeros_like(light)
    if sample.points is not None:
        width = 3 * ground_width(sample.model)
        parts = model.array(misfit), sample.point_light, reading.noise
        missing, held, variance = (smooth(used * part, width) for part in parts)
        deviation = np.sqrt(variance / (2 * np.pi**0.5 * width) ** (missing.ndim - 1))
        clear = ramp(abs(missing) / deviation.clip(1e-300), 2, 4)
        share = (clear * missing / held.clip(1e-300)).clip(-0.5, 0.5)
        found = sample.points * model.to_scene(model.tensor(share))
        misfit = misfit - model.A(found)
    trust = used * (reading.extended_variance + 1e-300) / (reading.variance + 1e-300)
    lost, there = (model.tensor(trust) * part for part in (misfit, model.A(light)))
    lost, there = (local_mean(part, _REGION[part.ndim - 2]) for part in (lost, there))
    return found + light * model.to_scene(safe_ratio(lost, there).clamp(-0.25, 0.25))
