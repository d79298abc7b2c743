"""Pictures of charts, made with SciPy alone."""

import numpy as np
from scipy import fft, signal

FINE = 4


def pattern(shape, kind="chequerboard", square=28, slant=7.0, fine=FINE):
    """The light of a chart in perspective, from 0.05 to 1, at ``fine`` samples along a pixel."""
    rows, cols = ((np.arange(n * fine) + 0.5) / fine - n / 2 for n in shape)
    seen = rows[:, None] + 1j * cols
    place = seen / (1 + 4e-4 * seen.real) * np.exp(1j * np.radians(slant)) / square + 0.4 + 0.3j
    down, across = (
        (0.5 + (0.5 - abs(part % 2 - 1)) * square * fine).clip(0, 1)
        for part in (place.real, place.imag)
    )
    dark = {"chequerboard": down + across - 2 * down * across, "squares": down * across}
    return 1 - 0.95 * dark.get(kind, down)


def binned(image, fine=FINE):
    return image.reshape(len(image) // fine, fine, -1, fine).mean((1, 3))


def through_optics(size, transfer, **settings):
    """As a camera works: blurred by the ``transfer`` function first, and only then into pixels."""
    light = pattern((size + 32, size + 32), **settings)
    down, across = fft.fftfreq(len(light), 1 / FINE), fft.rfftfreq(len(light), 1 / FINE)
    return binned(fft.irfft2(fft.rfft2(light) * transfer(down[:, None], across)))[16:-16, 16:-16]


def through_psfs(scene, psfs):
    """A square scene with its margin, under a square grid of PSFs."""
    count, margin = len(psfs), psfs.shape[-1] // 2
    places, knots = (
        np.arange(len(scene)) - margin,
        np.linspace(0, len(scene) - 2 * margin - 1, count),
    )
    hats = [np.interp(places, knots, unit) for unit in np.eye(count)]
    return sum(
        signal.fftconvolve(scene * np.outer(hats[i], hats[j]), psfs[i, j], "valid")
        for i, j in np.ndindex(count, count)
    )


def recorded(light, photons=2e4, seed=0):
    """Under uneven light, with photon noise, read noise and an offset."""
    rng = np.random.default_rng(seed)
    rows, cols = np.indices(light.shape[-2:]) / light.shape[-1]
    lit = 1 - 0.5 * ((rows - 0.4) ** 2 + (cols - 0.6) ** 2)
    return rng.poisson(photons * lit * light.clip(0)) + rng.normal(300, 3, light.shape)


def gaussian_transfer(down_width, across_width, shift=(0, 0)):
    def transfer(down, across):
        spread = (down_width * down) ** 2 + (across_width * across) ** 2
        return np.exp(-2 * np.pi**2 * spread - 2j * np.pi * (shift[0] * down + shift[1] * across))

    return transfer
