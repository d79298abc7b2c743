"""An operator from pictures of beads, pinholes or stars."""

import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial import KDTree

from pnp_sv.calibration.bead import without_bead
from pnp_sv.calibration.photometry import Stamps, anchor, centroids, measure, shifted, smoothed
from pnp_sv.calibration.seidel_fit import FITTED, fit_seidel
from pnp_sv.calibration.sources import Plane, Source, Verdict, read_mosaic, read_plane
from pnp_sv.channels import channels_last
from pnp_sv.optics import SeidelLens
from pnp_sv.physics import PSFWarning, ShiftVaryingBlur
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.nodes import corner_to_corner
from pnp_sv.physics.product_convolution import natural_gram

MAX_PSF_SIZE = 129
# More sources than this in a plane add time and no accuracy, so the faintest are not modelled.
_MOST_SOURCES = 1500


class CoverageWarning(UserWarning):
    """Part of the field has no sources, and its PSFs are extrapolated."""


@dataclass(frozen=True)
class ChannelFit:
    """What was found in one channel. ``modelled`` is the model's version of each stamp."""

    picture: np.ndarray
    sources: list[Source]
    stamps: Stamps
    modelled: np.ndarray
    field: Callable[[np.ndarray], np.ndarray]
    uncovered: np.ndarray
    error: float
    summary: dict[str, Any]


@dataclass(frozen=True)
class Calibration:
    physics: ShiftVaryingBlur
    channels: list[ChannelFit]


def calibrate(beads: Any, **settings: Any) -> ShiftVaryingBlur:
    """The operator of the system that took ``beads``: one image of point sources, or a list.

    Each image is ``(H, W)``, ``(C, H, W)`` or ``(H, W, C)``. PSFs are centred on their centroids,
    so distortion is not corrected. The operator's ``report`` tells what was found. The settings
    are those of `fit_beads`, which also returns what a picture of the calibration needs.
    """
    return fit_beads(beads, **settings).physics


