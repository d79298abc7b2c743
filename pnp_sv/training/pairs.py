"""Whole frames to learn from, sharp and blurred: simulated through operators, or measured."""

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
from pnp_sv.sensor import noise_of
from pnp_sv.sensor.noise import frames
from pnp_sv.training.images import Patches

#: The range that networks are trained for by default.
NOISE = 5e-5, 0.04
_HOLD_OUT_EVERY, _VALIDATION_FRAMES = 10, 8


class Frames(NamedTuple):
    """Both are ``(B, C, H, W)``, with the scene in [0, 1] and no sensor offset."""

    sharp: Tensor
    blurred: Tensor


class Pairs(Protocol):
    #: The least and the largest standard deviation, as shares of the intensity range.
    least_noise: float
    noise: float
    channels: int
    validation: Frames

    def draw(self, rng: Generator, count: int) -> Frames: ...


class SimulatedPairs:
    """Crops of sharp ``images`` and synthetic scenes, flipped and turned, and only then blurred.

    Each batch goes through one of ``operators``, which share a frame, and validation through the
    first. Images smaller than the scene are mirrored outward. ``noise`` is one level, or the ends
    of a range from which each frame has its own, uniform in the logarithm.
    """

    def __init__(
        self,
        operators: Sequence[BlurOperator],
        images: Mapping[str, np.ndarray],
        *,
        noise: float | Sequence[float] = NOISE,
        channels: int = 1,
        scenes: int = 40,
        device: torch.device | str = "cpu",
    ) -> None:
        ends = np.unique(np.asarray(noise, float))
        if len(ends) not in (1, 2) or not 0 <= ends[0] <= ends[-1] < 1 or ends[0] == 0 < ends[-1]:
            raise ValueError(
                f"got noise={noise}; give a share of the intensity range, below 1, or the two "
                "positive ends of a range"
            )
        check_frame(operators[0])
        self.operators, self.channels, self.device = operators, channels, device
        self.least_noise, self.noise = float(ends[0]), float(ends[-1])
        side = max(max(physics.sharp_shape) for physics in operators)
        self.patches = Patches(images, channels=channels, size=side, scenes=scenes, mirror=True)
        self.patches.serve(torch.device(device))
        held_out = torch.cat(self.patches.validation[:_VALIDATION_FRAMES])
        self.validation = self._measure(np.random.default_rng(0), operators[0], held_out)

    def __identity__(self) -> dict[str, Any]:
        """A run may go on with another device, which rounds the validation frames differently."""
        return vars(self) | {"device": None, "validation": None}

    def draw(self, rng: Generator, count: int) -> Frames:
        physics = self.operators[int(rng.integers(len(self.operators)))]
        return self._measure(rng, physics, self.patches.draw(rng, count))

    def _measure(self, rng: Generator, physics: BlurOperator, scenes: Tensor) -> Frames:
        height, width = physics.sharp_shape
        x = scenes[..., :height, :width].to(self.device)
        with torch.autocast(x.device.type, enabled=False):
            x, y = frames(physics, x)
        span = self.least_noise / self.noise if self.noise else 1
        levels = self.noise * span ** rng.random((len(y), 1, 1, 1))
        return Frames(x, y + tensor_like(levels, y) * white_noise(rng, y))


class MeasuredPairs:
    """``(N, H, W)`` or ``(N, C, H, W)`` frames taken through ``physics``. Every tenth is held out.

    They are not flipped or turned, since that would move each part of the image to another PSF.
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
        x, y = (part.reshape(len(x), -1, *physics.shape) for part in (x, y))
        y = y - y.new_tensor(physics.offset).view(-1, 1, 1)
        x, y = ((part / (x.max() - x.min())).float() for part in (x, y))
        held = torch.arange(len(x)) % _HOLD_OUT_EVERY == 1
        self.frames, self.channels = Frames(x[~held], y[~held]), x.shape[1]
        self.validation = Frames(x[held][:_VALIDATION_FRAMES], y[held][:_VALIDATION_FRAMES])
        first = y[0].double().numpy()
        noise = noise_of(first)
        self.least_noise = self.noise = float(np.mean(noise.variance(first)) ** 0.5)

    def draw(self, rng: Generator, count: int) -> Frames:
        chosen = rng.integers(len(self.frames.sharp), size=count)
        return Frames(self.frames.sharp[chosen], self.frames.blurred[chosen])


def random_lenses(
    physics: BlurOperator, spread: float, count: int = 32, seed: int = 0
) -> list[BlurOperator]:
    """``physics``, and others whose every Seidel coefficient is off by a share up to ``spread``."""
    if not 0 < spread <= 1:
        raise ValueError(f"got a spread of {spread}; give a share of each coefficient, such as 0.1")
    if not isinstance(physics, ShiftVaryingBlur) or "lens" not in physics.report:
        raise ValueError(
            "the operator has no Seidel coefficients to vary; build it with "
            "ShiftVaryingBlur.from_lens(SeidelLens(...), shape)"
        )
    rng, report, operators = np.random.default_rng(seed), physics.report, [physics]
    for _ in range(count - 1):
        changes = {k: report["lens"][k] * rng.uniform(1 - spread, 1 + spread) for k in COEFFICIENTS}
        lens, size = SeidelLens(**report["lens"] | changes), physics.psf_shape[0]
        psfs = [lens.psf(tuple(at), size, centred=report["centred"]) for at in report["fields"]]
        operators.append(physics.rebuild(physics.arguments() | {"psfs": torch.stack(psfs)}))
    return list(operators)
