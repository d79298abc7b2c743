"""The recipe for end-to-end networks: whole frames, and the PSNR as the loss."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from numpy.random import Generator
from torch import Tensor, nn

from pnp_sv.devices import pick_device
from pnp_sv.networks import Restorer, Trained
from pnp_sv.networks.weights import fingerprint
from pnp_sv.physics.operator import BlurOperator
from pnp_sv.training.pairs import Frames, Pairs
from pnp_sv.training.trainer import Report, Schedule, Team, seeded, train

#: For each preset. The thesis gives NAFNet's rate; the small one learns faster at a higher one.
LEARNING_RATES = {"thesis": 1e-3, "small": 5e-3}
# No frame counts as better than 60 dB, or a blank one would rule the loss.
_SMALLEST_ERROR = 1e-6


def train_shivanet(
    physics: BlurOperator,
    pairs: Pairs,
    output: Path,
    schedule: Schedule,
    *,
    network: str = "shivanet",
    preset: str = "small",
    **settings: Any,
) -> Trained:
    """Train one of our networks for ``physics``, and save it. See `train_network` for the rest."""
    design: dict[str, Any] = {
        "channels": pairs.channels,
        "adaptive": pairs.least_noise < pairs.noise,
    }
    build = partial(Restorer.for_operator, physics, name=network, preset=preset, **design)
    model = seeded(build, schedule.seed)
    response = fingerprint(physics)
    recipe = model.settings | {"operator": f"{response.square().sum():.4g}", "noise": pairs.noise}
    flat = physics.A(torch.ones(1, pairs.channels, *physics.shape)).detach()
    outcome = train_network(
        model, pairs, schedule, given=(flat,), recipe=recipe, origin=physics, **settings
    )
    record = asdict(schedule) | outcome | {"least_noise": pairs.least_noise}
    trained = Trained(model, physics.shape, response, pairs.noise, record)
    if Team.of_launcher().leads:
        trained.save(output)
    return trained


def train_network(
    model: nn.Module,
    pairs: Pairs,
    schedule: Schedule,
    *,
    batch: int = 1,
    device: str = "cpu",
    given: tuple[Tensor, ...] = (),
    recipe: dict[str, Any] | None = None,
    origin: Any = None,
    checkpoint: Path | None = None,
    callback: Callable[[Report], None] | None = None,
) -> dict[str, float]:
    """Fit any ``model(blurred, *given)`` in place. Each process takes ``batch`` frames a step.

    A checkpoint knows ``model`` and ``given`` by their values, or else by the ``origin`` from which
    the ``recipe`` and the seed made them.
    """
    where = pick_device(device)
    model.to(where)
    given = tuple(tensor.to(where) for tensor in given)

    def psnr(frames: Frames) -> Tensor:
        error = model(frames.blurred.to(where), *given) - frames.sharp.to(where)
        return -10 * (error.square().mean((1, 2, 3)) + _SMALLEST_ERROR).log10().mean()

    def loss(rng: Generator) -> Tensor:
        return -psnr(pairs.draw(rng, batch))

    def validate() -> float:
        singles = zip(*(part.split(1) for part in pairs.validation), strict=True)
        return float(torch.stack([psnr(Frames(*frames)) for frames in singles]).mean())

    outcome = train(
        model,
        loss,
        schedule,
        validate=validate,
        checkpoint=checkpoint,
        recipe=(recipe or {}) | {"batch": batch},
        inputs=(pairs, (model, given) if origin is None else origin),
        callback=callback,
    )
    return outcome | {"batch": batch}
