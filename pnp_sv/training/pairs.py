"""Pairs of sharp and blurred frames to learn from: simulated through operators, or measured."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from pnp_sv.base.devices import tensor_like, white_noise
from pnp_sv.networks.restorer import check_frame
from pnp_sv.optics.seidel import COEFFICIENTS, SeidelLens
from pnp_sv.physics import BlurOperator, ShiftVaryingBlur
from pnp_sv.physics.checks import real_tensor
from pnp_sv.sensor import estimate_noise
from pnp_sv.sensor.noise import noiseless_frames
from pnp_sv.training.images import Patches

#: By default a network is trained for σ in this range, as fractions of the intensity range.
DEFAULT_NOISE_RANGE = 5e-5, 0.04
_HOLD_OUT_EVERY = 10
_MAX_VALIDATION_FRAMES = 8


class FramePairs(NamedTuple):
    """Two ``(B, C, H, W)`` batches, with the scene in [0, 1] and no sensor offset."""

    sharp: Tensor
    blurred: Tensor


class Pairs(Protocol):
    """A source of training batches, with some frames held out for validation."""

    #: The smallest and the largest σ of the noise, as fractions of the intensity range.
    least_noise: float
    noise: float
    channels: int
    validation: FramePairs

    def draw(self, rng: Generator, count: int) -> FramePairs: ...


class SimulatedPairs:
    """Crops of sharp ``images`` and synthetic scenes, flipped and rotated, and only then blurred.

    Each batch goes through one of the ``operators``, which share a frame size, and validation
    through the first. Images smaller than the scene are extended by reflection. ``noise`` is one σ,
    or the ends of a range from which each frame's σ is drawn log-uniformly.
    """

    def __init__(
        self,
        operators: Sequence[BlurOperator],
        images: Mapping[str, np.ndarray],
        *,
        noise: float | Sequence[float] = DEFAULT_NOISE_RANGE,
        channels: int = 1,
        scenes: int = 40,
        device: torch.device | str = "cpu",
    ) -> None:
        self.least_noise, self.noise = _noise_range(noise)
        check_frame(operators[0])
        self.operators, self.channels, self.device = operators, channels, device
        side = max(max(physics.sharp_shape) for physics in operators)
        self.patches = Patches(images, channels=channels, size=side, scenes=scenes, mirror=True)
        self.patches.move_to(torch.device(device))
        held_out = torch.cat(self.patches.validation[:_MAX_VALIDATION_FRAMES])
        self.validation = self._measure(np.random.default_rng(0), operators[0], held_out)

    def __identity__(self) -> tuple[Any, ...]:
        """The device does not count, nor do the validation frames, whose rounding depends on it."""
        return list(self.operators), self.patches, self.least_noise, self.noise

    def draw(self, rng: Generator, count: int) -> FramePairs:
        physics = self.operators[int(rng.integers(len(self.operators)))]
        return self._measure(rng, physics, self.patches.draw(rng, count))

    def _measure(self, rng: Generator, physics: BlurOperator, scenes: Tensor) -> FramePairs:
        height, width = physics.sharp_shape
        scenes = scenes[..., :height, :width].to(self.device)
        with torch.autocast(scenes.device.type, enabled=False):
            sharp, blurred = noiseless_frames(physics, scenes)
        ratio = self.least_noise / self.noise if self.noise else 1
        sigmas = self.noise * ratio ** rng.random((len(blurred), 1, 1, 1))
        return FramePairs(sharp, blurred + tensor_like(sigmas, blurred) * white_noise(rng, blurred))


def _noise_range(noise: float | Sequence[float]) -> tuple[float, float]:
    """The smallest and the largest σ, from one level or from the two ends of a range."""
    ends = np.unique(np.asarray(noise, float))
    is_level = len(ends) == 1 and 0 <= ends[0] < 1
    is_range = len(ends) == 2 and 0 < ends[0] < ends[1] < 1
    if not (is_level or is_range):
        raise ValueError(
            f"got noise={noise}; give a share of the intensity range, below 1, or the two "
            "positive ends of a range"
        )
    return float(ends[0]), float(ends[-1])


class MeasuredPairs:
    """``(N, H, W)`` or ``(N, C, H, W)`` frames taken through ``physics``. Every tenth is held out.

    They are not flipped or rotated, since that would move each part of the image to another PSF.
    """

    def __init__(self, physics: BlurOperator, sharp: Any, blurred: Any) -> None:
        x, y = real_tensor(sharp, "sharp images"), real_tensor(blurred, "blurred images")
        if x.shape != y.shape or x.ndim not in (3, 4) or x.shape[-2:] != physics.shape:
            raise ValueError(
                f"got sharp images of shape {tuple(x.shape)} and blurred ones of "
                f"{tuple(y.shape)}; give the same number of each, of the operator's {physics.shape}"
            )
        if len(x) < 2 or x.min() == x.max():
            raise ValueError(f"got {len(x)} pair(s); give at least two, which are not blank")
        x = x.reshape(len(x), -1, *physics.shape)
        y = y.reshape(x.shape) - y.new_tensor(physics.offset).view(-1, 1, 1)
        intensity_range = x.max() - x.min()
        x, y = (x / intensity_range).float(), (y / intensity_range).float()
        self.channels = x.shape[1]

        held_out = torch.arange(len(x)) % _HOLD_OUT_EVERY == 1
        self.frames = FramePairs(x[~held_out], y[~held_out])
        limit = _MAX_VALIDATION_FRAMES
        self.validation = FramePairs(x[held_out][:limit], y[held_out][:limit])

        first_frame = y[0].double().numpy()
        variance = estimate_noise(first_frame).variance(first_frame)
        self.least_noise = self.noise = float(np.mean(variance) ** 0.5)

    def __identity__(self) -> tuple[Tensor, ...]:
        """The noise does not count, since a later release may estimate it differently."""
        return *self.frames, *self.validation

    def draw(self, rng: Generator, count: int) -> FramePairs:
        chosen = rng.integers(len(self.frames.sharp), size=count)
        return FramePairs(self.frames.sharp[chosen], self.frames.blurred[chosen])


def random_lenses(
    physics: BlurOperator, spread: float, count: int = 32, seed: int = 0
) -> list[BlurOperator]:
    """``count`` operators: ``physics``, and others of its lens with perturbed aberrations.

    Each Seidel coefficient is multiplied by a factor between 1 − ``spread`` and 1 + ``spread``.
    """
    if not 0 < spread <= 1:
        raise ValueError(f"got a spread of {spread}; give a share of each coefficient, such as 0.1")
    if not isinstance(physics, ShiftVaryingBlur) or "lens" not in physics.report:
        raise ValueError(
            "the operator has no Seidel coefficients to vary; build it with "
            "ShiftVaryingBlur.from_lens(SeidelLens(...), shape)"
        )
    rng = np.random.default_rng(seed)
    nominal, fields, centred = (physics.report[key] for key in ("lens", "fields", "centred"))
    operators: list[BlurOperator] = [physics]
    for _ in range(count - 1):
        perturbed = {
            name: nominal[name] * rng.uniform(1 - spread, 1 + spread) for name in COEFFICIENTS
        }
        lens = SeidelLens(**nominal | perturbed)
        psfs = [lens.psf(tuple(field), physics.psf_shape[0], centred=centred) for field in fields]
        operators.append(physics.rebuild(physics.arguments() | {"psfs": torch.stack(psfs)}))
    return operators
