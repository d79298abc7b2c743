"""Scenes, PSFs and dense references, written without the package's own machinery."""

import numpy as np
import skimage
import torch
from scipy import ndimage, signal

import pnp_sv as ps
from pnp_sv.solvers.inputs import samples


def gaussian(size, rows, cols=None):
    axis = np.arange(size) - size // 2
    psf = np.exp(-((axis[:, None] / rows) ** 2 + (axis / (cols or rows)) ** 2) / 2)
    return psf / psf.sum()


def photo(size):
    """A square gray photograph in [0, 1]."""
    return skimage.transform.resize(skimage.data.camera()[60:380, 120:440], (size, size))


def lens_blur(size, *, widen=1.0, **settings):
    """A sharp core in a halo that grows towards one corner, as an aberrated lens has."""
    psfs = [
        [
            0.25 * gaussian(17, 0.9 * widen) + 0.75 * gaussian(17, rows * widen, cols * widen)
            for cols in (1.5, 2.4)
        ]
        for rows in (1.5, 2.4)
    ]
    return ps.ShiftVaryingBlur(np.array(psfs), (size, size), **settings)


def observe(physics, scene, noise=0.0, seed=0):
    """The sharp frame and its measurement, from a scene that includes the margin."""
    x = torch.tensor(scene)[None, None]
    y = physics.observe(x)[0, 0].numpy()
    grain = np.random.default_rng(seed).normal(0, noise, y.shape)
    return physics.margin.crop(x)[0, 0].numpy(), y + grain


def apply(physics, image):
    return physics.A(torch.tensor(image)[None, None])[0, 0].detach().numpy()


def matrix(function, shape):
    """The dense matrix of a linear map on ``(1, 1, *shape)`` tensors."""
    size = int(np.prod(shape))
    return function(torch.eye(size).double().view(size, 1, *shape)).flatten(1).T.detach().numpy()


def dense_blur(tap, shape, psf_shape, boundary):
    """Built entry by entry. ``tap(source, sensor)`` is the PSF that joins those two pixels."""
    size, taps = int(np.prod(shape)), np.array(psf_shape)
    mode = {"zero": "constant", "circular": "wrap"}.get(boundary, "reflect")
    index = np.pad(np.arange(1, size + 1).reshape(shape), np.column_stack([taps, taps]), mode)
    dense = np.zeros((size, size + 1))
    for pixel in np.ndindex(index.shape):
        source = pixel - taps
        place = source % shape if boundary == "circular" else source
        for offset in np.ndindex(psf_shape):
            sensor = tuple(source + offset - taps // 2)
            if all(0 <= i < n for i, n in zip(sensor, shape, strict=True)):
                dense[np.ravel_multi_index(sensor, shape), index[pixel]] += tap(place, sensor)[
                    offset
                ]
    return dense[:, 1:]


def blurred(scene, psf):
    """By SciPy, with the scene mirrored outward."""
    return signal.convolve(np.pad(scene, len(psf) // 2, "reflect"), psf, "valid").clip(0)


def at_resolution(scene, widths):
    """What a perfect result of these FWHM would be."""
    return ndimage.gaussian_filter(1.0 * scene, np.divide(widths, 2.355))


def sampled(y, psf, **settings):
    """The sample that a solver makes of ``y``, and what is given with it."""
    solver = ps.DPIR(ps.ShiftVaryingBlur(psf, y.shape), **settings)
    (frame,) = solver.frames
    return next(samples(solver, frame, y)), frame.assumptions


def star_field(size, fluxes, rng, pitch=18):
    """Points on a jittered grid, and their places. ``fluxes`` is their range."""
    places = np.mgrid[12 : size - 10 : pitch, 12 : size - 10 : pitch].reshape(2, -1).T
    places = places + rng.integers(-2, 3, places.shape)
    scene = np.zeros((size, size))
    scene[*places.T] = np.exp(rng.uniform(*np.log(fluxes), len(places)))
    return scene, places
