"""Fluorescence microscopes, wide-field and confocal, whose PSF changes with depth."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pnp_sv.optics.channel import MicroscopeChannel
from pnp_sv.optics.field import PSFField
from pnp_sv.optics.focusing import ObjectiveLens

#: A setting has one value for all channels, or one for each.
PerChannel = float | Sequence[float | None] | None

#: These are the refractive indices of the usual media.
AIR, WATER, OIL, GLASS = 1.0, 1.333, 1.518, 1.52
#: Common dyes are excited at this fraction of their emission wavelength, as 488 nm for 520 nm.
STOKES_RATIO = 0.94
# Excitation at over this multiple of the emission wavelength must be multiphoton.
_MULTIPHOTON_RATIO = 1.25

# Depth nodes are added until interpolating between two of them errs by under this fraction of a
# PSF's norm, or until there are this many. Both are heuristics.
_INTERPOLATION_TOLERANCE = 0.05
_MAX_DEPTH_NODES = 12
# These two limits bound the memory of one PSF.
_MAX_PSF_SIDE = 1025
_MAX_PSF_VOXELS = 2**26
# A solve needs roughly this many bytes for each voxel of a block with its margin.
_BYTES_PER_VOXEL = 110
# The default box lets a block of this many pixels across be solved in this many bytes.
_BLOCK_SIDE = 256
_DEFAULT_MEMORY = 2.5 * 2**30

# Each numeric setting has a least value, a greatest value, and a description for error messages.
_INDEX_RANGE = 1, 2, "a refractive index"
_WAVELENGTH_RANGE = 0.1, 3, "a wavelength in micrometres"
_THICKNESS_RANGE = 0, 2000, "a thickness in micrometres"
_RANGES = {
    "na": (0.01, 2, "a numerical aperture"),
    "wavelength": _WAVELENGTH_RANGE,
    "excitation": _WAVELENGTH_RANGE,
    "pinhole": (0.01, 20, "a diameter in Airy units"),
    "immersion": _INDEX_RANGE,
    "sample": _INDEX_RANGE,
    "coverslip": _INDEX_RANGE,
    "design_coverslip": _INDEX_RANGE,
    "thickness": _THICKNESS_RANGE,
    "design_thickness": _THICKNESS_RANGE,
    "depth": (-2000, 2000, "a depth in micrometres"),
}
_PER_CHANNEL = "wavelength", "excitation", "pinhole"
_OPTIONAL = *_PER_CHANNEL, "immersion", "sample"


class SamplingWarning(UserWarning):
    """The voxels are too large for the detail that the optics pass."""


@dataclass(frozen=True, kw_only=True)
class Microscope:
    """The vectorial PSF of an objective that looks through a coverslip. Lengths are in µm.

    Z is the travel of the focus drive, as in the stack. Each PSF is centred on its brightest
    plane, so a restored object stays in the plane in which it was sharpest.

    Args:
        na: The numerical aperture. It may exceed the sample's index.
        wavelength: The emission wavelength, in vacuum. Like ``excitation`` and ``pinhole``, it is
            one value or one for each channel. A channel with None is not blurred.
        voxel_size: ``(z, y, x)`` at the sample, or ``(y, x)`` for a single plane.
        immersion: The immersion's refractive index. The default is air below an NA of 1, water
            below 1.25, and otherwise oil.
        sample: The sample's refractive index. The default is the immersion's, and then depth
            changes nothing.
        pinhole: The pinhole's diameter in Airy units, 1.22 × ``wavelength`` / ``na``. None means
            wide-field.
        excitation: The laser's wavelength, for a confocal. The default is 0.94 × ``wavelength``.
        depth: How far the focus was driven from the coverslip to the stack's nearest plane.
        inward: Whether the first plane is the one nearest to the coverslip.
        coverslip, thickness: The coverslip's index and thickness.
        design_coverslip, design_thickness: The coverslip that the objective is corrected for.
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
        # Settings become Python numbers and tuples, so that they can be compared and saved.
        for name in _RANGES:
            object.__setattr__(self, name, _parse_setting(name, getattr(self, name)))
        if self.inward not in (True, False):
            raise ValueError(f"got inward={self.inward!r}; give True or False")
        object.__setattr__(self, "inward", bool(self.inward))
        object.__setattr__(self, "voxel_size", _parse_voxel_size(self.voxel_size))

        for name in "immersion", "coverslip", "design_coverslip":
            index = self.objective.immersion if name == "immersion" else getattr(self, name)
            if self.na >= index:
                raise ValueError(f"got na={self.na} and {name}={index}; the index must be larger")
        channels = self._blurred_channels(len(self.voxel_size))
        if not channels:
            raise ValueError(f"got wavelength={self.wavelength}; give the emission's, in µm")
        for channel in channels:
            if channel.excitation > _MULTIPHOTON_RATIO * channel.wavelength:
                raise ValueError(
                    f"got excitation at {channel.excitation} µm for emission at "
                    f"{channel.wavelength} µm; multiphoton microscopes are not modelled, so "
                    "calibrate from beads"
                )
            # A voxel this far from the PSF's scale was probably given in metres or nanometres.
            sides = np.array(self.voxel_size) / channel.diffraction_unit
            if sides.min() < 0.005 or sides[-2:].max() > 30 or sides.max() > 1000:
                raise ValueError(
                    f"got voxel_size={self.voxel_size} where wavelength / NA is "
                    f"{channel.diffraction_unit:.3g} µm; give it in micrometres at the sample"
                )

    @property
    def objective(self) -> ObjectiveLens:
        """The lens and its media, with the default indices filled in."""
        immersion = self.immersion or _default_immersion(self.na)
        return ObjectiveLens(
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
        channels = self._blurred_channels(len(self.voxel_size))
        wavelength = min(channel.shortest_wavelength for channel in channels)
        lateral = wavelength / (4 * self.objective.effective_na)
        return self.objective.axial_period(wavelength) / 2, lateral, lateral

    def psf(self, size: Sequence[int] | None = None, *, depth: float | None = None) -> Tensor:
        """The ``(C, *size)`` PSFs, each of unit sum, at this ``depth`` or else the microscope's.

        ``size`` is ``(d, h, w)``, or ``(h, w)`` for the plane in focus.
        """
        depth = self.depth if depth is None else _parse_setting("depth", depth)
        if size is None:
            size = self._smallest_box([depth], [_MAX_PSF_SIDE] * len(self.voxel_size))
        box = _parse_psf_size(size)
        planes, height, width = (1, *box)[-3:]
        # The box is odd along Z while it may be flipped, so the centre stays at index d // 2.
        odd_box = planes | 1, height, width
        impulse = np.zeros(odd_box)
        impulse[*np.array(odd_box) // 2] = 1

        channels = self._channels(len(box))
        distinct = {channel: channel.psf(depth, odd_box) for channel in set(channels) if channel}
        psfs = np.stack([distinct[channel] if channel else impulse for channel in channels])
        if not self.inward:
            psfs = psfs[:, ::-1]
        psfs = psfs[:, :planes].copy()
        return torch.from_numpy(psfs / psfs.sum((1, 2, 3), keepdims=True)).reshape(-1, *box)

    def psf_size(self, shape: Sequence[int], memory: float = _DEFAULT_MEMORY) -> tuple[int, ...]:
        """The default size of the PSFs for a frame of this ``shape``.

        In a wide-field stack every plane sends its light to all others, so the box spans the stack
        each way, and is as wide as the cone or the frame. It shrinks towards the PSF's bright part
        until a block of the stack can be solved in ``memory`` bytes.
        """
        depths = self._plane_depths(shape)
        smallest = np.array(self._smallest_box({depths[0], depths[-1]}, shape))
        channels = self._blurred_channels(len(shape))
        wide_field = [channel for channel in channels if not channel.pinhole]
        if len(shape) == 2 or not wide_field:
            return tuple(smallest.tolist())
        radius = max(channel.cone_radius(shape[0] - 1) for channel in wide_field)
        lateral = np.minimum(2 * radius / np.array(self.voxel_size[1:]), min(shape[1:]))
        largest = np.clip([2 * shape[0] - 1, *lateral], smallest, _MAX_PSF_SIDE)
        block = np.minimum(shape, (shape[0], _BLOCK_SIDE, _BLOCK_SIDE))
        for fraction in np.linspace(1, 0, 21):
            box = (smallest + fraction * (largest - smallest)).astype(int) | 1
            if _BYTES_PER_VOXEL * np.prod(block + box) <= memory and box.prod() <= _MAX_PSF_VOXELS:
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
        """The PSFs down the middle of a ``(D, H, W)`` stack, or the one PSF of an ``(H, W)`` plane.

        ``grid=(n, 1, 1)`` asks for n evenly spaced depths. The PSFs are always ``centred``.
        """
        depths = self._plane_depths(shape)
        count = len(depths)
        size = self.psf_size(shape) if size is None else size
        box = tuple(size) if np.ndim(size) else (size,) * len(shape)
        if len(box) != len(shape):
            raise ValueError(f"got psf_size={size} for shape={shape}; give a size for each axis")

        @cache
        def psf_of_plane(plane: int) -> Tensor:
            return self.psf(box, depth=depths[plane]).float()

        if grid is None:
            planes = _choose_depth_nodes(psf_of_plane, count)
        elif len(grid) == len(shape) and 1 <= grid[0] <= count and tuple(grid[-2:]) == (1, 1):
            evenly_spaced = np.linspace(0, count - 1, grid[0]) if grid[0] > 1 else [count // 2]
            planes = [round(plane) for plane in evenly_spaced]
        else:
            raise ValueError(
                f"got grid={grid}; a microscope's PSF changes with depth only, so give "
                f"(n, 1, 1) with n up to {count} for a stack, or leave it out"
            )
        psfs = torch.stack([psf_of_plane(plane) for plane in planes])
        self._warn_if_undersampled(len(shape))
        positions = [(plane, (shape[-2] - 1) / 2, (shape[-1] - 1) / 2) for plane in planes]
        settings = {name: np.array(value).tolist() for name, value in asdict(self).items()}
        return PSFField(
            psfs=psfs,
            positions=np.array(positions)[:, -len(shape) :],
            report={"microscope": settings},
            voxel_size=tuple(self.voxel_size[-len(shape) :]),
        )

    def _plane_depths(self, shape: Sequence[int]) -> list[float]:
        """The focus drive's distance from the coverslip at each plane of a frame, in µm."""
        steps = np.arange(shape[0] if len(shape) == 3 else 1)
        if not self.inward:
            steps = steps[::-1]
        return (self.depth + steps * self.voxel_size[0]).tolist()

    def _channels(self, axes: int) -> list[MicroscopeChannel | None]:
        """Each channel's optics, for 3 ``axes`` or 2. None stands for one that is not blurred."""
        if axes > len(self.voxel_size):
            raise ValueError(f"got voxel_size={self.voxel_size} for a stack; give (z, y, x)")
        settings = {name: np.array(getattr(self, name), object, ndmin=1) for name in _PER_CHANNEL}
        if len({len(values) for values in settings.values()} - {1}) > 1:
            counts = ", ".join(f"{len(values)} for {name}" for name, values in settings.items())
            raise ValueError(f"got {counts}; give one value of each, or one for each channel")
        voxel_size = tuple(self.voxel_size) if axes == 3 else (0.0, *self.voxel_size[-2:])

        def channel(
            wavelength: float | None, excitation: float | None, pinhole: float | None
        ) -> MicroscopeChannel | None:
            if wavelength is None:
                return None
            excitation = excitation or STOKES_RATIO * wavelength
            return MicroscopeChannel(self.objective, voxel_size, wavelength, excitation, pinhole)

        return list(map(channel, *np.broadcast_arrays(*settings.values())))

    def _blurred_channels(self, axes: int) -> list[MicroscopeChannel]:
        return [channel for channel in self._channels(axes) if channel]

    def _smallest_box(self, depths: Iterable[float], frame: Sequence[int]) -> tuple[int, ...]:
        """The PSF size that holds the bright part of every channel at all ``depths``."""
        # Light that travels further than the frame's side never reaches another of its pixels.
        limits = np.minimum(np.array(frame) - 1, _MAX_PSF_SIDE // 2)
        channels = set(self._blurred_channels(len(frame)))
        extents = [channel.extent(z, int(limits[0])) for channel in channels for z in depths]
        planes, radius = np.max(extents, 0)
        lateral = np.minimum(np.ceil(radius / self.voxel_size[-2:]), limits[-2:])
        half_sides = (planes, *lateral)[-len(frame) :]
        return tuple(2 * int(half) + 1 for half in half_sides)

    def _warn_if_undersampled(self, axes: int) -> None:
        axial_limit, _, lateral_limit = self.nyquist
        steps = [("pixels", max(self.voxel_size[-2:]), lateral_limit)]
        if axes == 3:
            steps.append(("Z steps", self.voxel_size[0], axial_limit))
        too_coarse = [
            f"{name} of {step:.3g} µm exceed the Nyquist limit of {limit:.3g} µm"
            for name, step, limit in steps
            if step > limit
        ]
        if too_coarse:
            message = f"undersampled: {', and '.join(too_coarse)}; finer detail cannot be restored"
            warnings.warn(message, SamplingWarning, stacklevel=4)


def _default_immersion(na: float) -> float:
    if na < 1:
        return AIR
    return WATER if na < 1.25 else OIL


def _choose_depth_nodes(psf_of_plane: Callable[[int], Tensor], count: int) -> list[int]:
    """A few of ``count`` planes, between which linear interpolation gives the PSFs of the rest.

    The interval with the largest interpolation error is bisected until none exceeds the tolerance.
    """

    def relative_error(plane: int, approximation: Tensor) -> float:
        true = psf_of_plane(plane).flatten(1)
        return float(((approximation.flatten(1) - true).norm(dim=1) / true.norm(dim=1)).max())

    @cache
    def midpoint_error(interval: tuple[int, int]) -> float:
        first, last = interval
        middle = (first + last) // 2
        fraction = (middle - first) / (last - first)
        return relative_error(middle, psf_of_plane(first).lerp(psf_of_plane(last), fraction))

    nodes = [0, count - 1]
    middle = (count - 1) // 2
    middle_psf = psf_of_plane(middle)
    if all(relative_error(end, middle_psf) < _INTERPOLATION_TOLERANCE / 2 for end in nodes):
        return [middle]
    while len(nodes) < _MAX_DEPTH_NODES:
        worst = max(pairwise(nodes), key=midpoint_error)
        if midpoint_error(worst) < _INTERPOLATION_TOLERANCE:
            break
        nodes = sorted([*nodes, sum(worst) // 2])
    return nodes


def _parse_setting(name: str, value: Any) -> Any:
    """A setting as a float within its range, or as a tuple of them with one for each channel."""
    least, most, description = _RANGES[name]

    def parse_number(entry: Any) -> float | None:
        if entry is None and name in _OPTIONAL:
            return None
        with suppress(TypeError, ValueError):
            if least <= float(entry) <= most:
                return float(entry)
        raise ValueError(f"got {name}={value}; give {description}, from {least} to {most}")

    if name in _PER_CHANNEL and np.ndim(value) == 1 and len(value) > 0:
        return tuple(map(parse_number, value))
    return parse_number(value)


def _parse_voxel_size(value: Any) -> tuple[float, ...]:
    with suppress(TypeError, ValueError):
        sides = np.array(value, float)
        if sides.shape in ((2,), (3,)) and (sides > 0).all():
            return tuple(sides.tolist())
    raise ValueError(f"got voxel_size={value}; give (z, y, x) or (y, x) in micrometres")


def _parse_psf_size(size: Sequence[int]) -> tuple[int, ...]:
    if not (
        np.shape(size) in ((2,), (3,))
        and all(n % 1 == 0 and 1 <= n <= _MAX_PSF_SIDE for n in size)
        and math.prod(size) <= _MAX_PSF_VOXELS
    ):
        raise ValueError(
            f"got a PSF size of {size}; give (d, h, w) or (h, w), with at most "
            f"{_MAX_PSF_SIDE} on a side and 2²⁶ voxels"
        )
    return tuple(map(int, size))
