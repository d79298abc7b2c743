"""The ways in which an operator that is nearly right may be wrong. All numbers 0 give it back."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from pnp_sv.base.filters import ramp
from pnp_sv.calibration.blind.field import Field
from pnp_sv.calibration.blind.likeness import aberrations_of
from pnp_sv.calibration.blind.spots import softened
from pnp_sv.calibration.lens_fit import FITTED
from pnp_sv.optics import Microscope, SeidelLens
from pnp_sv.physics import ShiftVaryingBlur

# A lens's coefficients may all be off by a share, and each by another share and some waves.
_ALL, _EACH, _WAVES = 0.1, 0.15, 0.03
# A sample's index may be off by this, and its depth by a share and some micrometres.
_INDEX, _DEPTH, _MICROMETRES = 0.04, 0.3, 6.0
# PSFs may be too large or small by this share, and by this variance in pixels².
_STRETCH, _VARIANCE = 0.15, 0.1
# That holds not at all where a lens misses the first share of them, and fully from the second.
_UNEXPLAINED = 0.03, 0.12
# Two fields are the same if they differ by less than this share.
_SAME = 1e-3


@dataclass(frozen=True)
class Correction:
    """``optics`` gives the entries of the report that describe the field at some numbers.

    A fit begins at the best of the ``starts``.
    """

    field: Field
    optics: Callable[[Tensor], dict[str, Any]]
    starts: Tensor


def correction_of(start: ShiftVaryingBlur) -> Correction:
    """In the optics' own terms if the operator records them, and else a smooth change."""
    report, kernels = start.report, _like(start, start.kernels.detach().cpu())
    if "microscope" in report or "lens" in report:
        own = _of_microscope(start) if "microscope" in report else _of_lens(start)
        # PSFs that were since replaced, turned or resampled are no longer those of these optics.
        with suppress(ValueError):
            drawn = own.field.psfs(torch.zeros(own.field.count))
            if drawn.shape == kernels.shape and (drawn - kernels).norm() < _SAME * kernels.norm():
                return own
    return _of_psfs(start)


def _of_lens(start: ShiftVaryingBlur) -> Correction:
    report, size = start.report, start.psf_shape[0]
    lens = SeidelLens(**report["lens"])

    def changed(numbers: Tensor) -> SeidelLens:
        whole, *own = numbers.tolist()
        scaled = lens.scaled(1 + _ALL * whole)
        waves: dict[str, Any] = {
            name: getattr(scaled, name) + x * math.hypot(_EACH * getattr(lens, name), _WAVES)
            for name, x in zip(FITTED, own, strict=True)
        }
        return replace(scaled, **waves)

    def psfs(numbers: Tensor) -> Tensor:
        new = changed(numbers)
        drawn = [new.psf(tuple(at), size, centred=report["centred"]) for at in report["fields"]]
        return _like(start, torch.stack(drawn))

    def optics(numbers: Tensor) -> dict[str, Any]:
        return {"lens": asdict(changed(numbers)), "fields": report["fields"]}

    starts = torch.tensor([0, -1.0, 1.0])[:, None] * torch.eye(1 + len(FITTED))[0]
    return Correction(Field(start.nodes, 1 + len(FITTED), psfs), optics, starts)


def _of_microscope(start: ShiftVaryingBlur) -> Correction:
    scope, shape = Microscope(**start.report["microscope"]), start.shape
    planes = start.positions[:, 0] if len(shape) == 3 else np.zeros(len(start.positions))
    planes = planes if scope.inward or len(shape) == 2 else shape[0] - 1 - planes
    travel = planes * scope.voxel_size[0]

    def changed(numbers: Tensor) -> Microscope:
        index, depth = numbers.tolist()
        sample = max(scope.objective.sample + _INDEX * index, 1.0)
        spread = math.hypot(_DEPTH * scope.depth, _MICROMETRES)
        return replace(scope, sample=sample, depth=abs(scope.depth + spread * depth))

    def psfs(numbers: Tensor) -> Tensor:
        new = changed(numbers)
        return torch.stack([new.psf(start.psf_shape, depth=new.depth + z) for z in travel]).float()

    def optics(numbers: Tensor) -> dict[str, Any]:
        new = changed(numbers)
        return {
            "microscope": start.report["microscope"] | {"sample": new.sample, "depth": new.depth}
        }

    # At the coverslip the index changes nothing, nor does the depth where the indices match.
    starts = torch.tensor([[0, 0], [-1, 0.5], [-2.5, 0.5], [-2.5, 2]])
    return Correction(Field(start.nodes, 2, psfs), optics, starts)


def _of_psfs(start: ShiftVaryingBlur) -> Correction:
    """The PSFs change as those of the most similar lens do with its aberrations, and stretch."""
    kernels = start.kernels.detach().cpu().float()
    lens, misfit = aberrations_of(start)
    doubt, stretches = float(ramp(misfit, *_UNEXPLAINED)) ** 2, _stretches(start)
    count = lens.count if lens else 0

    def psfs(numbers: Tensor) -> Tensor:
        changed = _like(start, kernels)
        if lens:
            changed = changed + lens.psfs(numbers[:count])
        logs = np.tensordot(doubt * _STRETCH * numbers[count:-1].numpy(), stretches, 1)
        changed = torch.stack(list(map(_stretched, changed, logs)))
        return _like(start, softened(changed, doubt * _VARIANCE * numbers[-1], len(start.shape)))

    field = Field(start.nodes, count + len(stretches) + 1, psfs)
    return Correction(field, lambda numbers: {}, torch.zeros(1, field.count))


def _stretches(start: ShiftVaryingBlur) -> np.ndarray:
    """``(j, n, axes, axes)``: the logarithms of the ways in which the nodes' PSFs may stretch."""
    axes, half = len(start.shape), (np.array(start.shape) - 1) / 2
    outward = (start.positions - half) / np.hypot(*half[-2:])
    outward[:, :-2] = 0
    across = np.diag([0, 1, 1][-axes:]) * np.ones((len(outward), 1, 1))
    ways = [across]
    if np.ptp(outward, axis=0).any():
        radial = outward[:, :, None] * outward[:, None]
        ways += [radial, across * np.trace(radial, axis1=1, axis2=2)[:, None, None] - radial]
    if axes == 3:
        return np.array([*ways, np.eye(3) - across])
    return np.array([*ways, across @ np.diag([0.3, -0.3]), across @ [[0, 0.3], [0.3, 0]]])


def _stretched(psfs: Tensor, log: np.ndarray) -> Tensor:
    """``(C, *taps)`` PSFs, stretched about their centre by the exponential of a matrix."""
    matrix, centre = torch.matrix_exp(torch.from_numpy(-log)).numpy(), np.array(psfs.shape[1:]) // 2
    offset = centre - matrix @ centre
    moved = [
        ndimage.affine_transform(psf, matrix, offset, mode="grid-constant") for psf in psfs.numpy()
    ]
    return torch.from_numpy(np.stack(moved))


def _like(start: ShiftVaryingBlur, psfs: Tensor) -> Tensor:
    """As ``(n, C, *taps)``, each with a sum of 1."""
    psfs = psfs.float() if psfs.ndim > len(start.shape) + 1 else psfs[:, None].float()
    return psfs / psfs.sum(tuple(range(2, psfs.ndim)), keepdim=True).clamp_min(1e-30)
