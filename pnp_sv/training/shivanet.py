"""The recipe for end-to-end networks: whole frames, through one operator."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from numpy.random import Generator
from torch import Tensor, nn

from pnp_sv.base.devices import pick_device
from pnp_sv.networks import Restorer, Trained
from pnp_sv.networks.restorer import GENERATORS, NETWORKS, check_design
from pnp_sv.networks.weights import fingerprint
from pnp_sv.physics.operator import BlurOperator
from pnp_sv.training.objectives import Conditional, Cycle, Objective, psnr
from pnp_sv.training.pairs import Frames, Pairs
from pnp_sv.training.trainer import Report, Schedule, Team, seeded, train

_ADVERSARIAL = {"pix2pix": Conditional, "cyclegan": Cycle}


def default_rate(network: str, preset: str) -> float:
    """The papers' rates for the large preset, and the best of a search for the small one."""
    check_design(network, preset)
    if preset == "small":
        return 2e-3 if network == "cyclegan" else 5e-3
    return 2e-4 if network in _ADVERSARIAL else 1e-3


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
    if network in _ADVERSARIAL:
        sizes = GENERATORS[NETWORKS[network].body][preset]
        objective = partial(_ADVERSARIAL[network], pairs.channels, **sizes)
        settings["objective"] = seeded(objective, schedule.seed + 1)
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
    objective: Objective | None = None,
    recipe: dict[str, Any] | None = None,
    origin: Any = None,
    checkpoint: Path | None = None,
    callback: Callable[[Report], None] | None = None,
) -> dict[str, float]:
    """Fit any ``model(blurred, *given)`` in place. Each process takes ``batch`` frames a step.

    The ``objective`` is the PSNR, unless another is given.

    A checkpoint knows ``model`` and ``given`` by their values, or else by the ``origin`` from which
    the ``recipe`` and the seed made them.
    """
    where = pick_device(device)
    model.to(where)
    given = tuple(tensor.to(where) for tensor in given)
    own = [] if objective is None else [objective.to(where)]

    def restore(blurred: Tensor) -> Tensor:
        return model(blurred, *given)

    def sent(frames: Sequence[Tensor]) -> Frames:
        return Frames(*(part.to(where) for part in frames))

    def loss(rng: Generator) -> Tensor:
        return (objective or Objective())(restore, lambda: sent(pairs.draw(rng, batch)))

    def validate() -> float:
        singles = zip(*(part.split(1) for part in pairs.validation), strict=True)
        return float(torch.stack([psnr(restore, sent(frames)) for frames in singles]).mean())

    outcome = train(
        nn.ModuleList([model, *own]) if own else model,
        loss,
        schedule,
        validate=validate,
        checkpoint=checkpoint,
        recipe=(recipe or {}) | {"batch": batch},
        inputs=(pairs, (model, given) if origin is None else origin, *own),
        callback=callback,
    )
    return outcome | {"batch": batch, "parameters": sum(map(torch.numel, model.parameters()))}
