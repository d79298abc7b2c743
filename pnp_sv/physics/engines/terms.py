"""Sums of weighted convolutions over a whole image: Σᵣ afterᵣ · (kᵣ ∗ (beforeᵣ · x))."""

from functools import reduce

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fft import irfft2, rfft2

from pnp_sv.physics.boundary import Margin, Shape
from pnp_sv.physics.engines.fused import FusedFilter
from pnp_sv.physics.engines.strips import convolution_segment, strip_filter
from pnp_sv.physics.engines.tiles import fast_length


class Terms:
    """``kernels`` is ``(R, C, h, w)``. ``before`` covers the scene and ``after`` the frame.

    A missing side needs only one transform for all terms: R + 1 in all, not 2R. Terms are taken
    one at a time, so that each stays in cache.
    """

    def __init__(
        self, kernels: Tensor, before: Tensor | None, after: Tensor | None, margin: Margin
    ) -> None:
        self.before, self.after, self.margin = before, after, margin
        self.size = fast_length(margin.scene[0]), fast_length(margin.scene[1])
        # Rolled so that the frame begins at index 0 of the circular convolution.
        height, width = margin.psf_shape
        padded = F.pad(kernels, (0, self.size[1] - width, 0, self.size[0] - height))
        self.spectra = rfft2(padded.roll((1 - height, 1 - width), (2, 3)))

    def __call__(self, x: Tensor, *, transpose: bool = False) -> Tensor:
        first, last = (self.after, self.before) if transpose else (self.before, self.after)
        height, width = self.margin.scene if transpose else self.margin.frame
        spectra = self.spectra.conj() if transpose else self.spectra

        def back(spectrum: Tensor) -> Tensor:
            return irfft2(spectrum, self.size)[..., :height, :width]

        if first is None:
            shared = rfft2(x, self.size)
            filtered = (shared * spectrum for spectrum in spectra)
        else:
            filtered = (rfft2(x * w, self.size) * s for w, s in zip(first, spectra, strict=True))
        if last is not None:
            filtered = (back(term) * w for term, w in zip(filtered, last, strict=True))
        total = next(filtered)
        for term in filtered:
            total += term
        return back(total).contiguous() if last is None else total


class FusedTerms:
    """`Terms` for float32 on the CPU. It spends 2R transforms, which cost far less each."""

    def __init__(
        self, kernels: Tensor, before: Tensor | None, after: Tensor | None, margin: Margin
    ) -> None:
        axes = zip(margin.scene, margin.psf_shape, margin.frame, strict=True)
        whole = [[convolution_segment(0, 0, np.ones(n), k, frame, kernels)] for n, k, frame in axes]

        def convolution(kernel: Tensor) -> FusedFilter:
            def spectra(knots: Shape, cols: list[int], size: Shape) -> Tensor:
                return rfft2(kernel[None], size)

            return strip_filter(FusedFilter, whole, spectra, (margin.scene, margin.frame), kernel)

        self.before, self.after, self.filters = before, after, list(map(convolution, kernels))

    def __call__(self, x: Tensor, *, transpose: bool = False) -> Tensor:
        first, last = (self.after, self.before) if transpose else (self.before, self.after)

        def term(r: int) -> Tensor:
            filtered = self.filters[r](x if first is None else x * first[r], transpose=transpose)
            return filtered if last is None else filtered * last[r]

        return reduce(Tensor.add_, map(term, range(len(self.filters))))


def responses(
    kernels: Tensor, before: Tensor | None, after: Tensor | None, points: np.ndarray
) -> Tensor:
    """The ``(p, C, h, w)`` PSFs at ``points``, for weights that both cover the frame."""

    def at(maps: Tensor | None, point: np.ndarray, taps: tuple[int, ...]) -> Tensor | int:
        if maps is None:
            return 1
        rows, cols = (
            np.clip(p + np.arange(k) - k // 2, 0, n - 1)
            for p, k, n in zip(point, taps, maps.shape[2:], strict=True)
        )
        return maps[:, :, rows[:, None], cols]

    # The source pixel sets one weight, and the pixel on which each tap lands sets the other.
    pixels, taps = points.round().astype(int), kernels.shape[2:]
    psfs = [(kernels * at(before, p, (1, 1)) * at(after, p, taps)).sum(0) for p in pixels]
    return torch.stack(psfs)
