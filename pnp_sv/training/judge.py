"""The recipe for the network by which `estimate_blur` judges PSFs."""

import io
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import torch.nn.functional as F
from numpy.random import Generator
from scipy import ndimage
from torch import Tensor

from pnp_sv.calibration.blind.field import transfer
from pnp_sv.calibration.blind.judge import SIDE, PSFScorer, sampled
from pnp_sv.calibration.blind.spots import SIZE, softened, spots
from pnp_sv.training.images import Patches
from pnp_sv.training.trainer import Report, Schedule, seeded, train_and_save
from pnp_sv.training.volumes import log_uniform

_SCENE = SIDE + SIZE + 1
_RIVALS, _VALIDATION, _AT_ONCE = 768, 16, 100
# The spread of each of a spot's numbers.
_SPREAD = np.array([0.85, 0.4, 0.4, 0.4, 0.45, 0.45, 1.0, 0.35, 0.35, 0.25])


def train_judge(
    images: Mapping[str, np.ndarray],
    output: Path,
    schedule: Schedule,
    *,
    batch: int = 112,
    blurs: int = 40_000,
    scenes: int = 60,
    checkpoint: Path | None = None,
    callback: Callable[[Report], None] | None = None,
) -> PSFScorer:
    """Train on ``(1 or 3, H, W)`` ``images`` and on synthetic scenes, and save the weights.

    Each patch is blurred by one of so many ``blurs``, and the loss is the cross-entropy of telling
    that one from 767 others. The score is what a patch says about its blur, in decibels of odds.
    """
    judge = seeded(PSFScorer, schedule.seed)
    patches = Patches(images, channels=1, size=_SCENE, scenes=scenes)
    psfs = torch.cat([_psfs(np.random.default_rng([2, i])) for i in range(-(-blurs // _AT_ONCE))])
    samples = sampled(psfs)

    def loss(rng: Generator) -> Tensor:
        rivals = rng.integers(len(psfs), size=_RIVALS)
        sharp = torch.stack([_varied(rng, x) for x in _busier(patches.draw(rng, 2 * batch))])
        passed = transfer(psfs[rivals[:batch]], (_SCENE, _SCENE))
        inner = slice(SIZE // 2, SIZE // 2 + SIDE + 1)
        light = torch.fft.irfft2(torch.fft.rfft2(sharp) * passed)[:, inner, inner]
        y = torch.from_numpy(np.stack([_recorded(rng, own) for own in light.numpy()])).float()
        scores = judge.patches(y) @ judge.blurs(samples[rivals]).T
        return F.cross_entropy(scores, torch.arange(batch))

    def validate() -> float:
        losses = [loss(np.random.default_rng([1, 1, 1, i])) for i in range(_VALIDATION)]
        return 10 * np.log10(_RIVALS / np.exp(np.mean(losses)))

    recipe = {**judge.settings, "images": len(images), "batch": batch, "blurs": blurs}
    train_and_save(
        judge,
        loss,
        schedule,
        output,
        validate=validate,
        checkpoint=checkpoint,
        recipe=recipe,
        inputs=patches,
        callback=callback,
    )
    return judge


def _psfs(rng: Generator) -> Tensor:
    """PSFs from a single pixel to about 20 across: of lenses, Gaussians, and mixes of two."""
    column = _AT_ONCE, 1
    gaussian = rng.random(column) < 0.25
    lens = np.where(gaussian & (rng.random(column) < 0.6), 0.1, 1)
    spread = _SPREAD * np.hstack([np.tile(lens, 7), np.tile(np.where(gaussian, 1, 0.2), 3)])
    numbers = rng.normal(0, spread) * rng.uniform(0.05, 1.15, column)
    numbers[:, 6] = rng.normal(-1.6, 1.1, _AT_ONCE)
    numbers[:, 7:9] += abs(rng.normal(0, 1.5, column)) * np.where(gaussian, 1, 0.15)
    # Between the nodes of a field, and in a core with a halo, a PSF is a mix of two.
    apart = rng.normal(0, _SPREAD) * rng.choice([0, 0.25, 1], column, p=[0.45, 0.45, 0.1])
    first, second = (spots(torch.tensor(own).float()) for own in (numbers, numbers + apart))
    mixed = first.lerp(second, torch.tensor(rng.random((*column, 1))).float())
    return softened(mixed, torch.tensor(rng.normal(-0.06, 0.2, _AT_ONCE)).float())


def _busier(scenes: Tensor) -> Tensor:
    """Of each two scenes, that with the stronger gradients. A blank one teaches nothing."""
    pairs = scenes.view(-1, 2, _SCENE, _SCENE)
    return pairs[range(len(pairs)), pairs.diff().abs().mean((2, 3)).argmax(1)]


def _varied(rng: Generator, scene: Tensor) -> Tensor:
    """Some scenes are in linear light, and some are out of focus."""
    x = (scene / scene.max().clamp_min(1)).clamp_min(0).numpy() ** (1 + 1.2 * (rng.random() < 0.25))
    if rng.random() < 0.03:
        x = ndimage.gaussian_filter(x, log_uniform(rng, 0.6, 4))
    return torch.from_numpy(x)


def _recorded(rng: Generator, light: np.ndarray) -> np.ndarray:
    """With noise that may be smoothed or follow the light, a hot pixel, or JPEG's losses."""
    grain = rng.standard_normal(light.shape, np.float32)
    if rng.random() < 0.15:
        grain = 1.5 * ndimage.gaussian_filter(grain, rng.uniform(0.4, 0.8))
    if rng.random() < 0.3:
        grain *= np.sqrt((abs(light) + 0.03) / (abs(light).mean() + 0.03))
    y = light + log_uniform(rng, 0.001, 0.022) * grain
    if rng.random() < 0.04:
        y[tuple(rng.integers(SIDE, size=2))] += log_uniform(rng, 0.05, 1)
    if rng.random() < 0.12:
        # JPEG's blocks begin anywhere in a patch.
        ahead, file = int(rng.integers(8)), io.BytesIO()
        picture = PIL.Image.fromarray(
            np.pad(255 * y.clip(0, 1) + 0.5, (ahead, 0), "edge").astype("u1")
        )
        picture.save(file, "JPEG", quality=int(rng.integers(80, 98)))
        y = np.asarray(PIL.Image.open(file))[ahead:, ahead:] / 255
    return y
