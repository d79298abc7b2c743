"""Sparsity in a wavelet basis."""

import numpy as np
import pywt
import torch
from torch import Tensor

from pnp_sv.denoisers.adapter import noise_levels
from pnp_sv.denoisers.proximal import ProximalPrior

_WAVELET, _LEVELS = "sym4", 3


class Wavelet(ProximalPrior):
    """The L1 norm of the detail coefficients of an orthonormal transform.

    As a denoiser it does better than its proximal map: it thresholds the undecimated transform,
    which is the average over all shifts of the basis (Coifman and Donoho, "Translation-Invariant
    De-Noising").
    """

    def penalty(self, x: Tensor) -> Tensor:
        _, details = _analyse(_padded(x, 0))
        return x.new_tensor(sum(abs(band).sum() for level in details for band in level))

    def prox(self, x: Tensor, threshold: Tensor | float) -> Tensor:
        limit = torch.as_tensor(threshold).to(x).cpu().numpy()
        image, details = _analyse(_padded(x, 0))
        for level in reversed(details):
            shrunk = tuple(band - band.clip(-limit, limit) for band in level)
            image = pywt.idwt2((image, shrunk), _WAVELET, "periodization")
        return _cropped(image, x, 0)

    def __call__(self, x: Tensor, sigma: Tensor | float) -> Tensor:
        limit = 2.7 * noise_levels(x, sigma).cpu().numpy()
        coarse, *details = pywt.swt2(_padded(x, 16), _WAVELET, _LEVELS, trim_approx=True)
        kept = [tuple(band * (abs(band) > limit) for band in level) for level in details]
        return _cropped(pywt.iswt2([coarse, *kept], _WAVELET), x, 16)


def _analyse(image: np.ndarray) -> tuple[np.ndarray, list[tuple[np.ndarray, ...]]]:
    details = []
    for _ in range(_LEVELS):
        image, level = pywt.dwt2(image, _WAVELET, "periodization")
        details.append(level)
    return image, details


def _padded(x: Tensor, margin: int) -> np.ndarray:
    widths = [(margin, margin + -n % 2**_LEVELS) for n in x.shape[2:]]
    return np.pad(x.detach().cpu().numpy(), [(0, 0), (0, 0), *widths], "symmetric")


def _cropped(image: np.ndarray, like: Tensor, margin: int) -> Tensor:
    height, width = like.shape[2:]
    return torch.from_numpy(image[..., margin : margin + height, margin : margin + width]).to(like)
