"""DPIR: half-quadratic splitting with its published schedule."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from pnp_sv.base.gradients import without_gradient
from pnp_sv.denoisers.prior import Guide, Prior
from pnp_sv.solvers.algorithms.hqs import HQSplitting, demosaicing
from pnp_sv.solvers.problem import Problem
from pnp_sv.solvers.volume import VolumeProblem


class DPIR(HQSplitting):
    """Zhang et al., "Plug-and-Play Image Restoration with Deep Denoiser Prior".

    σ falls geometrically from 49/255 to the noise level, and each iteration shows the denoiser
    another of the image's eight flips and rotations. The settings are those of `HQSplitting`;
    ``trade_off=0.23`` gives the paper's λ at every noise level.

    The default prior is ``"unrolled"``, which was trained in this very loop and needs fewer
    iterations than a plain denoiser. A volume has a plain 3-D one, and the σ of `HQSplitting`.
    """

    def __post_init__(self) -> None:
        self.denoiser = "unrolled" if self.denoiser in (None, "default") else self.denoiser
        super().__post_init__()

    def budget(self, problem: Problem) -> int:
        if isinstance(problem, VolumeProblem):
            return 6
        if self.prior_of(problem).unrolled:
            return few_iterations(problem.sigma) + demosaicing(problem)
        return super().budget(problem)

    def sigma_range(self, problem: Problem) -> tuple[float, float]:
        if isinstance(problem, VolumeProblem):
            return super().sigma_range(problem)
        return sigma_range(problem.sigma)

    def prior_at(self, problem: Problem, iteration: int) -> Prior:
        return Augmented(self.prior_of(problem), iteration)


def sigma_range(noise: float) -> tuple[float, float]:
    return max(49 / 255, 4 * noise), noise


def few_iterations(noise: float) -> int:
    """How many a prior needs that was trained in this loop.

    Low noise needs far more: there the data steps, and not the prior, set the pace.
    """
    first, last = sigma_range(noise)
    return max(5, math.ceil(1 + 0.36 * math.log(without_gradient(first / last)) ** 2))


@dataclass(frozen=True)
class Augmented(Prior):
    """Shows a prior another view at each iteration, so that its own patterns do not add up."""

    prior: Prior
    iteration: int

    def __post_init__(self) -> None:
        vars(self).update(convex=self.prior.convex, guidable=self.prior.guidable)

    def __call__(self, x: Tensor, sigma: float, guide: Guide | None = None) -> Tensor:
        k, plane = self.iteration, (-2, -1)
        # A volume is also turned upside down, but Z never changes places with another axis.
        flips = [-1] * (k // 4 % 2) + [-3] * (x.ndim == 5 and k % 2)

        def turned(image: Tensor) -> Tensor:
            return image.rot90(k, plane).flip(flips)

        prior: Any = self.prior
        if guide:
            guide = guide._replace(
                change=turned(guide.change), margin_mask=turned(guide.margin_mask)
            )
            prior = partial(prior, guide=guide)
        return prior(turned(x), sigma).flip(flips).rot90(-k, plane)
