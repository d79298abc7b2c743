"""Saving the state of a training run, and resuming it in this release or a later one.

A checkpoint's header has the step, the seconds, the recipe, and a hash of the run's inputs. The
key of that hash tells which release wrote it:

| Key | Written by | What can be verified |
|---|---|---|
| ``run_digest`` | This release | The whole run |
| ``digest`` | The later release of 0.2.0 | The recipe, and the rest unless it has an operator |
| Neither | The first release of 0.2.0 | The recipe |

Steps that cannot be verified are counted as ``unverified_steps``, also in the trained weights.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from pnp_sv.base.notes import note
from pnp_sv.base.storage import load_tensors, open_tensors, save_tensors
from pnp_sv.denoisers.networks.unet import UNet
from pnp_sv.digest import content_hash, content_of
from pnp_sv.training.identity import HASH_PREFIX, defined_in_package, training_digest
from pnp_sv.training.images import Patches
from pnp_sv.training.schedule import Schedule
from pnp_sv.training.stacks import VolumePatches

_ADVICE = "name another checkpoint, or delete it to start again"
# The legacy ``digest`` knew these classes by these modules and names, which must never be edited.
_LEGACY_NAMES = {
    Schedule: ("pnp_sv.training.trainer", "Schedule"),
    Patches: ("pnp_sv.training.images", "Patches"),
    VolumePatches: ("pnp_sv.training.stacks", "Stacks"),
}


@dataclass(frozen=True)
class RunState:
    """How far a run has come. Its first ``unverified_steps`` may have had other inputs."""

    step: int = 0
    seconds: float = 0.0
    unverified_steps: int = 0


class Checkpoint:
    """The file at ``path``, which serves the run of this schedule, recipe and inputs."""

    def __init__(
        self, path: Path, schedule: Schedule, recipe: Mapping[str, Any] | None, inputs: Any
    ) -> None:
        self.path, self.schedule, self.recipe, self.inputs = path, schedule, recipe, inputs
        # The inputs may include the model, so they are hashed before training changes it.
        self.run_digest = training_digest(schedule, recipe, inputs)

    def save(self, model: nn.Module, optimisers: Sequence[Optimizer], state: RunState) -> None:
        tensors = {f"model/{name}": value for name, value in model.state_dict().items()}
        for number, optimiser in enumerate(optimisers):
            for index, moments in optimiser.state_dict()["state"].items():
                for name, value in moments.items():
                    tensors[f"optimiser/{number}/{index}/{name}"] = value
        header: dict[str, Any] = {"step": state.step, "seconds": state.seconds}
        header |= {"recipe": self.recipe, "run_digest": self.run_digest}
        if state.unverified_steps:
            header["unverified_steps"] = state.unverified_steps
        save_tensors(self.path, "checkpoint", tensors, header)

    def resume(self, model: nn.Module, optimisers: Sequence[Optimizer]) -> RunState:
        """Load any saved weights and optimiser state in place. Another run's file is refused."""
        if not self.path.exists():
            return RunState()
        tensors, header = load_tensors(self.path, "checkpoint")
        weights = _with_prefix(tensors, "model/")
        if _shapes(weights) != _shapes(model.state_dict()):
            raise self._other_run(header)
        unverified_steps = header.get("unverified_steps", 0)
        if not self._verify(header):
            self._warn_unverified(header)
            unverified_steps = header["step"]

        model.load_state_dict(weights)
        for number, optimiser in enumerate(optimisers):
            groups = optimiser.state_dict()["param_groups"]
            moments = {}
            for saved_index, index in enumerate(_saved_order(model, optimiser, header)):
                if saved := _with_prefix(tensors, f"optimiser/{number}/{saved_index}/"):
                    moments[index] = saved
            optimiser.load_state_dict({"state": moments, "param_groups": groups})
        return RunState(header["step"], header["seconds"], unverified_steps)

    def _verify(self, header: dict[str, Any]) -> bool:
        """Whether the header is known to be this run's. One known to be another's is refused."""
        if "run_digest" in header:
            if header["run_digest"] != self.run_digest:
                raise self._other_run(header)
            return True
        if not _same_legacy_recipe(header["recipe"] or {}, self.recipe or {}):
            raise self._other_run(header)
        if "digest" not in header:
            return False
        try:
            parts = [HASH_PREFIX, self.schedule, header["recipe"], self.inputs]
            expected = content_hash(parts, _legacy_content)
        except _UnverifiableError:
            return False
        if header["digest"] != expected:
            raise self._other_run(header)
        return True

    def _warn_unverified(self, header: dict[str, Any]) -> None:
        steps = f"the images and settings of its {header['step']} steps"
        if "digest" in header:
            cause = f"{self.path} is from an earlier release, so {steps} cannot be checked"
        else:
            cause = f"{self.path} does not record {steps}"
            # So little is known of such weights that they serve as a start, never as a result.
            if self.schedule.fraction(header["step"], header["seconds"]) >= 1:
                raise ValueError(f"{cause}; give a larger budget to go on from it, {_ADVICE}")
        note(f"{cause}; going on from it, with those steps marked as unverified")

    def _other_run(self, header: dict[str, Any]) -> ValueError:
        return ValueError(
            f"{self.path} belongs to the run {header['recipe']}, whose images, operator, starting "
            f"weights or settings differ from this one's; {_ADVICE}"
        )


def saved_recipe(path: Path | None) -> dict[str, Any]:
    """The recipe in the header of the checkpoint at ``path``. It is empty if there is none."""
    if path is None or not path.exists():
        return {}
    with open_tensors(path, "checkpoint") as (_, header):
        return header["recipe"] or {}


class _UnverifiableError(Exception):
    """The legacy ``digest`` of an object covered its internal names, which have since changed."""


def _legacy_content(value: Any) -> Any:
    """`content_of`, with pnp-sv's classes under the names that the legacy ``digest`` knew."""
    if isinstance(value, type | FunctionType) and defined_in_package(value):
        if value not in _LEGACY_NAMES:
            raise _UnverifiableError
        return _LEGACY_NAMES[value]
    return content_of(value)


def _same_legacy_recipe(saved: Mapping[str, Any], current: Mapping[str, Any]) -> bool:
    """Whether two recipes agree, apart from the figures that releases have derived differently."""
    # The count of images includes synthetic scenes and reduced copies.
    ignored = {"images"}
    if "operator" in current and "noise" not in current:
        ignored.add("noise")  # The noise of measured pairs was only an estimate.
    first, second = (
        {name: value for name, value in recipe.items() if name not in ignored}
        for recipe in (saved, current)
    )
    return content_hash(first) == content_hash(second)


def _saved_order(model: nn.Module, optimiser: Optimizer, header: dict[str, Any]) -> list[int]:
    """The indices of the optimiser's parameters, in the order in which the file numbers them."""
    parameters = optimiser.param_groups[0]["params"]
    order = list(range(len(parameters)))
    if isinstance(model, UNet) and not header.keys() & {"digest", "run_digest"}:
        # The first release listed a UNet's head before its other layers.
        head = set(model.head.parameters())
        order.sort(key=lambda index: parameters[index] not in head)
    return order


def _with_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The tensors whose names begin with ``prefix``, under the rest of their names."""
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
