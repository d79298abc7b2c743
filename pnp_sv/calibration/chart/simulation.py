"""A chart as a camera would record it, to try calibration on."""

from typing import Literal

import numpy as np
import torch

from pnp_sv.optics import Lens
from pnp_sv.physics import ShiftVaryingBlur
from pnp_sv.sensor import PoissonGaussian

_SAMPLES, _INK = 4, 0.06  # Samples along a pixel, and the share of the light that ink reflects.


def simulate_chart(
    lens: Lens,
    shape: tuple[int, int],
    *,
    pattern: Literal["chequerboard", "squares"] = "chequerboard",
    square: float = 48,
    slant: float = 8.0,
    photons: float = 2e4,
    sensor: PoissonGaussian | None = None,
    psf_size: int | None = None,
    seed: int = 0,
) -> np.ndarray:
    """A 16-bit image of squares of ``square`` pixels, turned by ``slant`` degrees.

    The chart is in slight perspective, with barrel distortion and under uneven light. Its brightest
    white gives ``photons`` a pixel. The matching operator is
    ``ShiftVaryingBlur.from_lens(lens, shape, centred=True)``.
    """
    if pattern not in ("chequerboard", "squares"):
        raise ValueError(f"got pattern={pattern!r}; give 'chequerboard' or 'squares'")
    if not square >= 1:
        raise ValueError(f"got square={square}; give its side in pixels")
    rng, sensor = np.random.default_rng(seed), sensor or PoissonGaussian(1, 2, 100)
    physics = ShiftVaryingBlur.from_lens(lens, shape, psf_size=psf_size, centred=True)
    rows, cols = (
        np.arange(n + k - 1) - (n + k - 2) / 2
        for n, k in zip(shape, physics.psf_shape, strict=True)
    )
    reach, start = np.hypot(*shape) / 2, rng.uniform(0, 2, 2) @ (1, 1j)
    field, scene = (rows[:, None] + 1j * cols) / reach, np.zeros((len(rows), len(cols)))
    for sample in np.ndindex(_SAMPLES, _SAMPLES):
        seen = field + ((np.array(sample) + 0.5) / _SAMPLES - 0.5) @ (1, 1j) / reach
        seen *= (1 + 0.03 * abs(seen) ** 2) / (1 + 0.05 * seen.real)
        on_chart = start + seen * np.exp(1j * np.radians(slant)) * reach / square
        # Stripes of one square in every two, with a ramp that is one sample wide.
        down, across = (
            (0.5 + (0.5 - abs(part % 2 - 1)) * square * _SAMPLES).clip(0, 1)
            for part in (on_chart.real, on_chart.imag)
        )
        dark = down * across if pattern == "squares" else down + across - 2 * down * across
        scene += (1 - (1 - _INK) * dark) / _SAMPLES**2
    scene *= photons * sensor.gain * np.exp(-0.3 * abs(field - 0.2j) ** 2)
    light = physics.observe(torch.from_numpy(scene)[None, None])[0, 0].numpy()
    return sensor.sample(light, rng).round().clip(0, 65535).astype(np.uint16)
