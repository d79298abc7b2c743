"""Stacks of beads with known PSFs, drawn without the package's own optics."""

import numpy as np
from scipy import fft

VOXEL = 0.3, 0.1, 0.1


def wide_field(shape, place, *, spherical=0.0, astigmatism=0.0, na=0.9, side=192):
    """A point's light in each plane, from the angular spectrum of a pupil in water at 0.52 µm.

    Each plane of an endless frame sums to 1. Aberrations are in waves.
    """
    down, across = fft.fftfreq(side, VOXEL[1])[:, None], fft.fftfreq(side, VOXEL[2])
    radius2, unit = down**2 + across**2, (0.52 / na) ** 2
    axial = np.sqrt(((1.33 / 0.52) ** 2 - radius2).clip(0))
    waves = spherical * ((radius2 * unit) ** 2 - radius2 * unit)
    waves = waves + astigmatism * (down**2 - across**2) * unit
    waves = waves - down * place[1] * VOXEL[1] - across * place[2] * VOXEL[2]
    depths = (np.arange(shape[0]) - place[0])[:, None, None] * VOXEL[0]
    inside = radius2 * unit <= 1
    pupils = np.zeros((shape[0], side, side), np.complex64)
    pupils[:, inside] = np.exp(2j * np.pi * (waves[inside] + axial[inside] * depths[:, 0]))
    light = abs(fft.ifft2(pupils)) ** 2 * side**2 / inside.sum()
    return light[:, : shape[1], : shape[2]]


def blob(shape, place, widths=(1.6, 1.3, 1.3)):
    """A Gaussian of unit sum, which is much like a confocal PSF."""
    steps = zip(np.indices(shape, sparse=True), place, widths, strict=True)
    radius2 = sum(((step - centre) / width) ** 2 for step, centre, width in steps)
    return np.exp(-radius2 / 2) / (2 * np.pi) ** 1.5 / np.prod(widths)


def centred(draw, box, **settings):
    return (psf := draw(box, np.array(box) // 2, **settings)) / psf.sum()


def scattered(shape, counts, depths, seed=0):
    """Places on a jittered grid across the field, at random ``depths`` within that range."""
    rng, pitch = np.random.default_rng(seed), np.divide(shape[1:], counts)
    cells = np.indices(counts).reshape(2, -1).T
    across = (cells + rng.uniform(0.3, 0.7, cells.shape)) * pitch
    return np.c_[rng.uniform(*depths, len(cells)), across]


def recorded(light, seed=0):
    """With photon and read noise, and a sloping glow on the camera's offset."""
    rng = np.random.default_rng(seed)
    glow = 5 + 10 * np.linspace(0, 1, light.shape[-1])
    return rng.poisson(light + glow) + rng.normal(100, 2, light.shape)


def distance(psf, true):
    return np.linalg.norm(psf - true) / np.linalg.norm(true)
