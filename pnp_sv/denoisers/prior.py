"""The prior of a plug-and-play solver, which is a denoiser.

``prior(x, sigma)`` removes white Gaussian noise of standard deviation ``sigma`` from a
``(B, C, H, W)`` tensor in about [0, 1]. A solver calls it in place of a penalty's proximal map.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Denoiser = Callable[[Tensor, float], Tensor]


class Guide(NamedTuple):
    """What half-quadratic splitting can tell a prior, besides x and σ."""

    #: What the data step has just added to x. Its pattern reveals the local blur.
    change: Tensor
    #: A tensor with the shape of x, which is 1 outside the sensor's frame and 0 inside.
    margin_mask: Tensor
    #: The standard deviation of the measurement's noise.
    noise: float
    iteration: int
    #: Whether this is the last iteration.
    last: bool


class Prior:
    """A denoiser, with the traits that solvers adapt to. The defaults suit a plain function."""

    #: Whether it was trained inside DPIR's loop, and so needs fewer iterations.
    unrolled = False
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
