"""The final field of PSFs of one channel, and how well it fits the sources."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from pnp_sv.base.filters import spatial_axes
from pnp_sv.calibration.coverage import uncovered_map
from pnp_sv.calibration.lens_fit import FITTED_COEFFICIENTS
from pnp_sv.calibration.model_error import MAX_MODEL_ERROR, natural_variance
from pnp_sv.calibration.points.bead import deconvolve_bead
from pnp_sv.calibration.points.measurements import SourceStamps
from pnp_sv.calibration.points.photometry import PlanePhotometry, StackPhotometry
from pnp_sv.calibration.points.seidel import fit_seidel
from pnp_sv.calibration.points.selection import Selection
from pnp_sv.calibration.points.sources import Source
from pnp_sv.calibration.result import ChannelReport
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

#: A 2-D operator has at most this many nodes along each axis, which bounds its cost.
MAX_NODES = 17


@dataclass(frozen=True)
class ChannelFit:
    """What the pictures showed in one channel.

    Attributes:
        picture: The maximum over the pictures of their light above the background.
        sources: Every source that was found or given.
        stamps: The sources that were used. In a volume, their images are cut to the cores.
        centres: Where the centre of each used source's PSF lies in its picture.
        modelled: The model of each stamp. A free-form model is fitted without that stamp.
        psfs_at: From ``(n, axes)`` places to their centred, unit-sum PSFs.
        nodes: How many nodes the field needs along each axis.
        uncovered: A coarse mask of where the field is far from any used source.
        error: The rms error that the model's misfit would cause in an image between 0 and 1.
        summary: The channel's entry in the operator's report.
    """

    picture: np.ndarray
    sources: list[Source]
    stamps: SourceStamps
    centres: np.ndarray
    modelled: np.ndarray
    psfs_at: Callable[[np.ndarray], np.ndarray]
    nodes: Shape
    uncovered: np.ndarray
    error: float
    summary: ChannelReport

    @property
    def residuals(self) -> np.ndarray:
        """The norm of the model's error over that of each stamp, noise included."""
        return _relative_residuals(self.stamps, self.modelled)


@dataclass(frozen=True)
class _FieldModel:
    """The parts of a `ChannelFit` that depend on the kind of model.

    Attributes:
        description: The entries of the report that name the model and give its parameters.
        stamp_flux: The sum of a whole stamp. The stamps of a stack have a peak of about 1 instead.
    """

    psfs_at: Callable[[np.ndarray], np.ndarray]
    centres: np.ndarray
    modelled: np.ndarray
    nodes: Shape
    description: ChannelReport
    stamp_flux: float = 1.0


def fit_plane_channel(
    selections: list[Selection], box: Shape | None, lens: SeidelLens | None, bead_diameter: float
) -> ChannelFit:
    """Fit a free-form field to one channel of 2-D pictures, or a Seidel field given a ``lens``."""
    field, stamps, sources = PlanePhotometry(selections, box).measure()
    support = stamps.support()

    def free_form_psfs(places: np.ndarray) -> np.ndarray:
        psfs = deconvolve_bead(field(places), bead_diameter)
        centred = fourier_shift(psfs, -centroids(_clean(psfs * support)))
        return _clean(centred * support)

    # A field of low rank is simple, and needs fewer nodes. The formula is a heuristic.
    nodes = min(int(1 + np.sqrt(6 * (field.rank - 1))), MAX_NODES)
    model = _FieldModel(
        psfs_at=free_form_psfs,
        centres=stamps.places + centroids(_clean(field(stamps.places) * support)),
        modelled=field.held_out,
        nodes=(nodes, nodes),
        description={"model": "free-form", "rank": field.rank, "symmetric": field.symmetric},
    )
    if lens is not None:
        shape = selections[0].image.pixels.shape
        seidel, modelled = fit_seidel(stamps, lens, shape, bead_diameter)
        description: Any = {"model": "seidel", "centre": seidel.centre.tolist()}
        description |= {name: getattr(seidel.lens, name) for name in FITTED_COEFFICIENTS}
        model = replace(
            model,
            psfs_at=seidel,
            modelled=modelled,
            nodes=(MAX_NODES, MAX_NODES),
            description=description,
        )
    return _assess(model, selections, stamps, sources, np.ones(2))


