"""A trained network as a solver."""

import copy
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from pnp_sv.base.atomic import StrPath
from pnp_sv.base.devices import white_noise
from pnp_sv.base.gradients import without_gradient
from pnp_sv.base.notes import note
from pnp_sv.networks.restorer import Restorer
from pnp_sv.networks.weights import Trained
from pnp_sv.physics.lineage import LinearPhysics
from pnp_sv.physics.operator import BlurOperator
from pnp_sv.solvers import Solver, Step
from pnp_sv.solvers.problem import Problem, rms

# The noise that is added to see how a network amplifies it, as a share of the measurement's own.
_PROBE = 0.3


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

    works_in_blocks = fuses = False
    # Training has fixed its pixels and its regularisation, and it does not fit the data.
    skips = frozenset({"downsampling", "misfit", "faint_light", "operator_error"})

    def __init__(
        self,
        physics: LinearPhysics,
        weights: StrPath | None = None,
        *,
        network: nn.Module | None = None,
        any_operator: bool = False,
        **settings: Any,
    ) -> None:
        settings.setdefault("resolution", 0)
        super().__init__(physics, **settings)
        if self.strength != 1:
            raise ValueError("a network has no strength to set; train it at another noise level")
        if weights is not None and network is None:
            self.trained: Trained | None = Trained.load(weights)
            network = self.trained.network
        elif weights is None and isinstance(network, nn.Module):
            self.trained = None
        else:
            raise ValueError(
                "ShiVaNet does not run untrained; give either weights from 'pnp-sv train "
                "shivanet' or a trained torch module as the network"
            )
        # A copy, so that the user's module keeps its mode, device and precision.
        self.network, self.any_operator = copy.deepcopy(network).eval(), any_operator
        self.network.requires_grad_(False)
        self._check(self.physics)

    def through(self, physics: LinearPhysics) -> Self:
        self._check(physics)
        return super().through(physics)

    def describe(self) -> dict[str, Any]:
        own = type(self.network).__name__
        return {"network": self.trained.network.settings["name"] if self.trained else own}

    def iterate(self, problem: Problem) -> Iterator[Step]:
        if self.trained is not None and problem.sigma > 3 * self.trained.noise + 1e-3:
            note(
                f"the noise is {without_gradient(problem.sigma):.2g} of the image's range, and the network "
                f"was trained for {self.trained.noise:.2g}; train it for this level, or use DPIR"
            )
        x = self._restore(problem.y, problem.model.flat)
        if not isinstance(x, Tensor) or x.shape != problem.y.shape:
            raise ValueError(
                f"the network returned {type(x).__name__} of shape "
                f"{tuple(getattr(x, 'shape', ()))}; it must be a tensor of {tuple(problem.y.shape)}"
            )
        if harm := self._harm(problem, x):
            note(f"the network's result may be worse than its input: {harm}; use DPIR")
        yield Step(problem.project(problem.model.to_scene(x)), converged=True)

    @torch.no_grad()
    def _harm(self, problem: Problem, x: Tensor) -> str | None:
        """How the result ``x`` shows itself to be further from the scene than y is, if it does."""
        y, sigma, model = problem.y, without_gradient(problem.sigma), problem.model
        if not x.isfinite().all():
            return None  # The solver's loop refuses it.
        before, after = (
            rms(problem.residual(scene) * (problem.weights > 0))
            for scene in (problem.start, model.to_scene(x))
        )
        if after**2 > before**2 + 4 * sigma**2:
            return "through the blur, it is less like the measurement than that itself is"
        probe = _PROBE * sigma * white_noise(np.random.default_rng(0), y)
        noise = (self._restore(y + probe, model.flat) - x) / _PROBE
        # What is not noise in the change is taken to lie along y's error, which exceeds y − A y.
        change = rms(x - model.crop(problem.start)) ** 2 - rms(noise - probe / _PROBE) ** 2
        useful = max(change, 0) ** 0.5
        if rms(noise) ** 2 - 2 * sigma**2 > useful * (2 * max(useful, before) - useful):
            return f"most of what it changes is the noise, amplified {rms(noise) / sigma:.0f} times"
        return None

    def _restore(self, y: Tensor, flat: Tensor) -> Tensor:
        network = self.network.to(y)
        if not isinstance(network, Restorer):
            return network(y.clone())
        if network.channels == y.shape[1]:
            return network(y, flat)
        # A gray network sees channels one by one, and a colour one sees gray three times.
        planes = (p.transpose(0, 1).expand(-1, network.channels, -1, -1) for p in (y, flat))
        return network(*planes).mean(1)[None]

    def _check(self, physics: LinearPhysics) -> None:
        if not isinstance(physics, BlurOperator):
            raise ValueError(
                f"got {type(physics).__name__}; a network needs one of our operators, and no mosaic"
            )
        if self.trained and not self.any_operator and (cause := self.trained.mismatch(physics)):
            raise ValueError(
                f"the weights were trained for another operator than this one: {cause}; train "
                "for this one, or insist with any_operator=True (--any-operator)"
            )
