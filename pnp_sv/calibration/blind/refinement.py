"""Semi-blind estimation: refine an operator that is nearly right, from the images it blurred."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pnp_sv.calibration.blind.corrections import correction_model
from pnp_sv.calibration.blind.map_fit import MAPFit
from pnp_sv.calibration.blind.samples import ImageSamples
from pnp_sv.calibration.blind.uncertainty import psf_uncertainty
from pnp_sv.calibration.result import EstimateReport
from pnp_sv.physics import BlurOperator, ShiftVaryingBlur
from pnp_sv.physics.nodes import corner_to_corner

# Each round has two steps. Outliers are down-weighted once the first rounds have come close.
_ROUNDS = 5
_FIRST_ROBUST_ROUND = 2
# A robust round that moves the standardised parameters by less than this is the last.
_STEP_TOLERANCE = 0.03
# An operator that has no nodes is sampled at up to this many along each axis.
_MAX_NODES_PER_AXIS = 9
# These entries of a report describe the optics, and would be stale once the PSFs have changed.
_OPTICS_KEYS = "lens", "fields", "microscope", "parts"


def refine_operator(
    start: BlurOperator, samples: ImageSamples, progress: Callable[[float], object]
) -> ShiftVaryingBlur:
    """Fit a small correction to ``start``. Its nodes, boundary and each PSF's sum are kept."""
    start = as_shift_varying(start)
    correction = correction_model(start)
    fits = (MAPFit.start(samples, correction.psf_model, guess) for guess in correction.guesses)
    fit = min(fits, key=lambda fit: fit.cost)
    for index in range(_ROUNDS):
        progress((index + 1) / (_ROUNDS + 1))
        robust = index >= _FIRST_ROBUST_ROUND
        previous = fit.parameters
        fit = fit.optimise(2, robust=robust)
        if robust and (fit.parameters - previous).norm() < _STEP_TOLERANCE:
            break

    parameters = james_stein(fit.parameters, fit.covariance)
    old_psfs = start.kernels.detach().cpu()
    gains = old_psfs.sum(tuple(range(2, old_psfs.ndim)), keepdim=True)
    psfs = correction.psf_model.psfs(parameters) * gains

    voxel = np.array(start.voxel_size or [samples.voxel_aspect, 1, 1][-len(start.shape) :])
    uncertainty = psf_uncertainty(fit, voxel[-1] / voxel)
    report = {key: entry for key, entry in start.report.items() if key not in _OPTICS_KEYS}
    report |= correction.describe_optics(parameters)
    report["estimate"] = EstimateReport(
        evidence="texture",
        blocks=len(samples.blocks),
        doubt=uncertainty.relative_error,
        changed=float((psfs - old_psfs).norm() / old_psfs.norm()),
    )
    error = max(uncertainty.model_error, start.error)
    return start.rebuild(start.arguments() | {"psfs": psfs, "error": error, "report": report})


def james_stein(parameters: Tensor, covariance: Tensor) -> Tensor:
    """Shrink a correction by 1 − 1/χ², so that one which chance could explain is not made.

    χ² is its squared length under the data's information: the posterior's precision less the
    prior's, which is the identity.
    """
    information = covariance.inverse() - torch.eye(len(parameters))
    chi_squared = float(parameters @ information @ parameters)
    return parameters * (1 - 1 / max(chi_squared, 1))


def as_shift_varying(physics: BlurOperator) -> ShiftVaryingBlur:
    """Any operator as PSFs at nodes. One of another class is sampled on a grid."""
    if isinstance(physics, ShiftVaryingBlur):
        return physics
    counts = np.ceil(np.divide(physics.shape, physics.variation_length())) + 1
    grid = tuple(counts.clip(max=_MAX_NODES_PER_AXIS).astype(int))
    positions = corner_to_corner(grid, physics.shape)
    settings = BlurOperator.arguments(physics)
    return ShiftVaryingBlur(
        physics.psfs_at(positions), positions=positions, normalize=False, pedestal=0, **settings
    )
