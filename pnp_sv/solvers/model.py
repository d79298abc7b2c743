"""Any linear operator, as a solver needs it: from the unknown scene to the sensor, at unit gain."""

from functools import cached_property

import numpy as np
import torch
from deepinv.physics import LinearPhysics
from torch import Tensor

from pnp_sv.physics.operator import BlurOperator
from pnp_sv.physics.strips import StripFilter
from pnp_sv.solvers.filters import fill


class Model:
    """An operator about which nothing is known but ``A`` and ``A_adjoint``.

    ``gain`` is divided out, so that a scene of ones gives a measurement near one.
    """

    #: Samples of the operator's PSFs, ``(n, h, w)`` with unit sum, if it has any.
    psfs: np.ndarray | None = None
    power: StripFilter | None = None
    error = 0.0
    #: About how far the operator carries light, in pixels.
    reach = 8

    def __init__(self, physics: LinearPhysics, like: Tensor, gain: float | None = None) -> None:
        self.physics, self.like, self.gain = physics, like, 1.0
        self.applications = 0
        try:
            self.ones = torch.ones_like(self.At(like))
            flat = self.A(self.ones)
        except RuntimeError as error:
            message = f"got y of shape {tuple(like.shape)}, which the operator refuses: {error}"
            raise ValueError(message) from error
        if flat.shape != like.shape or flat.is_complex():
            raise ValueError(
                f"got y of shape {tuple(like.shape)}, but the operator gives {flat.dtype} "
                f"measurements of shape {tuple(flat.shape)}"
            )
        #: Whether A only moves light about, as blurs, masks and binning do.
        self.carries_light = bool(flat.min() >= -0.1 * flat.max() and flat.max() > 0)
        if gain is not None:
            self.gain = gain
        elif self.carries_light:
            typical = float(flat[flat > 0.1 * flat.max()].median())
            # Unit-sum PSFs that vary give a flat field near one, but must not rescale an offset.
            self.gain = 1.0 if abs(typical - 1) < 0.05 else typical
        else:
            self.gain = self.squared_norm() ** 0.5
        if not 0 < self.gain < np.inf:
            raise ValueError(f"the operator has a gain of {self.gain}; it must pass some light")
        #: A·1, the flat field.
        self.flat = flat / self.gain

    def A(self, x: Tensor) -> Tensor:
        self.applications += 1
        return self._forward(x) / self.gain

    def At(self, y: Tensor) -> Tensor:
        self.applications += 1
        return self._adjoint(y) / self.gain

    def crop(self, x: Tensor) -> Tensor:
        """The part of the unknown that the user asked for."""
        return x

    def lift(self, image: Tensor) -> Tensor:
        """Carry a map over the sensor to the scene, without sharpening it."""
        if not self.carries_light:
            return self.At(image)
        light = self.At(self.flat)
        seen = light > 1e-3 * light.max()
        ratio = torch.where(seen, self.At(image * self.flat) / light, 0)
        return self.tensor(fill(self.array(ratio), self.array(seen) > 0))

    def squared_norm(self, weights: Tensor | float = 1.0) -> float:
        """‖√weights · A‖², with a margin, since power iteration approaches it from below."""
        x = self.ones + self._noise()
        for _ in range(15):
            x = self.At(weights * self.A(x / x.norm().clamp_min(1e-30)))
        return 1.08 * float(x.norm())

    @cached_property
    def spot_radius(self) -> float:
        """That of a disc with the area of a typical PSF, which is 1 / Σk²."""
        if self.psfs is None:
            return 0.0
        return float(np.median(np.square(self.psfs).sum((1, 2))) * np.pi) ** -0.5

    def undershoot(self) -> float:
        """How far the image of a point dips below zero, as a share of its peak."""
        image = self.A((self._noise() > 2).to(self.like))
        return max(-float(image.min() / image.max().clamp_min(1e-30)) - 1e-5, 0)

    @cached_property
    def blind(self) -> np.ndarray:
        """Sensor pixels that no scene can light, such as the holes of an inpainting mask."""
        return self.array(self.flat.abs() + self.A(self._noise()).abs()) < 1e-5

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(np.ascontiguousarray(array)[None], dtype=self.like.dtype).to(self.like)

    @staticmethod
    def array(tensor: Tensor) -> np.ndarray:
        return tensor[0].cpu().double().numpy()

    def _forward(self, x: Tensor) -> Tensor:
        return self.physics.A(x)

    def _adjoint(self, y: Tensor) -> Tensor:
        return self.physics.A_adjoint(y)

    def _noise(self) -> Tensor:
        return self.tensor(np.random.default_rng(0).standard_normal(self.ones.shape[1:]))


class BlurModel(Model):
    """One of our operators. With an open boundary, the unknown includes the margin."""

    def __init__(self, physics: BlurOperator, like: Tensor, gain: float | None = None) -> None:
        self.open, self.error = physics.boundary == "open", physics.error
        self.reach = max(max(physics.psf_shape) // 2, 4)
        super().__init__(physics, like, gain)
        psfs = physics.psf_grid((5, 5)).flatten(0, 2).cpu().double().numpy()
        sums = psfs.sum((1, 2))
        if self.carries_light and (sums > 0).any():
            self.psfs = psfs[sums > 0] / sums[sums > 0, None, None]
        self.power = physics.local_power(like)
        if self.gain != 1:
            self.power = self.power.mapped(lambda power, *_: power / self.gain**2)

    def crop(self, x: Tensor) -> Tensor:
        return self.physics.margin.crop(x) if self.open else x

    def lift(self, image: Tensor) -> Tensor:
        return self.physics.margin.extend(image, "edge") if self.open else image

    @cached_property
    def blind(self) -> np.ndarray:
        return np.zeros(self.like.shape[1:], bool)

    def _forward(self, x: Tensor) -> Tensor:
        return self.physics.observe(x) if self.open else self.physics.A(x)

    def _adjoint(self, y: Tensor) -> Tensor:
        return self.physics.backproject(y) if self.open else self.physics.A_adjoint(y)


def model_of(physics: LinearPhysics, like: Tensor, gain: float | None = None) -> Model:
    return (BlurModel if isinstance(physics, BlurOperator) else Model)(physics, like, gain)
