"""Fluorescence microscopes, wide-field and confocal, whose PSF changes with depth."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pnp_sv.optics.channel import Channel
from pnp_sv.optics.field import PSFField
from pnp_sv.optics.focusing import Objective

#: One value for all channels, or one for each.
PerChannel = float | Sequence[float | None] | None

AIR, WATER, OIL, GLASS = 1.0, 1.333, 1.518, 1.52
#: Excitation over emission wavelength for common dyes, such as 488 nm for 520 nm.
STOKES_RATIO = 0.94

#: Depth nodes are added until a PSF between two is their mix to within this share of its norm.
_TOLERANCE, _MOST_NODES = 0.05, 12
_LARGEST_SIDE, _MOST_VOXELS = 1025, 2**26
# A solve holds about so many bytes for each voxel of a block with its margin. By default it may
# take this much memory, and a block is at least this many pixels across.
_BYTES_PER_VOXEL, _MEMORY, _BLOCK = 110, 2.5 * 2**30, 256

_INDEX, _LIGHT = (1, 2, "a refractive index"), (0.1, 3, "a wavelength in micrometres")
_THICKNESS = 0, 2000, "a thickness in micrometres"
_RANGES = {
    "na": (0.01, 2, "a numerical aperture"),
    "wavelength": _LIGHT,
    "excitation": _LIGHT,
    "pinhole": (0.01, 20, "a diameter in Airy units"),
    "immersion": _INDEX,
    "sample": _INDEX,
    "coverslip": _INDEX,
    "design_coverslip": _INDEX,
    "thickness": _THICKNESS,
    "design_thickness": _THICKNESS,
    "depth": (-2000, 2000, "a depth in micrometres"),
}
_PER_CHANNEL = "wavelength", "excitation", "pinhole"


class SamplingWarning(UserWarning):
    """The voxels are too large for the detail that the optics pass."""


@dataclass(frozen=True, kw_only=True)
class Microscope:
    """The vectorial PSF of an objective that looks through a coverslip. Lengths are in µm.

    Z is the travel of the focus drive, as in the stack. Each PSF is centred on its brightest
    plane, so a restored object stays in the plane in which it was sharpest.

    Args:
        na: The numerical aperture. It may exceed the sample's index.
        wavelength: Of the emission, in vacuum. Like ``excitation`` and ``pinhole``, it is one
            value or one for each channel. A channel with None is not blurred.
        voxel_size: ``(z, y, x)`` at the sample, or ``(y, x)`` for a single plane.
        immersion: Its index. By default air below an NA of 1, water below 1.25, and else oil.
        sample: Its index. By default the immersion's, and then depth changes nothing.
        pinhole: Its diameter in Airy units, 1.22 × ``wavelength`` / ``na``. None is wide-field.
        excitation: The laser's wavelength, for a confocal. By default 0.94 × ``wavelength``.
        depth: How far the focus was driven from the coverslip to the stack's nearest plane.
        inward: Whether that is the first plane. False if the stack runs towards the coverslip.
        coverslip, thickness: The coverslip's index and thickness.
        design_coverslip, design_thickness: Those that the objective is corrected for.
    """

    na: float
    wavelength: PerChannel
    voxel_size: Sequence[float]
    immersion: float | None = None
    sample: float | None = None
    pinhole: PerChannel = None
    excitation: PerChannel = None
    depth: float = 0.0
    inward: bool = True
    coverslip: float = GLASS
    thickness: float = 170.0
    design_coverslip: float = GLASS
    design_thickness: float = 170.0

    def __post_init__(self) -> None:
        for name in _RANGES:
            object.__setattr__(self, name, _checked(name, getattr(self, name)))
        if self.inward not in (True, False):
            raise ValueError(f"got inward={self.inward!r}; give True or False")
        object.__setattr__(self, "inward", bool(self.inward))
        object.__setattr__(self, "voxel_size", _voxel(self.voxel_size))
        for name in "immersion", "coverslip", "design_coverslip":
            index = self.objective.immersion if name == "immersion" else getattr(self, name)
            if self.na >= index:
                raise ValueError(f"got na={self.na} and {name}={index}; the index must be larger")
        if not (lit := [channel for channel in self._channels if channel]):
            raise ValueError(f"got wavelength={self.wavelength}; give the emission's, in µm")
        for channel in lit:
            if channel.excitation > 1.25 * channel.wavelength:
                raise ValueError(
                    f"got excitation at {channel.excitation} µm for emission at "
                    f"{channel.wavelength} µm; multiphoton microscopes are not modelled, so "
                    "calibrate from beads"
                )
            sides = np.array(self.voxel_size) / channel.unit
            if sides.min() < 0.005 or sides[-2:].max() > 30 or sides.max() > 1000:
                raise ValueError(
                    f"got voxel_size={self.voxel_size} where wavelength / NA is "
                    f"{channel.unit:.3g} µm; give it in micrometres at the sample"
                )

    @property
    def objective(self) -> Objective:
        """The lens and its media, with the default indices filled in."""
        immersion = self.immersion or (AIR if self.na < 1 else WATER if self.na < 1.25 else OIL)
        return Objective(
            na=self.na,
            immersion=immersion,
            sample=self.sample or immersion,
            coverslip=(self.coverslip, self.thickness),
            design=(self.design_coverslip, self.design_thickness),
        )

    @property
    def nyquist(self) -> tuple[float, float, float]:
        """The largest ``(z, y, x)`` voxel that samples every channel fully.

        For a confocal this is the limit of the excitation. A pinhole well under 1 Airy unit
        passes detail up to twice as fine.
        """
        wavelength = min(channel.shortest for channel in self._channels if channel)
        across = wavelength / (4 * self.objective.aperture)
        return self.objective.axial_period(wavelength) / 2, across, across

    def psf(self, size: Sequence[int] | None = None, *, depth: float | None = None) -> Tensor:
        """The ``(C, *size)`` PSFs, each of unit sum, at this ``depth`` or the microscope's own.

        ``size`` is ``(d, h, w)``, or ``(h, w)`` for the plane in focus.
        """
        depth = self.depth if depth is None else _checked("depth", depth)
        box = self._box([depth], [_LARGEST_SIDE] * len(self.voxel_size)) if size is None else size
        if not (
            np.shape(box) in ((2,), (3,))
            and all(n % 1 == 0 and 1 <= n <= _LARGEST_SIDE for n in box)
            and math.prod(box) <= _MOST_VOXELS
        ):
            raise ValueError(
                f"got a PSF size of {box}; give (d, h, w) or (h, w), with at most "
                f"{_LARGEST_SIDE} on a side and 2²⁶ voxels"
            )
        box = tuple(map(int, box))
        shape, channels = (1, *box)[-3:], self._sampled(len(box))
        # The box is odd while it is turned over, so that the centre stays at index d // 2.
        odd = shape[0] | 1, *shape[1:]
        point = np.zeros(odd)
        point[*np.array(odd) // 2] = 1
        found = {channel: channel.psf(depth, odd) for channel in set(channels) if channel}
        psfs = np.stack([found[channel] if channel else point for channel in channels])
        psfs = psfs[:, :: 1 if self.inward else -1][:, : shape[0]].copy()
        return torch.from_numpy(psfs / psfs.sum((1, 2, 3), keepdims=True)).reshape(-1, *box)

    def psf_size(self, shape: Sequence[int], memory: float = _MEMORY) -> tuple[int, ...]:
        """The box of the PSFs for a frame of this ``shape``.

        In a wide-field stack every plane sends its light to all others, so the box spans the stack
        each way, and is as wide as the cone or the frame. It shrinks towards the PSF's bright part
        until a block of the stack can be solved in so many bytes of ``memory``.
        """
        depths = self._depths(shape)
        least = np.array(self._box({depths[0], depths[-1]}, shape))
        channels = self._sampled(len(shape))
        wide_field = [channel for channel in channels if channel and not channel.pinhole]
        if len(shape) == 2 or not wide_field:
            return tuple(least.tolist())
        radius = max(channel.cone(shape[0] - 1) for channel in wide_field)
        across = np.minimum(2 * radius / np.array(self.voxel_size[1:]), min(shape[1:]))
        most = np.clip([2 * shape[0] - 1, *across], least, _LARGEST_SIDE)
        block = np.minimum(shape, (shape[0], _BLOCK, _BLOCK))
        for share in np.linspace(1, 0, 21):
            box = (least + share * (most - least)).astype(int) | 1
            if _BYTES_PER_VOXEL * np.prod(block + box) <= memory and box.prod() <= _MOST_VOXELS:
                break
        return tuple(box.tolist())

    def psf_field(
        self,
        shape: tuple[int, ...],
        *,
        grid: tuple[int, ...] | None = None,
        size: Any = None,
        centred: bool = False,
    ) -> PSFField:
        """The PSFs down the middle of a ``(D, H, W)`` stack, or the one of an ``(H, W)`` plane.

        ``grid=(n, 1, 1)`` asks for n evenly spaced depths. The PSFs are always ``centred``.
        """
        depths = self._depths(shape)
        count = len(depths)
        size = self.psf_size(shape) if size is None else size
        box = tuple(size) if np.ndim(size) else (size,) * len(shape)
        if len(box) != len(shape):
            raise ValueError(f"got psf_size={size} for shape={shape}; give a size for each axis")
        psf = cache(lambda plane: self.psf(box, depth=depths[plane]).float())
        if grid is None:
            planes = _nodes(psf, count)
        elif len(grid) == len(shape) and 1 <= grid[0] <= count and tuple(grid[-2:]) == (1, 1):
            spread = np.linspace(0, count - 1, grid[0]) if grid[0] > 1 else [count // 2]
            planes = [round(plane) for plane in spread]
        else:
            raise ValueError(
                f"got grid={grid}; a microscope's PSF changes with depth only, so give "
                f"(n, 1, 1) with n up to {count} for a stack, or leave it out"
            )
        psfs = torch.stack([psf(plane) for plane in planes])
        self._warn_if_undersampled(len(shape))
        positions = [(plane, (shape[-2] - 1) / 2, (shape[-1] - 1) / 2) for plane in planes]
        return PSFField(
            psfs=psfs,
            positions=np.array(positions)[:, -len(shape) :],
            report={"microscope": {k: np.array(v).tolist() for k, v in asdict(self).items()}},
            voxel_size=tuple(self.voxel_size[-len(shape) :]),
        )

    @property
    def _channels(self) -> list[Channel | None]:
        return self._sampled(len(self.voxel_size))

    def _depths(self, shape: Sequence[int]) -> list[float]:
        """The distance of each plane of a frame from the coverslip, in µm."""
        order = np.arange(shape[0] if len(shape) == 3 else 1)[:: 1 if self.inward else -1]
        return (self.depth + order * self.voxel_size[0]).tolist()

    def _sampled(self, axes: int) -> list[Channel | None]:
        """The channels, for a stack or for a plane. None stands for one that is not blurred."""
        if axes > len(self.voxel_size):
            raise ValueError(f"got voxel_size={self.voxel_size} for a stack; give (z, y, x)")
        given = [np.array(getattr(self, name), object, ndmin=1) for name in _PER_CHANNEL]
        if len({len(values) for values in given} - {1}) > 1:
            counts = ", ".join(
                f"{len(v)} for {k}" for k, v in zip(_PER_CHANNEL, given, strict=True)
            )
            raise ValueError(f"got {counts}; give one value of each, or one for each channel")
        voxel = (0.0, *self.voxel_size[-axes:])[-3:]
        return [
            light and Channel(self.objective, voxel, light, laser or STOKES_RATIO * light, pinhole)
            for light, laser, pinhole in zip(*np.broadcast_arrays(*given), strict=True)
        ]

    def _box(self, depths: Any, frame: Sequence[int]) -> tuple[int, ...]:
        """The box for all channels and ``depths``. It need not reach beyond the whole frame."""
        most = np.minimum(np.array(frame) - 1, _LARGEST_SIDE // 2)
        channels = [channel for channel in set(self._sampled(len(frame))) if channel]
        reaches = [channel.reach(depth, int(most[0])) for channel in channels for depth in depths]
        planes, radius = np.max(reaches, 0)
        halves = planes, *np.minimum(np.ceil(radius / self.voxel_size[-2:]), most[-2:])
        return tuple(2 * int(half) + 1 for half in halves[-len(frame) :])

    def _warn_if_undersampled(self, axes: int) -> None:
        voxel, limits = self.voxel_size, self.nyquist
        steps = [("pixels", max(voxel[-2:]), limits[-1]), ("Z steps", voxel[0], limits[0])]
        coarse = [
            f"{name} of {step:.3g} µm exceed the Nyquist limit of {limit:.3g} µm"
            for name, step, limit in steps[: axes - 1]
            if step > limit
        ]
        if coarse:
            message = f"undersampled: {', and '.join(coarse)}; finer detail cannot be restored"
            warnings.warn(message, SamplingWarning, stacklevel=4)


def _nodes(psf: Callable[[int], Tensor], count: int) -> list[int]:
    """The planes whose PSFs stand for all: the span that is mixed worst is halved, in turn."""

    def error(plane: int, stand_in: Tensor) -> float:
        true = psf(plane).flatten(1)
        return float(((stand_in.flatten(1) - true).norm(dim=1) / true.norm(dim=1)).max())

    @cache
    def halfway(span: tuple[int, int]) -> float:
        middle = sum(span) // 2
        share = (middle - span[0]) / (span[1] - span[0])
        return error(middle, psf(span[0]).lerp(psf(span[1]), share))

    nodes, middle = [0, count - 1], (count - 1) // 2
    if all(error(end, psf(middle)) < _TOLERANCE / 2 for end in nodes):
        return [middle]
    while len(nodes) < _MOST_NODES:
        worst = max(pairwise(nodes), key=halfway)
        if halfway(worst) < _TOLERANCE:
            break
        nodes = sorted([*nodes, sum(worst) // 2])
    return nodes


def _checked(name: str, value: Any) -> Any:
    """A plain number within its range, or a tuple of them where channels may differ."""
    least, most, what = _RANGES[name]

    def number(entry: Any) -> float | None:
        if entry is None and name in (*_PER_CHANNEL, "immersion", "sample"):
            return None
        try:
            if least <= float(entry) <= most:
                return float(entry)
        except (TypeError, ValueError):
            pass
        raise ValueError(f"got {name}={value}; give {what}, from {least} to {most}")

    several = name in _PER_CHANNEL and np.ndim(value) == 1 and len(value)
    return tuple(map(number, value)) if several else number(value)


def _voxel(value: Any) -> tuple[float, ...]:
    try:
        sides = np.array(value, float)
    except (TypeError, ValueError):
        sides = np.zeros(0)
    if sides.shape not in ((2,), (3,)) or not (sides > 0).all():
        raise ValueError(f"got voxel_size={value}; give (z, y, x) or (y, x) in micrometres")
    return tuple(sides.tolist())
