"""The training recipe for denoisers of images."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from scipy.optimize import direct
from torch import Tensor, nn

from pnp_sv.base.devices import pick_device, tensor_like, white_noise
from pnp_sv.denoisers.layers.adaptive_weights import DensityConv
from pnp_sv.denoisers.networks.band_net import BandNet
from pnp_sv.denoisers.networks.network import Trainable
from pnp_sv.denoisers.networks.unet import UNet
from pnp_sv.denoisers.trainable import load_network, new_network
from pnp_sv.training.checkpoint import saved_recipe
from pnp_sv.training.images import Patches
from pnp_sv.training.schedule import Schedule
from pnp_sv.training.simulator import ImageSimulator
from pnp_sv.training.specimens import Specimens
from pnp_sv.training.trainer import TrainingProgress, build_seeded, train, train_and_save
from pnp_sv.training.unrolled import Unrolled

# These numbers are heuristics, with which the bundled weights were trained.
# Unrolled training spends this fraction of its steps on white noise, since solvers other than DPIR
# may call the prior too.
_WHITE_NOISE_FRACTION = 0.05
# Each patch is chosen from this many crops, in favour of the detailed ones.
_CANDIDATE_CROPS = 4
# This is added to a patch's MSE over σ², so that blank patches do not dominate the logarithm.
_LOSS_FLOOR = 0.1
# Patches with less noise than this get less weight in the loss.
_FULL_WEIGHT_SIGMA = 0.1

_VALIDATION_SIGMA = 25 / 255
# The search for a density begins in the middle of this range, at 1, which is plain convolution.
_DENSITY_RANGE = 0.1, 1.9
_TRIAL_BUDGET_DIVISOR = 5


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
    specimens: Mapping[str, np.ndarray] | Specimens | None = None,
    untie: bool = False,
    start: Path | None = None,
    batch: int = 4,
    patch: int = 80,
    scenes: int = 160,
    device: str = "cpu",
    checkpoint: Path | None = None,
    callback: Callable[[TrainingProgress], None] | None = None,
) -> Trainable:
    """Train on ``(1 or 3, H, W)`` ``images`` and on synthetic scenes, and save the weights.

    The score is the PSNR at σ = 25/255 on held-out images. Several runs can share one `Patches`.

    Args:
        layer: Train a small network around this layer, in place of the bundled design.
        widths: The number of channels at each of the bundled design's three levels.
        search: For the layer ``"density"``, about how many trial runs search for the density
            first. Each takes a fifth of the budget.
        unrolled: Train inside DPIR, as its prior. The score is then DPIR's PSNR.
        specimens: For unrolled training, ``(Z, H, W)`` stacks or single planes of what microscopes
            and telescopes see. They may be small and noisy.
        untie: Free the bundled design, for good, from being equivariant to flips and rotations.
            Equivariance speeds a short run, but a long one gains eight times the free weights.
        start: A file of weights to begin from.
    """
    build: Callable[[], Trainable] = partial(
        new_network,
        channels,
        layer,
        start=load_network(start) if start else None,
        widths=widths,
        guided=unrolled,
        untie=untie,
    )
    saved = saved_recipe(checkpoint)
    if not (layer or start or widths or untie):
        build = _first_release_design(saved, channels) or build
    if unrolled and saved.get("guided"):
        build = partial(_guided_band_net, build, saved.get("tied", True) and not untie)
    torch_device = pick_device(device)
    network = build_seeded(build, schedule.seed).to(torch_device)

    if isinstance(images, Patches):
        patches = images
    else:
        patches = Patches(images, channels=channels, size=patch, scenes=scenes)
    patches.move_to(torch_device)
    inputs: list[Any] = [patches, Path(start) if start else None]
    inputs.append(search if layer == "density" else None)
    inputs += [specimens] if specimens else []
    dpir = None
    if unrolled:
        if not isinstance(specimens, Specimens):
            specimens = Specimens(specimens or {}, scenes)
        specimens.move_to(torch_device)
        dpir = Unrolled(ImageSimulator(patches, specimens), batch)
    elif specimens:
        raise ValueError("got specimens, which only unrolled training uses")
    task = _DenoisingTask(patches, batch, dpir)

    # A checkpoint already holds a density, and so do weights to start from.
    resuming = checkpoint is not None and checkpoint.exists()
    if layer == "density" and search and not start and not resuming:
        trial_score = partial(_density_trial, network, task, schedule)
        set_density(network, best_density(trial_score, search))

    recipe = {**network.settings, "batch": batch, "patch": patches.size}
    recipe["images"] = len(patches.images)
    if unrolled:
        recipe["unrolled"] = True
    train_and_save(
        network,
        partial(task.loss, network),
        schedule,
        output,
        validate=partial(task.score, network),
        checkpoint=checkpoint,
        recipe=recipe,
        inputs=tuple(inputs),
        callback=callback,
    )
    return network


def _first_release_design(recipe: dict[str, Any], channels: int) -> Callable[[], UNet] | None:
    """If ``recipe`` is of the first release's default `UNet`, a function that builds that."""
    if "blocks" not in recipe or recipe.keys() & {"design", "layer"}:
        return None
    return partial(UNet, channels=channels, widths=recipe["widths"], blocks=recipe["blocks"])


