"""The training recipe for networks that restore whole frames of one operator, such as ShiVaNet."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from numpy.random import Generator
from torch import Tensor, nn

from pnp_sv.base.devices import pick_device
from pnp_sv.networks.restorer import GENERATOR_SIZES, NETWORKS, Restorer, check_design
from pnp_sv.networks.weights import TrainedNetwork, fingerprint
from pnp_sv.physics import BlurOperator
from pnp_sv.training.objectives import CycleGANObjective, Objective, Pix2PixObjective, mean_psnr
from pnp_sv.training.pairs import FramePairs, MeasuredPairs, Pairs
from pnp_sv.training.processes import Processes
from pnp_sv.training.schedule import Schedule
from pnp_sv.training.trainer import TrainingProgress, build_seeded, train

_ADVERSARIAL_OBJECTIVES = {"pix2pix": Pix2PixObjective, "cyclegan": CycleGANObjective}


def default_learning_rate(network: str, preset: str) -> float:
    """The papers' rates for the large preset, and the best of a search for the small one."""
    check_design(network, preset)
    if preset == "small":
        return 2e-3 if network == "cyclegan" else 5e-3
    return 2e-4 if network in _ADVERSARIAL_OBJECTIVES else 1e-3


def train_shivanet(
    physics: BlurOperator,
    pairs: Pairs,
    output: Path,
    schedule: Schedule,
    *,
    network: str = "shivanet",
    preset: str = "small",
    **settings: Any,
) -> TrainedNetwork:
    """Train one of our networks for ``physics``, and save it. `train_network` has the settings."""
    build = partial(
        Restorer.for_operator,
        physics,
        name=network,
        preset=preset,
        channels=pairs.channels,
        adaptive=pairs.least_noise < pairs.noise,
    )
    model = build_seeded(build, schedule.seed)
    if network in _ADVERSARIAL_OBJECTIVES:
        sizes = GENERATOR_SIZES[NETWORKS[network].body][preset]
        build_objective = partial(_ADVERSARIAL_OBJECTIVES[network], pairs.channels, **sizes)
        settings["objective"] = build_seeded(build_objective, schedule.seed + 1)

    response = fingerprint(physics)
    recipe = model.settings | {"operator": f"{response.square().sum():.4g}"}
    if not isinstance(pairs, MeasuredPairs):  # Measured noise is an estimate, not a setting.
        recipe["noise"] = pairs.noise
    flat_field = physics.A(torch.ones(1, pairs.channels, *physics.shape)).detach()
    outcome = train_network(
        model, pairs, schedule, given=(flat_field,), recipe=recipe, origin=physics, **settings
    )

    record = asdict(schedule) | outcome | {"least_noise": pairs.least_noise}
    trained = TrainedNetwork(model, physics.shape, response, pairs.noise, record)
    if Processes.from_launcher().is_main:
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
    callback: Callable[[TrainingProgress], None] | None = None,
) -> dict[str, float]:
    """Fit any ``model(blurred, *given)`` in place. Returns what `train` does, and the ``batch``.

    Args:
        batch: The number of frames in a step, for each process.
        given: Further arguments of the model, which are the same for every frame.
        objective: The loss. By default it is the negative PSNR.
        recipe: Plain settings that a checkpoint must share with this run.
        origin: What the initial weights and ``given`` were computed from. A checkpoint compares
            this in their place, since their last bits may depend on the machine.
    """
    torch_device = pick_device(device)
    model.to(torch_device)
    given = tuple(tensor.to(torch_device) for tensor in given)
    inputs = [pairs, (model, given) if origin is None else origin]
    if objective is None:
        trained, criterion = model, Objective()
    else:
        criterion = objective.to(torch_device)
        trained = nn.ModuleList([model, criterion])
        inputs.append(criterion)

    def restore(blurred: Tensor) -> Tensor:
        return model(blurred, *given)

    def to_device(frames: Sequence[Tensor]) -> FramePairs:
        return FramePairs(*(part.to(torch_device) for part in frames))

    def loss(rng: Generator) -> Tensor:
        return criterion(restore, lambda: to_device(pairs.draw(rng, batch)))

    def validate() -> float:
        sharp, blurred = pairs.validation
        single_pairs = zip(sharp.split(1), blurred.split(1), strict=True)
        scores = [mean_psnr(restore, to_device(pair)) for pair in single_pairs]
        return float(torch.stack(scores).mean())

    outcome = train(
        trained,
        loss,
        schedule,
        validate=validate,
        checkpoint=checkpoint,
        recipe=(recipe or {}) | {"batch": batch},
        inputs=inputs,
        callback=callback,
    )
    # The objective's weights are not among the network's parameters.
    return outcome | {"batch": batch, "parameters": sum(map(torch.numel, model.parameters()))}
