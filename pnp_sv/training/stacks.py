"""Sharp volumes to learn from, and the PSFs of random microscopes to blur them with."""

from collections.abc import Mapping
from functools import partial, reduce

import numpy as np
import torch
from numpy.random import Generator
from scipy import fft, ndimage
from scipy.special import expit
from torch import Tensor

from pnp_sv.digest import digest
from pnp_sv.training.images import stretched
from pnp_sv.training.volumes import KINDS, Shape, beads, log_uniform, warped

#: That of the volumes from which patches are cut.
LARGEST = 56, 88, 88
_ASPECTS = 1.0, 1.7, 2.5, 3.5, 5.0
# The odds of each of the `KINDS`, and of a warped picture.
_ODDS = 0.26, 0.22, 0.22, 0.16, 0.05, 0.09


class Stacks:
    """Random patches, each the sum of up to three generated volumes of one voxel aspect.

    There are ``scenes`` volumes of each aspect. ``images`` are ``(1 or 3, H, W)`` pictures to warp
    through depth.
    """

    def __init__(self, images: Mapping[str, np.ndarray], scenes: int) -> None:
        if not scenes:
            raise ValueError("got no synthetic scenes; a prior for volumes is trained on those")
        self._source = digest(list(images.values()), scenes)
        self.images = [stretched(name, image, 16).mean(0) for name, image in images.items()]
        rng = np.random.default_rng(0)
        self.volumes = [[self._volume(rng, aspect) for _ in range(scenes)] for aspect in _ASPECTS]

    def __identity__(self) -> str:
        return self._source

    def draw(self, rng: Generator, shape: Shape) -> tuple[Tensor, float]:
        """A ``(1, 1, *shape)`` patch whose brightest parts are near 1, and its aspect."""
        which = rng.integers(len(_ASPECTS))
        light = np.zeros(shape, np.float32)
        if rng.random() < 0.1:
            light = beads(rng, shape, _ASPECTS[which])
            return torch.from_numpy(light / light.max())[None, None], _ASPECTS[which]
        for share in [1.0, log_uniform(rng, 0.03, 1), 0.1][: rng.choice(3, p=[0.5, 0.4, 0.1]) + 1]:
            volume = self.volumes[which][rng.integers(len(self.volumes[which]))]
            volume = np.flip(
                volume.swapaxes(1, rng.choice([1, 2])), np.flatnonzero(rng.random(3) < 0.5).tolist()
            )
            corner = rng.integers(np.subtract(volume.shape, shape) + 1)
            light += np.float32(share) * volume[*map(slice, corner, corner + shape)]
        if rng.random() < 0.2:  # A thin sample, with nothing above or below it.
            depth = abs(np.arange(shape[0]) - shape[0] / 2 - rng.normal(0, 2))
            light *= expit(rng.uniform(1, 3) * (rng.uniform(2, 9) - depth))[:, None, None]
        return torch.from_numpy(light)[None, None], _ASPECTS[which]

    def _volume(self, rng: Generator, aspect: float) -> np.ndarray:
        kinds, odds = list(KINDS), np.array(_ODDS[: len(KINDS) + bool(self.images)])
        if self.images:
            kinds.append(partial(warped, picture=self.images[rng.integers(len(self.images))]))
        light = kinds[rng.choice(len(kinds), p=odds / odds.sum())](rng, LARGEST, aspect)
        return (light / (light.max() + 1e-30)).astype(np.float16)


def random_psfs(rng: Generator, taps: Shape) -> tuple[np.ndarray, np.ndarray]:
    """The PSF of an aberrated microscope, and one that is a little wrong.

    It is wide-field, confocal or lit by a sheet, and from finely sampled to undersampled.
    """
    sine = rng.uniform(0.4, 0.95)  # That of the aperture's half angle.
    # Nyquist's rate is 1 in the units of both steps.
    pixel, step = np.exp(rng.normal(-0.12, 0.4)).clip(0.3, 2), log_uniform(rng, 0.35, 1.5)
    waves = rng.normal(0, [1, 0.1, 0.1, 0.1]) * rng.choice([0, 0.4, 0.8])
    kind, size = rng.choice(3, p=[0.58, 0.32, 0.1]), log_uniform(rng, 0.7, 3)

    # A deep stack's cone is too large for a patch. Its far parts are a glow, which has their light.
    haze = rng.uniform(0.1, 0.8) if kind == 0 and rng.random() < 0.4 else 0.0
    glow = reduce(np.multiply.outer, [np.hanning(k + 2)[1:-1] ** 0.5 for k in taps])

    def psf(waves: np.ndarray, pixel: float, step: float) -> np.ndarray:
        down, across = np.meshgrid(*[4 / pixel * fft.fftfreq(96)] * 2, indexing="ij")
        r2 = down**2 + across**2
        terms = r2 * (r2 - 1), down * across, (3 * r2 - 2) * down, down**2 - across**2
        defocus = np.sqrt((1 - sine**2 * r2).clip(0)) / (2 - 2 * (1 - sine**2) ** 0.5)
        depths = step * (np.arange(taps[0]) - taps[0] // 2)[:, None, None]
        phase = 2 * np.pi * (np.tensordot(waves, terms, 1) + depths * defocus)
        pupil = (r2 <= 1) * np.exp(1j * phase.astype(np.float32))
        light = abs(fft.fftshift(fft.ifft2(pupil), (1, 2))) ** 2
        if kind == 1:
            light *= ndimage.gaussian_filter(light, size / pixel, axes=(1, 2))
        elif kind == 2:
            light *= np.exp(-np.square(depths / size) / 2)
        light = light[:, *(slice(48 - k // 2, 49 + k // 2) for k in taps[1:])]
        return (1 - haze) * light / light.sum() + haze * glow / glow.sum()

    error, wrong = log_uniform(rng, 0.3, 2), rng.normal(0, [0.15, 0.03, 0.02, 0.03, 0.05, 0.07])
    scales = np.exp(error * wrong[4:]) * (pixel, step)
    return psf(waves, pixel, step), psf(waves + error * wrong[:4], *scales)
