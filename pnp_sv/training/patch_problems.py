"""The solver's own problems, for a batch of patches that each have one PSF and one noise level.

The data step's gradient is found by solving its system once more, and not through its iterations.
"""

import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.base.devices import tensor_like
from pnp_sv.denoisers.prior import Guide
from pnp_sv.physics.boundary import trailing_index
from pnp_sv.physics.data_step import Solution, conjugate_gradients, with_implicit_gradient
from pnp_sv.physics.linear import Linear
from pnp_sv.physics.model import ForwardModel
from pnp_sv.physics.preconditioner import cosine_basis, diagonal_scale
from pnp_sv.solvers.problems.batch import BatchProblem
from pnp_sv.solvers.problems.mosaic import MosaicProblem
from pnp_sv.solvers.problems.volume import VolumeProblem
from pnp_sv.solvers.tuning import Tuning
from pnp_sv.training.periodic import PeriodicGrid

# A data step takes this many conjugate-gradient steps at most, which few real ones exceed.
_MOST_STEPS = 8
_MEDIAN_STRIDE = 7


class PatchModel(ForwardModel):
    """Periodic convolutions, seen through a frame that leaves a ``margin`` along each axis.

    ``measured`` marks the pixels of the whole grid that a sensor without a margin would record.
    """

    is_camera = preserves_positivity = True

    def __init__(
        self,
        grid: PeriodicGrid,
        transfer: Tensor,
        margin: Sequence[int],
        measured: Tensor | None = None,
        aspect: float = 1.0,
    ) -> None:
        self.grid, self.transfer, self.margin, self.aspect = grid, transfer, margin, aspect
        self.work_counts = Counter()
        self.reach = 16
        self.psf_area: Any = grid.psf_area(transfer)
        self._padding = [width for width in margin[::-1] for _ in range(2)]
        self._conjugate = transfer.conj().resolve_conj()

        autocorrelation = grid.image(transfer.abs().square())
        if measured is not None:  # `ImageSquaredMTF.aliased` explains this weighting.
            pairs = grid.image(grid.spectrum(measured.float()).abs().square())
            autocorrelation = autocorrelation * pairs / pairs.amax(grid.axes, keepdim=True)
        self._bases, self._diagonal = self._diagonalised(autocorrelation)

    def A(self, x: Tensor) -> Tensor:
        return self.crop(self.grid.filter(x, self.transfer))

    def A_adjoint(self, y: Tensor) -> Tensor:
        return self.grid.filter(F.pad(y, self._padding), self._conjugate)

    def crop(self, x: Tensor) -> Tensor:
        return x[trailing_index(self.frame_box([0] * len(self.margin)))]

    def frame_box(self, halo: Sequence[int]) -> tuple[slice, ...]:
        insets = [max(width - extra, 0) for width, extra in zip(self.margin, halo, strict=True)]
        return tuple(slice(n, side - n) for n, side in zip(insets, self.grid.shape, strict=True))

    def to_scene(self, image: Tensor) -> Tensor:
        return F.pad(image, self._padding, "replicate")

    @property
    def squared_mtf(self) -> Any:
        return self._diagonal

    def noise_gain(self, rho: Any) -> Any:
        gains = self._diagonal / (self._diagonal + rho) ** 2
        return gains.mean(self.grid.axes, keepdim=True).sqrt()

    def preconditioner(self, damping: Tensor, spectrum: Linear | None = None) -> Linear:
        """Invert each patch's diagonal in a basis of cosines, as `VolumeSquaredMTF` does."""
        damping = damping.detach()
        sample = damping.flatten(1)[:, ::_MEDIAN_STRIDE]
        typical = sample.where(sample.isfinite(), torch.nan).nanmedian(1).values.nan_to_num(1)
        typical = typical.view_as(self.psf_area)
        gains = 1 / (self._diagonal + typical)
        detail = self._diagonal.mean(self.grid.axes, keepdim=True)
        scale = diagonal_scale(typical + detail, damping + detail)

        def apply(residual: Tensor) -> Tensor:
            coefficients = _along_each_axis(scale * residual, [basis.T for basis in self._bases])
            return scale * _along_each_axis(gains * coefficients, self._bases)

        return apply

    def _diagonalised(self, autocorrelation: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return each axis's basis, and the diagonal of A Aᵀ in the product of those."""
        bases, of_bases = [], []
        for side, width in zip(self.grid.shape, self.margin, strict=True):
            bases.append(tensor_like(cosine_basis(side - 2 * width, not width)[0], autocorrelation))
            of_bases.append(torch.fft.irfft(torch.fft.rfft(bases[-1], side).abs().square(), side).T)
        return bases, _along_each_axis(autocorrelation, of_bases).clamp_min(1e-7)


def _along_each_axis(x: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Multiply each spatial axis of x by its matrix, from the right."""
    for matrix in matrices:  # Each product moves the first spatial axis to the end.
        x = x.movedim(2, -1) @ matrix
    return x


def implicit_conjugate_gradients(
    forward: Linear,
    b: Tensor,
    precondition: Linear,
    *,
    damping: Linear,
    steps: int,
    backward: Linear = lambda u: u,
    **settings: Any,
) -> Solution:
    """`conjugate_gradients` with a fixed number of steps, and an implicit gradient."""

    def system(u: Tensor) -> Tensor:
        return forward(backward(u)) + damping(u)

    @torch.no_grad()
    def solve(b: Tensor, **settings: Any) -> Tensor:
        count = min(steps, _MOST_STEPS)
        return conjugate_gradients(
            system, b, precondition, steps=count, stop_early=False, **settings
        ).u

    def solve_for_gradient(gradient: Tensor) -> Tensor:
        # At a peak of 1, the square of a gradient neither underflows nor overflows.
        peak = gradient.abs().amax(tuple(range(1, b.ndim)), keepdim=True).clamp_min(1e-30)
        return peak * solve(gradient / peak, accuracy=1e-4)

    u = solve(b, **settings)
    if torch.is_grad_enabled() and (residual := b - system(u)).requires_grad:
        u = with_implicit_gradient(u, residual, solve_for_gradient)
    return Solution(backward(u), _MOST_STEPS, converged=False)


@dataclass(frozen=True, eq=False, kw_only=True)
class PatchProblem(BatchProblem):
    """A batch of images.

    Attributes:
        prior_sees_holes: Where it is false, the prior is not told which pixels are missing, as
            under an operator that decimates the scene itself.
    """

    prior_sees_holes: Tensor | None = None

    _checkpointed: ClassVar[Any] = staticmethod(operator.call)
    _solve_dual: ClassVar[Any] = staticmethod(implicit_conjugate_gradients)

    @cached_property
    def coverage(self) -> Any:
        return self._typical_measured_share().view(-1, *(1,) * (self.y.ndim - 1))

    def guide(self, *arguments: Any) -> Guide:
        guide = super().guide(*arguments)
        if self.prior_sees_holes is None:
            return guide
        unmeasured = guide.maps.unmeasured.where(self.prior_sees_holes, guide.maps.margin_mask)
        return guide._replace(maps=guide.maps._replace(unmeasured=unmeasured))

    def _tunings(self) -> list[Tuning]:
        """The settings of splitting do not depend on the contrast."""
        numbers: Any = self.sigma, self.model.psf_area
        noises, areas = (number.flatten().tolist() for number in numbers)
        return [self._defaults(noise, 1.0, area) for noise, area in zip(noises, areas, strict=True)]


@dataclass(frozen=True, eq=False, kw_only=True)
class PatchMosaicProblem(PatchProblem, MosaicProblem):
    """A batch of colour mosaics."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PatchVolumeProblem(PatchProblem, VolumeProblem):
    """A batch of volumes."""
