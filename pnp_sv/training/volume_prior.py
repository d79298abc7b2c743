"""The recipe for the priors of volumes."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from pnp_sv.denoisers.trainable import load_network
from pnp_sv.denoisers.volume_net import VolumeNet
from pnp_sv.devices import pick_device
from pnp_sv.training.stacks import Stacks
from pnp_sv.training.trainer import Report, Schedule, Team, train
from pnp_sv.training.unrolled_volumes import Microscopes
from pnp_sv.training.volumes import log_uniform

_PATCH = 24, 40, 40
_VALIDATION, _MICROSCOPES = 32, 400


def train_volume_prior(
    images: Mapping[str, np.ndarray],
    output: Path,
    schedule: Schedule,
    *,
    unrolled: bool = False,
    start: Path | None = None,
    scenes: int = 160,
    device: str = "cpu",
    checkpoint: Path | None = None,
    callback: Callable[[Report], None] | None = None,
) -> VolumeNet:
    """Train on generated volumes, with ``(1 or 3, H, W)`` ``images`` warped through depth among
    them, and save the weights.

    ``unrolled`` trains the weights in ``start`` further as DPIR's prior. The score is the loss on
    fixed draws, in decibels; it compares runs of one kind.
    """
    with torch.random.fork_rng([]):
        torch.manual_seed(schedule.seed)
        network = VolumeNet()
    if start is not None:
        network.start_from(load_network(start))
    network.to(where := pick_device(device))
    stacks = Stacks(images, scenes)

    score = (
        Microscopes(min(_MICROSCOPES, schedule.steps or _MICROSCOPES)).loss
        if unrolled
        else _denoising
    )

    def loss(rng: Generator) -> Tensor:
        # The network chooses its own precision, and the data step needs single precision.
        with torch.autocast(where.type, enabled=False):
            return score(network, stacks, rng)

    def validate() -> float:
        losses = [loss(np.random.default_rng([1, 1, 1, i])) for i in range(_VALIDATION)]
        return -10 / np.log(10) * float(torch.stack(losses).mean())

    recipe = {**network.settings, "images": len(images), "scenes": scenes}
    recipe |= {"unrolled": True} if unrolled else {}
    inputs = stacks, start and Path(start)
    outcome = train(
        network,
        loss,
        schedule,
        validate=validate,
        checkpoint=checkpoint,
        recipe=recipe,
        inputs=inputs,
        callback=callback,
    )
    if Team.of_launcher().leads:
        network.save(output, {**recipe, **asdict(schedule), **outcome})
    return network


def _denoising(network: VolumeNet, stacks: Stacks, rng: Generator) -> Tensor:
    """The log of the error over σ², for white noise in the light or in its square root."""
    clean, aspect = stacks.draw(rng, _PATCH)
    clean = (clean + log_uniform(rng, 1e-3, 0.3)).sqrt() if rng.random() < 0.7 else clean
    clean = clean.to(next(network.parameters()).device)
    sigma = (float(clean.std()) + 0.01) * log_uniform(rng, 0.08, 2.5)
    noise = torch.from_numpy(rng.standard_normal(clean.shape, dtype=np.float32)).to(clean)
    restored = network(clean + sigma * noise, sigma, aspect if rng.random() < 0.5 else 3.0)
    return ((restored - clean).square().mean() / sigma**2 + 0.02).log()
