"""Solvers whose prior is a denoiser."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

from torch import Tensor

from pnp_sv.base.atomic import StrPath
from pnp_sv.base.devices import tensor_like
from pnp_sv.denoisers.functions import as_prior
from pnp_sv.denoisers.prior import Denoiser, Prior
from pnp_sv.denoisers.registry import check_denoiser, named_denoiser
from pnp_sv.physics.info import operator_info
from pnp_sv.solvers.problem import Problem
from pnp_sv.solvers.solver import Solver


@dataclass(frozen=True, eq=False)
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
    #: The priors that were read, by their number of channels and by whether they are for volumes.
    _loaded: dict[tuple[int, bool], Prior] = field(default_factory=dict, init=False, repr=False)

    def prior_for(self, problem: Problem) -> Prior:
        return self.prior(problem.start.shape[1], problem.aspect)

    def prior(self, channels: int, aspect: float | None = None) -> Prior:
        """Return the prior for images of so many channels, or for volumes of this voxel aspect."""
        prior = self._load(channels, aspect is not None)
        return prior if aspect is None else prior.for_volumes(aspect)

    def relaxed_denoise(self, problem: Problem, x: Tensor, threshold: float) -> Tensor:
        """Step towards the denoised image, in place of a proximal map at a small ``threshold``.

        Denoisers remove little but white noise when σ is small, so this goes part of the way at a
        larger σ instead.
        """
        sigma = problem.tuning.deblurring_error
        share = tensor_like(min(2 * threshold / sigma, 1), x)
        local = problem.linearised_at(x, noise_exponent=0)
        return x.lerp(local.denoise(self.prior_for(problem), x, sigma), share)

    def portable(self, channels: int) -> Self:
        is_volume = len(operator_info(self.physics).shape or ()) == 3
        key = (1, True) if is_volume else (channels, False)
        other = super().portable(channels)
        other._normalise(_loaded={} if self.denoiser is None else {key: self._load(*key)})
        return other

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"denoiser": self._loaded, "weights": None}

    def describe(self) -> dict[str, Any]:
        if callable(self.denoiser):
            return {"denoiser": getattr(self.denoiser, "__name__", type(self.denoiser).__name__)}
        name = "unet" if self.denoiser == "default" else self.denoiser
        return {"denoiser": name and Path(name).name}

    def _load(self, channels: int, is_volume: bool) -> Prior:
        if callable(self.denoiser):
            return as_prior(self.denoiser)
        key = channels, is_volume
        if key not in self._loaded:
            assert self.denoiser is not None
            self._loaded[key] = as_prior(named_denoiser(self.denoiser, *key, self.weights))
        return self._loaded[key]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.denoiser is None:
            self._normalise(denoiser=self.default_denoiser)
        if self.denoiser is not None and not callable(self.denoiser):
            check_denoiser(self.denoiser)
        elif self.weights is not None:
            raise ValueError("got weights without the name of a pretrained denoiser")
