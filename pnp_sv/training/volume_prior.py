"""The training recipe for the denoiser of volumes. Its ranges and proportions are heuristics."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from pnp_sv.base.devices import pick_device, tensor_like, white_noise
from pnp_sv.denoisers.networks.unrolled_volume_net import UnrolledVolumeNet
from pnp_sv.denoisers.networks.volume_net import TYPICAL_ASPECT, VolumeNet
from pnp_sv.denoisers.trainable import load_network
from pnp_sv.training.draws import log_uniform
from pnp_sv.training.schedule import Schedule
from pnp_sv.training.simulator import VolumeSimulator
from pnp_sv.training.specimens import Specimens
from pnp_sv.training.stacks import VolumePatches
from pnp_sv.training.trainer import TrainingProgress, build_seeded, train_and_save
from pnp_sv.training.unrolled import Unrolled
from pnp_sv.training.volumes import ASPECTS

_PATCH_SHAPE = 24, 40, 40
_VALIDATION_PATCHES = 32
# This is added to a patch's MSE over σ², so that empty patches do not dominate the logarithm.
_LOSS_FLOOR = 0.02
# Unrolled training spends this fraction of its steps on white noise, so that it still denoises.
_WHITE_NOISE_FRACTION = 0.04


def train_volume_prior(
    images: Mapping[str, np.ndarray],
    output: Path,
    schedule: Schedule,
    *,
    unrolled: bool = False,
    specimens: Mapping[str, np.ndarray] | Specimens | None = None,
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

    With ``unrolled`` it is trained inside DPIR, and the score is about DPIR's PSNR. ``specimens``,
    which are ``(Z, H, W)`` stacks or single planes, then serve beside the images.
    """
    if specimens and not unrolled:
        raise ValueError("got specimens, which only unrolled training uses")
    network = build_seeded(UnrolledVolumeNet if unrolled else VolumeNet, schedule.seed)
    if start is not None:
        network.start_from(load_network(start))
    torch_device = pick_device(device)
    network.to(torch_device)
    recipe = {**network.settings, "images": len(images), "scenes": scenes, "batch": batch}

    source: Specimens | VolumePatches
    if unrolled:
        if not isinstance(specimens, Specimens):
            planes = {name: image.mean(0, keepdims=True) for name, image in images.items()}
            specimens = Specimens({**planes, **(specimens or {})}, scenes, axes=3)
        source = specimens
        source.move_to(torch_device)
        dpir = Unrolled(VolumeSimulator(source, torch_device), batch)
        loss, validate = partial(_unrolled_loss, network, dpir), partial(dpir.score, network)
        recipe["unrolled"] = True
    else:
        source = VolumePatches(images, scenes)
        loss = partial(_plain_loss, network, source, count=batch)
        validate = partial(_plain_score, network, source)

    train_and_save(
        network,
        loss,
        schedule,
        output,
        validate=validate,
        checkpoint=checkpoint,
        recipe=recipe,
        inputs=(source, Path(start) if start else None),
        callback=callback,
    )
    return network


def _unrolled_loss(network: VolumeNet, dpir: Unrolled, rng: Generator) -> Tensor:
    if rng.random() > _WHITE_NOISE_FRACTION:
        return dpir.loss(network, rng)
    aspect = ASPECTS[rng.integers(len(ASPECTS))]
    with torch.autocast(next(network.parameters()).device.type, enabled=False):
        clean = dpir.simulator.specimens.draw(rng, dpir.batch, _PATCH_SHAPE, aspect=aspect)
    return _denoising_loss(network, rng, clean, aspect)


def _plain_loss(network: VolumeNet, patches: VolumePatches, rng: Generator, count: int) -> Tensor:
    return _denoising_loss(network, rng, *patches.draw(rng, _PATCH_SHAPE, count))


def _plain_score(network: VolumeNet, patches: VolumePatches) -> float:
    # Fixed seeds give every validation the same patches and the same noise.
    generators = [np.random.default_rng([1, 1, 1, i]) for i in range(_VALIDATION_PATCHES)]
    losses = [_plain_loss(network, patches, rng, 1) for rng in generators]
    return -10 / np.log(10) * float(torch.stack(losses).mean())


def _denoising_loss(network: VolumeNet, rng: Generator, clean: Tensor, aspect: float) -> Tensor:
    """The mean of log(MSE / σ²) over a batch with white noise."""
    clean = clean.to(next(network.parameters()).device)
    voxel_axes = 1, 2, 3, 4
    draws = [
        (log_uniform(rng, 1e-3, 0.3), rng.random(), log_uniform(rng, 0.08, 2.5)) for _ in clean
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
