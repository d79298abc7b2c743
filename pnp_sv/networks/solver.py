"""A trained network as a solver."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from pnp_sv.base.atomic import StrPath
from pnp_sv.base.devices import white_noise
from pnp_sv.base.gradients import without_gradient
from pnp_sv.base.notes import note
from pnp_sv.networks.restorer import Restorer
from pnp_sv.networks.weights import TrainedNetwork
from pnp_sv.physics.linear import AnyOperator
from pnp_sv.physics.operator import BlurOperator
from pnp_sv.solvers import Solver, Step
from pnp_sv.solvers.averages import rms
from pnp_sv.solvers.frames import Frame
from pnp_sv.solvers.problems.image import ImageProblem

# To see how a network amplifies noise, this share of the measurement's own noise is added to it.
_PROBE_NOISE = 0.3


@dataclass(frozen=True, eq=False)
class ShiVaNet(Solver):
    """One pass of a network that was trained for this operator.

    Args:
        weights: A file from ``pnp-sv train shivanet``, of any of its networks.
        network: In place of ``weights``, a trained module of your own, from a ``(1, C, H, W)``
            measurement in about [0, 1] to the scene. ``data_range=(0, 1)`` leaves the values as
            they are.
        any_operator: Use weights that were trained for another operator.

    See `Solver` for the other settings. Training has fixed the ``strength``, and the
    ``resolution`` is 0 by default. A second pass checks the result, and a note says if it may be
    worse than the input.
    """

    works_in_blocks = False
    fuses = False
    # Training has fixed its pixels and its regularisation, and it does not fit the data.
    skips = frozenset({"downsampling", "misfit", "faint_light", "operator_error"})

    weights: StrPath | None = None
    _: KW_ONLY
    network: nn.Module | None = field(default=None, repr=False)
    any_operator: bool = False
    resolution: float | Sequence[float] | None = 0
    trained: TrainedNetwork | None = field(default=None, init=False, repr=False)

    def iterate(self, problem: ImageProblem) -> Iterator[Step]:
        noise = without_gradient(problem.sigma)
        if self.trained is not None and noise > 3 * self.trained.noise + 1e-3:
            note(
                f"the noise is {noise:.2g} of the image's range, and the network was trained for "
                f"{self.trained.noise:.2g}; train it for this level, or use DPIR"
            )
        x = self._apply_network(problem.y, problem.model.flat_field)
        if not isinstance(x, Tensor) or x.shape != problem.y.shape:
            raise ValueError(
                f"the network returned {type(x).__name__} of shape "
                f"{tuple(getattr(x, 'shape', ()))}; it must be a tensor of {tuple(problem.y.shape)}"
            )
        if sign := self._sign_of_harm(problem, x):
            note(f"the network's result may be worse than its input: {sign}; use DPIR")
        yield Step(problem.project(problem.model.to_scene(x)), converged=True)

    def for_frames(self, frames: Sequence[Frame], iterations: int | None = None) -> Self:
        if frames[0].physics is not self.physics:
            self._check_operator(frames[0].physics)
        return super().for_frames(frames, iterations)

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"weights": None}  # The network counts, and not its file.

    def describe(self) -> dict[str, Any]:
        if self.trained is None:
            return {"network": type(self.network).__name__}
        return {"network": self.trained.network.settings["name"]}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.strength != 1:
            raise ValueError("a network has no strength to set; train it at another noise level")
        network: nn.Module
        if self.weights is not None and self.network is None:
            trained = TrainedNetwork.load(self.weights)
            network = trained.network
            self._normalise(trained=trained)
        elif self.weights is None and isinstance(self.network, nn.Module):
            network = self.network
        else:
            raise ValueError(
                "ShiVaNet does not run untrained; give either weights from 'pnp-sv train "
                "shivanet' or a trained torch module as the network"
            )
        # The network is copied, so that the user's module keeps its mode, device and precision.
        self._normalise(network=copy.deepcopy(network).eval().requires_grad_(False))
        self._check_operator(self.physics)

    @torch.no_grad()
    def _sign_of_harm(self, problem: ImageProblem, x: Tensor) -> str | None:
        """Say how the result x shows itself to be further from the scene than y is, if it does."""
        if not x.isfinite().all():
            return None  # The solver's loop refuses such a result.
        model, sigma = problem.model, without_gradient(problem.sigma)
        used = problem.weights > 0
        input_residual = rms(problem.residual(problem.start) * used)
        result_residual = rms(problem.residual(model.to_scene(x)) * used)
        if result_residual**2 > input_residual**2 + 4 * sigma**2:
            return "through the blur, it is less like the measurement than that itself is"

        probe = _PROBE_NOISE * sigma * white_noise(np.random.default_rng(0), problem.y)
        output_noise = (self._apply_network(problem.y + probe, model.flat_field) - x) / _PROBE_NOISE
        added_noise = rms(output_noise - probe / _PROBE_NOISE)
        change = rms(x - model.crop(problem.start))
        # What is not noise in the change is taken to lie along y's error, which exceeds y − A y.
        useful_change = max(change**2 - added_noise**2, 0) ** 0.5
        error_removed = useful_change * (2 * max(useful_change, input_residual) - useful_change)
        if rms(output_noise) ** 2 - 2 * sigma**2 > error_removed:
            amplification = rms(output_noise) / sigma
            return f"most of what it changes is the noise, amplified {amplification:.0f} times"
        return None

    def _apply_network(self, y: Tensor, flat_field: Tensor) -> Tensor:
        assert self.network is not None
        network = self.network.to(y)
        if not isinstance(network, Restorer):
            return network(y.clone())
        if network.channels == y.shape[1]:
            return network(y, flat_field)

        # A gray network sees channels one by one, and a colour one sees gray three times.
        def as_batch(planes: Tensor) -> Tensor:
            return planes.transpose(0, 1).expand(-1, network.channels, -1, -1)

        return network(as_batch(y), as_batch(flat_field)).mean(1)[None]

    def _check_operator(self, physics: AnyOperator) -> None:
        if not isinstance(physics, BlurOperator):
            raise ValueError(
                f"got {type(physics).__name__}; a network needs one of our operators, and no mosaic"
            )
        if self.trained and not self.any_operator and (cause := self.trained.mismatch(physics)):
            raise ValueError(
                f"the weights were trained for another operator than this one: {cause}; train "
                "for this one, or insist with any_operator=True (--any-operator)"
            )
