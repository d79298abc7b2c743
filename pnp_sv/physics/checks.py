"""What is wrong, or merely suspicious, about the arrays that describe an operator."""

import math
import warnings
from collections.abc import Collection, Iterable
from operator import index
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pnp_sv.physics.boundary import Place, Shape

# 2³⁴ pixels. Operators allocate in proportion, so a larger claim is refused before they do.
MAX_FRAME_PIXELS = 131072**2
_SIDES = {2: "(height, width)", 3: "(depth, height, width)"}


class PSFWarning(UserWarning):
    """The PSFs are used as given, but are probably not what was meant."""


def real_tensor(values: Any, name: str) -> Tensor:
    """A private float64 copy. A parameter, or a tensor that wants gradients, is kept itself."""
    if isinstance(values, nn.Parameter) or (isinstance(values, Tensor) and values.requires_grad):
        tensor = values
    else:
        array = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"got {name} of type {array.dtype}; give an array of real numbers")
        tensor = torch.from_numpy(array.astype(np.float64, order="C"))
    if tensor.numel() == 0:
        raise ValueError(f"got empty {name}, of shape {tuple(tensor.shape)}")
    if bad := int((~tensor.isfinite()).sum()):
        raise ValueError(f"found {bad} NaN or infinite values in the {name}; all must be finite")
    return tensor


def frame_shape(shape: Any, axes: Collection[int] = (2,)) -> Shape:
    """The sides of a frame that has one of these numbers of ``axes``."""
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
    """A voxel's positive sides, one for each axis, if it is given."""
    if size is None:
        return None
    sides = real_tensor(size, name)
    if sides.shape != (axes,) or sides.min() <= 0:
        order = ", ".join("zyx"[-axes:])
        raise ValueError(f"got {name}={size!r}; give ({order}) as positive lengths")
    return tuple(sides.tolist())


def as_place(place: Any, shape: Shape) -> Place | None:
    """The `Place` of a frame from its fields, as a saved operator holds them."""
    if place is None:
        return None
    corner, whole, circular = place
    check_crop(corner, shape, whole := frame_shape(whole, [len(shape)]))
    return Place(tuple(map(index, corner)), whole, bool(circular))


def check_light(psfs: Tensor) -> None:
    """Refuse ``(n, C, *taps)`` PSFs that carry no light, and so cannot be scaled to unit sum."""
    taps = psfs.detach().flatten(2)
    sums = taps.sum(2)
    dark = sums <= 1e-6 * taps.abs().sum(2)
    if dark.any():
        node, channel = dark.nonzero()[0].tolist()
        raise ValueError(
            f"PSF {node} has a sum of {float(sums[node, channel]):.3g}; "
            "a PSF's sum must be above zero"
        )


def check_unwrapped(psfs: Tensor) -> None:
    """Refuse ``(n, C, *taps)`` PSFs whose core is split between the two ends of any axis."""
    light = psfs.detach().abs().sum((0, 1))
    if min(light.shape[-2:]) < 7:
        return  # A small kernel fills its box by design.
    # Squaring favours the core over a pedestal, and over the cone of a 3-D PSF.
    core = (light - light.median()).clamp_min(0) ** 2
    at_an_end, split = [], []
    for axis, n in enumerate(core.shape):
        profile = core.movedim(axis, 0).reshape(n, -1).sum(1)
        ends = profile.roll(n // 4)[: 2 * (n // 4) + 1].sum()
        at_an_end.append(
            n > 4 and ends > 0.85 * profile.sum() and profile.argmax() in (0, 1, n - 1)
        )
        # The two ends are the sides of one core if they are lit in the same places.
        first, last = core.select(axis, 0), core.select(axis, -1)
        split.append(at_an_end[-1] and torch.minimum(first, last).sum() > 1e-4 * profile.max())
    in_the_corner = all(at_an_end) and core[(0,) * core.ndim] > 0.25 * core.max()
    if axes := [axis - core.ndim for axis, found in enumerate(split) if found or in_the_corner]:
        where = "in the corner" if len(axes) == core.ndim else "at the edge of its box"
        raise ValueError(
            f"the PSF has its peak {where}, as FFT code stores it; its centre must be at index "
            f"size // 2, so apply numpy.fft.fftshift with axes={axes}"
        )


def warn_if_suspicious(psfs: Tensor) -> None:
    """Warn of ``(n, C, *taps)`` PSFs that are far off centre or cut off."""
    kernels, taps = psfs.detach().flatten(0, 1).cpu().numpy(), psfs.shape[2:]
    axes = tuple(range(1, kernels.ndim))
    kernels = kernels[kernels.sum(axes) > 0]
    if min(taps) < 7 or not len(kernels):
        return  # A small kernel fills its box by design.
    total, peak = kernels.sum(axes), kernels.max(axes)
    rim = np.hstack([kernels.take([0, -1], axis).reshape(len(kernels), -1) for axis in axes])
    shift = [
        abs(kernels.sum(tuple({*axes} - {axis})) @ (np.arange(n) - n // 2)) / total / n
        for axis, n in enumerate(taps, 1)
    ]
    findings = {
        "far off centre, which shifts the result; the centre is index size // 2": (
            np.max(shift, 0) > 0.2
        ),
        "cut off by the box, with over a tenth of the peak at its edge; use a larger box": (
            rim.max(1) > 0.1 * peak
        ),
    }
    for finding, found in findings.items():
        if found.any():
            which = "the PSF is" if len(found) == 1 else f"{found.sum()} of {len(found)} PSFs are"
            warnings.warn(f"{which} {finding}", PSFWarning, stacklevel=3)


def check_crop(offset: Shape, shape: Shape, frame: Shape) -> None:
    alike = len(offset) == len(shape) == len(frame)
    if not alike or min(offset) < 0 or (np.add(offset, shape) > frame).any():
        raise ValueError(
            f"a {format_shape(shape)} crop at {tuple(offset)} does not fit the {format_shape(frame)} frame of the "
            "operator"
        )
