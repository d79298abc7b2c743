"""Any linear operator, as a solver needs it: from the unknown scene to the sensor, at unit gain."""

import copy
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pnp_sv.base.filters import inpaint
from pnp_sv.base.gradients import recomputed, scalar, without_gradient
from pnp_sv.physics.boundary import trailing_index
from pnp_sv.physics.engines.low_rank import cheapest
from pnp_sv.physics.lineage import LinearPhysics
from pnp_sv.physics.mosaic import Mosaic
from pnp_sv.physics.operator import BlurOperator
from pnp_sv.physics.power import Linear, LocalPower, Power, VolumePower, aspect
from pnp_sv.physics.sampling import ColourFilter, Sampling

# PSFs are sampled at no more than this many places along each axis, of an image and a volume.
_MOST_SAMPLES = {2: 7, 3: 2}


class ForwardModel:
    """An operator about which nothing is known but ``A`` and ``A_adjoint``.

    ``like`` is a ``(1, C, *space)`` measurement of the working precision and device. The typical
    response to a scene of ones, ``gain``, is divided out.
    """

    #: The operator's stated error, as `BlurOperator` defines it.
    error = 0.0
    #: The error that it has in any case, as `BlurOperator.least_error` defines it.
    least_error = 0.0
    #: Whether the frame repeats.
    circular = False
    #: About how far the operator carries light, in pixels.
    reach = 8
    #: Of a volume, a voxel's depth over its width.
    aspect = aspect(None)

    def __init__(self, physics: LinearPhysics, like: Tensor) -> None:
        self.physics, self.like = physics, like
        self.sampling = Sampling(like.shape[1:])
        #: The work done so far, for the record. It has no effect on any result.
        self.tally: Counter[str] = Counter()
        try:
            self.ones = like.new_ones(()).expand(self._scene_shape())
            flat = self._forward(self.ones.clone())
        except RuntimeError as error:
            message = f"got y of shape {tuple(like.shape)}, which the operator refuses: {error}"
            raise ValueError(message) from error
        if flat.shape != like.shape or flat.is_complex():
            raise ValueError(
                f"got y of shape {tuple(like.shape)}, but the operator gives {flat.dtype} "
                f"measurements of shape {tuple(flat.shape)}"
            )
        #: Whether the operator wants gradients. It does not in a model that is built without them.
        self.learns = flat.requires_grad
        #: Whether A only moves light about, as blurs, masks and binning do.
        self.carries_light = bool(flat.min() >= -0.1 * flat.max() and flat.max() > 0)
        self.carries_light = self.carries_light and self._keeps_points_positive()
        if self.carries_light:
            self.gain = scalar(flat[flat > 0.1 * flat.max()].median())
        else:
            self.gain = self._largest_eigenvalue(1.0) ** 0.5
        if not 0 < self.gain < np.inf:
            raise ValueError(f"the operator has a gain of {self.gain}; it must pass some light")
        #: A·1, the flat field.
        self.flat = flat / self.gain

    def A(self, x: Tensor) -> Tensor:
        self.tally["applications"] += 1
        return self._lean(self._forward, x) / self.gain

    def At(self, y: Tensor) -> Tensor:
        self.tally["applications"] += 1
        return self._lean(self._adjoint, y / self.gain)

    def simplified(self, error: float) -> Self:
        """The same model, with any faster A that stays within this rms ``error`` of the range."""
        return self

    def crop(self, x: Tensor) -> Tensor:
        """The part of the unknown that the user asked for."""
        return x

    def box(self, halo: Sequence[int]) -> tuple[slice, ...]:
        """The place of that part, widened by up to so many pixels along each axis."""
        return ()

    def to_scene(self, image: Tensor) -> Tensor:
        """Carry a map over the sensor to the scene, without sharpening it."""
        if not self.carries_light:
            return self.At(image)
        light = self.At(self.flat)
        seen = light > 1e-3 * light.max()
        ratio = self.At(image * self.flat) / light.where(seen, torch.inf)
        return inpaint(ratio[0], self.array(seen) > 0)[None]

    def preconditioner(self, damping: Tensor, spectrum: Linear | None = None) -> Linear | None:
        """An approximate inverse of A C Aᵀ + ``damping``, if A is locally a convolution."""
        return None if self.power is None else self.power.inverse(damping, spectrum)

    def noise_gain(self, rho: float) -> float:
        """The rms of unit noise after the filter H̄ / (|H|² + ρ), for a volume's blur. Else 0."""
        if not isinstance(self.power, VolumePower):
            return 0.0
        return scalar((self.power.power / (self.power.power + rho) ** 2).mean().sqrt())

    def squared_norm(self, weights: Tensor | float = 1.0) -> float:
        """An upper bound on ‖√weights · A‖²."""
        return self._largest_eigenvalue(weights) / self.gain**2

    @property
    def power(self) -> Power | None:
        """|H|² of each part of the field, if A is locally a convolution."""
        return None

    @cached_property
    def psfs(self) -> np.ndarray:
        """A ``(*grid, C, *taps)`` sample of the PSFs, from corner to corner, at unit gain.

        Here it is one: the response to a point in the middle of the scene, around its peak.
        """
        point, axes = torch.zeros_like(self.ones), self.like.ndim - 2
        point[0].movedim(0, -1)[tuple(n // 2 for n in point.shape[2:])] = 1
        image = self.array(self.A(point))
        if not (self.carries_light and image.max() > 0):
            return np.ones((1,) * axes + (len(image),) + (1,) * axes)
        peak = np.unravel_index(image.sum(0).argmax(), image.shape[1:])
        padded = np.pad(image, [(0, 0)] + [(self.reach, self.reach)] * axes)
        box = slice(None), *(slice(p, p + 2 * self.reach + 1) for p in peak)
        return padded[box][(None,) * axes]

    @cached_property
    def spot_area(self) -> float:
        """The number of pixels over which a typical PSF k spreads its light: (Σk)² / Σk²."""
        psfs = self._psf_tensor().flatten(2 - self.like.ndim)
        areas = psfs.sum(-1) ** 2 / psfs.square().sum(-1).clamp_min(1e-30)
        return max(scalar(areas.quantile(0.5)), 1.0)

    @property
    def spot_radius(self) -> float:
        """That of a ball of about the `spot_area`. For a Gaussian it is 2σ."""
        return self.spot_area ** (1 / (self.like.ndim - 2)) / np.pi**0.5

    @cached_property
    def white_power(self) -> Tensor:
        """Σk² from corner to corner, as ``(1, 1, *grid)``: how much of white detail passes."""
        return self._psf_tensor().flatten(2 - self.like.ndim).square().sum(-1).mean(-1)[None, None]

    @cached_property
    def core_width(self) -> float:
        """The σ of a typical PSF's core, without its halo: π σ² = Σk² / max k², to a tenth."""
        psfs = self.psfs.reshape(-1, math.prod(self.psfs.shape[2 - self.like.ndim :]))
        areas = np.square(psfs).sum(1) / np.square(psfs).max(1).clip(1e-30)
        return round(float(np.median(areas) / np.pi) ** 0.5, 1)

    @cached_property
    def blind(self) -> np.ndarray:
        """Sensor pixels that say nothing of any scene, such as the holes of an inpainting mask."""
        return self.array(self.flat.abs() + self.A(self._noise()).abs()) < 1e-5

    def undershoot(self) -> float:
        """How far the image of a point dips below zero, as a share of its peak."""
        image = self.A((self._noise() > 2).to(self.like))
        return max(-scalar(image.min() / image.max().clamp_min(1e-30)) - 1e-5, 0)

    def tensor(self, array: np.ndarray | Tensor) -> Tensor:
        if isinstance(array, Tensor):
            return array[None].to(self.like, copy=True)
        return torch.tensor(np.ascontiguousarray(array)[None], dtype=self.like.dtype).to(self.like)

    @staticmethod
    def array(tensor: Tensor) -> np.ndarray:
        return tensor[0].detach().cpu().double().numpy()

    @cached_property
    def is_camera(self) -> bool:
        """Whether y is a picture of the scene: A only moves light, and not across the frame."""
        if not self.carries_light:
            return False
        image = self.array(self.A(self._patch())).clip(0).sum(0)
        lines = (
            np.moveaxis(image, axis, 0).reshape(n, -1).sum(1) for axis, n in enumerate(image.shape)
        )
        # The light falls on so many lines in effect. A sinogram has a line for every angle.
        return all(own.sum() ** 2 <= max(0.8 * len(own), 8) * (own**2).sum() for own in lines)

    def _keeps_points_positive(self) -> bool:
        """A Fourier or Hadamard transform takes an even scene to a positive y, but no other."""
        image = self._forward(self._patch()).detach()
        return bool(image.clamp_max(0).sum() >= -0.4 * image.clamp_min(0).sum())

    def _patch(self) -> Tensor:
        """A scene that is dark but for a few pixels off its centre."""
        scene = torch.zeros_like(self.ones)
        scene[trailing_index(slice(3 * n // 8, 3 * n // 8 + 2) for n in scene.shape[2:])] = 1
        return scene

    def _lean(self, apply: Linear, image: Tensor) -> Tensor:
        """An operator that learns would keep the spectra of all its tiles for the backward pass."""
        return recomputed(apply, image) if self.learns else apply(image)

    def _psf_tensor(self) -> Tensor:
        return torch.from_numpy(self.psfs)

    def _scene_shape(self) -> tuple[int, ...]:
        return self._adjoint(self.like).shape

    def _forward(self, x: Tensor) -> Tensor:
        return self.physics.A(x)

    def _adjoint(self, y: Tensor) -> Tensor:
        return self.physics.A_adjoint(y)

    def _largest_eigenvalue(self, weights: Tensor | float) -> float:
        """That of Aᵀ weights A, with a margin, since power iteration approaches it from below."""
        x = self.ones + self._noise()
        for _ in range(15):
            image = self._lean(self._forward, x / x.norm().clamp_min(1e-30))
            x = self._lean(self._adjoint, weights * image)
            self.tally["applications"] += 2
        return 1.08 * scalar(x.norm())

    def _noise(self) -> Tensor:
        return self.tensor(np.random.default_rng(0).standard_normal(self.ones.shape[1:]))


class BlurModel(ForwardModel):
    """One of our operators. With an open boundary, the unknown includes the margin."""

    def __init__(self, physics: BlurOperator, like: Tensor) -> None:
        self.open, self.error = physics.boundary == "open", physics.error
        self.circular, self.least_error = physics.boundary == "circular", physics.least_error
        self.applied = physics = physics.for_one_pass()
        self.reach = max(max(physics.psf_shape) // 2, 4)
        self.aspect = aspect(physics.voxel_size)
        super().__init__(physics, like)
        if self.learns:  # Built now, since a step that is `recomputed` must do the same twice.
            _ = self.power

    def simplified(self, error: float) -> Self:
        other = copy.copy(self)
        other.applied = cheapest(self.physics, self.like, without_gradient(error * self.gain))
        return self if other.applied is self.physics else other

    def crop(self, x: Tensor) -> Tensor:
        return self.physics.margin.crop(x) if self.open else x

    def box(self, halo: Sequence[int]) -> tuple[slice, ...]:
        spans = zip(self.physics.margin.box, halo, strict=True)
        return tuple(slice(max(s.start - n, 0), s.stop + n) for s, n in spans if self.open)

    def to_scene(self, image: Tensor) -> Tensor:
        return self.physics.margin.extend(image, "edge") if self.open else image

    @cached_property
    def power(self) -> Power:
        return self.physics.local_power(self.like, learning=self.learns).scaled(1 / self.gain**2)

    @cached_property
    def psfs(self) -> np.ndarray:
        return self._psf_tensor().detach().numpy()

    def _psf_tensor(self) -> Tensor:
        physics = self.physics
        lengths = zip(physics.shape, physics.variation_length(), strict=True)
        most = _MOST_SAMPLES[len(physics.shape)]
        grid = tuple(min(1 + round(3 * n / length), most) for n, length in lengths)
        psfs = physics.cached("samples", self.like, lambda: physics.psf_grid(grid))
        return psfs.cpu().double() / self.gain

    @cached_property
    def blind(self) -> np.ndarray:
        return np.zeros(self.like.shape[1:], bool)

    @cached_property
    def is_camera(self) -> bool:
        return self.carries_light

    def _keeps_points_positive(self) -> bool:
        return True

    def _scene_shape(self) -> tuple[int, ...]:
        return *self.like.shape[:2], *self.physics.sharp_shape

    def _forward(self, x: Tensor) -> Tensor:
        return self.applied.observe(x) if self.open else self.applied.A(x)

    def _adjoint(self, y: Tensor) -> Tensor:
        return self.applied.backproject(y) if self.open else self.applied.A_adjoint(y)


class MosaicModel(BlurModel):
    """The blur of three colour planes, each of which is `blind` but at the pixels of its colour.

    No map over the sensor then has a checkerboard, and the weights of the data term are the mask.
    """

    sampling: ColourFilter
    power: LocalPower

    def __init__(self, mosaic: Mosaic, like: Tensor) -> None:
        super().__init__(mosaic.blur, like.expand(-1, 3, -1, -1))
        self.sampling = ColourFilter(mosaic.tile, mosaic.shape)

    def preconditioner(self, damping: Tensor, spectrum: Linear | None = None) -> Linear:
        return self.power.aliased(self.sampling.tile, spectrum).inverse(damping)

    @cached_property
    def blind(self) -> np.ndarray:
        return ~self.sampling.sites


@dataclass(frozen=True)
class ForeignOperator:
    """Answers for another library's operator what a `BlurOperator` says of itself."""

    physics: LinearPhysics
    #: The frame is unknown, and the operator may mix channels.
    shape, voxel_size, channels, mixes_channels = None, None, 1, True
    psf_shape, offset, croppable, boundary = (1, 1), (0.0,), False, None

    def footprint(self, shape: tuple[int, ...]) -> float:
        return 0

    def channel(self, index: int) -> LinearPhysics:
        return self.physics


def operator_info(physics: LinearPhysics) -> BlurOperator | Mosaic | ForeignOperator:
    return physics if isinstance(physics, BlurOperator | Mosaic) else ForeignOperator(physics)


def forward_model(physics: LinearPhysics, like: Tensor) -> ForwardModel:
    if isinstance(physics, Mosaic):
        return MosaicModel(physics, like)
    return (BlurModel if isinstance(physics, BlurOperator) else ForwardModel)(physics, like)
