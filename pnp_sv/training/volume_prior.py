"""The recipe for the prior of volumes."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from pnp_sv.base.devices import pick_device, tensor_like, white_noise
from pnp_sv.denoisers.networks.volume_net import VolumeNet
from pnp_sv.denoisers.trainable import load_network
from pnp_sv.training.stacks import Stacks
from pnp_sv.training.trainer import Report, Schedule, seeded, train_and_save
from pnp_sv.training.volumes import log_uniform

_PATCH = 24, 40, 40
_VALIDATION = 32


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
    callback: Callable[[Report], None] | None = None,
) -> VolumeNet:
    """Train on generated volumes, with ``(1 or 3, H, W)`` ``images`` warped through depth among
    them, and save the weights.

    ``start`` names weights to begin from. The score is about the decibels of noise removed.
    """
    network = seeded(VolumeNet, schedule.seed)
    if start is not None:
        network.start_from(load_network(start))
    network.to(pick_device(device))
    stacks = Stacks(images, scenes)
    loss = partial(_denoising, network, stacks)

    def validate() -> float:
        losses = [loss(np.random.default_rng([1, 1, 1, i]), 1) for i in range(_VALIDATION)]
        return -10 / np.log(10) * float(torch.stack(losses).mean())

    recipe = {**network.settings, "images": len(images), "scenes": scenes, "batch": batch}
    inputs = stacks, start and Path(start)
    train_and_save(
        network,
        partial(loss, count=batch),
        schedule,
        output,
        validate=validate,
        checkpoint=checkpoint,
        recipe=recipe,
        inputs=inputs,
        callback=callback,
    )
    return network


def _denoising(network: VolumeNet, stacks: Stacks, rng: Generator, count: int) -> Tensor:
    """The log of the error over σ², for white noise in the light or in its square root."""
    clean, aspect = stacks.draw(rng, _PATCH, count)
    clean, space = clean.to(next(network.parameters()).device), (1, 2, 3, 4)
    draws = [
        (log_uniform(rng, 1e-3, 0.3), rng.random(), log_uniform(rng, 0.08, 2.5)) for _ in clean
    ]
    ground, chance, level = tensor_like(draws, clean).T[..., None, None, None, None]
    clean = torch.where(chance < 0.7, (clean + ground).sqrt(), clean)
    sigma = (clean.std(space, keepdim=True) + 0.01) * level
    noisy = clean + sigma * white_noise(rng, clean)
    restored = network(noisy, sigma, aspect if rng.random() < 0.5 else 3.0)
    return (((restored - clean) / sigma).square().mean(space) + 0.02).log().mean()
