"""The best linear estimate."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor
from torch.fft import fftfreq, irfftn, rfftfreq, rfftn

from pnp_sv.base.filters import fitted_plane
from pnp_sv.base.gradients import apply_self_adjoint
from pnp_sv.physics.composite import crop_or_pad_centred
from pnp_sv.physics.engines.tiles import fast_length
from pnp_sv.solvers.checks import number, optional_number
from pnp_sv.solvers.problems.image import ImageProblem
from pnp_sv.solvers.results import Step
from pnp_sv.solvers.solver import Solver


@dataclass(frozen=True, eq=False, kw_only=True)
class Wiener(Solver):
    """x = m + C Aᵀ (A C Aᵀ + ρ)⁻¹ (y − A m), for a scene of mean m and covariance C.

    For one PSF this is the filter H̄ / (|H|² + ρ (f² + f₀²)), as C has the spectrum of photographs,
    1 / (f² + f₀²). For a varying PSF, each part of the field is filtered with its own H, and a few
    conjugate-gradient steps remove the seams between the parts and the ringing at the border.
    In a volume, f is in cycles a lateral pixel on every axis.

    Given a ``noise`` without a gain, it is a linear filter: ``screen``, ``nonnegative``, the
    ``resolution`` and the operator's error are then off by default. Only the scene's power is still
    read from the image, unless ``rho`` or ``data_range`` states it.

    Args:
        rho: The noise's power over the scene's. By default it follows the noise.
        corner: f₀, in cycles a pixel.
        accuracy: A bound on the rms error, as a share of the intensity range. By default 0.01,
            or 0.0001 for the linear filter.

    See `Solver` for the other settings.
    """

    # A linear filter fits any data, so its residual comes only from the lower bound.
    skips = frozenset({"misfit"})

    rho: float | None = None
    corner: float = 0.05
    accuracy: float | None = None
    screen: bool | None = None
    skip: str | Iterable[str] | None = None

    def iterate(self, problem: ImageProblem) -> Iterator[Step]:
        rho = self.rho or problem.tuning.wiener_rho
        sides = problem.start.shape[2:]
        axes = tuple(range(2, problem.start.ndim))
        has_margin = sides != problem.y.shape[2:]
        # A scene with a margin need not repeat at its own size, so it is padded for a fast FFT.
        size = [fast_length(side) if has_margin else side for side in sides]
        scene_power = self._spectrum(_squared_frequency(size, problem.voxel_sides)).to(problem.y)

        def covariance(x: Tensor) -> Tensor:
            padded = problem.colour_covariance(crop_or_pad_centred(x, size))
            filtered = irfftn(rfftn(padded, dim=axes) * scene_power, size, axes)
            return crop_or_pad_centred(filtered, sides)

        mean = torch.ones_like(problem.start) * problem.start.mean(axes, keepdim=True)
        if has_margin:  # The scene goes on beyond the frame, and so may a slope.
            mean = mean + apply_self_adjoint(fitted_plane, problem.start[0])
        assert self.accuracy is not None
        update = problem.linear_update(
            problem.residual(mean),
            rho * self.corner**2,
            accuracy=self.accuracy,
            covariance=covariance,
            spectrum=self._spectrum,
        )
        x = problem.project(mean + update.x)
        yield Step(x, converged=True, accurate=update.accurate, settings={"rho": rho})

    def _spectrum(self, squared_frequency: Tensor) -> Tensor:
        """Return the power spectrum of C, scaled to a peak of 1."""
        return 1 / (1 + squared_frequency / self.corner**2)

    def __post_init__(self) -> None:
        noises = self.noise if isinstance(self.noise, list | tuple) else [self.noise]
        if all(noise is not None and not getattr(noise, "gain", 0) for noise in noises):
            skip = () if self.screen else "operator_error"
            defaults = {"screen": False, "skip": skip, "accuracy": 1e-4}
            defaults |= {"nonnegative": False, "resolution": 0}
        else:
            defaults = {"screen": True, "skip": (), "accuracy": 1e-2}
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        self._normalise(**unset)
        super().__post_init__()
        self._normalise(
            rho=optional_number("rho", self.rho),
            corner=number("corner", self.corner),
            accuracy=number("accuracy", self.accuracy),
        )


def _squared_frequency(size: Sequence[int], voxel_sides: Sequence[float]) -> Tensor:
    """Return f² for a real FFT of this size, in cycles a lateral pixel."""
    frequencies = [*map(fftfreq, size[:-1], voxel_sides), rfftfreq(size[-1])]
    return reduce(torch.add, torch.meshgrid(*(f.square() for f in frequencies), indexing="ij"))