def fit_stack_channel(
    selections: list[Selection], box: Shape, bead_diameter: float, pixel_steps: np.ndarray
) -> ChannelFit:
    """Fit a field to one channel of Z stacks.

    ``pixel_steps`` is the length of a pixel along a row, measured in steps along each axis.
    """
    field, stamps, sources = StackPhotometry(selections, box).measure()
    stamp_flux = float(field.mean.sum())
    # The sources that were not modelled still have their peak in place of their flux.
    for selection in selections:
        for source in selection.unmodelled:
            source.flux *= stamp_flux
    varies = [name for axis, name in enumerate(("depth", "field")) if axis in field.axes]
    model = _FieldModel(
        psfs_at=partial(field.psfs, bead_diameter=bead_diameter * pixel_steps),
        centres=stamps.places,
        modelled=field.held_out,
        nodes=field.node_counts(),
        description={"model": "free-form", "rank": field.rank, "varies": varies},
        stamp_flux=stamp_flux,
    )
    return _assess(model, selections, stamps, sources, pixel_steps)


def _assess(
    model: _FieldModel,
    selections: list[Selection],
    stamps: SourceStamps,
    modelled_sources: list[Source],
    pixel_steps: np.ndarray,
) -> ChannelFit:
    """Measure a model's errors and its coverage of the field, and write the channel's report."""
    sources = modelled_sources + [source for part in selections for source in part.unmodelled]
    picture = np.max([selection.image.light for selection in selections], 0)
    uncovered = uncovered_map(stamps.places[:, -2:], picture.shape[-2:])
    errors = stamps.images - model.modelled
    above_noise = energy(errors) - stamps.noise_variance * errors[0].size
    summary: ChannelReport = {
        "sources": dict(Counter(str(source.verdict) for source in sources)),
        **model.description,
        "residual": float(np.median(_relative_residuals(stamps, model.modelled))),
        "misfit": float(max(np.median(above_noise / energy(model.modelled)), 0) ** 0.5),
        # A lens predicts its PSFs everywhere, however few the sources are.
        "uncovered": 0.0 if model.description["model"] == "seidel" else float(uncovered.mean()),
    }
    error = _image_error(errors, stamps.noise_variance, pixel_steps) / model.stamp_flux
    return ChannelFit(
        picture=picture,
        sources=sources,
        stamps=stamps,
        centres=model.centres,
        modelled=model.modelled,
        psfs_at=model.psfs_at,
        nodes=model.nodes,
        uncovered=uncovered,
        error=min(error, MAX_MODEL_ERROR),
        summary=summary,
    )


def _relative_residuals(stamps: SourceStamps, modelled: np.ndarray) -> np.ndarray:
    return np.sqrt(energy(stamps.images - modelled) / energy(stamps.images))


def _clean(psfs: np.ndarray) -> np.ndarray:
    """Smooth the pixels of 2-D PSFs that are within 3 σ of zero, and make them all non-negative.

    The negative pixels show how large the noise is. The results have a sum of 1.
    """
    psfs = psfs / psfs.sum((1, 2), keepdims=True)
    negative = psfs.clip(max=0)
    noise_std = np.sqrt(energy(negative) / np.maximum((negative < 0).sum((1, 2)), 1))
    faint = abs(psfs) < 3 * noise_std[:, None, None]
    total, weight = gaussian_blur(psfs * faint, 1.5), gaussian_blur(faint.astype(float), 1.5)
    local_mean = total / (weight + 1e-30)
    return nearest_non_negative(np.where(faint, local_mean, psfs))


def _image_error(errors: np.ndarray, noise_variance: np.ndarray, pixel_steps: np.ndarray) -> float:
    """The rms error that the ``errors`` of a model's stamps would cause in a natural scene.

    It is measured on the less noisy half of the stamps, up to 100. Simulated noise shows how much
    of it is only the noise of those stamps.
    """
    chosen = np.argsort(noise_variance)[: max(len(errors) // 2, 1)][:100]
    noise = np.random.default_rng(0).standard_normal(errors[chosen].shape)
    noise *= per_stamp(noise_variance[chosen] ** 0.5, errors)

    def effect(kernels: np.ndarray) -> Tensor:
        zero_sum = kernels - kernels.mean(spatial_axes(kernels), keepdims=True)
        return natural_variance(zero_sum, pixel_steps)

    total = effect(errors[chosen])
    # Some noise stays in the model, so the result is at least half the total (heuristic).
    return float(max(total.mean() - effect(noise).mean(), total.median() / 4)) ** 0.5