def fit_beads(
    beads: Any,
    *,
    psf_size: int | None = None,
    bead_diameter: float = 0.0,
    lens: SeidelLens | None = None,
    saturation: float | None = None,
    mosaic: str | None = None,
    progress: Callable[[float], object] = lambda fraction: None,
) -> Calibration:
    """Fit the PSF field of each channel.

    Args:
        psf_size: The odd side of the PSFs' box. By default it follows the widest sources.
        bead_diameter: In pixels. The bead's own shape is taken out of the PSFs.
        lens: Gives the wavelength, f-number and pixel size. With it, Seidel coefficients and the
            optical centre are fitted, which needs only a few sources. Without, a free-form field.
        saturation: Pixels at or above this are saturated. By default it is detected.
        mosaic: The pattern, as `Mosaic` takes it, if the images are raw frames of a colour camera.
            The result is then the blur of R, G and B.
    """
    images = _images(beads)
    if psf_size is not None and not (3 <= psf_size <= MAX_PSF_SIZE and psf_size % 2 == 1):
        raise ValueError(f"got psf_size={psf_size}; give an odd size from 3 to {MAX_PSF_SIZE}")
    if not 0 <= bead_diameter <= MAX_PSF_SIZE / 4:
        raise ValueError(f"got bead_diameter={bead_diameter}; give 0 to 32 pixels")
    if mosaic is not None and images.shape[1] > 1:
        raise ValueError(f"got {images.shape[1]} channels; give mosaics as (H, W) or (N, 1, H, W)")
    read = [
        [read_plane(plane, index, saturation) for plane in image]
        if mosaic is None
        else read_mosaic(image[0], index, saturation, mosaic)
        for index, image in enumerate(images)
    ]
    count, shape = len(read[0]), (images.shape[2], images.shape[3])
    names = [f" in channel {c}" if count > 1 else "" for c in range(count)]
    found = [_pooled([image[c] for image in read], name) for c, name in enumerate(names)]
    size = psf_size or max(_box(sources, shape) for _, sources in found)

    # A mosaic's densest colour goes first, and tells the others where the sources are.
    order = np.argsort([-planes[0].sites.sum() for planes, _ in found], kind="stable").tolist()
    fits: dict[int, ChannelFit] = {}
    for c in order:
        progress((len(fits) + 0.2) / count)
        planes, sources = found[c]
        if mosaic is not None and fits:
            anchor(sources, fits[order[0]].sources)
        fits[c] = _fit_channel(planes, sources, size, lens, bead_diameter)
    channels = [fits[c] for c in range(count)]
    if share := max(channel.summary["uncovered"] for channel in channels):
        message = f"{share:.0%} of the field is far from any source; its PSFs are extrapolated"
        warnings.warn(message, CoverageWarning, stacklevel=2)

    nodes = 17
    if lens is None:  # A free-form field of low rank is simple, and needs fewer nodes.
        rank = max(channel.summary["rank"] for channel in channels)
        nodes = min(int(1 + np.sqrt(6 * (rank - 1))), nodes)
    grid = min(nodes, shape[0] // 24 + 2), min(nodes, shape[1] // 24 + 2)
    positions = corner_to_corner(grid, shape)
    psfs = np.stack([channel.field(positions) for channel in channels], 1)
    error = max(channel.error for channel in channels)
    report = {"channels": [channel.summary for channel in channels]}
    with warnings.catch_warnings(action="ignore", category=PSFWarning):
        physics = ShiftVaryingBlur(psfs, shape, positions=positions, error=error, report=report)
    return Calibration(physics, channels)


def _images(beads: Any) -> np.ndarray:
    """As ``(N, C, H, W)``."""
    several = isinstance(beads, list | tuple) and len(beads) and np.ndim(beads[0]) >= 2
    given = beads if several or np.ndim(beads) == 4 else [beads]
    arrays = [np.asarray(a.detach().cpu() if isinstance(a, torch.Tensor) else a) for a in given]
    shapes = sorted({a.shape for a in arrays})
    if len(shapes) != 1 or len(shapes[0]) not in (2, 3) or arrays[0].dtype.kind not in "iuf":
        raise ValueError(
            f"got images of shapes {shapes}; give real (H, W) or (C, H, W) images of one size"
        )
    stack = np.array(arrays, float)
    stack = np.moveaxis(stack, 3, 1) if channels_last(shapes[0]) else stack
    stack = stack.reshape(len(stack), -1, *stack.shape[-2:])
    if min(stack.shape[2:]) < 16:
        raise ValueError(f"got images of shape {shapes[0]}; each side must be at least 16 pixels")
    return stack


def _pooled(read: list[tuple[Plane, list[Source]]], where: str) -> tuple[list[Plane], list[Source]]:
    planes, sources = [], []
    for plane, own in read:
        hot = [source for source in own if source.verdict == Verdict.HOT]
        own = sorted((s for s in own if s.verdict != Verdict.HOT), key=lambda source: -source.flux)
        planes.append(plane)
        sources += own[:_MOST_SOURCES] + hot
    if not any(source.verdict == Verdict.USED for source in sources):
        verdicts = Counter(source.verdict for source in sources)
        counts = ", ".join(f"{n} {verdict}" for verdict, n in verdicts.items())
        raise ValueError(
            f"found no usable source{where}, only {counts or 'noise'}; give an image of separate, "
            f"unsaturated points that stand well above its noise of {planes[0].deviation:.3g}"
        )
    return planes, sources


def _box(sources: list[Source], shape: Shape) -> int:
    """Room for the widest sources and their faint wings."""
    usual, wide = np.quantile([s.reach for s in sources if s.verdict == Verdict.USED], [0.5, 0.9])
    reach = min(wide, 2.5 * usual)  # Any wider are clumps or clouds.
    return int(min(2 * np.ceil(1.6 * reach) + 1, MAX_PSF_SIZE, (min(shape) - 2) | 1))


def _fit_channel(
    planes: list[Plane], sources: list[Source], size: int, lens: SeidelLens | None, diameter: float
) -> ChannelFit:
    shape = planes[0].pixels.shape
    smooth, stamps, sources = measure(planes, sources, size)
    verdicts = dict(Counter(str(source.verdict) for source in sources))
    summary: dict[str, Any] = {"sources": verdicts, "psf_size": size}

    def free_form(places: np.ndarray) -> np.ndarray:
        psfs, support = without_bead(smooth(places), diameter), stamps.support()
        return _positive(shifted(psfs, -centroids(_positive(psfs * support))) * support)

    field: Callable[[np.ndarray], np.ndarray] = free_form
    if lens is None:
        modelled = smooth.held_out
        summary |= {"model": "free-form", "rank": smooth.rank, "symmetric": smooth.symmetric}
    else:
        field, modelled = fit_seidel(stamps, lens, shape, diameter)
        summary |= {"model": "seidel", "centre": field.centre.tolist()}
        summary |= {name: getattr(field.lens, name) for name in FITTED}

    left = stamps.images - modelled
    uncovered = _uncovered(stamps.places, shape)
    residual = np.sqrt(np.square(left).sum((1, 2)) / np.square(stamps.images).sum((1, 2)))
    summary["residual"] = float(np.median(residual))
    summary["uncovered"] = 0.0 if lens else float(uncovered.mean())
    picture, error = np.max([plane.light for plane in planes], 0), _error(left, stamps)
    return ChannelFit(picture, sources, stamps, modelled, field, uncovered, error, summary)


def _positive(psfs: np.ndarray) -> np.ndarray:
    """The nearest PSFs that are not negative and sum to one. Clipping alone leaves a pedestal.

    Pixels within the noise, which the negative ones show, are smoothed first.
    """
    psfs = psfs / psfs.sum((1, 2), keepdims=True)
    negative = psfs.clip(max=0)
    noise = np.sqrt(np.square(negative).sum((1, 2)) / np.maximum((negative < 0).sum((1, 2)), 1))
    faint = abs(psfs) < 3 * noise[:, None, None]
    total, count = smoothed(psfs * faint, 1.5), smoothed(faint * 1.0, 1.5)
    psfs = np.where(faint, total / (count + 1e-30), psfs)
    ranked = -np.sort(-psfs.reshape(len(psfs), -1))
    levels = ((ranked.cumsum(1) - 1) / np.arange(1, ranked.shape[1] + 1)).max(1).clip(0)
    return (psfs - levels[:, None, None]).clip(0)


def _error(left: np.ndarray, stamps: Stamps) -> float:
    """The rms error that the misfit would cause in a photograph, less the stamps' own noise."""
    best = np.argsort(stamps.variance)[: max(len(left) // 2, 1)][:100]
    deviation = stamps.variance[best, None, None] ** 0.5
    grain = deviation * np.random.default_rng(0).standard_normal(left[best].shape)
    misfit, noise = (
        natural_gram(torch.from_numpy(a - a.mean((1, 2), keepdims=True))[:, None])[0].diagonal()
        for a in (left[best], grain)
    )
    # Noise that the fit cannot have averaged away stays in the model.
    return min(float(max(misfit.mean() - noise.mean(), misfit.median() / 4)) ** 0.5, 0.5)


def _uncovered(places: np.ndarray, shape: Shape) -> np.ndarray:
    """A coarse map of where no source is within a quarter of the frame's side."""
    points = corner_to_corner((48, 48), shape)
    distance = KDTree(places).query(points)[0].reshape(48, 48)
    limit = np.sqrt(shape[0] * shape[1]) / 4
    # The whole of each hole, not only its middle.
    return ndimage.binary_dilation(distance > limit, iterations=8, mask=distance > limit / 2)
