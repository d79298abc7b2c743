"""Sparsity in a wavelet basis."""

from collections.abc import Callable
from typing import Self

import numpy as np
import pywt
import torch
from torch import Tensor

from pnp_sv.denoisers.adapter import noise_levels
from pnp_sv.denoisers.proximal import ProximalPrior

_LEVELS = 3
# Planes lie far apart and are few, so the wavelet along Z is the shortest.
_WAVELETS = "haar", "sym4", "sym4"


class Wavelet(ProximalPrior):
    """The L1 norm of the detail coefficients of an orthonormal transform, in 2-D or 3-D.

    As a denoiser it does better than its proximal map: it thresholds the undecimated transform,
    which is the average over all shifts of the basis (Coifman and Donoho, "Translation-Invariant
    De-Noising"). A volume's would take 22 times its memory, so there eight shifts stand for all.
    """

    def for_volumes(self, aspect: float) -> Self:
        return self

    def penalty(self, x: Tensor) -> Tensor:
        _, details = _analyse(_padded(x, 0))
        return x.new_tensor(sum(abs(band).sum() for level in details for band in level.values()))

    def prox(self, x: Tensor, threshold: Tensor | float) -> Tensor:
        limit = torch.as_tensor(threshold).to(x).cpu().numpy()
        return _cropped(_shrunk(_padded(x, 0), lambda band: band - band.clip(-limit, limit)), x, 0)

    def __call__(self, x: Tensor, sigma: Tensor | float) -> Tensor:
        limit = 2.7 * noise_levels(x, sigma, (2, 3)).cpu().numpy()

        def kept(band: np.ndarray) -> np.ndarray:
            return band * (abs(band) > limit)

        if x.ndim == 4:
            coarse, *details = pywt.swt2(_padded(x, 16), _WAVELETS[1], _LEVELS, trim_approx=True)
            bands = [coarse, *(tuple(map(kept, level)) for level in details)]
            return _cropped(pywt.iswt2(bands, _WAVELETS[1]), x, 16)
        padded, axes = _padded(x, 4), (2, 3, 4)
        shifts = np.outer(range(8), [1, 3, 5]) + np.array(
            [[0, 0, 0], [0, 1, 0], [0, 0, 1], [0, 1, 1]]
        ).repeat(2, 0)
        total = sum(np.roll(_shrunk(np.roll(padded, s, axes), kept), -s, axes) for s in shifts)
        return _cropped(np.divide(total, len(shifts)), x, 4)


def _basis(image: np.ndarray) -> tuple[tuple[str, ...], str, range]:
    return _WAVELETS[2 - image.ndim :], "periodization", range(2, image.ndim)


def _analyse(image: np.ndarray) -> tuple[np.ndarray, list[dict[str, np.ndarray]]]:
    details = []
    for _ in range(_LEVELS):
        details.append(pywt.dwtn(image, *_basis(image)))
        image = details[-1].pop("a" * (image.ndim - 2))
    return image, details


def _shrunk(image: np.ndarray, shrink: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    image, details = _analyse(image)
    for level in reversed(details):
        bands = {name: shrink(band) for name, band in level.items()}
        image = pywt.idwtn(bands | {"a" * (image.ndim - 2): image}, *_basis(image))
    return image


def _padded(x: Tensor, margin: int) -> np.ndarray:
    widths = [(margin, margin + -n % 2**_LEVELS) for n in x.shape[2:]]
    return np.pad(x.detach().cpu().numpy(), [(0, 0), (0, 0), *widths], "symmetric")


def _cropped(image: np.ndarray, like: Tensor, margin: int) -> Tensor:
    box = (slice(margin, margin + n) for n in like.shape[2:])
    return torch.from_numpy(image[:, :, *box]).to(like)
