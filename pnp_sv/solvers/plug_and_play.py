"""Solvers whose prior is a denoiser."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

from torch import Tensor

from pnp_sv.base.atomic import StrPath
from pnp_sv.base.devices import tensor_like
from pnp_sv.denoisers.prior import Denoiser, Prior, as_prior
from pnp_sv.denoisers.registry import check_denoiser, named_denoiser
from pnp_sv.physics.model import operator_info
from pnp_sv.solvers.problem import Problem
from pnp_sv.solvers.solver import Solver
from pnp_sv.solvers.volume import VolumeProblem


@dataclass(eq=False)
class PlugAndPlay(Solver):
    """Adds the choice of a prior to `Solver`.

    Args:
        denoiser: A name from `list_denoisers`, a file of trained weights, or any callable
            ``(x, sigma)`` on ``(1, C, H, W)`` tensors in about [0, 1]. It sees a volume plane by
            plane, unless it is wrapped in `Volumetric`.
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
        self._loaded: dict[tuple[int, bool], Prior] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("denoiser", "weights"):
            self._loaded = {}

    def prior(self, channels: int, aspect: float | None = None) -> Prior:
        """The denoiser for images of this many channels, or for volumes whose voxels have this
        ``aspect``. Weights are read once.
        """
        prior = self._prior(channels, aspect is not None)
        return prior if aspect is None else prior.for_volumes(aspect)

    def _prior(self, channels: int, volume: bool) -> Prior:
        if callable(self.denoiser):
            return as_prior(self.denoiser)
        if (key := (channels, volume)) not in self._loaded:
            assert self.denoiser is not None
            self._loaded[key] = as_prior(named_denoiser(self.denoiser, *key, self.weights))
        return self._loaded[key]

    def prior_of(self, problem: Problem) -> Prior:
        return self.prior(problem.start.shape[1], problem.aspect)

    def portable(self, channels: int) -> Self:
        other, physics = super().portable(channels), operator_info(self.physics)
        volume = len(physics.shape or ()) == 3
        key = 1 if volume else channels, volume
        other._loaded = {} if self.denoiser is None else {key: self._prior(*key)}
        return other

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"denoiser": self._loaded, "weights": None}

    def describe(self) -> dict[str, Any]:
        if callable(self.denoiser):
            return {"denoiser": getattr(self.denoiser, "__name__", type(self.denoiser).__name__)}
        name = "unet" if self.denoiser == "default" else self.denoiser
        return {"denoiser": name and Path(name).name}

    def denoise(self, x: Tensor, problem: Problem, sigma: float, power: float) -> Tensor:
        return problem.denoised(self.prior_of(problem), x, sigma, power)

    def nudge(self, x: Tensor, problem: Problem, distance: float) -> Tensor:
        """A short step towards the denoised image, in place of a proximal map at a small threshold.

        Denoisers remove little but white noise when σ is small, so this goes part of the way at a
        larger σ instead.
        """
        sigma = steady_sigma(problem)
        share = tensor_like(min(2 * distance / sigma, 1), x)
        return x.lerp(self.denoise(x, problem.around(x), sigma, 0), share)


def steady_sigma(problem: Problem) -> float:
    """The σ for methods that keep one throughout: about the error that deblurring leaves."""
    if isinstance(problem, VolumeProblem):
        return problem.error
    return 0.4 * (problem.sigma * problem.contrast) ** 0.5
