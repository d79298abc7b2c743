"""Training a prior on what DPIR really shows it, by running DPIR.

DPIR's iterates carry blur and coloured noise, not the white noise that a denoiser has learned.
Zhang, Van Gool and Timofte, "Deep Unfolding Network for Image Super-Resolution", train through such
a loop too. The loss is made of squared errors, so the prior learns about the posterior mean, and
leaves smooth what the data cannot tell.

The proportions in this module are heuristics.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from pnp_sv.base.gradients import Scalar, gradient_carrier
from pnp_sv.denoisers.networks.network import Trainable
from pnp_sv.denoisers.networks.volumes import VolumeDenoiser
from pnp_sv.denoisers.prior import Guide, Prior, Stage
from pnp_sv.physics.linear import FunctionOperator
from pnp_sv.solvers.algorithms.dpir import DPIR
from pnp_sv.solvers.problem import Problem
from pnp_sv.training.draws import Draws, choose
from pnp_sv.training.patch_problems import PatchModel
from pnp_sv.training.posing import PosedProblem, pose
from pnp_sv.training.simulator import ImageSimulator, VolumeSimulator

_ACCURACY = 0.1  # The data steps are rougher than those of a solve, which saves time.
_USUAL_ITERATIONS = 3
# Users also set the number of iterations, so a batch takes each of these with its probability.
_ITERATIONS = {1: 0.01, 2: 0.02, 3: 0.42, 4: 0.07, 5: 0.07, 6: 0.04, 8: 0.3, 12: 0.05, 20: 0.02}
# Gradients flow through only so many of the last iterations, which bounds the memory.
_DIFFERENTIATED_ITERATIONS = 8
# Users who ask for at least so many iterations mostly simulate, so this share of such batches is
# exact. Their trade-off replaces the penalties that a prior has learned, so this share of such
# batches takes the usual ones.
_MANY_ITERATIONS = 6
_EXACT_SHARE = 0.7
_USUAL_PENALTY_SHARE = 0.2
# A data step takes longer the smaller its ρ is, so the loss has this price for a factor of e.
_PRICE_OF_SMALL_RHO = 0.004
_BORDER = 3  # Without a margin, the loss leaves out so many pixels at each side of a patch.
# A result is shown through a Gaussian whose σ is about this share of the PSF's radius.
_RESOLUTION = 0.17
_VALIDATION_BATCHES = 4
# A solver needs an operator, but `iterate` reaches the blur only through the problem.
_UNUSED_OPERATOR = FunctionOperator(torch.clone, torch.clone)


@dataclass(frozen=True)
class Unrolled:
    """The loss of DPIR on what a ``simulator`` records, in batches of about this size."""

    simulator: ImageSimulator | VolumeSimulator
    batch: int

    def loss(self, network: Trainable, rng: Generator) -> Tensor:
        """More iterations get fewer patches, so that each batch takes about the same time."""
        iterations = choose(rng, _ITERATIONS)
        work = np.clip(iterations, _USUAL_ITERATIONS, _DIFFERENTIATED_ITERATIONS)
        count = max(self.batch * _USUAL_ITERATIONS // int(work), 1)
        return self._loss(network, rng, count, iterations, held_out=False)

    def score(self, network: Trainable, iterations: int = _USUAL_ITERATIONS) -> float:
        """About the mean PSNR in dB on held-out scenes, always with the same PSFs and noise."""
        generators = [np.random.default_rng([1, 1, 1, i]) for i in range(_VALIDATION_BATCHES)]
        losses = [self._loss(network, rng, self.batch, iterations, True) for rng in generators]
        return -10 / np.log(10) * float(torch.stack(losses).mean())

    def _loss(
        self, network: Trainable, rng: Generator, count: int, iterations: int, held_out: bool
    ) -> Tensor:
        device = next(network.parameters()).device
        mixed_precision = torch.is_autocast_enabled(device.type)
        with torch.autocast(device.type, enabled=False):  # That suits only the network.
            exact, usual = (
                iterations >= _MANY_ITERATIONS and rng.random() < share
                for share in (_EXACT_SHARE, _USUAL_PENALTY_SHARE)
            )
            with torch.no_grad():
                recording = self.simulator.record(rng, count, held_out, exact)
                posed = pose(rng, recording)
            # Half the volumes are not told their true aspect, which a user may not know either.
            aspect = [recording.aspect] if network.axes == 3 and rng.random() < 0.5 else []
            prior = _PriorInTraining(network, aspect, mixed_precision, held_out or not usual)
            draws = None if held_out else Draws(rng, count, network.axes, device)
            solver = _JitteredDPIR(
                _UNUSED_OPERATOR, prior, iterations=iterations, accuracy=_ACCURACY, draws=draws
            )

            steps = solver.iterate(posed.problem)
            for remaining in range(iterations, 0, -1):
                differentiated = torch.is_grad_enabled() and remaining <= _DIFFERENTIATED_ITERATIONS
                with torch.set_grad_enabled(differentiated):
                    step = next(steps)
            error = log_error(step.x, posed).mean()
            if held_out:
                return error
            log_rhos = torch.stack(step.settings["rhos"]).log()
            return error - _PRICE_OF_SMALL_RHO * gradient_carrier(log_rhos.mean())


def log_error(restored: Tensor, posed: PosedProblem) -> Tensor:
    """For each patch, a weighted mean of the logarithms of three mean squared errors.

    One is at the resolution that a result states, one is of the sharp scene, and one is in units
    of the local noise, where the faintest structures count as much as bright ones.
    """
    problem: Any = posed.problem
    model: PatchModel = problem.model
    error = restored - posed.truth
    resolution = _RESOLUTION * model.grid.psf_radius(model.transfer) * (problem.psf_error > 0)
    if error.ndim == 5:  # The cone of haze makes a PSF's radius large, and its core is not.
        resolution = 0.4 * (problem.psf_error > 0)
    inside = model.grid.smooth(model.to_scene(model.crop(error)), resolution)
    errors = torch.stack(
        [model.crop(inside), model.crop(error), model.crop(inside) / problem.noise_map.on_sensor]
    )
    if not any(model.margin):
        errors = errors[..., _BORDER:-_BORDER, _BORDER:-_BORDER]
    # The terms in σ are a floor, which keeps blank patches from dominating the loss.
    sigma = problem.sigma.flatten()
    at_resolution, sharp, in_noise = (
        errors.square().flatten(2).mean(2) + 0.008 * sigma + 0.05 * sigma**2
    ).log()
    return 0.4 * at_resolution + 0.35 * sharp + 0.25 * in_noise


class _PriorInTraining(Prior):
    """Calls a network on a batch. Without ``own_penalties``, the solver sets the usual ones."""

    guidable = True

    def __init__(
        self,
        network: Trainable,
        arguments: Sequence[Any],
        mixed_precision: bool,
        own_penalties: bool,
    ) -> None:
        self.network, self.arguments = network, arguments
        self.mixed_precision, self.own_penalties = mixed_precision, own_penalties
        if network.axes == 3 and own_penalties:
            self.trade_off = VolumeDenoiser.trade_off

    def __call__(self, x: Tensor, sigma: Any, guide: Guide | None = None) -> Tensor:
        guidance = {"guide": guide} if self.network.guidable else {}
        # A weight that was cast for an iteration without gradients must not serve a later one.
        with torch.autocast(
            x.device.type, torch.bfloat16, self.mixed_precision, cache_enabled=False
        ):
            return self.network(x, sigma, *self.arguments, **guidance)

    def penalty_factor(self, stage: Stage) -> Scalar:
        return self.network.penalty_factor(stage) if self.own_penalties else 1.0

    def for_volumes(self, aspect: float) -> Prior:
        return self


@dataclass(frozen=True, eq=False, kw_only=True)
class _JitteredDPIR(DPIR):
    """With ``draws``, some patches get other σ and ρ, as users may give."""

    draws: Draws | None

    def schedule(self, problem: Problem) -> tuple[Sequence[Any], Sequence[Any]]:
        if (draws := self.draws) is None:
            return super().schedule(problem)
        sigma_factor, rho_factor = (draws.normal(0.35 * draws.chance(0.2)).exp() for _ in range(2))
        with torch.enable_grad():  # The first iteration asks for these, and may have no gradient.
            sigmas, rhos = super().schedule(problem)
            return [sigma_factor * sigma for sigma in sigmas], [rho_factor * rho for rho in rhos]