def _guided_band_net(build: Callable[[], Trainable], tied: bool) -> BandNet:
    """The design that 0.2.0 trained inside DPIR, at this run's size, for its checkpoint to fill."""
    settings = build().settings
    sizes = {name: settings[name] for name in ("channels", "widths", "blocks")}
    return BandNet(**sizes, guided=True, tied=tied)


@dataclass(frozen=True)
class _DenoisingTask:
    """The loss and the validation score of a denoiser, on white noise or inside ``dpir``."""

    patches: Patches
    batch: int
    dpir: Unrolled | None

    def loss(self, network: Trainable, rng: Generator) -> Tensor:
        if self.dpir is not None and rng.random() > _WHITE_NOISE_FRACTION:
            return self.dpir.loss(network, rng)
        # The batch is a stratified sample, uniform in √σ, of σ from 0.004 to 0.26.
        quantiles = (np.arange(self.batch) + rng.random(self.batch)) / self.batch
        clean = self.patches.draw(rng, self.batch, _CANDIDATE_CROPS)
        sigma = tensor_like((0.06 + 0.45 * quantiles) ** 2, clean)
        # With the logarithm, lowering this loss raises the mean PSNR.
        log_error = (_denoising_mse(network, rng, clean, sigma) / sigma**2 + _LOSS_FLOOR).log()
        # Nearly clean patches have a far larger contrast in units of σ, and gradients to match.
        weights = (sigma / _FULL_WEIGHT_SIGMA).clamp_max(1).sqrt()
        return (log_error * weights).mean()

    def score(self, network: Trainable) -> float:
        """The mean PSNR in dB on the held-out images, always with the same noise."""
        if self.dpir is not None:
            return self.dpir.score(network)
        rng, device = np.random.default_rng(0), self.patches.device
        held_out = [image.to(device) for image in self.patches.validation]
        sigma = torch.tensor(_VALIDATION_SIGMA, device=device)
        errors = torch.cat([_denoising_mse(network, rng, image, sigma) for image in held_out])
        return float(-10 * errors.log10().mean())


def _denoising_mse(network: Trainable, rng: Generator, clean: Tensor, sigma: Tensor) -> Tensor:
    """The ``(B,)`` mean squared errors after noise of ``sigma`` is added and then removed."""
    noisy = clean + sigma.view(-1, 1, 1, 1) * white_noise(rng, clean)
    return (network(noisy, sigma) - clean).square().mean((1, 2, 3))


def _density_trial(
    network: Trainable, task: _DenoisingTask, schedule: Schedule, density: float
) -> float:
    """The score of a copy of ``network`` after a short run at this ``density``."""
    trial = copy.deepcopy(network)
    set_density(trial, density)
    short = replace(
        schedule,
        steps=schedule.steps and math.ceil(schedule.steps / _TRIAL_BUDGET_DIVISOR),
        minutes=schedule.minutes and schedule.minutes / _TRIAL_BUDGET_DIVISOR,
    )
    outcome = train(trial, partial(task.loss, trial), short, validate=partial(task.score, trial))
    return outcome["score"]


def set_density(network: nn.Module, density: float) -> None:
    """Give every `DensityConv` in ``network`` this weight for its outer taps."""
    for layer in network.modules():
        if isinstance(layer, DensityConv):
            layer.rim.fill_(density)


def best_density(score: Callable[[float], float], trials: int) -> float:
    """The density with the highest ``score``, found by DIRECT-L in about so many ``trials``."""

    def cost(point: np.ndarray) -> float:
        return -score(float(point[0]))

    optimum = direct(cost, [_DENSITY_RANGE], maxfun=trials, locally_biased=True)
    return float(optimum.x[0])
