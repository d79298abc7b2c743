"""Sums of weighted convolutions over a whole image: Σᵣ afterᵣ · (kᵣ ∗ (beforeᵣ · x))."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fft import irfft2, rfft2

from pnp_sv.physics.boundary import Margin, Shape
from pnp_sv.physics.engines.fused import FusedStripEngine
from pnp_sv.physics.engines.strips import convolution_plan
from pnp_sv.physics.engines.tiles import fast_length


@dataclass(frozen=True)
class WeightedKernels:
    """A blur of R terms. Weights that are None stand for ones."""

    #: The ``(R, C, h, w)`` kernels.
    kernels: Tensor
    #: The ``(R, C, ·, ·)`` weights over the scene, which apply before the kernels.
    before: Tensor | None
    #: The ``(R, C, ·, ·)`` weights over the frame, which apply after them.
    after: Tensor | None
    margin: Margin


class TermEngine:
    """The `Engine` that applies the terms by torch's FFTs of the whole scene.

    A side without weights needs only one transform for all terms: R + 1 in all, not 2R. Terms are
    taken one at a time, so that each stays in cache.
    """

    def __init__(self, terms: WeightedKernels) -> None:
        self.before, self.after = terms.before, terms.after
        self.margin = terms.margin
        self.fft_shape = tuple(map(fast_length, terms.margin.scene))
        height, width = terms.margin.psf_shape
        padded = F.pad(terms.kernels, (0, self.fft_shape[1] - width, 0, self.fft_shape[0] - height))
        # The roll makes the frame begin at index 0 of the circular convolution.
        self.spectra = rfft2(padded.roll((1 - height, 1 - width), (2, 3)))

    @property
    def cost(self) -> float:
        return len(self.spectra) * math.prod(self.margin.scene)

    def forward(self, scene: Tensor) -> Tensor:
        return self._sum_of_terms(scene, self.before, self.spectra, self.after, self.margin.frame)

    def adjoint(self, frame: Tensor) -> Tensor:
        spectra = self.spectra.conj()
        return self._sum_of_terms(frame, self.after, spectra, self.before, self.margin.scene)

    def _sum_of_terms(
        self, x: Tensor, first: Tensor | None, spectra: Tensor, last: Tensor | None, shape: Shape
    ) -> Tensor:
        """Weight by ``first``, filter, crop to ``shape`` and weight by ``last``."""

        def to_pixels(spectrum: Tensor) -> Tensor:
            return irfft2(spectrum, self.fft_shape)[..., : shape[0], : shape[1]]

        if first is None:
            shared = rfft2(x, self.fft_shape)
            filtered = (shared * spectrum for spectrum in spectra)
        else:
            pairs = zip(first, spectra, strict=True)
            filtered = (rfft2(x * weight, self.fft_shape) * spectrum for weight, spectrum in pairs)
        if last is None:
            return to_pixels(_sum_in_place(filtered)).contiguous()
        weighted = zip(filtered, last, strict=True)
        return _sum_in_place(to_pixels(term) * weight for term, weight in weighted)


class FusedTermEngine:
    """The `Engine` that applies the terms by compiled kernels.

    The kernels share no transform among the terms, but each transform costs far less.
    """

    def __init__(self, terms: WeightedKernels) -> None:
        self.before, self.after = terms.before, terms.after
        self.margin = terms.margin
        plans = (convolution_plan(kernel, terms.margin) for kernel in terms.kernels)
        self.convolutions = [FusedStripEngine(plan) for plan in plans]

    @property
    def cost(self) -> float:
        return len(self.convolutions) * math.prod(self.margin.scene)

    def forward(self, scene: Tensor) -> Tensor:
        filters = [convolution.forward for convolution in self.convolutions]
        return self._sum_of_terms(scene, self.before, filters, self.after)

    def adjoint(self, frame: Tensor) -> Tensor:
        filters = [convolution.adjoint for convolution in self.convolutions]
        return self._sum_of_terms(frame, self.after, filters, self.before)

    @staticmethod
    def _sum_of_terms(
        x: Tensor,
        first: Tensor | None,
        filters: Sequence[Callable[[Tensor], Tensor]],
        last: Tensor | None,
    ) -> Tensor:
        """Weight by ``first``, filter, and weight by ``last``."""

        def term(r: int) -> Tensor:
            filtered = filters[r](x if first is None else x * first[r])
            return filtered if last is None else filtered * last[r]

        return _sum_in_place(map(term, range(len(filters))))


def _sum_in_place(terms: Iterable[Tensor]) -> Tensor:
    """Add the terms to the first of them."""
    return reduce(Tensor.add_, terms)


def impulse_responses(
    kernels: Tensor, before: Tensor | None, after: Tensor | None, points: np.ndarray
) -> Tensor:
    """The ``(p, C, h, w)`` PSFs of a sum of terms at ``points``. Both weights cover the frame."""

    def weights_around(maps: Tensor | None, pixel: np.ndarray, box: Shape) -> Tensor | int:
        if maps is None:
            return 1
        rows, cols = (
            np.clip(centre + np.arange(size) - size // 2, 0, n - 1)
            for centre, size, n in zip(pixel, box, maps.shape[2:], strict=True)
        )
        return maps[:, :, rows[:, None], cols]

    psfs = []
    for pixel in points.round().astype(int):
        # The source pixel sets one weight, and the pixel on which each tap lands sets the other.
        at_source = weights_around(before, pixel, (1, 1))
        at_taps = weights_around(after, pixel, kernels.shape[2:])
        psfs.append((kernels * at_source * at_taps).sum(0))
    return torch.stack(psfs)
