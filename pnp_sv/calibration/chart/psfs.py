"""From fitted fields to the PSFs of an operator, with their error and their MTF."""

import numpy as np
import torch
from scipy import fft

from pnp_sv.calibration.chart.field import ChartField
from pnp_sv.calibration.chart.posterior import FieldPosterior
from pnp_sv.calibration.smooth_field import SampledRegion
from pnp_sv.calibration.stamps import centroids, fourier_shift, resize_box
from pnp_sv.physics import ShiftVaryingBlur
from pnp_sv.physics.eigen_psfs import natural_image_gram
from pnp_sv.physics.nodes import grid_positions

# The constants of this module are heuristics.
# By default, the box leaves out at most this fraction of the light of nine PSFs in ten.
_MAX_LOST_LIGHT = 0.003
# This many points along an edge count as one independent measurement.
_POINTS_PER_MEASUREMENT = 8
# The penalty of ADMM equals a photograph's power at this frequency, in cycles a pixel.
_ADMM_FREQUENCY, _ADMM_ITERATIONS = 0.1, 40
# The posterior's error is averaged over so many samples, at a square grid of places with this side.
_ERROR_SAMPLES, _ERROR_GRID = 6, 6


def node_psfs(
    fields: list[ChartField], positions: np.ndarray, measured: np.ndarray, size: int | None
) -> np.ndarray:
    """Each channel's PSFs at ``positions``, as ``(n, C, size, size)`` about their common centroid.

    The fields are extrapolated only a little way beyond the ``measured`` places.
    """
    unit = max(fields[0].terms.shape) / 2
    region = SampledRegion(measured / unit, len(measured) // _POINTS_PER_MEASUREMENT)
    places = unit * region.clamp(positions / unit)
    channels = [field.scatter_psfs(places) for field in fields]
    common_centroids = np.mean([centroids(psfs) for psfs in channels], 0)
    channels = [fourier_shift(psfs, -common_centroids) for psfs in channels]
    size = size or max(map(_needed_size, channels))
    return np.stack([resize_box(psfs, (size, size)) for psfs in channels], 1)


def _needed_size(psfs: np.ndarray) -> int:
    radius = psfs.shape[1] // 2
    rings = abs(np.indices(psfs.shape[1:]) - radius).max(0)
    light_beyond = np.tensordot(psfs, rings[..., None] > np.arange(radius), 2)
    too_small = np.flatnonzero(np.quantile(abs(light_beyond), 0.9, 0) > _MAX_LOST_LIGHT)
    return 2 * (too_small.max(initial=0).item() + 2) + 1


def without_negative_lobes(psfs: np.ndarray) -> np.ndarray:
    """The non-negative PSFs that blur a photograph most nearly as the given ones do, by ADMM.

    The distance is weighted by a photograph's power spectrum, 1 / f². Clipping would change the
    low frequencies, which the chart has measured best.
    """
    side = psfs.shape[1]
    size = fft.next_fast_len(side + 8, real=True)
    target = np.pad(np.float32(psfs), [(0, 0), (0, size - side), (0, size - side)])
    in_box = np.indices((size, size)).max(0) < side
    squared_frequency = fft.fftfreq(size)[:, None] ** 2 + fft.rfftfreq(size) ** 2
    gain = np.float32(1 / (1 + squared_frequency / _ADMM_FREQUENCY**2))
    feasible, dual = target, np.zeros_like(target)
    for _ in range(_ADMM_ITERATIONS):
        step = fft.irfft2(gain * fft.rfft2(target - feasible + dual), (size, size))
        unconstrained = feasible + step
        feasible = unconstrained.clip(0) * in_box
        dual = unconstrained - feasible
    return feasible[:, :side, :side] / feasible.sum((1, 2), keepdims=True)


def psf_error(posterior: FieldPosterior, changes: np.ndarray) -> float:
    """The rms error in a photograph from the posterior's variance and from ``changes`` to PSFs."""
    rng = np.random.default_rng(0)
    shape = posterior.field.terms.shape
    places = grid_positions(*[(np.arange(_ERROR_GRID) + 0.5) * n / _ERROR_GRID for n in shape])
    mean = posterior.field.gather_psfs(places)
    deviations = [posterior.sample(rng).gather_psfs(places) - mean for _ in range(_ERROR_SAMPLES)]
    from_posterior = natural_image_gram(torch.from_numpy(np.concatenate(deviations))[None]).mean()
    from_changes = natural_image_gram(torch.from_numpy(changes)[None]).median()
    return float((from_posterior + from_changes).sqrt())


def mtf(physics: ShiftVaryingBlur, places: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """The ``(places, C, 2, frequencies)`` MTF for radial lines, and for tangential ones."""
    psfs = physics.psfs_at(places).numpy()
    # Directions and wave vectors are complex numbers, row + i · col.
    outward = np.exp(1j * np.angle((places - (np.array(physics.shape) - 1) / 2) @ (1, 1j)))
    # The brightness of radial lines changes at right angles to the radius.
    directions = outward[:, None] * np.array([1j, 1])
    waves = directions[..., None, None] * frequencies[:, None]
    down = np.exp(-2j * np.pi * waves.real * np.arange(psfs.shape[2]))
    across = np.exp(-2j * np.pi * waves.imag * np.arange(psfs.shape[3]))
    return abs(np.sum(down[:, None] @ psfs[:, :, None] * across[:, None], -1))
