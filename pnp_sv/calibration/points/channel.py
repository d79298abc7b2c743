"""The PSF field of one channel, and how well it fits."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import fft

from pnp_sv.base.filters import spatial_axes
from pnp_sv.calibration.coverage import uncovered
from pnp_sv.calibration.lens_fit import FITTED
from pnp_sv.calibration.points.bead import frequencies, without_bead
from pnp_sv.calibration.points.measurements import Stamps
from pnp_sv.calibration.points.photometry import measure
from pnp_sv.calibration.points.seidel import fit_seidel
from pnp_sv.calibration.points.selection import Selection
from pnp_sv.calibration.points.sources import Source
from pnp_sv.calibration.points.volume_field import VolumeField
from pnp_sv.calibration.stamps import (
    centroids,
    energy,
    fourier_shift,
    gaussian_blur,
    nearest_non_negative,
    per_stamp,
)
from pnp_sv.optics import SeidelLens
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.product_convolution import natural_gram

MOST_NODES = 17


@dataclass(frozen=True)
class ChannelFit:
    """What was found in one channel. ``modelled`` is the model's version of each stamp.

    The stamps of a volume are the beads' cores. ``nodes`` is how many its field needs on each axis.
    """

    picture: np.ndarray
    sources: list[Source]
    stamps: Stamps
    #: Where the centre of each stamp's PSF lies in its picture.
    centres: np.ndarray
    modelled: np.ndarray
    field: Callable[[np.ndarray], np.ndarray]
    uncovered: np.ndarray
    error: float
    summary: dict[str, Any]
    nodes: Shape

    @property
    def residuals(self) -> np.ndarray:
        """The model's error as a share of each stamp, noise included."""
        return np.sqrt(energy(self.stamps.images - self.modelled) / energy(self.stamps.images))


def fit_channel(
    selection: Selection,
    box: Shape | None,
    lens: SeidelLens | None,
    diameter: float,
    steps: np.ndarray,
) -> ChannelFit:
    planes, sources, aside = selection
    shape = planes[0].pixels.shape
    smooth, stamps, sources = measure(planes, sources, box)
    sources = sources + aside
    verdicts = dict(Counter(str(source.verdict) for source in sources))
    summary: dict[str, Any] = {"sources": verdicts}
    modelled, flux = smooth.held_out, 1.0

    def free_form(places: np.ndarray) -> np.ndarray:
        psfs = without_bead(smooth(places), diameter)
        return _positive(fourier_shift(psfs, -centroids(_positive(psfs * support))) * support)

    centres = stamps.places
    if len(shape) == 2:
        support = stamps.support()
        centres = centres + centroids(_positive(smooth(centres) * support))

    field: Callable[[np.ndarray], np.ndarray] = free_form
    if isinstance(smooth, VolumeField):
        field, nodes = partial(smooth.psfs, diameter=diameter * steps), smooth.counts()
        flux = float(smooth.mean.sum())
        for source in aside:  # Theirs is still in units of a peak.
            source.flux *= flux
        varies = {"depth": 0 in smooth.axes, "field": 1 in smooth.axes}
        summary |= {"model": "free-form", "rank": smooth.rank}
        summary["varies"] = [name for name, found in varies.items() if found]
    elif lens is None:
        # A field of low rank is simple, and needs fewer nodes.
        nodes = (min(int(1 + np.sqrt(6 * (smooth.rank - 1))), MOST_NODES),) * 2
        summary |= {"model": "free-form", "rank": smooth.rank, "symmetric": smooth.symmetric}
    else:
        (field, modelled), nodes = fit_seidel(stamps, lens, shape, diameter), (MOST_NODES,) * 2
        summary |= {"model": "seidel", "centre": field.centre.tolist()}
        summary |= {name: getattr(field.lens, name) for name in FITTED}

    left = stamps.images - modelled
    far = uncovered(stamps.places[:, -2:], shape[-2:])
    summary["residual"] = float(np.median(np.sqrt(energy(left) / energy(stamps.images))))
    excess = energy(left) - stamps.variance * left[0].size
    summary["misfit"] = float(max(np.median(excess / energy(modelled)), 0) ** 0.5)
    summary["uncovered"] = 0.0 if lens else float(far.mean())
    picture = np.max([plane.light for plane in planes], 0)
    error = min(_error(left, stamps, steps) / flux, 0.5)
    return ChannelFit(
        picture, sources, stamps, centres, modelled, field, far, error, summary, nodes
    )


def _positive(psfs: np.ndarray) -> np.ndarray:
    """The nearest PSFs that are not negative and sum to one. Clipping alone leaves a pedestal.

    Pixels within the noise, which the negative ones show, are smoothed first.
    """
    psfs = psfs / psfs.sum((1, 2), keepdims=True)
    negative = psfs.clip(max=0)
    noise = np.sqrt(np.square(negative).sum((1, 2)) / np.maximum((negative < 0).sum((1, 2)), 1))
    faint = abs(psfs) < 3 * noise[:, None, None]
    total, count = gaussian_blur(psfs * faint, 1.5), gaussian_blur(faint * 1.0, 1.5)
    return nearest_non_negative(np.where(faint, total / (count + 1e-30), psfs))


def _error(left: np.ndarray, stamps: Stamps, steps: np.ndarray) -> float:
    """The rms error that the misfit would cause in a photograph, less the stamps' own noise."""
    best = np.argsort(stamps.variance)[: max(len(left) // 2, 1)][:100]
    deviation = per_stamp(stamps.variance[best] ** 0.5, left)
    grain = deviation * np.random.default_rng(0).standard_normal(left[best].shape)
    misfit, noise = (
        natural_variance(a - a.mean(spatial_axes(a), keepdims=True), steps)
        for a in (left[best], grain)
    )
    # Noise that the fit cannot have averaged away stays in the model.
    return float(max(misfit.mean() - noise.mean(), misfit.median() / 4)) ** 0.5


def natural_variance(kernels: np.ndarray, steps: np.ndarray) -> torch.Tensor:
    """The variance of a natural scene under each kernel.

    A volume is taken to have the power c/f³, which gives its planes that of a photograph.
    """
    if kernels.ndim == 3:
        return natural_gram(torch.from_numpy(kernels)[:, None])[0].diagonal()
    radius = frequencies(kernels.shape[1:], steps)
    power = 0.005 / (4 * np.pi * np.log(2)) * steps.prod() / np.where(radius, radius, np.inf) ** 3
    return torch.tensor([np.mean(abs(fft.fftn(kernel)) ** 2 * power) for kernel in kernels])
