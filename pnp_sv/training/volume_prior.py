"""The training recipe for the denoiser of volumes. Its ranges and proportions are heuristics."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from pnp_sv.base.devices import pick_device, tensor_like, white_noise
from pnp_sv.denoisers.networks.volume_net import TYPICAL_ASPECT, VolumeNet
from pnp_sv.denoisers.trainable import load_network
from pnp_sv.training.draws import log_uniform
from pnp_sv.training.schedule import Schedule
from pnp_sv.training.stacks import VolumePatches
from pnp_sv.training.trainer import TrainingProgress, build_seeded, train_and_save

_PATCH_SHAPE = 24, 40, 40
_VALIDATION_PATCHES = 32
# This is added to a patch's MSE over σ², so that empty patches do not dominate the logarithm.
_LOSS_FLOOR = 0.02


def train_volume_prior(
    images: Mapping[str, np.ndarray],
    output: Path,
    schedule: Schedule,
    *,
    start: Path | None = None,
    batch: int = 1,
    scenes: int = 160,
    device: str = "cpu",
    checkpoint: Path | None = None,
    callback: Callable[[TrainingProgress], None] | None = None,
) -> VolumeNet:
    """Train on generated volumes, and save the weights.

    Some volumes are made from the ``(1 or 3, H, W)`` ``images``, warped through depth. ``start``
    names weights to begin from. The score is roughly the reduction of the noise, in dB.
    """
    network = build_seeded(VolumeNet, schedule.seed)
    if start is not None:
        network.start_from(load_network(start))
    network.to(pick_device(device))
    patches = VolumePatches(images, scenes)
    loss = partial(_denoising_loss, network, patches)

    def validate() -> float:
        # Fixed seeds give every validation the same patches and the same noise.
        generators = [np.random.default_rng([1, 1, 1, i]) for i in range(_VALIDATION_PATCHES)]
        losses = [loss(rng, 1) for rng in generators]
        return -10 / np.log(10) * float(torch.stack(losses).mean())

    train_and_save(
        network,
        partial(loss, count=batch),
        schedule,
        output,
        validate=validate,
        checkpoint=checkpoint,
        recipe={**network.settings, "images": len(images), "scenes": scenes, "batch": batch},
        inputs=(patches, Path(start) if start else None),
        callback=callback,
    )
    return network


def _denoising_loss(
    network: VolumeNet, patches: VolumePatches, rng: Generator, count: int
) -> Tensor:
    """The mean of log(MSE / σ²) over ``count`` patches with white noise."""
    clean, aspect = patches.draw(rng, _PATCH_SHAPE, count)
    clean = clean.to(next(network.parameters()).device)
    voxel_axes = 1, 2, 3, 4
    draws = [
        (log_uniform(rng, 1e-3, 0.3), rng.random(), log_uniform(rng, 0.08, 2.5))
        for _ in range(count)
    ]
    background, coin, relative_noise = tensor_like(draws, clean).T[..., None, None, None, None]
    # A solver shows its prior the square root of the intensity, so most patches are such roots.
    clean = torch.where(coin < 0.7, (clean + background).sqrt(), clean)
    sigma = (clean.std(voxel_axes, keepdim=True) + 0.01) * relative_noise
    noisy = clean + sigma * white_noise(rng, clean)
    # Half the batches are not told their true aspect, which a user may not know either.
    stated_aspect = aspect if rng.random() < 0.5 else TYPICAL_ASPECT
    restored = network(noisy, sigma, stated_aspect)
    relative_mse = ((restored - clean) / sigma).square().mean(voxel_axes)
    return (relative_mse + _LOSS_FLOOR).log().mean()
