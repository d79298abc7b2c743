"""An operator from pictures of beads, pinholes or stars."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import fft, ndimage
from scipy.spatial import KDTree

from pnp_sv.calibration.bead import frequencies, without_bead
from pnp_sv.calibration.photometry import anchor, measure
from pnp_sv.calibration.seidel_fit import FITTED, fit_seidel
from pnp_sv.calibration.sources import Plane, Source, Verdict, read_mosaic, read_plane
from pnp_sv.calibration.stacks import box_for, read_stack
from pnp_sv.calibration.stamps import (
    Stamps,
    centroids,
    each,
    enclosing,
    energy,
    nearest_positive,
    reboxed,
    shifted,
    smoothed,
)
from pnp_sv.calibration.volume_field import VolumeField, node_grid
from pnp_sv.channels import channels_last
from pnp_sv.filters import space
from pnp_sv.optics import SeidelLens
from pnp_sv.physics import PSFWarning, ShiftVaryingBlur
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.checks import by, voxel_sides
from pnp_sv.physics.nodes import corner_to_corner
from pnp_sv.physics.product_convolution import natural_gram

MAX_PSF_SIZE, _MOST_NODES = 129, 17
# More sources than this in a plane add time and no accuracy, so the faintest are not modelled.
_MOST_SOURCES = 1500
# The voxels in the boxes of all the beads of a channel, of which a few copies are held at a time.
_MOST_VOXELS = 10**8
# The shares of a 3-D PSF's light that the operator keeps in depth and in width. Width costs more.
_ENCLOSED = 0.995, 0.95


class CoverageWarning(UserWarning):
    """Part of the field has no sources, and its PSFs are extrapolated."""


@dataclass(frozen=True)
class ChannelFit:
    """What was found in one channel. ``modelled`` is the model's version of each stamp.

    The stamps of a volume are the beads' cores. ``nodes`` is how many its field needs on each axis.
    """

    picture: np.ndarray
    sources: list[Source]
    stamps: Stamps
    modelled: np.ndarray
    field: Callable[[np.ndarray], np.ndarray]
    uncovered: np.ndarray
    error: float
    summary: dict[str, Any]
    nodes: Shape


@dataclass(frozen=True)
class Calibration:
    physics: ShiftVaryingBlur
    channels: list[ChannelFit]


def calibrate(beads: Any, **settings: Any) -> ShiftVaryingBlur:
    """The operator of the system that took ``beads``: one image of point sources, or a list.

    Each image is ``(H, W)``, ``(C, H, W)`` or ``(H, W, C)``, or with ``volume=True`` a stack of
    ``(D, H, W)`` or ``(C, D, H, W)``. PSFs are centred, so distortion is not corrected. The
    operator's ``report`` tells what was found. The settings are those of `fit_beads`, which also
    returns what a picture of the calibration needs.
    """
    return fit_beads(beads, **settings).physics


def fit_beads(
    beads: Any,
    *,
    volume: bool = False,
    voxel_size: Sequence[float] | None = None,
    psf_size: int | None = None,
    psf_depth: int | None = None,
    bead_diameter: float = 0.0,
    lens: SeidelLens | None = None,
    saturation: float | None = None,
    mosaic: str | None = None,
    progress: Callable[[float], object] = lambda fraction: None,
) -> Calibration:
    """Fit the PSF field of each channel.

    Args:
        volume: The images are Z stacks, and the result is a 3-D operator.
        voxel_size: The stacks' (z, y, x) spacing in µm, which the operator keeps.
        psf_size: The odd side of the PSFs' box. By default it follows the widest sources.
        psf_depth: The odd number of its planes, for a volume. By default all that show light.
        bead_diameter: In pixels along a row. The bead's own shape is taken out of the PSFs. For a
            volume this needs ``voxel_size``.
        lens: Gives the wavelength, f-number and pixel size. With it, Seidel coefficients and the
            optical centre are fitted, which needs only a few sources. Without, a free-form field.
        saturation: Pixels at or above this are saturated. By default it is detected.
        mosaic: The pattern, as `Mosaic` takes it, if the images are raw frames of a colour camera.
            The result is then the blur of R, G and B.
    """
    if not volume and (voxel_size is not None or psf_depth is not None):
        raise ValueError(
            "got voxel_size or psf_depth, which are for Z stacks; give volume=True too"
        )
    if volume and (lens is not None or mosaic is not None):
        raise ValueError("a lens or a mosaic is fitted to planes only; give the plane in focus")
    images, voxel = _images(beads, volume), voxel_sides(voxel_size, "voxel_size", 3)
    for name, size in {"psf_size": psf_size, "psf_depth": psf_depth}.items():
        if size is not None and not (3 <= size <= MAX_PSF_SIZE and size % 2 == 1):
            raise ValueError(f"got {name}={size}; give an odd size from 3 to {MAX_PSF_SIZE}")
    if not 0 <= bead_diameter <= MAX_PSF_SIZE / 4:
        raise ValueError(f"got bead_diameter={bead_diameter}; give 0 to 32 pixels")
    if volume and bead_diameter and voxel is None:
        raise ValueError("got a bead_diameter, but not the bead's depth; give voxel_size too")
    if mosaic is not None and images.shape[1] > 1:
        raise ValueError(f"got {images.shape[1]} channels; give mosaics as (H, W) or (N, 1, H, W)")
    reader = read_stack if volume else read_plane
    read = [
        [reader(plane, index, saturation) for plane in image]
        if mosaic is None
        else read_mosaic(image[0], index, saturation, mosaic)
        for index, image in enumerate(images)
    ]
    count, shape = len(read[0]), images.shape[2:]
    names = [f" in channel {c}" if count > 1 else "" for c in range(count)]
    found = [_pooled([image[c] for image in read], name) for c, name in enumerate(names)]
    if volume:
        box = _volume_box(found, psf_depth, psf_size)
    else:
        box = (int(psf_size or max(_box(sources, shape) for _, sources in found)),) * 2
    # The length of a pixel along a row, as a number of steps along each axis.
    steps = voxel[-1] / np.array(voxel) if voxel else np.ones(len(shape))

    # A mosaic's densest colour goes first, and tells the others where the sources are.
    order = np.argsort([-planes[0].sites.sum() for planes, _ in found], kind="stable").tolist()
    fits: dict[int, ChannelFit] = {}
    for c in order:
        progress((len(fits) + 0.2) / count)
        planes, sources = found[c]
        if mosaic is not None and fits:
            anchor(sources, fits[order[0]].sources)
        fits[c] = _fit_channel(planes, sources, box, lens, bead_diameter, steps)
    channels = [fits[c] for c in range(count)]
    if share := max(channel.summary["uncovered"] for channel in channels):
        message = f"{share:.0%} of the field is far from any source; its PSFs are extrapolated"
        warnings.warn(message, CoverageWarning, stacklevel=2)

    nodes = np.max([channel.nodes for channel in channels], 0)
    nodes[-2:] = np.minimum(nodes[-2:], np.array(shape[-2:]) // 24 + 2)
    places = np.concatenate([channel.stamps.places for channel in channels])
    positions = node_grid(tuple(nodes.tolist()), shape, places)
    fields = [channel.field(positions) for channel in channels]
    if volume:
        needed = np.max([enclosing(psfs.mean(0), *_ENCLOSED) for psfs in fields], 0).tolist()
        box = int(psf_depth or needed[0]), *[int(psf_size or needed[1])] * 2
        for channel in channels:
            channel.summary.update(psf_depth=box[0], psf_size=box[1])
    psfs = np.stack([reboxed(own, box) for own in fields], 1)
    error = max(channel.error for channel in channels)
    report = {"channels": [channel.summary for channel in channels]}
    with warnings.catch_warnings(action="ignore", category=PSFWarning):
        physics = ShiftVaryingBlur(
            psfs, shape, positions=positions, voxel_size=voxel, error=error, report=report
        )
    return Calibration(physics, channels)


def _images(beads: Any, volume: bool) -> np.ndarray:
    """As ``(N, C, *space)``."""
    axes, names = (3, "D, H, W") if volume else (2, "H, W")
    several = isinstance(beads, list | tuple) and len(beads) and np.ndim(beads[0]) >= axes
    ragged = isinstance(beads, list | tuple) and len({np.shape(part) for part in beads}) > 1
    given = beads if several or ragged or np.ndim(beads) == axes + 2 else [beads]
    arrays = [np.asarray(a.detach().cpu() if isinstance(a, torch.Tensor) else a) for a in given]
    shapes = sorted({a.shape for a in arrays})
    if len(shapes) != 1 or len(shapes[0]) - axes not in (0, 1) or arrays[0].dtype.kind not in "iuf":
        raise ValueError(
            f"got images of shapes {shapes}; give real ({names}) or (C, {names}) images of one size"
        )
    stack = np.array(arrays, np.float32 if volume else float)
    stack = np.moveaxis(stack, 3, 1) if not volume and channels_last(shapes[0]) else stack
    if min(stack.shape[-2:]) < 16 or (volume and stack.shape[-3] < 5):
        least = "a stack needs 5 planes, and " * volume
        raise ValueError(
            f"got images of shape {shapes[0]}; {least}each side must be at least 16 pixels"
        )
    return stack.reshape(len(stack), -1, *stack.shape[-axes:])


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


def _volume_box(
    found: list[tuple[list[Plane], list[Source]]], depth: int | None, side: int | None
) -> Shape:
    """The box that the beads of every channel need, made narrower if there are very many."""
    boxes = [box_for(sources, stacks[0].pixels.shape) for stacks, sources in found]
    needed = np.max(boxes, 0).clip(3, MAX_PSF_SIZE)
    count = max(sum(s.verdict != Verdict.HOT for s in sources) for _, sources in found)
    depth = int(depth or needed[0])
    room = (math.isqrt(_MOST_VOXELS // (count * depth)) - 1) | 1
    if (side or 3) > room:
        raise ValueError(
            f"got {count} beads in boxes of {by((depth, side or 3, side or 3))}, which is over "
            f"{_MOST_VOXELS:,} voxels; give a smaller psf_size or psf_depth, or fewer beads"
        )
    return depth, *[int(side or min(needed[1], room))] * 2


def _fit_channel(
    planes: list[Plane],
    sources: list[Source],
    box: Shape,
    lens: SeidelLens | None,
    diameter: float,
    steps: np.ndarray,
) -> ChannelFit:
    shape = planes[0].pixels.shape
    smooth, stamps, sources = measure(planes, sources, box)
    verdicts = dict(Counter(str(source.verdict) for source in sources))
    summary: dict[str, Any] = {"sources": verdicts, "psf_size": box[-1]}
    modelled, flux = smooth.held_out, 1.0

    def free_form(places: np.ndarray) -> np.ndarray:
        psfs, support = without_bead(smooth(places), diameter), stamps.support()
        return _positive(shifted(psfs, -centroids(_positive(psfs * support))) * support)

    field: Callable[[np.ndarray], np.ndarray] = free_form
    if isinstance(smooth, VolumeField):
        field, nodes = partial(smooth.psfs, diameter=diameter * steps), smooth.counts()
        flux = float(smooth.mean.sum())
        varies = {"depth": 0 in smooth.axes, "field": 1 in smooth.axes}
        summary |= {"model": "free-form", "rank": smooth.rank}
        summary["varies"] = [name for name, found in varies.items() if found]
    elif lens is None:
        # A field of low rank is simple, and needs fewer nodes.
        nodes = (min(int(1 + np.sqrt(6 * (smooth.rank - 1))), _MOST_NODES),) * 2
        summary |= {"model": "free-form", "rank": smooth.rank, "symmetric": smooth.symmetric}
    else:
        (field, modelled), nodes = fit_seidel(stamps, lens, shape, diameter), (_MOST_NODES,) * 2
        summary |= {"model": "seidel", "centre": field.centre.tolist()}
        summary |= {name: getattr(field.lens, name) for name in FITTED}

    left = stamps.images - modelled
    uncovered = _uncovered(stamps.places[:, -2:], shape[-2:])
    summary["residual"] = float(np.median(np.sqrt(energy(left) / energy(stamps.images))))
    summary["uncovered"] = 0.0 if lens else float(uncovered.mean())
    picture = np.max([plane.light for plane in planes], 0)
    error = min(_error(left, stamps, steps) / flux, 0.5)
    return ChannelFit(picture, sources, stamps, modelled, field, uncovered, error, summary, nodes)


def _positive(psfs: np.ndarray) -> np.ndarray:
    """The nearest PSFs that are not negative and sum to one. Clipping alone leaves a pedestal.

    Pixels within the noise, which the negative ones show, are smoothed first.
    """
    psfs = psfs / psfs.sum((1, 2), keepdims=True)
    negative = psfs.clip(max=0)
    noise = np.sqrt(np.square(negative).sum((1, 2)) / np.maximum((negative < 0).sum((1, 2)), 1))
    faint = abs(psfs) < 3 * noise[:, None, None]
    total, count = smoothed(psfs * faint, 1.5), smoothed(faint * 1.0, 1.5)
    return nearest_positive(np.where(faint, total / (count + 1e-30), psfs))


def _error(left: np.ndarray, stamps: Stamps, steps: np.ndarray) -> float:
    """The rms error that the misfit would cause in a photograph, less the stamps' own noise."""
    best = np.argsort(stamps.variance)[: max(len(left) // 2, 1)][:100]
    deviation = each(stamps.variance[best] ** 0.5, left)
    grain = deviation * np.random.default_rng(0).standard_normal(left[best].shape)
    misfit, noise = (
        _natural_variance(a - a.mean(space(a), keepdims=True), steps) for a in (left[best], grain)
    )
    # Noise that the fit cannot have averaged away stays in the model.
    return float(max(misfit.mean() - noise.mean(), misfit.median() / 4)) ** 0.5


def _natural_variance(kernels: np.ndarray, steps: np.ndarray) -> torch.Tensor:
    """The variance of a natural scene under each kernel.

    A volume is taken to have the power c/f³, which gives its planes that of a photograph.
    """
    if kernels.ndim == 3:
        return natural_gram(torch.from_numpy(kernels)[:, None])[0].diagonal()
    radius = frequencies(kernels.shape[1:], steps)
    power = 0.005 / (4 * np.pi * np.log(2)) * steps.prod() / np.where(radius, radius, np.inf) ** 3
    return torch.tensor([np.mean(abs(fft.fftn(kernel)) ** 2 * power) for kernel in kernels])


def _uncovered(places: np.ndarray, shape: Shape) -> np.ndarray:
    """A coarse map of where no source is within a quarter of the frame's side."""
    points = corner_to_corner((48, 48), shape)
    distance = KDTree(places).query(points)[0].reshape(48, 48)
    limit = np.sqrt(shape[0] * shape[1]) / 4
    # The whole of each hole, not only its middle.
    return ndimage.binary_dilation(distance > limit, iterations=8, mask=distance > limit / 2)
