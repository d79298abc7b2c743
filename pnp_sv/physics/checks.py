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
        raise ValueError(f"got a frame of {by(sides)}; the limit is 131072×131072 pixels")
    return tuple(sides.tolist())


def by(sides: Iterable[int]) -> str:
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
    """Refuse ``(n, C, *taps)`` PSFs whose light is split between the corners of their box."""
    light = psfs.detach().abs().sum((0, 1))
    if min(light.shape) < 7:
        return  # A small kernel fills its box by design.
    ends = []
    for axis, n in enumerate(light.shape):
        profile, quarter = light.movedim(axis, 0).reshape(n, -1).sum(1) / light.sum(), n // 4
        rims = profile[:quarter].sum() + profile[-quarter:].sum()
        ends.append(
            rims > 0.75 and profile.argmax() in (0, 1, n - 1) and profile[-1] + profile[0] > 0
        )
    if all(ends) and light[(0,) * light.ndim] > 0.5 * light.max():
        raise ValueError(
            "the PSF has its peak in the corner, as FFT code stores it; its centre must be at "
            "index size // 2, so apply numpy.fft.fftshift"
        )


def warn_if_suspicious(psfs: Tensor) -> None:
    """Warn of ``(n, C, *taps)`` PSFs that are far off centre, on a pedestal or cut off."""
    kernels, taps = psfs.detach().flatten(0, 1).cpu().numpy(), psfs.shape[2:]
    axes = tuple(range(1, kernels.ndim))
    kernels = kernels[kernels.sum(axes) > 0]
    if min(taps) < 7 or not len(kernels):
        return  # A small kernel fills its box by design.
    total, peak = kernels.sum(axes), kernels.max(axes)
    rim = np.hstack([kernels.take([0, -1], axis).reshape(len(kernels), -1) for axis in axes])
    # A cone may fill the box of a 3-D PSF, but a pedestal also shows around its plane in focus.
    plane = kernels[:, taps[0] // 2] if len(taps) == 3 else kernels
    around = np.hstack([plane[:, 0], plane[:, -1], plane[:, :, 0], plane[:, :, -1]])
    floor = np.quantile(around, 0.25, axis=1)
    shift = [
        abs(kernels.sum(tuple({*axes} - {axis})) @ (np.arange(n) - n // 2)) / total / n
        for axis, n in enumerate(taps, 1)
    ]
    flat_rim = np.quantile(around, 0.75, axis=1) < 2 * floor
    pedestal = flat_rim & (floor * math.prod(taps) > 0.1 * total) & (floor < 0.1 * peak)
    findings = {
        "far off centre, which shifts the result; the centre is index size // 2": (
            np.max(shift, 0) > 0.2
        ),
        "on a pedestal that holds over a tenth of the light; subtract the background": pedestal,
        "cut off by the box, with over a tenth of the peak at its edge; use a larger box": (
            rim.max(1) - floor * pedestal > 0.1 * peak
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
            f"a {by(shape)} crop at {tuple(offset)} does not fit the {by(frame)} frame of the "
            "operator"
        )
