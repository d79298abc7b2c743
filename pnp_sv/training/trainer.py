"""The one training loop: a schedule, a budget, validation and exact resumption."""

import atexit
import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from numbers import Real
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, distributed, nn
from torch.optim import Optimizer

from pnp_sv.base.devices import has_bfloat16
from pnp_sv.base.storage import load_tensors, save_tensors
from pnp_sv.denoisers.networks.network import Trainable
from pnp_sv.digest import training_digest
from pnp_sv.training.muon import optimisers
from pnp_sv.training.symmetry import symmetric

logger = logging.getLogger("pnp_sv")

Network = TypeVar("Network", bound=nn.Module)

_BUDGET = "steps", "minutes"


@dataclass(frozen=True)
class Team:
    """This process's place among ``size`` others. Without ``torchrun`` it is a team of one."""

    rank: int
    size: int

    @classmethod
    def of_launcher(cls) -> Self:
        if not distributed.is_available() or not distributed.is_torchelastic_launched():
            return cls(0, 1)
        return cls(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))

    @property
    def leads(self) -> bool:
        """Whether this is the one process that writes files and reports."""
        return self.rank == 0

    def join(self, device: torch.device) -> None:
        """Meet the others, until this process ends: under one launcher they cannot meet twice."""
        if self.size > 1 and not distributed.is_initialized():
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
            atexit.register(distributed.destroy_process_group)

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over the team, in one exchange."""
        if self.size == 1:
            return
        joined = torch.cat([tensor.flatten() for tensor in tensors]) / self.size
        distributed.all_reduce(joined)
        for tensor, mean in zip(tensors, joined.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(mean.view(tensor.shape))


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How long and how fast to train. The run ends at whichever limit comes first.

    The learning rate warms up, holds, and falls linearly to zero over the last ``decay`` of the
    budget. A run that is still holding can therefore be resumed with a larger budget at no loss.
    """

    steps: int | None = None
    minutes: float | None = None
    learning_rate: float = 1.2e-3
    weight_decay: float = 0.05
    warmup: int = 100
    decay: float = 0.9
    seed: int = 0
    report_every: int = 500

    def __post_init__(self) -> None:
        if self.steps is None and self.minutes is None:
            raise ValueError("got neither steps nor minutes; give a positive budget")
        for name, value in asdict(self).items():
            zero = name in ("weight_decay", "seed")
            valid = isinstance(value, Real) and (0 < float(value) < np.inf or (zero and value == 0))
            if not valid and not (value is None and name in _BUDGET):
                kind = "budget" if name in _BUDGET else "number" + " or 0" * zero
                raise ValueError(f"got {name}={value!r}; give a positive {kind}")

    def __identity__(self) -> dict[str, Any]:
        """A run stays the same one when its budget, or how often it reports, is changed."""
        return asdict(self) | dict.fromkeys([*_BUDGET, "report_every"])

    def fraction(self, step: int, seconds: float) -> float:
        """The share of the budget that is spent."""
        return max(step / (self.steps or np.inf), seconds / 60 / (self.minutes or np.inf))

    def rate(self, step: int, seconds: float) -> float:
        remaining = 1 - self.fraction(step, seconds)
        return self.learning_rate * min((step + 1) / self.warmup, 1, remaining / self.decay)


