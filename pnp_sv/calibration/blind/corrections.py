"""Models of how an operator that is nearly right may be wrong. Parameters of 0 leave it as it is.

The constants are prior standard deviations, unless they say otherwise.
"""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from pnp_sv.base.filters import ramp
from pnp_sv.calibration.blind.fast_psfs import add_variance
from pnp_sv.calibration.blind.nearest_lens import fit_nearest_lens
from pnp_sv.calibration.blind.psf_model import PSFModel
from pnp_sv.calibration.lens_fit import FITTED_COEFFICIENTS
from pnp_sv.optics import Microscope, SeidelLens
from pnp_sv.physics import ShiftVaryingBlur

# One relative error scales all of a lens's coefficients together. Each coefficient also has an
# independent error, with a part in proportion to its value and a fixed part in waves.
_COMMON_RELATIVE_STD = 0.1
_COEFFICIENT_RELATIVE_STD = 0.15
_COEFFICIENT_STD = 0.03
# A sample's refractive index has an absolute error. Its depth has a relative one, and one in µm.
_INDEX_STD = 0.04
_DEPTH_RELATIVE_STD = 0.3
_DEPTH_STD = 6.0
# Other PSFs have a relative error in their size, and an error in their variance, in pixels².
_STRETCH_STD = 0.15
_VARIANCE_STD = 0.1
# Those two errors are phased in over this range of the nearest lens's residual. Below it, that
# lens's aberrations are the better model.
_RESIDUAL_RANGE = 0.03, 0.12
# Optics still describe an operator if they give its PSFs to within this relative difference.
_MATCH_TOLERANCE = 1e-3


@dataclass(frozen=True)
class CorrectionModel:
    """A model of an operator's PSFs, each scaled to unit sum, near their given values.

    Attributes:
        describe_optics: The function from parameters to the report's entries for those optics.
        guesses: Rows of parameters. A fit starts from the best of them.
    """

    psf_model: PSFModel
    describe_optics: Callable[[Tensor], dict[str, Any]]
    guesses: Tensor


def correction_model(start: ShiftVaryingBlur) -> CorrectionModel:
    """Vary the microscope or the lens that ``start`` records, or else deform its PSFs smoothly."""
    if "microscope" in start.report:
        correction = _vary_microscope(start)
    elif "lens" in start.report:
        correction = _vary_lens(start)
    else:
        return _deform_psfs(start)
    # PSFs that were since replaced, rotated or resampled are no longer those of the optics.
    return correction if _reproduces(correction.psf_model, start) else _deform_psfs(start)


def _reproduces(model: PSFModel, start: ShiftVaryingBlur) -> bool:
    """Whether the ``model``, with all parameters at 0, gives the PSFs of ``start``."""
    try:
        drawn = model.psfs(torch.zeros(model.parameter_count))
    except ValueError:
        return False
    psfs = _normalise(start.kernels.detach().cpu())
    return drawn.shape == psfs.shape and bool(
        (drawn - psfs).norm() < _MATCH_TOLERANCE * psfs.norm()
    )


def _vary_lens(start: ShiftVaryingBlur) -> CorrectionModel:
    """The first parameter scales all coefficients, and each of the others changes one."""
    lens = SeidelLens(**start.report["lens"])
    size = start.psf_shape[0]

    def lens_at(parameters: Tensor) -> SeidelLens:
        common_error, *errors = parameters.tolist()
        scaled = lens.scaled(1 + _COMMON_RELATIVE_STD * common_error)
        coefficients: dict[str, Any] = {}
        for name, error in zip(FITTED_COEFFICIENTS, errors, strict=True):
            std = math.hypot(_COEFFICIENT_RELATIVE_STD * getattr(lens, name), _COEFFICIENT_STD)
            coefficients[name] = getattr(scaled, name) + error * std
        return replace(scaled, **coefficients)

    def psfs(parameters: Tensor) -> Tensor:
        varied = lens_at(parameters)
        points, centred = start.report["fields"], start.report["centred"]
        drawn = [varied.psf(tuple(point), size, centred=centred) for point in points]
        return _normalise(torch.stack(drawn)[:, None])

    def describe_optics(parameters: Tensor) -> dict[str, Any]:
        return {"lens": asdict(lens_at(parameters)), "fields": start.report["fields"]}

    count = 1 + len(FITTED_COEFFICIENTS)
    guesses = torch.zeros(3, count)
    guesses[:, 0] = torch.tensor([0, -1, 1])
    return CorrectionModel(PSFModel(start.nodes, count, psfs), describe_optics, guesses)


