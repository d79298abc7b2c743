"""Random measurements with their true scenes, and solvers that users might run on them.

The uncertainty network is trained on these. Their probabilities and ranges are heuristics, meant
to span the data that users have.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from scipy import ndimage
from torch import Tensor

from pnp_sv.base.filters import smooth
from pnp_sv.optics import Microscope
from pnp_sv.physics import Mosaic, ShiftVaryingBlur
from pnp_sv.sensor import PoissonGaussian, simulate
from pnp_sv.solvers import DPIR, FISTA, RED, HQSplitting, RichardsonLucy, Solver, Wiener
from pnp_sv.training.draws import choose, log_uniform
from pnp_sv.training.images import Patches, to_unit_range
from pnp_sv.training.random_psfs import random_psf
from pnp_sv.training.scenes import DARK_SCENES
from pnp_sv.training.stacks import VolumePatches
from pnp_sv.training.volumes import SYNTHETIC_VOLUMES

_FRAME_SIDE, _PSF_SIDE = 104, 33
_VOLUME_SHAPE, _VOLUME_PSF_SHAPE = (16, 48, 48), (15, 25, 25)
_WAVELENGTH = 0.52  # In µm.
_SOLVER_PROBABILITIES = {
    DPIR: 0.72,
    HQSplitting: 0.05,
    RED: 0.02,
    FISTA: 0.06,
    RichardsonLucy: 0.09,
    Wiener: 0.06,
}


class SimulatedCase(NamedTuple):
    """A measurement ``y``, a solver for it, and the ``(C, *space)`` scene before any blur."""

    solver: Solver
    y: Any
    truth: np.ndarray


class MeasurementSimulator:
    """Simulates measurements of ``(1 or 3, H, W)`` ``images`` and of synthetic ``scenes``."""

    def __init__(self, images: Mapping[str, np.ndarray], scenes: int) -> None:
        side = _FRAME_SIDE + _PSF_SIDE - 1
        self._patches = Patches(images, channels=3, size=side, scenes=scenes)
        # Most scientific images are gray, so gray files are also drawn from separately.
        self._gray_images = [
            to_unit_range(name, image, side) for name, image in images.items() if len(image) == 1
        ]
        self._volume_patches = VolumePatches(images, scenes // 4 + 1)

    def __identity__(self) -> tuple[Patches, VolumePatches]:
        return self._patches, self._volume_patches

    def image(self, rng: Generator) -> SimulatedCase:
        """A 2-D case. It is usually gray, and now and then has two frames to fuse."""
        scene = self._random_scene(rng)
        if len(scene) == 3 and rng.random() < 0.85:
            scene = scene[rng.integers(3)][None]
        background = _sometimes(log_uniform(rng, 1e-3, 3), rng, 0.3)
        scene = scene / (scene.max() or 1) + background
        frame_count = 2 if rng.random() < 0.04 else 1
        shape = _FRAME_SIDE, _FRAME_SIDE
        blurs = [
            ShiftVaryingBlur(_random_psf_grid(rng), shape, normalize=False, pedestal=0)
            for _ in range(frame_count)
        ]
        return _simulate_case(rng, scene, blurs)

    def volume(self, rng: Generator) -> SimulatedCase:
        """A 3-D case, through a wide-field or a confocal microscope."""
        scene_shape = tuple(np.add(_VOLUME_SHAPE, _VOLUME_PSF_SHAPE) - 1)
        patch, aspect = self._volume_patches.draw(rng, scene_shape, 1)
        na = rng.uniform(0.7, 1.35)
        nyquist_pixel = _WAVELENGTH / (4 * na)
        pixel = nyquist_pixel * rng.uniform(0.6, 1.5)
        pinhole = rng.uniform(0.7, 2) if rng.random() < 0.4 else None
        microscope = Microscope(
            na=na,
            wavelength=_WAVELENGTH,
            voxel_size=(aspect * pixel, pixel, pixel),
            sample=1.4,
            pinhole=pinhole,
        )
        blur = ShiftVaryingBlur.from_lens(microscope, _VOLUME_SHAPE, psf_size=_VOLUME_PSF_SHAPE)
        background = log_uniform(rng, 1e-4, 0.1)
        return _simulate_case(rng, patch[0].numpy() + background, [blur])

    def _random_scene(self, rng: Generator) -> np.ndarray:
        """A ``(1 or 3, side, side)`` scene, which includes the frame's margin."""
        side = self._patches.size
        choice = rng.random()
        if choice < 0.14 and self._gray_images:
            image = self._gray_images[rng.integers(len(self._gray_images))]
            top, left = rng.integers(np.subtract(image.shape[1:], side) + 1)
            crop = image[:, top : top + side, left : left + side]
            return np.rot90(crop, int(rng.integers(4)), (1, 2))
        if choice < 0.62:
            return _add_fine_texture(rng, self._patches.draw(rng, 1)[0].numpy())
        if choice < 0.76:
            return DARK_SCENES[rng.integers(len(DARK_SCENES))](rng, side)
        if choice < 0.86:
            generate = SYNTHETIC_VOLUMES[int(rng.integers(len(SYNTHETIC_VOLUMES)))]
            slab = generate(rng, (4, side, side), 3.0)
            return slab.mean(0, keepdims=True) if rng.random() < 0.3 else slab[:1]
        return _star_field(rng, side)


