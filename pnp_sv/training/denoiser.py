"""The recipe for trainable denoisers."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from scipy.optimize import direct
from torch import Tensor, nn

from pnp_sv.base.devices import pick_device, tensor_like, white_noise
from pnp_sv.denoisers.layers.adaptive_weights import DensityConv
from pnp_sv.denoisers.networks.network import Trainable
from pnp_sv.denoisers.trainable import load_network, new_network
from pnp_sv.training.images import Patches
from pnp_sv.training.trainer import Report, Schedule, seeded, train, train_and_save
from pnp_sv.training.unrolled import Unrolled

# The search for a weighted convolution's density begins in the middle, at plain convolution.
_DENSITIES = [(0.1, 1.9)]
# The share of plain denoising in unrolled training, since other solvers may call the prior too.
_PLAIN = 0.08
_PSFS, _RIVALS, _FLOOR = 1000, 3, 0.1


def train_denoiser(
    images: Mapping[str, np.ndarray] | Patches,
    output: Path,
    schedule: Schedule,
    *,
    channels: int = 1,
    layer: str | None = None,
    widths: Sequence[int] | None = None,
    search: int = 7,
    unrolled: bool = False,
    untie: bool = False,
    start: Path | None = None,
    batch: int = 4,
    patch: int = 80,
    scenes: int = 160,
    device: str = "cpu",
    checkpoint: Path | None = None,
    callback: Callable[[Report], None] | None = None,
) -> Trainable:
    """Train on ``(1 or 3, H, W)`` ``images`` and on synthetic scenes, and save the weights.

    The score is the PSNR at σ = 25/255 on held-out images. ``start`` names weights to begin from.
    ``widths`` are the channels of the network's three levels.
    With a ``layer``, the network is a small one around that. For ``"density"``, about ``search``
    trial runs come first, each on a fifth of the budget. Several runs can share one `Patches`.

    ``unrolled`` trains a denoiser further as DPIR's prior. The score is then DPIR's PSNR.
    The bundled design commutes with flips and turns, which speeds short runs. ``untie`` frees it
    for good, and gives a long run eight times the weights to use.
    """
    design: dict[str, Any] = {
        "start": start and load_network(start),
        "widths": widths,
        "guided": unrolled,
        "untie": untie,
    }
    network = seeded(partial(new_network, channels, layer, **design), schedule.seed)
    where = pick_device(device)
    network.to(where)
    patches = images
    if not isinstance(patches, Patches):
        patches = Patches(patches, channels=channels, size=patch, scenes=scenes)
    patches.serve(where)
    psfs = min(_PSFS, batch * (schedule.steps or _PSFS))
    loop = Unrolled(patches.size, psfs, where) if unrolled else None

    def error(network: Trainable, rng: Generator, clean: Tensor, sigma: Tensor) -> Tensor:
        restored = network(clean + sigma.view(-1, 1, 1, 1) * white_noise(rng, clean), sigma)
        return (restored - clean).square().mean((1, 2, 3))

    def loss(network: Trainable, rng: Generator) -> Tensor:
        if loop is not None and rng.random() > _PLAIN:
            return loop.loss(network, rng, patches.draw(rng, batch, _RIVALS))
        # One draw from each slice of the range, uniform in √σ, for σ from 0.004 to 0.26.
        slices = (np.arange(batch) + rng.random(batch)) / batch
        clean = patches.draw(rng, batch, _RIVALS)
        sigma = tensor_like((0.06 + 0.45 * slices) ** 2, clean)
        # The logarithm makes this a PSNR; the floor keeps blank patches from ruling it.
        decibels = (error(network, rng, clean, sigma) / sigma**2 + _FLOOR).log()
        # Nearly clean patches have a far larger contrast in units of σ, and gradients to match.
        return (decibels * (sigma / 0.1).clamp_max(1).sqrt()).mean()

    def validate(network: Trainable) -> float:
        rng, sigma = np.random.default_rng(0), torch.tensor(25 / 255, device=where)
        held = [image.to(where) for image in patches.validation]
        if loop is not None:
            crops = (image[..., : patches.size, : patches.size] for image in held)
            return -10 / np.log(10) * fmean(float(loop.loss(network, rng, c)) for c in crops)
        errors = torch.cat([error(network, rng, image, sigma) for image in held])
        return float(-10 * errors.log10().mean())

    def trial(rim: float) -> float:
        set_density(other := copy.deepcopy(network), rim)
        steps, minutes = schedule.steps, schedule.minutes
        short = replace(schedule, steps=steps and -(-steps // 5), minutes=minutes and minutes / 5)
        return train(other, partial(loss, other), short, validate=partial(validate, other))["score"]

    # A checkpoint, and weights to start from, hold their density.
    if layer == "density" and search and not start and not (checkpoint and checkpoint.exists()):
        set_density(network, best_density(trial, search))
    recipe = {**network.settings, "batch": batch, "patch": patches.size}
    recipe |= {"images": len(patches.images)} | ({"unrolled": True} if unrolled else {})
    train_and_save(
        network,
        partial(loss, network),
        schedule,
        output,
        validate=partial(validate, network),
        checkpoint=checkpoint,
        recipe=recipe,
        inputs=(patches, start and Path(start), search if layer == "density" else None),
        callback=callback,
    )
    return network


def set_density(network: nn.Module, rim: float) -> None:
    for layer in network.modules():
        if isinstance(layer, DensityConv):
            layer.rim.fill_(rim)


def best_density(score: Callable[[float], float], trials: int) -> float:
    """DIRECT-L over the ``score`` of a network trained at each density, in about ``trials``."""
    found = direct(lambda x: -score(float(x[0])), _DENSITIES, maxfun=trials, locally_biased=True)
    return float(found.x[0])
