"""One image's inverse problem in standard units, which is all that an algorithm sees."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.physics.data_step import Linear, conjugate_gradients, preconditioner
from pnp_sv.solvers.model import Model

_MOST_STEPS = 60
_MOST_PLAIN_STEPS = 200


@dataclass
class Problem:
    """y = A x + noise, with A at unit gain and x within about [0, 1]. Tensors are (1, C, H, W).

    Attributes:
        sigma: The typical standard deviation of the noise.
        weights: σ² over each pixel's variance: about 1, and 0 where a pixel is left out. A single
            1 if all pixels are alike.
        start: The measurement carried to the scene, as a first guess.
        lower: The scene is nowhere below this.
        scale: One unit of x, in the user's units.
        background: Light that is already taken off y, but still brings its photon noise.
        chosen: Settings that the algorithm worked out, for the user to read.
    """

    model: Model
    y: Tensor
    sigma: float
    weights: Tensor
    start: Tensor
    lower: Tensor
    scale: float
    background: Tensor | float = 0.0
    chosen: dict[str, Any] = field(default_factory=dict)
    #: Conjugate-gradient steps so far, and whether the last data step reached its accuracy.
    inner_steps: int = 0
    converged: bool = True
    _dual: Tensor | None = None
    _last: tuple[Tensor, Tensor] | None = None

    def residual(self, x: Tensor) -> Tensor:
        """y − A x. The latest is remembered, since the loop and the algorithm both ask for it."""
        if self._last is None or self._last[0] is not x:
            self._last = x, self.y - self.model.A(x)
        return self._last[1]

    def data_term(self, residual: Tensor) -> float:
        """½ ‖A x − y‖², weighted."""
        return (
            float(
                (self.weights * residual**2).sum(dtype=torch.float64 if residual.is_cpu else None)
            )
            / 2
        )

    def gradient(self, residual: Tensor) -> Tensor:
        """The gradient of `data_term`."""
        return self.model.At(-self.weights * residual)

    @cached_property
    def lipschitz(self) -> float:
        """An upper bound on the curvature of `data_term`."""
        return self.model.squared_norm(self.weights)

    def project(self, x: Tensor) -> Tensor:
        """Raise x to the lower bound, and take the light that this adds from its surroundings."""
        light = x - self.lower
        if not light.min() < 0:
            return x
        kept = light.clamp_min(0)
        added, held = (local_mean(part, self.model.reach) for part in (kept - light, kept))
        return x.maximum(self.lower) - kept * torch.where(held > 0, added / held, 0).clamp_max(1)

    def fit(self, z: Tensor, rho: float, *, accuracy: float) -> Tensor:
        """argmin ‖A x − y‖²_weights + ρ ‖x − z‖², to an rms error in x of about ``accuracy``."""
        return z + self.correction(self.residual(z), rho, accuracy=accuracy)

    def correction(
        self,
        residual: Tensor,
        rho: float,
        *,
        accuracy: float,
        covariance: Linear = lambda x: x,
        spectrum: Linear | None = None,
    ) -> Tensor:
        """C Aᵀ (A C Aᵀ + ρ / weights)⁻¹ residual. ``spectrum`` is that of C, given f²."""
        model, used = self.model, self.weights > 0
        damping = rho / self.weights
        finite = torch.where(used, damping, 0)

        def system(u: Tensor) -> Tensor:
            return model.A(covariance(model.At(u))).addcmul_(finite, u)

        def plain(r: Tensor) -> Tensor:
            return r / damping

        local = model.power is not None
        solution = conjugate_gradients(
            system,
            residual,
            preconditioner(model.power, damping, spectrum) if model.power else plain,
            accuracy=accuracy * self.start.numel() ** 0.5,
            steps=_MOST_STEPS if local else _MOST_PLAIN_STEPS,
            start=self._dual,
        )
        self._dual, self.converged = solution.u, solution.converged
        self.inner_steps += solution.steps
        return covariance(model.At(solution.u))


def rms(x: Tensor) -> float:
    return float(x.square().mean().sqrt())


def local_mean(x: Tensor, reach: int) -> Tensor:
    """A smooth average over about ``reach`` pixels each way, at the same cost for any reach."""
    cells = -(-x.shape[2] // reach), -(-x.shape[3] // reach)
    coarse = F.avg_pool2d(F.pad(F.adaptive_avg_pool2d(x, cells), (1,) * 4, "replicate"), 3, 1)
    return F.interpolate(coarse, x.shape[2:], mode="bilinear")
