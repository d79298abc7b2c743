"""What is wrong, or merely suspicious, about the arrays that describe an operator."""

import math
import warnings
from collections.abc import Collection, Iterable
from operator import index
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pnp_sv.physics.boundary import CropPlace, Shape

#: Operators allocate in proportion to the frame, so one of over 2³⁴ pixels is refused at once.
MAX_FRAME_PIXELS = 131072**2
#: A kernel with a shorter side than this fills its box by design, so its shape is not judged.
SMALL_KERNEL = 7
_SIDES = {2: "(height, width)", 3: "(depth, height, width)"}

# The thresholds below are heuristics.
# A PSF has no light if its sum is under this share of the sum of its absolute values.
_MIN_SUM = 1e-6
# A core lies at the ends of an axis if the two outer quarters hold this share of it.
_SHARE_AT_ENDS = 0.85
# The two ends are the sides of one core if their overlap is this share of the profile's peak.
_MIN_OVERLAP = 1e-4
# A core lies in the corner if the first pixel has this share of its peak.
_SHARE_IN_CORNER = 0.25
# A PSF is off centre if its centroid is this share of the box from the middle.
_MAX_CENTROID_SHIFT = 0.2
# A PSF is cut off if a pixel on the edge of its box has this share of its peak.
_MAX_EDGE_VALUE = 0.1


class PSFWarning(UserWarning):
    """The PSFs are used as given, but are probably not what was meant."""


def real_tensor(values: Any, name: str) -> Tensor:
    """Copy finite real ``values`` to a float64 tensor. Errors call them by ``name``.

    A parameter, or a tensor that wants gradients, is checked and returned itself.
    """
    if isinstance(values, nn.Parameter) or (isinstance(values, Tensor) and values.requires_grad):
        tensor = values
    else:
        array = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"got {name} of type {array.dtype}; give an array of real numbers")
        tensor = torch.from_numpy(array.astype(np.float64, order="C"))
    if tensor.numel() == 0:
        raise ValueError(f"got empty {name}, of shape {tuple(tensor.shape)}")
    count = int((~tensor.isfinite()).sum())
    if count:
        raise ValueError(f"found {count} NaN or infinite values in the {name}; all must be finite")
    return tensor


def frame_shape(shape: Any, axes: Collection[int] = (2,)) -> Shape:
    """Check a frame's shape, which must have one of these numbers of ``axes``."""
    sides = np.asarray(shape)
    if sides.ndim != 1 or len(sides) not in axes or sides.dtype.kind not in "iu" or sides.min() < 1:
        wanted = " or ".join(_SIDES[count] for count in axes)
        raise ValueError(f"got shape={shape!r}; give the frame's {wanted} in pixels")
    if math.prod(sides.tolist()) > MAX_FRAME_PIXELS:
        limit = "131072×131072 pixels" if len(sides) == 2 else "2³⁴ voxels"
        raise ValueError(f"got a frame of {format_shape(sides)}; the limit is {limit}")
    return tuple(sides.tolist())


def format_shape(sides: Iterable[int]) -> str:
    """A shape as it is written in a message: 3×4."""
    return "×".join(map(str, sides))


def voxel_sides(size: Any, name: str, axes: int) -> tuple[float, ...] | None:
    """Check a voxel's size, which must be None or one positive length for each axis."""
    if size is None:
        return None
    sides = real_tensor(size, name)
    if sides.shape != (axes,) or sides.min() <= 0:
        order = ", ".join("zyx"[-axes:])
        raise ValueError(f"got {name}={size!r}; give ({order}) as positive lengths")
    return tuple(sides.tolist())


def as_place(place: Any, shape: Shape) -> CropPlace | None:
    """Check the `CropPlace` of a frame of ``shape``, which a saved operator holds as a list."""
    if place is None:
        return None
    corner, full_shape, circular = place
    full_shape = frame_shape(full_shape, [len(shape)])
    check_crop(corner, shape, full_shape)
    return CropPlace(tuple(map(index, corner)), full_shape, bool(circular))


def check_crop(offset: Shape, shape: Shape, frame: Shape) -> None:
    """Refuse a crop of ``shape`` at ``offset`` that does not lie within the ``frame``."""
    same_axes = len(offset) == len(shape) == len(frame)
    if not same_axes or min(offset) < 0 or (np.add(offset, shape) > frame).any():
        raise ValueError(
            f"a {format_shape(shape)} crop at {tuple(offset)} does not fit the "
            f"{format_shape(frame)} frame of the operator"
        )


