"""The prior of a plug-and-play solver, which is a denoiser.

``prior(x, sigma)`` removes white Gaussian noise of standard deviation ``sigma`` from a
``(B, C, H, W)`` tensor in about [0, 1]. A solver calls it in place of a penalty's proximal map.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from pnp_sv.base.gradients import Scalar

Denoiser = Callable[[Tensor, float], Tensor]


class Stage(NamedTuple):
    """Where half-quadratic splitting stands, and how good its measurement is.

    In a batch, each of the last four numbers is a tensor with one entry for each image.
    """

    iteration: int
    iterations: int
    #: The standard deviation of the measurement's noise.
    noise: Scalar
    #: The number of pixels over which the PSF spreads its light.
    psf_area: Scalar
    #: The PSF's rms error as a share of the image's detail. It is 0 if the PSF is taken as exact.
    psf_error: Scalar = 0.0
    #: The number of measured values for each unknown one, up to 1.
    coverage: Scalar = 1.0

    @property
    def is_last(self) -> bool:
        return self.iteration == self.iterations - 1


class GuideMaps(NamedTuple):
    """Maps with the shape of a prior's x. Like x, the first two are divided by the ``scale``."""

    #: What the data step has just added to x. Its pattern reveals the local blur.
    change: Tensor
    #: What the iterations before this one have added to the first estimate.
    progress: Tensor
    #: The local noise level that the image was divided by, relative to a typical one.
    scale: Tensor
    #: This is 1 outside the sensor's frame, and 0 inside.
    margin_mask: Tensor
    #: This is 1 wherever nothing was measured, and 0 at a pixel of full weight.
    unmeasured: Tensor


class Guide(NamedTuple):
    """What half-quadratic splitting can tell a prior, besides x and σ."""

    maps: GuideMaps
    stage: Stage
    #: The penalty ρ of the data step that made x.
    rho: Scalar
    #: The least value that the scene can have.
    lower_bound: Scalar = 0.0
    #: The solver's list of the networks that a user's function has called, if it keeps one.
    wrapped_priors: list["Prior"] | None = None

    def transformed(self, transform: Callable[[Tensor], Tensor]) -> "Guide":
        """The guide for ``transform(x)``, which may turn, crop or regroup x."""
        return self.with_maps(map(transform, self.maps))

    def with_maps(self, maps: Iterable[Tensor]) -> "Guide":
        return self._replace(maps=GuideMaps(*maps))


class Prior:
    """A denoiser, with the traits that solvers adapt to. The defaults suit a plain function."""

    #: Whether it was trained inside DPIR's loop, and so needs fewer iterations.
    unrolled = False
    #: Whether it has also learned to adapt to each `Stage` of that loop, and needs fewer still.
    conditioned = False
    #: Whether it takes a `Guide` as ``guide=``.
    guidable = False
    #: The λ of half-quadratic splitting that suits it, or None for the solver's usual one.
    trade_off: float | None = None
    #: Whether it is the proximal map of a convex penalty, and so has `penalty` and `prox`.
    convex = False
    #: The weight of that penalty in deblurring, relative to that of total variation.
    weight = 1.0

    def __call__(self, x: Tensor, sigma: float) -> Tensor:
        raise NotImplementedError

    def penalty_factor(self, stage: Stage) -> Scalar:
        """The factor on the usual ρ of a data step, which a prior may have learned."""
        return 1.0

    def takes_batches(self, channels: int) -> bool:
        """Whether it takes several images of so many channels, each with its own σ and `Guide`."""
        return False

    def penalty(self, x: Tensor) -> Tensor:
        """The convex penalty g(x), as a scalar."""
        raise NotImplementedError

    def prox(self, x: Tensor, threshold: Tensor | float) -> Tensor:
        """The u that minimises ½ ‖u − x‖² + ``threshold`` · g(u)."""
        raise NotImplementedError

    def for_volumes(self, aspect: float) -> "Prior":
        """This prior for ``(B, C, D, H, W)``, whose voxels are ``aspect`` times as deep as wide."""
        return PlaneByPlane(self)


class PlaneByPlane(Prior):
    """A 2-D prior, applied to each plane of a volume."""

    def __init__(self, prior: Prior) -> None:
        self.prior = prior
        self.convex = prior.convex
        self.weight = prior.weight

    def __call__(self, x: Tensor, sigma: float) -> Tensor:
        return torch.stack([self.prior(plane, sigma) for plane in x.unbind(2)], 2)

    def penalty(self, x: Tensor) -> Tensor:
        return torch.stack([self.prior.penalty(plane) for plane in x.unbind(2)]).sum()

    def prox(self, x: Tensor, threshold: Tensor | float) -> Tensor:
        return torch.stack([self.prior.prox(plane, threshold) for plane in x.unbind(2)], 2)
