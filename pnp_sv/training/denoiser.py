"""The recipe for the ``default`` denoiser."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from pnp_sv.denoisers.unet import UNet
from pnp_sv.devices import pick_device
from pnp_sv.training.images import Patches
from pnp_sv.training.team import Team
from pnp_sv.training.trainer import Report, Schedule, train


def train_denoiser(
    images: Mapping[str, np.ndarray],
    output: Path,
    schedule: Schedule,
    *,
    channels: int = 1,
    start: Path | None = None,
    batch: int = 4,
    patch: int = 80,
    scenes: int = 160,
    device: str = "cpu",
    checkpoint: Path | None = None,
    callback: Callable[[Report], None] | None = None,
) -> UNet:
    """Train on ``(1 or 3, H, W)`` ``images`` and on synthetic scenes, and save the weights.

    The score is the PSNR at σ = 25/255 on held-out images. ``start`` names weights to begin from.
    """
    with torch.random.fork_rng([]):
        torch.manual_seed(schedule.seed)
        network = UNet(channels=channels)
    if start is not None:
        network.start_from(UNet.load(start))
    where = pick_device(device)
    network.to(where)
    patches = Patches(images, channels=channels, size=patch, scenes=scenes)

    def error(rng: Generator, clean: Tensor, sigma: Tensor) -> Tensor:
        noise = torch.from_numpy(rng.standard_normal(clean.shape, dtype=np.float32))
        restored = network((clean + sigma.view(-1, 1, 1, 1) * noise).to(where), sigma)
        return (restored.cpu() - clean).square().mean((1, 2, 3))

    def loss(rng: Generator) -> Tensor:
        # One draw from each slice of the range, uniform in √σ, for σ from 0.004 to 0.26.
        slices = torch.tensor((np.arange(batch) + rng.random(batch)) / batch).float()
        sigma = (0.06 + 0.45 * slices) ** 2
        # The logarithm makes this a PSNR; the floor keeps blank patches from ruling it.
        decibels = (error(rng, patches.draw(rng, batch), sigma) / sigma**2 + 0.05).log()
        # Nearly clean patches have a far larger contrast in units of σ, and gradients to match.
        return (decibels * (sigma / 0.1).clamp_max(1).sqrt()).mean()

    def validate() -> float:
        rng, sigma = np.random.default_rng(0), torch.tensor(25 / 255)
        errors = torch.cat([error(rng, image, sigma) for image in patches.validation])
        return float(-10 * errors.log10().mean())

    recipe = {**network.settings, "batch": batch, "patch": patch, "images": len(patches.images)}
    outcome = train(
        network,
        loss,
        schedule,
        validate=validate,
        checkpoint=checkpoint,
        recipe=recipe,
        callback=callback,
    )
    if Team.of_launcher().leads:
        network.save(output, {**recipe, **asdict(schedule), **outcome})
    return network