def _sometimes(value: float, rng: Generator, probability: float) -> float:
    """``value`` with this ``probability``, and otherwise zero."""
    return value if rng.random() < probability else 0.0


def _add_fine_texture(rng: Generator, picture: np.ndarray) -> np.ndarray:
    """Many real scenes have a fine texture, which reduced and compressed pictures lack."""
    texture = smooth(rng.standard_normal((1, *picture.shape[1:])), rng.uniform(0, 0.8))
    contrast = _sometimes(log_uniform(rng, 0.002, 0.02), rng, 0.5)
    return (picture + contrast * texture / texture.std()).clip(0)


def _star_field(rng: Generator, side: int) -> np.ndarray:
    """Stars on a smooth sky, each in one pixel or shared between four, as ``(1, side, side)``."""
    count = int(log_uniform(rng, 8, 300))
    decades = rng.uniform(0.3, 3)
    flux = 10 ** (-decades * rng.random(count) ** rng.uniform(0.5, 1))
    positions = rng.uniform(0, side, (2, count))
    samples_per_star = rng.choice([1, 1, 16])
    stars = np.zeros((1, side, side))
    for jitter in rng.uniform(-0.5, 0.5, (samples_per_star, 2, count)):
        pixels = (positions + jitter).astype(int) % side
        np.add.at(stars[0], tuple(pixels), flux / samples_per_star)
    stars = smooth(stars, _sometimes(rng.uniform(0.3, 0.8), rng, 0.2))
    sky = log_uniform(rng, 1e-4, 0.1) * np.linspace(1, rng.uniform(1, 1.5), side)
    return stars + sky