@dataclass(frozen=True)
class Report:
    """Where a run stands. ``score`` is set on the steps that validate."""

    step: int
    seconds: float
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
    callback: Callable[[Report], None] | None = None,
) -> dict[str, float]:
    """Fit ``model`` in place, and return its size, the steps, the seconds and the last score.

    ``loss`` draws its batch from the generator that it is given. That generator depends only on
    the seed, the step and the process, so a run resumed from ``checkpoint`` equals an unbroken
    one. A checkpoint of another run is refused. A run is known by its schedule, its ``recipe`` of
    plain settings, and the content of its ``inputs``: by default, the model and the loss.

    Under ``torchrun`` the processes average their gradients. On a GPU that has bfloat16, the loss
    is computed in mixed precision.
    """
    steppers = optimisers(model, schedule.weight_decay)
    progress: dict[str, Any] = {"step": 0, "seconds": 0.0, "recipe": recipe}
    if checkpoint is not None:
        progress["digest"] = training_digest(
            schedule, recipe, (model, loss) if inputs is None else inputs
        )
        if checkpoint.exists():
            progress = _resume(checkpoint, model, steppers, schedule, progress)
    step, seconds = progress["step"], progress["seconds"]

    team, device = Team.of_launcher(), next(model.parameters()).device
    mixed = device.type == "cuda" and has_bfloat16(device)
    team.join(device)
    score, started = None, time.perf_counter()
    while schedule.fraction(step, seconds) < 1:
        model.zero_grad()
        with torch.autocast(device.type, torch.bfloat16) if mixed else nullcontext():
            value = loss(np.random.default_rng([schedule.seed, step, team.rank]))
        value.backward()
        team.average([p.grad for p in model.parameters() if p.grad is not None])
        if not nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            raise ValueError(f"the loss is not finite at step {step}; lower the learning rate")
        for optimiser in steppers:
            optimiser.param_groups[0]["lr"] = schedule.rate(step, seconds)
            optimiser.step()
        # The time is shared too, so that all keep one learning rate and stop together.
        shared = torch.tensor([value.item(), (now := time.perf_counter()) - started], device=device)
        team.average([shared])
        (mean, lap), started = shared.tolist(), now
        step, seconds = step + 1, seconds + lap

        fraction, score = schedule.fraction(step, seconds), None
        if team.leads and (step % schedule.report_every == 0 or fraction >= 1):
            score = _score(model, validate)
            if checkpoint is not None:
                _save(checkpoint, model, steppers, progress | {"step": step, "seconds": seconds})
            started = time.perf_counter()
        if team.leads and callback is not None:
            callback(Report(step, seconds, min(fraction, 1), mean, score))
    # All return one score, so that a search takes the same path in each process.
    last = torch.tensor([_score(model, validate) if score is None else score], device=device)
    team.average([last])
    outcome = {"steps": step, "seconds": seconds, "score": float(last)}
    outcome |= {name: progress[name] for name in progress.keys() & {"unverified_steps"}}
    return outcome | {"parameters": sum(p.numel() for p in model.parameters())}


def seeded(build: Callable[[], Network], seed: int) -> Network:
    """A new network, whose first weights depend on the ``seed`` alone."""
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
    with symmetric(network):
        outcome = train(network, loss, schedule, recipe=recipe, **settings)
    if Team.of_launcher().leads:
        network.save(output, {**recipe, **asdict(schedule), **outcome})


@torch.no_grad()
def _score(model: nn.Module, validate: Callable[[], float]) -> float:
    model.eval()
    score = float(validate())
    model.train()
    return score


def _save(
    path: Path, model: nn.Module, steppers: list[Optimizer], progress: dict[str, Any]
) -> None:
    tensors = {f"model/{name}": value for name, value in model.state_dict().items()}
    for which, optimiser in enumerate(steppers):
        for index, state in optimiser.state_dict()["state"].items():
            tensors |= {f"optimiser/{which}/{index}/{name}": v for name, v in state.items()}
    save_tensors(path, "checkpoint", tensors, progress)


def _resume(
    path: Path,
    model: nn.Module,
    steppers: list[Optimizer],
    schedule: Schedule,
    run: dict[str, Any],
) -> dict[str, Any]:
    """Load the checkpoint of this ``run``, and return its progress."""
    tensors, progress = load_tensors(path, "checkpoint")
    advice = "name another checkpoint, or delete it to start again"
    # Earlier releases kept only the recipe, whose count of images included their own copies.
    uncounted = [(record["recipe"] or {}) | {"images": None} for record in (progress, run)]
    if "digest" not in progress and uncounted[0] == uncounted[1]:
        # Such weights are a start, and never a result.
        unknown = f"{path} does not record the images and settings of its {progress['step']} steps"
        if schedule.fraction(progress["step"], progress["seconds"]) >= 1:
            raise ValueError(f"{unknown}; give a larger budget to go on from it, {advice}")
        logger.warning("%s; going on from it, with those steps marked as unverified", unknown)
        progress |= {"digest": run["digest"], "unverified_steps": progress["step"]}
    if progress.get("digest") != run["digest"]:
        raise ValueError(
            f"{path} belongs to the run {progress['recipe']}, whose images, operator, starting "
            f"weights or settings differ from this one's; {advice}"
        )

    def under(prefix: str) -> dict[str, Tensor]:
        return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

    model.load_state_dict(under("model/"))
    for which, optimiser in enumerate(steppers):
        groups = optimiser.state_dict()["param_groups"]
        state = {index: under(f"optimiser/{which}/{index}/") for index in groups[0]["params"]}
        used = {index: values for index, values in state.items() if values}
        optimiser.load_state_dict({"state": used, "param_groups": groups})
    return progress
