"""Compress a field of PSFs to a few eigen-PSFs, with the least error in a blurred photograph."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fft import fftfreq, irfft2, rfft2

from pnp_sv.base.linalg import eigh
from pnp_sv.physics.engines.tiles import fast_length
from pnp_sv.physics.shift_varying import ShiftVaryingBlur

#: A photograph in [0, 1] holds roughly this much variance in each octave of frequency.
VARIANCE_PER_OCTAVE = 0.005


@dataclass(frozen=True, eq=False)
class EigenPSFs:
    """The singular value decomposition of a blur's PSFs."""

    blur: ShiftVaryingBlur
    #: The ``(C, nodes, terms)`` orthonormal weights of the nodes' PSFs in each eigen-PSF.
    vectors: Tensor
    #: Entry r is the rms error of ``A x``, in the worst channel, when r + 1 terms are kept.
    errors: Tensor

    @classmethod
    def of(cls, blur: ShiftVaryingBlur) -> Self:
        """Decompose the PSFs so that the first term alone carries their sums, which stay exact."""
        psfs = blur.kernels.detach().cpu().double()
        gram = natural_image_gram(psfs)
        sums = F.normalize(psfs.sum((2, 3)).T[..., None], dim=1)
        without_sums = torch.eye(len(psfs)) - sums @ sums.mT
        # The direction of the sums gets the eigenvalue −1, so that it is sorted before all others.
        values, vectors = eigh(without_sums @ gram @ without_sums - sums @ sums.mT)
        vectors = torch.cat([sums, vectors[..., 1:].flip(-1)], -1)
        discarded_variance = F.pad(values[:, 1:].clamp_min(0).cumsum(1).flip(1), (0, 1))
        return cls(blur, vectors, (discarded_variance.amax(0) / len(psfs)).sqrt())

    def rank(self, error: float) -> int:
        """The fewest terms whose rms error is within ``error``."""
        return 1 + int((self.errors > error).sum())

    def arguments(self, rank: int) -> dict[str, Any]:
        """The arguments of the `ProductConvolution` that keeps up to ``rank`` terms."""
        blur = self.blur
        vectors = self.vectors[..., :rank]
        terms = vectors.shape[-1]
        weights = torch.zeros(terms, blur.channels, *blur.margin.scene).double()
        for window in blur.nodes.windows(blur.margin, blur.boundary):
            of_node = vectors[:, window.node].T[..., None, None]
            weights[:, :, *window.box].addcmul_(of_node, torch.from_numpy(window.weights))
        psfs = blur.kernels.detach().cpu().double()
        return {
            "kernels": torch.einsum("cnr,nchw->rchw", vectors, psfs),
            "weights": weights,
            "shape": blur.shape,
            "boundary": blur.boundary,
            "offset": blur.offset,
            "error": float(np.hypot(blur.error, self.errors[terms - 1].item())),
        }


def natural_image_gram(psfs: Tensor) -> Tensor:
    """The ``(C, n, n)`` covariances of a photograph blurred by each of ``(n, C, h, w)`` PSFs.

    The photograph lies in [0, 1], and has the power spectrum c / f² of natural images.
    """
    height, width = psfs.shape[2:]
    size = fast_length(2 * height), fast_length(2 * width)
    squared_frequency = fftfreq(size[0])[:, None] ** 2 + fftfreq(size[1]) ** 2
    # The integral of c / f² over an octave is 2π c ln 2.
    c = VARIANCE_PER_OCTAVE / (2 * np.pi * np.log(2))
    power = c / squared_frequency.clamp_min(1 / max(size) ** 2)
    power = power[:, : size[1] // 2 + 1]
    filtered = [irfft2(rfft2(psf, size) * power, size)[:, :height, :width].clone() for psf in psfs]
    return torch.einsum("mchw,nchw->cmn", psfs, torch.stack(filtered))
