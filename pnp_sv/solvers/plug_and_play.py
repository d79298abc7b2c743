"""Solvers whose prior is a denoiser."""

from typing import Any, ClassVar

from deepinv.physics import LinearPhysics
from torch import Tensor

from pnp_sv.denoisers.adapter import Denoiser
from pnp_sv.denoisers.registry import check_denoiser, get_denoiser
from pnp_sv.solvers.base import Solver
from pnp_sv.solvers.problem import Problem
from pnp_sv.storage import StrPath


class PlugAndPlay(Solver):
    """Adds the choice of a prior to `Solver`.

    Args:
        denoiser: A name from `list_denoisers`, a file of trained weights, or any callable
            ``(x, sigma)`` on ``(1, C, H, W)`` tensors in about [0, 1].
        weights: A local file for a pretrained network.
    """

    default_denoiser: ClassVar[str | None] = "default"

    def __init__(
        self,
        physics: LinearPhysics,
        denoiser: StrPath | Denoiser | None = None,
        *,
        weights: StrPath | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(physics, **settings)
        self.denoiser = self.default_denoiser if denoiser is None else denoiser
        if self.denoiser is not None and not callable(self.denoiser):
            check_denoiser(self.denoiser)
        elif weights is not None:
            raise ValueError("got weights without the name of a pretrained denoiser")
        self.weights = weights
        self._loaded: dict[int, Denoiser] = {}

    def prior(self, channels: int) -> Denoiser:
        """The denoiser for images of this many channels. Weights are read once."""
        if callable(self.denoiser):
            return self.denoiser
        assert self.denoiser is not None
        if channels not in self._loaded:
            self._loaded[channels] = get_denoiser(self.denoiser, channels, weights=self.weights)
        return self._loaded[channels]

    def denoise(self, x: Tensor, sigma: float) -> Tensor:
        # A copy, since a user's denoiser may work in place.
        result = self.prior(x.shape[1])(x.clone(), float(sigma))
        if not isinstance(result, Tensor) or result.shape != x.shape:
            raise ValueError(
                f"the denoiser returned {type(result).__name__} of shape "
                f"{tuple(getattr(result, 'shape', ()))}; it must be a tensor of {tuple(x.shape)}"
            )
        return result.to(x)

    def nudge(self, x: Tensor, problem: Problem, distance: float) -> Tensor:
        """A short step towards the denoised image, in place of a proximal map at a small threshold.

        Denoisers remove little but white noise when σ is small, so this goes part of the way at a
        larger σ instead.
        """
        sigma = steady_sigma(problem)
        return x.lerp(self.denoise(x, sigma), min(2 * distance / sigma, 1))


def steady_sigma(problem: Problem) -> float:
    """The σ for methods that keep one throughout: about the error that deblurring leaves."""
    return 0.4 * problem.sigma**0.5