def _vary_microscope(start: ShiftVaryingBlur) -> CorrectionModel:
    """The two parameters change the sample's refractive index and the stack's depth."""
    scope = Microscope(**start.report["microscope"])
    if len(start.shape) == 2:
        planes = np.zeros(len(start.positions))
    elif scope.inward:
        planes = start.positions[:, 0]
    else:
        planes = start.shape[0] - 1 - start.positions[:, 0]
    node_depths = planes * scope.voxel_size[0]
    depth_std = math.hypot(_DEPTH_RELATIVE_STD * scope.depth, _DEPTH_STD)

    def microscope_at(parameters: Tensor) -> Microscope:
        index_error, depth_error = parameters.tolist()
        index = max(scope.objective.sample + _INDEX_STD * index_error, 1.0)
        return replace(scope, sample=index, depth=abs(scope.depth + depth_std * depth_error))

    def psfs(parameters: Tensor) -> Tensor:
        varied = microscope_at(parameters)
        drawn = [varied.psf(start.psf_shape, depth=varied.depth + z) for z in node_depths]
        return torch.stack(drawn).float()

    def describe_optics(parameters: Tensor) -> dict[str, Any]:
        varied = microscope_at(parameters)
        changes = {"sample": varied.sample, "depth": varied.depth}
        return {"microscope": start.report["microscope"] | changes}

    # At the coverslip the index changes nothing, nor does the depth where the indices match. So
    # the gradient can vanish at 0, and the other guesses lie deeper in a sample of lower index.
    guesses = torch.tensor([[0, 0], [-1, 0.5], [-2.5, 0.5], [-2.5, 2]])
    return CorrectionModel(PSFModel(start.nodes, 2, psfs), describe_optics, guesses)


def _deform_psfs(start: ShiftVaryingBlur) -> CorrectionModel:
    """The parameters are the nearest lens's aberrations, some stretches, and an added variance."""
    given_psfs = _normalise(start.kernels.detach().cpu())
    lens = fit_nearest_lens(start)
    lens_count = lens.changes.parameter_count if lens.changes else 0
    freedom = float(ramp(lens.residual, *_RESIDUAL_RANGE)) ** 2
    stretch_basis = _stretch_basis(start)

    def psfs(parameters: Tensor) -> Tensor:
        deformed = given_psfs
        if lens.changes:
            deformed = deformed + lens.changes.psfs(parameters[:lens_count])
        stretches = freedom * _STRETCH_STD * parameters[lens_count:-1].numpy()
        log_matrices = np.tensordot(stretches, stretch_basis, 1)
        deformed = torch.stack(list(map(_stretch, deformed, log_matrices)))
        variance = freedom * _VARIANCE_STD * parameters[-1]
        return _normalise(add_variance(deformed, variance, len(start.shape)))

    count = lens_count + len(stretch_basis) + 1
    return CorrectionModel(
        psf_model=PSFModel(start.nodes, count, psfs),
        describe_optics=lambda parameters: {},
        guesses=torch.zeros(1, count),
    )


def _stretch_basis(start: ShiftVaryingBlur) -> np.ndarray:
    """The j ways in which the PSFs may stretch, as ``(j, nodes, axes, axes)`` log matrices."""
    axes = len(start.shape)
    half_frame = (np.array(start.shape) - 1) / 2
    outward = (start.positions - half_frame) / np.hypot(*half_frame[-2:])
    outward[:, :-2] = 0
    lateral = np.diag([0, 1, 1][-axes:]) * np.ones((len(outward), 1, 1))
    basis = [lateral]
    if np.ptp(outward, axis=0).any():
        # Radial and tangential stretches grow with the square of the distance from the axis.
        radial = outward[:, :, None] * outward[:, None]
        tangential = lateral * np.trace(radial, axis1=1, axis2=2)[:, None, None] - radial
        basis += [radial, tangential]
    if axes == 3:
        basis.append(np.eye(3) - lateral)
    else:
        # A uniform elongation, along the axes or the diagonals, is less likely than a wrong size.
        basis += [lateral @ np.diag([0.3, -0.3]), lateral @ [[0, 0.3], [0.3, 0]]]
    return np.array(basis)


def _stretch(psfs: Tensor, log_matrix: np.ndarray) -> Tensor:
    """Stretch ``(C, *taps)`` PSFs about their centre, by the exponential of ``log_matrix``."""
    inverse = torch.matrix_exp(torch.from_numpy(-log_matrix)).numpy()
    centre = np.array(psfs.shape[1:]) // 2
    offset = centre - inverse @ centre
    stretched = [
        ndimage.affine_transform(psf, inverse, offset, mode="grid-constant") for psf in psfs.numpy()
    ]
    return torch.from_numpy(np.stack(stretched))


def _normalise(psfs: Tensor) -> Tensor:
    """Scale each of ``(n, C, *taps)`` PSFs to unit sum, in single precision."""
    psfs = psfs.float()
    return psfs / psfs.sum(tuple(range(2, psfs.ndim)), keepdim=True).clamp_min(1e-30)