def _random_psf_grid(rng: Generator) -> np.ndarray:
    """A ``(2, 2, h, w)`` grid of mixtures of two random PSFs, sometimes with vignetting."""
    if rng.random() < 0.3:
        impulse = np.pad([[1.0]], _PSF_SIDE // 2)
        sigmas = log_uniform(rng, 0.6, 2.6) * rng.uniform(0.85, 1.2, (2, 2))
        pair = np.array([ndimage.gaussian_filter(impulse, sigma) for sigma in sigmas])
    else:
        pair = np.array([random_psf(rng)[4:-4, 4:-4] for _ in range(2)])
    taper = np.hanning(_PSF_SIDE + 2)[1:-1].clip(0, 0.2)
    pair *= np.outer(taper, taper)
    mixture = rng.random((2, 2, 1, 1)) * rng.choice([0, 0.3, 1])
    psfs = (1 - mixture) * pair[0] + mixture * pair[1]
    vignetting = rng.uniform(0, 0.5, (2, 2, 1, 1))
    transmission = 1 - vignetting if rng.random() < 0.1 else 1.0
    return transmission * psfs / psfs.sum((2, 3), keepdims=True)


def _simulate_case(
    rng: Generator, scene: np.ndarray, blurs: list[ShiftVaryingBlur]
) -> SimulatedCase:
    """Measure a ``(C, *space)`` scene through each blur. The first frame may get some defects."""
    is_image = scene.ndim == 3
    batch = torch.from_numpy(scene.astype(np.float32)[None])
    noise = _random_noise(rng, blurs[0].observe(batch), is_image)
    recordings = [simulate(blur, batch, noise, rng) for blur in blurs]
    sharp, _ = recordings[0]
    truth = sharp[0].numpy() + noise.offset
    frames = [y.numpy() for _, y in recordings]

    operators: list[Any] = list(blurs)
    if is_image and rng.random() < 0.2:
        operators[0] = _with_wrong_width(rng, blurs[0])
    if rng.random() < 0.05:  # The brightest pixels are saturated.
        frames[0] = frames[0].clip(max=np.quantile(frames[0], rng.uniform(0.95, 0.999)))
    if rng.random() < 0.08:  # Small squares of pixels are missing.
        centres = rng.random(frames[0].shape[2:]) < log_uniform(rng, 1e-3, 0.01)
        missing = ndimage.maximum_filter(centres, rng.integers(1, 7 if is_image else 3))
        frames[0][..., missing] = np.nan
    if len(frames) == 1 and len(truth) == 3 and rng.random() < 0.25:
        operators[0] = Mosaic(operators[0], "RGGB")
        bayer = np.tile(operators[0].tile, (_FRAME_SIDE // 2,) * 2)
        frames[0] = np.where(bayer, frames[0], 0).sum(1, keepdims=True)

    settings = _random_settings(rng, noise)
    solver = choose(rng, _SOLVER_PROBABILITIES)
    if len(frames) > 1:
        return SimulatedCase(solver(operators, **settings), frames, truth)
    return SimulatedCase(solver(operators[0], **settings), frames[0], truth)


def _random_noise(rng: Generator, blurred: Tensor, is_image: bool) -> PoissonGaussian:
    """Gaussian noise as a fraction of the range of ``blurred``, or photon noise for its peak."""
    if rng.random() < (0.5 if is_image else 0.1):
        lowest = 1e-4 if rng.random() < 0.1 else 1.5e-3
        level = log_uniform(rng, lowest, 0.07)
        return PoissonGaussian(0, level * float(blurred.max() - blurred.min() + 0.02))
    peak_photons = log_uniform(rng, 20, 30_000 if is_image else 5000)
    gain = float(blurred.max() + 0.01) / peak_photons
    read_noise = gain * rng.uniform(0, 3)
    offset = gain * rng.choice([0, 0, 100])
    return PoissonGaussian(gain, read_noise, offset)


def _with_wrong_width(rng: Generator, blur: ShiftVaryingBlur) -> ShiftVaryingBlur:
    """``blur`` with PSFs that are a little too wide or too narrow."""
    psfs = blur.psfs.numpy()
    widening = ndimage.gaussian_filter(psfs, 1, axes=(-2, -1)) - psfs
    return blur.rebuild(blur.arguments() | {"psfs": psfs + rng.normal(0, 0.15) * widening})


def _random_settings(rng: Generator, noise: PoissonGaussian) -> dict[str, Any]:
    """A solver's keywords, which are mostly left at their defaults."""
    settings: dict[str, Any] = {"noise": noise if rng.random() < 0.25 else None}
    if rng.random() < 0.08:
        settings["strength"] = log_uniform(rng, 0.5, 3)
    if rng.random() < 0.2:
        settings["resolution"] = _sometimes(rng.uniform(1.5, 5), rng, 0.3)
    if rng.random() < 0.08:
        settings["skip"] = "operator_error"
    return settings