def check_light(psfs: Tensor) -> None:
    """Refuse ``(n, C, *taps)`` PSFs that carry no light, and so cannot be scaled to unit sum."""
    taps = psfs.detach().flatten(2)
    sums = taps.sum(2)
    dark = sums <= _MIN_SUM * taps.abs().sum(2)
    if dark.any():
        node, channel = dark.nonzero()[0].tolist()
        raise ValueError(
            f"PSF {node} has a sum of {float(sums[node, channel]):.3g}; "
            "a PSF's sum must be above zero"
        )


def check_unwrapped(psfs: Tensor) -> None:
    """Refuse ``(n, C, *taps)`` PSFs whose core is split between the two ends of any axis."""
    light = psfs.detach().abs().sum((0, 1))
    if min(light.shape[-2:]) < SMALL_KERNEL:
        return
    # Squaring favours the core over a pedestal, and over the cone of a 3-D PSF.
    core = (light - light.median()).clamp_min(0) ** 2
    axes = list(range(-core.ndim, 0))
    at_ends = [axis for axis in axes if _lies_at_ends(core, axis)]
    if at_ends == axes and core[(0,) * core.ndim] > _SHARE_IN_CORNER * core.max():
        wrapped = axes
    else:
        wrapped = [axis for axis in at_ends if _ends_overlap(core, axis)]
    if wrapped:
        where = "in the corner" if wrapped == axes else "at the edge of its box"
        raise ValueError(
            f"the PSF has its peak {where}, as FFT code stores it; its centre must be at index "
            f"size // 2, so apply numpy.fft.fftshift with axes={wrapped}"
        )


def _profile(core: Tensor, axis: int) -> Tensor:
    """The sum over all axes but one."""
    return core.movedim(axis, 0).reshape(core.shape[axis], -1).sum(1)


def _lies_at_ends(core: Tensor, axis: int) -> bool:
    """Whether a PSF's core peaks at an end of an axis, and has little light in the middle."""
    n = core.shape[axis]
    if n <= 4:  # So short an axis has no middle.
        return False
    profile = _profile(core, axis)
    at_ends = profile.roll(n // 4)[: 2 * (n // 4) + 1].sum()
    return bool(at_ends > _SHARE_AT_ENDS * profile.sum()) and profile.argmax() in (0, 1, n - 1)


def _ends_overlap(core: Tensor, axis: int) -> bool:
    """Whether the two ends of an axis are lit in the same places, as the sides of one core are."""
    overlap = torch.minimum(core.select(axis, 0), core.select(axis, -1)).sum()
    return bool(overlap > _MIN_OVERLAP * _profile(core, axis).max())


def warn_if_suspicious(psfs: Tensor) -> None:
    """Warn of ``(n, C, *taps)`` PSFs that are far off centre or cut off."""
    taps = psfs.shape[2:]
    kernels = psfs.detach().flatten(0, 1).cpu().numpy()
    axes = tuple(range(1, kernels.ndim))
    kernels = kernels[kernels.sum(axes) > 0]
    if min(taps) < SMALL_KERNEL or not len(kernels):
        return

    sums = kernels.sum(axes)
    shifts = []
    for axis, n in enumerate(taps, 1):
        profiles = kernels.sum(tuple(other for other in axes if other != axis))
        shifts.append(abs(profiles @ (np.arange(n) - n // 2)) / sums / n)
    off_centre = np.max(shifts, 0) > _MAX_CENTROID_SHIFT
    edges = np.hstack([kernels.take([0, -1], axis).reshape(len(kernels), -1) for axis in axes])
    cut_off = edges.max(1) > _MAX_EDGE_VALUE * kernels.max(axes)

    faults = {
        "far off centre, which shifts the result; the centre is index size // 2": off_centre,
        "cut off by the box, with over a tenth of the peak at its edge; use a larger box": cut_off,
    }
    for fault, affected in faults.items():
        if affected.any():
            several = f"{affected.sum()} of {len(affected)} PSFs are"
            subject = "the PSF is" if len(affected) == 1 else several
            warnings.warn(f"{subject} {fault}", PSFWarning, stacklevel=3)
