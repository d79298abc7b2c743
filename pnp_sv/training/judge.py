"""Train the `PSFScorer` of `estimate_blur`, which the command calls the judge, by InfoNCE.

The ranges and probabilities of the random PSFs, scenes and noise are heuristics. They are meant to
cover what cameras and microscopes give, and the bundled weights were trained with them.
"""

import io
import math
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import torch.nn.functional as F
from numpy.random import Generator
from scipy import ndimage
from torch import Tensor

from pnp_sv.calibration.blind.fast_psfs import PSF_SIZE, add_variance, draw_psfs
from pnp_sv.calibration.blind.scorer import PATCH_SIDE, PSFScorer, sample_otf
from pnp_sv.calibration.blind.transfer import transfer_functions
from pnp_sv.training.draws import log_uniform
from pnp_sv.training.images import Patches
from pnp_sv.training.schedule import Schedule
from pnp_sv.training.trainer import TrainingProgress, build_seeded, train_and_save

# A scene holds a patch and the margin from which its PSF brings light.
_SCENE_SIDE = PATCH_SIDE + PSF_SIZE + 1
# Each patch must pick its own PSF from among this many.
_CANDIDATES = 768
_VALIDATION_BATCHES = 16
_PSFS_AT_ONCE = 100
# These are the standard deviations of the ten coefficients that `draw_psfs` takes.
_COEFFICIENT_STDS = np.array([0.85, 0.4, 0.4, 0.4, 0.45, 0.45, 1.0, 0.35, 0.35, 0.25])


def train_judge(
    images: Mapping[str, np.ndarray],
    output: Path,
    schedule: Schedule,
    *,
    batch: int = 112,
    blurs: int = 40_000,
    scenes: int = 60,
    checkpoint: Path | None = None,
    callback: Callable[[TrainingProgress], None] | None = None,
) -> PSFScorer:
    """Train on ``(1 or 3, H, W)`` ``images`` and on synthetic scenes, and save the weights.

    Each patch is blurred by one of so many random ``blurs``, and the loss is the cross-entropy of
    telling that one from 767 others. The validation score is InfoNCE's lower bound on the mutual
    information between a patch and its blur, in decibels.
    """
    scorer = build_seeded(PSFScorer, schedule.seed)
    patches = Patches(images, channels=1, size=_SCENE_SIDE, scenes=scenes)
    chunks = range(math.ceil(blurs / _PSFS_AT_ONCE))
    psfs = torch.cat([_random_psfs(np.random.default_rng([2, chunk])) for chunk in chunks])
    otfs = sample_otf(psfs)

    def loss(rng: Generator) -> Tensor:
        # Patch i is blurred by candidate i, and all other candidates are its negatives.
        candidates = rng.integers(len(psfs), size=_CANDIDATES)
        textured = _keep_more_textured(patches.draw(rng, 2 * batch))
        sharp = torch.stack([_augment_scene(rng, scene) for scene in textured])
        blurred = _blur_and_crop(sharp, psfs[candidates[:batch]])
        noisy = np.stack([_simulate_camera(rng, patch) for patch in blurred.numpy()])
        patch_embeddings = scorer.embed_patches(torch.from_numpy(noisy).float())
        logits = patch_embeddings @ scorer.embed_otfs(otfs[candidates]).T
        return F.cross_entropy(logits, torch.arange(batch))

    def validate() -> float:
        losses = [loss(np.random.default_rng([1, 1, 1, i])) for i in range(_VALIDATION_BATCHES)]
        return 10 * np.log10(_CANDIDATES / np.exp(np.mean(losses)))

    recipe = {**scorer.settings, "images": len(images), "batch": batch, "blurs": blurs}
    train_and_save(
        scorer,
        loss,
        schedule,
        output,
        validate=validate,
        checkpoint=checkpoint,
        recipe=recipe,
        inputs=patches,
        callback=callback,
    )
    return scorer


