"""DPIR: half-quadratic splitting with its published schedule."""

from torch import Tensor

from pnp_sv.solvers.hqs import HQSplitting
from pnp_sv.solvers.problem import Problem


class DPIR(HQSplitting):
    """Zhang et al., "Plug-and-Play Image Restoration with Deep Denoiser Prior".

    σ falls geometrically from 49/255 to the noise level, and each iteration shows the denoiser
    another of the image's eight flips and rotations. The settings are those of `HQSplitting`;
    ``trade_off=0.23`` gives the paper's λ at every noise level.
    """

    def sigma_range(self, problem: Problem) -> tuple[float, float]:
        return max(49 / 255, 3 * problem.sigma), problem.sigma

    def denoise_at(self, iteration: int, x: Tensor, sigma: float) -> Tensor:
        turns, flips = iteration % 4, [3] * (iteration // 4 % 2)
        seen = x.rot90(turns, (2, 3)).flip(flips)
        return self.denoise(seen, sigma).flip(flips).rot90(-turns, (2, 3))
