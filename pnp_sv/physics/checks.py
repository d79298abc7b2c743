"""What is wrong, or merely suspicious, about the arrays that describe an operator."""

import warnings
from operator import index
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pnp_sv.physics.boundary import Place, Shape

# 2³⁰ pixels. Operators allocate in proportion, so a larger claim is refused before they do.
MAX_FRAME_PIXELS = 131072**2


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


def frame_shape(shape: Any) -> Shape:
    sides = np.asarray(shape)
    if sides.shape != (2,) or sides.dtype.kind not in "iu" or sides.min() < 1:
        raise ValueError(f"got shape={shape!r}; give the frame's (height, width) in pixels")
    height, width = sides.tolist()
    if height * width > MAX_FRAME_PIXELS:
        raise ValueError(f"got a frame of {height}×{width}; the limit is 131072×131072 pixels")
    return height, width


def as_place(place: Any, shape: Shape) -> Place | None:
    """The `Place` of a frame from its fields, as a saved operator holds them."""
    if place is None:
        return None
    (row, col), whole, circular = place
    check_crop((row, col), shape, frame_shape(whole))
    return Place((index(row), index(col)), frame_shape(whole), bool(circular))


def check_light(psfs: Tensor) -> None:
    """Refuse ``(n, C, h, w)`` PSFs that carry no light, and so cannot be scaled to unit sum."""
    sums = psfs.detach().sum((2, 3))
    dark = sums <= 1e-6 * psfs.detach().abs().sum((2, 3))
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
    """Warn of ``(n, C, h, w)`` PSFs that are far off centre, on a pedestal or cut off."""
    kernels = psfs.detach().flatten(0, 1).cpu().numpy()
    kernels = kernels[kernels.sum((1, 2)) > 0]
    height, width = kernels.shape[1:]
    if min(height, width) < 7 or not len(kernels):
        return  # A small kernel fills its box by design.
    total, peak = kernels.sum((1, 2)), kernels.max((1, 2))
    rim = np.concatenate([kernels[:, 0], kernels[:, -1], kernels[:, :, 0], kernels[:, :, -1]], 1)
    floor = np.quantile(rim, 0.25, axis=1)
    shift = [
        abs(kernels.sum(axis) @ (np.arange(n) - n // 2)) / total / n
        for axis, n in ((2, height), (1, width))
    ]
    flat_rim = np.quantile(rim, 0.75, axis=1) < 2 * floor
    pedestal = flat_rim & (floor * height * width > 0.1 * total) & (floor < 0.1 * peak)
    findings = {
        "far off centre, which shifts the result; the centre is index size // 2": (
            np.maximum(*shift) > 0.2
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


def check_crop(offset: tuple[int, int], shape: Shape, frame: Shape) -> None:
    if min(offset) < 0 or (np.add(offset, shape) > frame).any():
        raise ValueError(
            f"a {shape[0]}×{shape[1]} crop at {tuple(offset)} does not fit the "
            f"{frame[0]}×{frame[1]} frame of the operator"
        )