def _random_psfs(rng: Generator) -> Tensor:
    """PSFs from a single pixel to about 20 across: of lenses, of Gaussians, and mixtures of two."""
    column = _PSFS_AT_ONCE, 1
    # A quarter have a strong Gaussian, and most of those have hardly any aberration.
    has_gaussian = rng.random(column) < 0.25
    only_gaussian = has_gaussian & (rng.random(column) < 0.6)
    lens_scales = np.tile(np.where(only_gaussian, 0.1, 1), 7)
    gaussian_scales = np.tile(np.where(has_gaussian, 1, 0.2), 3)
    stds = _COEFFICIENT_STDS * np.hstack([lens_scales, gaussian_scales])
    coefficients = rng.normal(0, stds) * rng.uniform(0.05, 1.15, column)
    # λN has a distribution of its own, and both widths of the Gaussian get a common part.
    coefficients[:, 6] = rng.normal(-1.6, 1.1, _PSFS_AT_ONCE)
    coefficients[:, 7:9] += abs(rng.normal(0, 1.5, column)) * np.where(has_gaussian, 1, 0.15)

    # Between the nodes of a field, and in a core with a halo, a PSF is a mixture of two.
    direction = rng.normal(0, _COEFFICIENT_STDS)
    distances = rng.choice([0, 0.25, 1], column, p=[0.45, 0.45, 0.1])
    first = draw_psfs(torch.tensor(coefficients).float())
    second = draw_psfs(torch.tensor(coefficients + direction * distances).float())
    mixed = first.lerp(second, torch.tensor(rng.random((*column, 1))).float())
    return add_variance(mixed, torch.tensor(rng.normal(-0.06, 0.2, _PSFS_AT_ONCE)).float())


def _keep_more_textured(scenes: Tensor) -> Tensor:
    """From each two scenes, keep the one with stronger gradients. A blank one teaches nothing."""
    pairs = scenes.view(-1, 2, _SCENE_SIDE, _SCENE_SIDE)
    return pairs[range(len(pairs)), pairs.diff().abs().mean((2, 3)).argmax(1)]


def _augment_scene(rng: Generator, scene: Tensor) -> Tensor:
    """Convert some scenes to linear light, and put a few out of focus."""
    x = (scene / scene.max().clamp_min(1)).clamp_min(0).numpy()
    if rng.random() < 0.25:
        x = x**2.2
    if rng.random() < 0.03:
        x = ndimage.gaussian_filter(x, log_uniform(rng, 0.6, 4))
    return torch.from_numpy(x)


def _blur_and_crop(scenes: Tensor, psfs: Tensor) -> Tensor:
    """Convolve each scene with its PSF, and keep the patch that no wrapped light reaches."""
    transfers = transfer_functions(psfs, (_SCENE_SIDE, _SCENE_SIDE))
    inner = slice(PSF_SIZE // 2, PSF_SIZE // 2 + PATCH_SIDE + 1)
    return torch.fft.irfft2(torch.fft.rfft2(scenes) * transfers)[:, inner, inner]


def _simulate_camera(rng: Generator, light: np.ndarray) -> np.ndarray:
    """Add noise, which may be correlated or like shot noise, and at times a hot pixel or JPEG."""
    noise = rng.standard_normal(light.shape, np.float32)
    if rng.random() < 0.15:
        noise = 1.5 * ndimage.gaussian_filter(noise, rng.uniform(0.4, 0.8))
    if rng.random() < 0.3:
        noise *= np.sqrt((abs(light) + 0.03) / (abs(light).mean() + 0.03))
    y = light + log_uniform(rng, 0.001, 0.022) * noise
    if rng.random() < 0.04:
        hot_pixel = tuple(rng.integers(PATCH_SIDE, size=2))
        y[hot_pixel] += log_uniform(rng, 0.05, 1)
    if rng.random() < 0.12:
        y = _compress_as_jpeg(rng, y)
    return y


def _compress_as_jpeg(rng: Generator, y: np.ndarray) -> np.ndarray:
    # Padding lets JPEG's 8×8 blocks begin anywhere in the patch.
    offset = int(rng.integers(8))
    pixels = np.pad(255 * y.clip(0, 1) + 0.5, (offset, 0), "edge").astype(np.uint8)
    file = io.BytesIO()
    PIL.Image.fromarray(pixels).save(file, "JPEG", quality=int(rng.integers(80, 98)))
    return np.asarray(PIL.Image.open(file))[offset:, offset:] / 255
