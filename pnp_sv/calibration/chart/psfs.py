"""From fitted fields to the PSFs of an operator, with their error and their MTF."""

import numpy as np
import torch
from scipy import fft

from pnp_sv.calibration.chart.evidence import Estimate
from pnp_sv.calibration.chart.field import Field
from pnp_sv.calibration.smooth_field import Hull
from pnp_sv.calibration.stamps import centroids, fourier_shift, resize_box
from pnp_sv.physics import ShiftVaryingBlur
from pnp_sv.physics.nodes import grid_positions
from pnp_sv.physics.product_convolution import natural_gram

# By default the box leaves out this share of the light of the wider PSFs.
_LOST = 0.003


def node_psfs(
    fields: list[Field], positions: np.ndarray, known: np.ndarray, size: int | None
) -> np.ndarray:
    """The ``(n, C, size, size)`` PSFs. Not far beyond the ``known`` places, the nearest holds."""
    unit = max(fields[0].terms.shape) / 2
    places = unit * Hull(known / unit, len(known) // 8)(positions / unit)
    channels = [field.scattering(places) for field in fields]
    common = np.mean([centroids(psfs) for psfs in channels], 0)
    channels = [fourier_shift(psfs, -common) for psfs in channels]
    size = size or max(map(_box, channels))
    return np.stack([resize_box(psfs, (size, size)) for psfs in channels], 1)


def _box(psfs: np.ndarray) -> int:
    radius = psfs.shape[1] // 2
    rings = abs(np.indices(psfs.shape[1:]) - radius).max(0)
    beyond = np.tensordot(psfs, rings[..., None] > np.arange(radius), 2)
    return 2 * np.flatnonzero(np.quantile(abs(beyond), 0.9, 0) > _LOST).max(initial=0).item() + 5


def positive(psfs: np.ndarray) -> np.ndarray:
    """The PSFs without negative taps that blur a photograph most nearly as these do, by ADMM.

    Plain clipping would change their low frequencies, which the chart has measured best.
    """
    side = psfs.shape[1]
    size = (fft.next_fast_len(side + 8, real=True),) * 2
    wanted = np.pad(np.float32(psfs), [(0, 0), *[(0, size[0] - side)] * 2])
    inside = np.indices(size).max(0) < side
    # A photograph's power is 1 / f², and the penalty equals that at f = 0.1.
    squared = fft.fftfreq(size[0])[:, None] ** 2 + fft.rfftfreq(size[1]) ** 2
    held, best, dual = np.float32(1 / (1 + squared / 0.1**2)), wanted, np.zeros_like(wanted)
    for _ in range(40):
        free = best + fft.irfft2(held * fft.rfft2(wanted - best + dual), size)
        best = free.clip(0) * inside
        dual = free - best
    return best[:, :side, :side] / best.sum((1, 2), keepdims=True)


def error_of(estimate: Estimate, changes: np.ndarray) -> float:
    """The rms error in a photograph: from the posterior, and from ``changes`` made to the PSFs."""
    rng, shape = np.random.default_rng(0), estimate.field.terms.shape
    places = grid_positions(*[(np.arange(6) + 0.5) * n / 6 for n in shape])
    best = estimate.field.gathering(places)
    errors = np.concatenate([estimate.drawn(rng).gathering(places) - best for _ in range(6)])
    doubt, changed = (natural_gram(torch.from_numpy(a)[None]) for a in (errors, changes))
    return float((doubt.mean() + changed.median()).sqrt())


def mtf(physics: ShiftVaryingBlur, places: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """As ``(places, C, 2, frequencies)``: for lines that run along the radius, and across it."""
    psfs = physics.psfs_at(places).numpy()
    outward = np.exp(1j * np.angle((places - (np.array(physics.shape) - 1) / 2) @ (1, 1j)))
    # The brightness of radial lines changes at right angles to the radius.
    waves = outward[:, None, None, None] * np.array([1j, 1])[:, None, None] * frequencies[:, None]
    down, across = (
        np.exp(-2j * np.pi * part * np.arange(n))
        for part, n in zip((waves.real, waves.imag), psfs.shape[2:], strict=True)
    )
    return abs(np.sum(down[:, None] @ psfs[:, :, None] * across[:, None], -1))
