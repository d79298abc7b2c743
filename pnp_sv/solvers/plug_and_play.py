"""Solvers whose prior is a denoiser."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

from torch import Tensor

from pnp_sv.atomic import StrPath
from pnp_sv.denoisers.prior import Denoiser, Prior, as_prior
from pnp_sv.denoisers.registry import check_denoiser, get_denoiser
from pnp_sv.solvers.base import Solver
from pnp_sv.solvers.problem import Problem


@dataclass(eq=False)
class PlugAndPlay(Solver):
    """Adds the choice of a prior to `Solver`.

    Args:
        denoiser: A name from `list_denoisers`, a file of trained weights, or any callable
            ``(x, sigma)`` on ``(1, C, H, W)`` tensors in about [0, 1].
        weights: A local file for a pretrained network.
    """

    default_denoiser: ClassVar[str | None] = "default"

    denoiser: StrPath | Denoiser | None = None
    weights: StrPath | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.denoiser = self.default_denoiser if self.denoiser is None else self.denoiser
        if self.denoiser is not None and not callable(self.denoiser):
            check_denoiser(self.denoiser)
        elif self.weights is not None:
            raise ValueError("got weights without the name of a pretrained denoiser")
        self._loaded: dict[int, Prior] = {}

    def prior(self, channels: int) -> Prior:
        """The denoiser for images of this many channels. Weights are read once."""
        if callable(self.denoiser):
            return as_prior(self.denoiser)
        assert self.denoiser is not None
        if channels not in self._loaded:
            loaded = get_denoiser(self.denoiser, channels, weights=self.weights)
            self._loaded[channels] = as_prior(loaded)
        return self._loaded[channels]

    def portable(self, channels: int) -> Self:
        other = super().portable(channels)
        other._loaded = {} if self.denoiser is None else {channels: self.prior(channels)}
        return other

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"denoiser": self._loaded, "weights": None}

    def describe(self) -> dict[str, Any]:
        if callable(self.denoiser):
            return {"denoiser": getattr(self.denoiser, "__name__", type(self.denoiser).__name__)}
        name = "unet" if self.denoiser == "default" else self.denoiser
        return {"denoiser": name and Path(name).name}

    def denoise(self, x: Tensor, sigma: float, spread: Tensor | None = None) -> Tensor:
        return denoise(self.prior(x.shape[1]), x, sigma, spread)

    def nudge(self, x: Tensor, problem: Problem, distance: float) -> Tensor:
        """A short step towards the denoised image, in place of a proximal map at a small threshold.

        Denoisers remove little but white noise when σ is small, so this goes part of the way at a
        larger σ instead.
        """
        sigma = steady_sigma(problem)
        return x.lerp(self.denoise(x, sigma), min(2 * distance / sigma, 1))


def denoise(prior: Denoiser, x: Tensor, sigma: float, spread: Tensor | None) -> Tensor:
    """Remove noise of ``sigma`` times the map ``spread``, with a denoiser that takes one σ.

    The denoiser sees x over the map, in which the noise is even. For photon noise that is the
    square root, as in Anscombe's transform, but linear about the measured brightness.
    """
    return prior(x, float(sigma)) if spread is None else spread * prior(x / spread, float(sigma))


def steady_sigma(problem: Problem) -> float:
    """The σ for methods that keep one throughout: about the error that deblurring leaves."""
    return 0.4 * (problem.sigma * problem.contrast) ** 0.5
