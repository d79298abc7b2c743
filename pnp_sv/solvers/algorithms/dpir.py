"""DPIR: half-quadratic splitting with its published schedule."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from pnp_sv.denoisers.prior import Guide, Prior
from pnp_sv.solvers.algorithms.hqs import HQSplitting
from pnp_sv.solvers.problem import Problem


@dataclass(frozen=True, eq=False)
class DPIR(HQSplitting):
    """Zhang et al., "Plug-and-Play Image Restoration with Deep Denoiser Prior".

    σ falls geometrically from 49/255 to the noise level, and each iteration shows the denoiser
    another of the image's eight flips and rotations. The settings are those of `HQSplitting`;
    ``trade_off=0.23`` gives the paper's λ at every noise level.

    The default prior is ``"unrolled"``, which was trained in this very loop and needs fewer
    iterations than a plain denoiser. A volume has a 3-D one, and the σ of `HQSplitting`.
    """

    # With so few iterations, no later data step makes up for the error of an earlier one.
    accuracy: float = field(default=0.05, kw_only=True)

    def sigma_range(self, problem: Problem) -> tuple[float, float]:
        return problem.tuning.dpir_sigmas

    def budget(self, problem: Problem) -> int:
        prior, tuning = self.prior_for(problem), problem.tuning
        if not (prior.unrolled and problem.is_deblurring):
            return tuning.dpir_iterations
        return tuning.conditioned_iterations if prior.conditioned else tuning.unrolled_iterations

    def prior_at(self, problem: Problem, iteration: int) -> Prior:
        return Augmented(self.prior_for(problem), iteration)

    def __post_init__(self) -> None:
        if self.denoiser in (None, "default"):
            self._normalise(denoiser="unrolled")
        super().__post_init__()


class Augmented(Prior):
    """A prior that sees the image flipped and rotated, so that its artefacts do not add up.

    ``view`` counts through the eight symmetries of a square.
    """

    def __init__(self, prior: Prior, view: int) -> None:
        self.prior: Any = prior
        self.view = view
        self.convex, self.guidable = prior.convex, prior.guidable

    def __call__(self, x: Tensor, sigma: float, guide: Guide | None = None) -> Tensor:
        plane = -2, -1
        flips = [-1] if self.view % 8 >= 4 else []
        if self.view % 2:
            flips += range(2, x.ndim - 2)  # Any depth axis is flipped too, but never rotated.

        def transform(image: Tensor) -> Tensor:
            return image.rot90(self.view, plane).flip(flips)

        if guide is None:
            denoised = self.prior(transform(x), sigma)
        else:
            denoised = self.prior(transform(x), sigma, guide=guide.transformed(transform))
        return denoised.flip(flips).rot90(-self.view, plane)
