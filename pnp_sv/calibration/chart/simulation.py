"""A chart as a camera would record it, to try calibration on."""

from typing import Literal

import numpy as np
import torch

from pnp_sv.optics import Lens
from pnp_sv.physics import ShiftVaryingBlur
from pnp_sv.sensor import PoissonGaussian

# The chart is drawn with this many samples along each side of a pixel.
_SAMPLES = 4
# The ink reflects this fraction of what the paper does.
_INK_REFLECTANCE = 0.06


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
    rng = np.random.default_rng(seed)
    sensor = sensor or PoissonGaussian(gain=1, read_noise=2, offset=100)
    physics = ShiftVaryingBlur.from_lens(lens, shape, psf_size=psf_size, centred=True)

    # Points are complex numbers, row + i · col, in half diagonals from the centre of the frame.
    # They cover the scene, which is larger than the frame by the PSFs' margin.
    half_diagonal = np.hypot(*shape) / 2
    scene_shape = np.add(shape, physics.psf_shape) - 1
    rows, cols = (np.arange(size) - (size - 1) / 2 for size in scene_shape)
    points = (rows[:, None] + 1j * cols) / half_diagonal
    origin = rng.uniform(0, 2, 2) @ (1, 1j)

    def stripes(coordinate: np.ndarray) -> np.ndarray:
        """Stripes that darken every second square, with a ramp that is one sample wide."""
        return (0.5 + (0.5 - abs(coordinate % 2 - 1)) * square * _SAMPLES).clip(0, 1)

    scene = np.zeros(points.shape)
    for sample in np.ndindex(_SAMPLES, _SAMPLES):
        seen = points + ((np.array(sample) + 0.5) / _SAMPLES - 0.5) @ (1, 1j) / half_diagonal
        # The numerator is the barrel distortion, and the denominator the perspective.
        seen *= (1 + 0.03 * abs(seen) ** 2) / (1 + 0.05 * seen.real)
        on_chart = origin + seen * np.exp(1j * np.radians(slant)) * half_diagonal / square
        down, across = stripes(on_chart.real), stripes(on_chart.imag)
        dark = down * across if pattern == "squares" else down + across - 2 * down * across
        scene += (1 - (1 - _INK_REFLECTANCE) * dark) / _SAMPLES**2
    illumination = np.exp(-0.3 * abs(points - 0.2j) ** 2)
    scene *= photons * sensor.gain * illumination
    light = physics.observe(torch.from_numpy(scene)[None, None])[0, 0].numpy()
    return sensor.sample(light, rng).round().clip(0, 65535).astype(np.uint16)
