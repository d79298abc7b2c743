"""An operator that is nearly right, mended by the images that came through it."""

from collections.abc import Callable

import numpy as np
import torch

from pnp_sv.calibration.blind.corrections import correction_of
from pnp_sv.calibration.blind.doubt import uncertainty
from pnp_sv.calibration.blind.evidence import Evidence
from pnp_sv.physics import BlurOperator, ShiftVaryingBlur
from pnp_sv.physics.nodes import corner_to_corner

_ROUNDS, _MOST_NODES = 5, 9
# The entries of a report that describe the PSFs as they were.
_OPTICS = "lens", "fields", "microscope", "parts"


def mended(
    start: BlurOperator, evidence: Evidence, progress: Callable[[float], object]
) -> ShiftVaryingBlur:
    start = as_psfs(start)
    correction = correction_of(start)
    fits = (evidence.fit(correction.field, numbers) for numbers in correction.starts)
    fit = min(fits, key=lambda fit: fit.cost)
    for done in range(_ROUNDS):
        progress((done + 1) / (_ROUNDS + 1))
        before, fit = fit.numbers, fit.descended(2, robust=done > 1)
        if done > 1 and (fit.numbers - before).norm() < 0.03:
            break

    # James and Stein's shrinkage: a change that chance alone could ask for is not made.
    gained = fit.covariance.inverse() - torch.eye(len(fit.numbers))
    surprise = float(fit.numbers @ gained @ fit.numbers)
    numbers = fit.numbers * (1 - 1 / max(surprise, 1))
    kernels = start.kernels.detach().cpu()
    psfs = correction.field.psfs(numbers) * kernels.sum(tuple(range(2, kernels.ndim)), keepdim=True)

    voxel = np.array(start.voxel_size or [evidence.aspect, 1, 1][-len(start.shape) :])
    error, doubt = uncertainty(fit, voxel[-1] / voxel)
    found = {"evidence": "texture", "blocks": len(fit.weights), "doubt": doubt}
    found["changed"] = float((psfs - kernels).norm() / kernels.norm())
    kept = {name: entry for name, entry in start.report.items() if name not in _OPTICS}
    report = kept | correction.optics(numbers) | {"estimate": found}
    changes = {"psfs": psfs, "error": max(error, start.error), "report": report}
    return start.rebuild(start.arguments() | changes)


def as_psfs(physics: BlurOperator) -> ShiftVaryingBlur:
    """Any other operator's PSFs are sampled on a grid."""
    if isinstance(physics, ShiftVaryingBlur):
        return physics
    counts = np.ceil(np.divide(physics.shape, physics.variation_length())) + 1
    places = corner_to_corner(tuple(counts.clip(max=_MOST_NODES).astype(int)), physics.shape)
    settings = BlurOperator.arguments(physics)
    return ShiftVaryingBlur(
        physics.psfs_at(places), positions=places, normalize=False, pedestal=0, **settings
    )
