"""DPIR: half-quadratic splitting with its published schedule."""

import math
from typing import Any

from deepinv.physics import LinearPhysics
from torch import Tensor

from pnp_sv.denoisers.adapter import Denoiser
from pnp_sv.denoisers.network import Trainable
from pnp_sv.solvers.hqs import HQSplitting
from pnp_sv.solvers.problem import Problem
from pnp_sv.storage import StrPath

# Asked for many more iterations than it was trained with, the unrolled prior oversharpens.
_MOST_UNROLLED = 12


class DPIR(HQSplitting):
    """Zhang et al., "Plug-and-Play Image Restoration with Deep Denoiser Prior".

    σ falls geometrically from 49/255 to the noise level, and each iteration shows the denoiser
    another of the image's eight flips and rotations. The settings are those of `HQSplitting`;
    ``trade_off=0.23`` gives the paper's λ at every noise level.

    The default prior is ``"unrolled"``, which was trained in this very loop and needs fewer
    iterations. With a schedule of your own, or more than 12 iterations, it is ``"unet"``, the plain
    denoiser.
    """

    def __init__(
        self, physics: LinearPhysics, denoiser: StrPath | Denoiser | None = None, **settings: Any
    ) -> None:
        super().__init__(physics, denoiser, **settings)
        own = self.sigmas or self.rhos or self.trade_off or (self.iterations or 0) > _MOST_UNROLLED
        if self.denoiser == "default" and not own:
            self.denoiser = "unrolled"

    def budget(self, problem: Problem) -> int:
        network = getattr(self.prior(problem.y.shape[1]), "network", None)
        if isinstance(network, Trainable) and network.unrolled:
            return few_iterations(problem.sigma)
        return super().budget(problem)

    def sigma_range(self, problem: Problem) -> tuple[float, float]:
        return sigma_range(problem.sigma)

    def denoise_at(self, iteration: int, x: Tensor, sigma: float) -> Tensor:
        return turned(self.denoise, iteration, x, sigma)


def sigma_range(noise: float) -> tuple[float, float]:
    return max(49 / 255, 3 * noise), noise


def few_iterations(noise: float) -> int:
    """How many a prior needs that was trained in this loop.

    Low noise needs far more: there the data steps, and not the prior, set the pace.
    """
    first, last = sigma_range(noise)
    return max(4, math.ceil(1 + 0.36 * math.log(first / last) ** 2))


def turned(denoise: Denoiser, iteration: int, x: Tensor, sigma: float) -> Tensor:
    turns, flips = iteration % 4, [3] * (iteration // 4 % 2)
    return denoise(x.rot90(turns, (2, 3)).flip(flips), sigma).flip(flips).rot90(-turns, (2, 3))
