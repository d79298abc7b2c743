"""Sparsity in a wavelet basis."""

from itertools import pairwise
from typing import Self

import numpy as np
import pywt
import torch
from torch import Tensor

from pnp_sv.base.gradients import refuse_gradient
from pnp_sv.denoisers.classical.proximal import ProximalPrior
from pnp_sv.denoisers.networks.adapter import noise_levels

_LEVELS = 3
# Planes lie far apart and are few, so the wavelet along Z is the shortest.
_WAVELETS = "haar", "sym4", "sym4"


class Wavelet(ProximalPrior):
    """The L1 norm of the detail coefficients of an orthonormal transform, in 2-D or 3-D.

    As a denoiser it does better than its proximal map: it thresholds the undecimated transform,
    which is the average over all shifts of the basis (Coifman and Donoho, "Translation-Invariant
    De-Noising"). Along Z that has one level, so that only two planes are held at a time.
    """

    def for_volumes(self, aspect: float) -> Self:
        return self

    def penalty(self, x: Tensor) -> Tensor:
        _, details = _analyse(_padded(x, 0))
        return x.new_tensor(sum(abs(band).sum() for level in details for band in level.values()))

    def prox(self, x: Tensor, threshold: Tensor | float) -> Tensor:
        refuse_gradient(x)
        limit = torch.as_tensor(threshold).to(x).cpu().numpy()
        image, details = _analyse(_padded(x, 0))
        for level in reversed(details):
            bands = {name: band - band.clip(-limit, limit) for name, band in level.items()}
            image = pywt.idwtn(bands | {"a" * (x.ndim - 2): image}, *_basis(image))
        return _cropped(image, x, 0)

    def __call__(self, x: Tensor, sigma: Tensor | float) -> Tensor:
        refuse_gradient(x)
        limit = 2.7 * noise_levels(x, sigma, (2, 3)).cpu().numpy()
        if x.ndim == 5:
            padded = torch.cat([x[:, :, :1], x, x[:, :, -1:]], 2)
            result = torch.zeros_like(padded)
            for k, (upper, lower) in enumerate(pairwise(padded.unbind(2))):
                mean, half = (self((upper + s * lower) / 2, sigma / 2**0.5) for s in (1, -1))
                result[:, :, k : k + 2] += torch.stack([mean + half, mean - half], 2) / 2
            return result[:, :, 1:-1]
        coarse, *details = pywt.swt2(_padded(x, 16), _WAVELETS[-1], _LEVELS, trim_approx=True)
        kept = [tuple(band * (abs(band) > limit) for band in level) for level in details]
        return _cropped(pywt.iswt2([coarse, *kept], _WAVELETS[-1]), x, 16)


def _basis(image: np.ndarray) -> tuple[tuple[str, ...], str, range]:
    return _WAVELETS[2 - image.ndim :], "periodization", range(2, image.ndim)


def _analyse(image: np.ndarray) -> tuple[np.ndarray, list[dict[str, np.ndarray]]]:
    details = []
    for _ in range(_LEVELS):
        details.append(pywt.dwtn(image, *_basis(image)))
        image = details[-1].pop("a" * (image.ndim - 2))
    return image, details


def _padded(x: Tensor, margin: int) -> np.ndarray:
    widths = [(margin, margin + -n % 2**_LEVELS) for n in x.shape[2:]]
    return np.pad(x.detach().cpu().numpy(), [(0, 0), (0, 0), *widths], "symmetric")


def _cropped(image: np.ndarray, like: Tensor, margin: int) -> Tensor:
    box = (slice(margin, margin + n) for n in like.shape[2:])
    return torch.from_numpy(image[:, :, *box]).to(like)
