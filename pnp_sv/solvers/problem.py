"""The inverse problem in standard units, which is all that an algorithm sees."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

from torch import Tensor

from pnp_sv.base.gradients import as_scalar, call_checkpointed, refuse_gradient
from pnp_sv.denoisers.prior import Denoiser, Guide, Stage
from pnp_sv.solvers.tuning import Tuning


class DataStep(NamedTuple):
    """The minimiser ``x``, the ``dual`` variable behind it, and whether it met its tolerance."""

    x: Tensor
    dual: Tensor | None = None
    accurate: bool = True


@dataclass(frozen=True, eq=False, kw_only=True)
class Problem(ABC):
    """y = A x + noise, with A at unit gain and x within about [0, 1].

    Tensors are ``(B, C, *space)``. Where gradients are wanted, a number that depends on y or on A
    is a tensor of no axes.

    Attributes:
        start: The first estimate, which is the measurement on the scene's pixels.
        sigma: The typical standard deviation of the noise.
        noise_exponent: The `prior_scale` of an image is its local noise level to this power.
    """

    start: Tensor
    sigma: float
    noise_exponent: float = 1.0

    @abstractmethod
    def residual(self, x: Tensor) -> Tensor:
        """Return y − A x."""

    @abstractmethod
    def gradient(self, residual: Tensor) -> Tensor:
        """Return the gradient of ½ ‖A x − y‖², given the `residual` of x."""

    @abstractmethod
    def data_step(
        self,
        z: Tensor,
        rho: float,
        *,
        accuracy: float,
        residual: Tensor | None = None,
        warm_start: Tensor | None = None,
    ) -> DataStep:
        """Solve argmin ‖A x − y‖² + ρ ‖(x − z) / s‖², where s is the `prior_scale`.

        ``accuracy`` is about the rms error allowed in x / s. The ``residual`` of z, and the
        previous step's dual variable as a ``warm_start``, save work.
        """

    @abstractmethod
    def project(self, x: Tensor) -> Tensor:
        """Return x with no value below the darkest that the scene can be."""

    def denoise(
        self, denoiser: Denoiser, x: Tensor, sigma: float, guide: Guide | None = None
    ) -> Tensor:
        """Remove noise of σ times the `prior_scale`, with a denoiser that takes a single σ.

        The denoiser sees x / s, in which the noise is uniform. For photon noise this is Anscombe's
        transform, linearised about the measured brightness.
        """
        if (scale := self.prior_scale) is None:
            return self.apply_prior(denoiser, x, sigma, guide)
        return scale * self.apply_prior(denoiser, x / scale, sigma, guide)

    def apply_prior(
        self, denoiser: Any, x: Tensor, sigma: float, guide: Guide | None = None
    ) -> Tensor:
        """Call a denoiser on x as it is. A backward pass calls it again, which saves memory."""
        guided = denoiser if guide is None else partial(denoiser, guide=guide)
        denoised = call_checkpointed(guided, x, as_scalar(sigma))
        if not denoised.requires_grad:
            refuse_gradient(x)
        return denoised

    @abstractmethod
    def stage(self, iteration: int, iterations: int) -> Stage:
        """Describe one iteration of splitting on this problem."""

    @abstractmethod
    def guide(self, x: Tensor, z: Tensor, rho: float, stage: Stage) -> Guide:
        """Return what `denoise` can tell a prior of the x that a data step has made of z."""

    def linearised_at(self, z: Tensor, noise_exponent: float) -> Self:
        """Return the problem with the `prior_scale` that holds near the estimate z."""
        return replace(self, noise_exponent=noise_exponent)

    def denoiser_sigmas(self, sigmas: list[float], rhos: list[float]) -> list[float]:
        """Return the σ to give the denoiser after each data step of a default schedule."""
        return sigmas

    @property
    @abstractmethod
    def prior_scale(self) -> Tensor | None:
        """The map s by which the prior's σ varies over the scene, or None if it is uniform."""

    @property
    @abstractmethod
    def is_deblurring(self) -> bool:
        """Whether y is a picture of the scene, as in all that an unrolled prior has learned."""

    @property
    @abstractmethod
    def tuning(self) -> Tuning:
        """The defaults of the algorithms for this problem."""

    @property
    def aspect(self) -> float | None:
        """A voxel's depth over its width, or None in two dimensions."""
        return None
