"""Denoising by sparsity in a wavelet basis."""

from itertools import pairwise
from typing import Any, Self

import numpy as np
import pywt
import torch
from torch import Tensor

from pnp_sv.base.gradients import refuse_gradient
from pnp_sv.denoisers.classical.proximal import ProximalPrior
from pnp_sv.denoisers.images import noise_levels

_LEVELS = 3
# Planes lie far apart and are few, so the wavelet along Z is the shortest.
_AXIAL_WAVELET, _LATERAL_WAVELET = "haar", "sym4"
# The denoiser's hard threshold is this multiple of σ, a heuristic.
_HARD_THRESHOLD = 2.7
# The denoiser mirrors an image by this many pixels, since the transform wraps around.
_MARGIN = 16


class Wavelet(ProximalPrior):
    """The L1 norm of the detail coefficients of an orthonormal transform, in 2-D or 3-D.

    As a denoiser it does better than its proximal map: it thresholds the undecimated transform,
    which is the average over all shifts of the basis (Coifman and Donoho, "Translation-Invariant
    De-Noising"). Along Z that has one level, so that only two planes are held at a time.
    """

    def for_volumes(self, aspect: float) -> Self:
        return self

    def penalty(self, x: Tensor) -> Tensor:
        _, details = _decompose(_pad(x, 0))
        return x.new_tensor(sum(abs(band).sum() for level in details for band in level.values()))

    def prox(self, x: Tensor, threshold: Tensor | float) -> Tensor:
        refuse_gradient(x)
        limit = torch.as_tensor(threshold).to(x).cpu().numpy()
        approximation, details = _decompose(_pad(x, 0))
        for level in reversed(details):
            bands = {name: band - band.clip(-limit, limit) for name, band in level.items()}
            bands[_approximation_key(approximation)] = approximation
            approximation = pywt.idwtn(bands, **_transform_settings(approximation))
        return _crop(approximation, x, 0)

    def __call__(self, x: Tensor, sigma: Tensor | float) -> Tensor:
        refuse_gradient(x)
        limit = _HARD_THRESHOLD * noise_levels(x, sigma, (2, 3)).cpu().numpy()
        if x.ndim == 5:
            return self._denoise_volume(x, sigma)
        padded = _pad(x, _MARGIN)
        approximation, *details = pywt.swt2(padded, _LATERAL_WAVELET, _LEVELS, trim_approx=True)
        kept = [tuple(band * (abs(band) > limit) for band in level) for level in details]
        return _crop(pywt.iswt2([approximation, *kept], _LATERAL_WAVELET), x, _MARGIN)

    def _denoise_volume(self, x: Tensor, sigma: Tensor | float) -> Tensor:
        """Denoise the Haar coefficients of each two neighbouring planes, and average the pairs."""
        padded = torch.cat([x[:, :, :1], x, x[:, :, -1:]], 2)
        result = torch.zeros_like(padded)
        for depth, (upper, lower) in enumerate(pairwise(padded.unbind(2))):
            mean = self((upper + lower) / 2, sigma / 2**0.5)
            half_difference = self((upper - lower) / 2, sigma / 2**0.5)
            pair = torch.stack([mean + half_difference, mean - half_difference], 2)
            result[:, :, depth : depth + 2] += pair / 2
        return result[:, :, 1:-1]


def _transform_settings(image: np.ndarray) -> dict[str, Any]:
    """PyWavelets' keywords for one orthonormal level over the spatial axes of ``(B, C, ...)``."""
    wavelets = (_AXIAL_WAVELET, _LATERAL_WAVELET, _LATERAL_WAVELET)[2 - image.ndim :]
    return {"wavelet": wavelets, "mode": "periodization", "axes": range(2, image.ndim)}


def _approximation_key(image: np.ndarray) -> str:
    """PyWavelets' name for the band that is low-passed along every spatial axis."""
    return "a" * (image.ndim - 2)


def _decompose(image: np.ndarray) -> tuple[np.ndarray, list[dict[str, np.ndarray]]]:
    """The coarsest approximation, and the detail bands of each level from the finest."""
    details = []
    for _ in range(_LEVELS):
        bands = pywt.dwtn(image, **_transform_settings(image))
        image = bands.pop(_approximation_key(image))
        details.append(bands)
    return image, details


def _pad(x: Tensor, margin: int) -> np.ndarray:
    """Mirror x by ``margin``, and further until its sides can be halved at every level."""
    widths = [(margin, margin + -n % 2**_LEVELS) for n in x.shape[2:]]
    return np.pad(x.detach().cpu().numpy(), [(0, 0), (0, 0), *widths], "symmetric")


def _crop(image: np.ndarray, like: Tensor, margin: int) -> Tensor:
    """Undo `_pad`, into a tensor with the shape, type and device of ``like``."""
    box = (slice(margin, margin + n) for n in like.shape[2:])
    return torch.from_numpy(image[:, :, *box]).to(like)
