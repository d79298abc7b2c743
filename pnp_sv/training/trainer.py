"""The one training loop, with a budget, validation and exact resumption."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.optim import Optimizer

from pnp_sv.base.devices import has_bfloat16
from pnp_sv.denoisers.networks.network import Trainable
from pnp_sv.training.checkpoint import Checkpoint, RunState
from pnp_sv.training.muon import make_optimisers
from pnp_sv.training.processes import Processes
from pnp_sv.training.schedule import Schedule
from pnp_sv.training.symmetry import tied_weights

Network = TypeVar("Network", bound=nn.Module)

# Gradients are clipped to this norm, which is the customary one.
_MAX_GRADIENT_NORM = 1.0
# Of a million simulated cases, one may overflow. So many batches in a row may be passed over.
_MAX_SKIPPED_BATCHES = 3


@dataclass(frozen=True)
class TrainingProgress:
    """What a callback learns after each step. ``score`` is None unless the step was validated."""

    step: int
    seconds: float
    #: The fraction of the budget that is spent.
    fraction: float
    loss: float
    score: float | None


def train(
    model: nn.Module,
    loss: Callable[[Generator], Tensor],
    schedule: Schedule,
    *,
    validate: Callable[[], float],
    checkpoint: Path | None = None,
    recipe: Mapping[str, Any] | None = None,
    inputs: Any = None,
    callback: Callable[[TrainingProgress], None] | None = None,
) -> dict[str, float]:
    """Fit ``model`` in place. Returns its ``parameters``, ``steps``, ``seconds`` and ``score``.

    ``loss`` draws its batch from the generator that it is given. That generator depends only on
    the seed, the step and the process, so a run resumed from ``checkpoint`` equals an unbroken
    one. A checkpoint of another run is refused. A run is known by its schedule, its ``recipe`` of
    plain settings, and the content of its ``inputs``: by default, the model and the loss.

    Under ``torchrun`` the processes average their gradients. On a GPU that has bfloat16, the loss
    is computed in mixed precision.
    """
    optimisers = make_optimisers(model, schedule.weight_decay)
    state, saver = RunState(), None
    if checkpoint is not None:
        saver = Checkpoint(
            checkpoint, schedule, recipe, (model, loss) if inputs is None else inputs
        )
        state = saver.resume(model, optimisers)

    device = next(model.parameters()).device
    mixed_precision = device.type == "cuda" and has_bfloat16(device)
    processes = Processes.from_launcher()
    processes.connect(device)
    score, skipped = None, 0
    step_began = time.perf_counter()
    while schedule.fraction(state.step, state.seconds) < 1:
        rng = np.random.default_rng([schedule.seed, state.step, processes.rank])
        model.zero_grad()
        with torch.autocast(device.type, torch.bfloat16) if mixed_precision else nullcontext():
            batch_loss = loss(rng)
        batch_loss.backward()
        processes.average_gradients(model)
        if nn.utils.clip_grad_norm_(model.parameters(), _MAX_GRADIENT_NORM).isfinite():
            skipped = 0
            _descend(optimisers, schedule.rate(state.step, state.seconds))
        elif (skipped := skipped + 1) > min(_MAX_SKIPPED_BATCHES, state.step):
            raise ValueError(
                f"the loss is not finite at step {state.step}; lower the learning rate"
            )

        # The time is averaged too, so that all processes keep one learning rate and stop together.
        local_loss = batch_loss.item()  # This waits for a GPU, so it comes before the clock.
        now = time.perf_counter()
        averages = torch.tensor([local_loss, now - step_began], device=device)
        processes.average([averages])
        mean_loss, duration = averages.tolist()
        step_began = now
        state = replace(state, step=state.step + 1, seconds=state.seconds + duration)

        spent = min(schedule.fraction(state.step, state.seconds), 1)
        score = None
        if processes.is_main and (state.step % schedule.report_every == 0 or spent == 1):
            score = _validation_score(model, validate)
            if saver is not None:
                saver.save(model, optimisers, state)
            step_began = time.perf_counter()  # Validation does not count against the budget.
        if processes.is_main and callback is not None:
            callback(TrainingProgress(state.step, state.seconds, spent, mean_loss, score))

    if score is None:
        score = _validation_score(model, validate)
    # All processes return one score, so that a search over runs takes the same path in each.
    final_score = torch.tensor([score], device=device)
    processes.average([final_score])
    outcome = {"steps": state.step, "seconds": state.seconds, "score": float(final_score)}
    if state.unverified_steps:
        outcome["unverified_steps"] = state.unverified_steps
    return outcome | {"parameters": sum(p.numel() for p in model.parameters())}


def build_seeded(build: Callable[[], Network], seed: int) -> Network:
    """A network from ``build``, whose initial weights depend on the ``seed`` alone."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return build()


def train_and_save(
    network: Trainable,
    loss: Callable[[Generator], Tensor],
    schedule: Schedule,
    output: Path,
    *,
    recipe: Mapping[str, Any],
    **settings: Any,
) -> None:
    """`train` with these ``settings``, and write the weights with the record of their run."""
    with tied_weights(network):
        outcome = train(network, loss, schedule, recipe=recipe, **settings)
    if Processes.from_launcher().is_main:
        network.save(output, {**recipe, **asdict(schedule), **outcome})


def _descend(optimisers: Sequence[Optimizer], learning_rate: float) -> None:
    for optimiser in optimisers:
        optimiser.param_groups[0]["lr"] = learning_rate
        optimiser.step()


@torch.no_grad()
def _validation_score(model: nn.Module, validate: Callable[[], float]) -> float:
    model.eval()
    score = float(validate())
    model.train()
    return score
