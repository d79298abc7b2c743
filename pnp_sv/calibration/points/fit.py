"""An operator from pictures of beads, pinholes or stars."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pnp_sv.calibration.coverage import CoverageWarning
from pnp_sv.calibration.inputs import MAX_PSF_SIZE, as_masks, as_pictures, as_places, check_side
from pnp_sv.calibration.points.channel import MOST_NODES, ChannelFit, fit_channel
from pnp_sv.calibration.points.colour import Shifts, anchor, moved
from pnp_sv.calibration.points.selection import Selection, select
from pnp_sv.calibration.points.sources import Verdict, read_mosaic, read_plane
from pnp_sv.calibration.points.stacks import box_for, read_stack
from pnp_sv.calibration.points.volume_field import MOST_SIDES, node_grid
from pnp_sv.calibration.stamps import enclosing_box, resize_box
from pnp_sv.optics import SeidelLens
from pnp_sv.physics import PSFWarning, ShiftVaryingBlur
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.checks import format_shape, voxel_sides

# The voxels in the boxes of all the beads of a channel, of which a few copies are held at a time.
_MOST_VOXELS = 10**8
# The shares of a 3-D PSF's light that the operator keeps in depth and in width. Width costs more.
_ENCLOSED = 0.995, 0.95


@dataclass(frozen=True)
class Calibration:
    physics: ShiftVaryingBlur
    channels: list[ChannelFit]

    def table(self) -> dict[str, list]:
        """Every source that was found or given, as columns of plain values.

        ``verdict`` is "used", or the reason why not. ``flux`` is in the picture's units.
        ``residual`` is the model's error as a share of a used source, and NaN for the others.
        """
        rows = []
        for index, channel in enumerate(self.channels):
            residuals = iter(channel.residuals.tolist())
            for source in channel.sources:
                residual = next(residuals) if source.verdict == Verdict.USED else math.nan
                measures = float(source.flux), str(source.verdict), residual
                rows.append((source.plane, index, *source.place.tolist(), *measures))
        axes = ("plane", "row", "col")[-len(self.physics.shape) :]
        names = "picture", "channel", *axes, "flux", "verdict", "residual"
        rows.sort(key=lambda row: row[:2])
        return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))


def fit_beads(
    beads: Any,
    *,
    sources: Any = None,
    exclude: Any = None,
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
        sources: The only sources to use: ``(n, 2)`` positions as (row, col), or ``(n, 3)`` in a
            stack, good to 2 pixels. A list of such arrays gives each picture its own.
        exclude: A boolean mask that is True at the pixels to leave out, or a list with one for
            each picture. For a stack, ``(H, W)`` serves every plane.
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
    images, voxel = as_pictures(beads, volume), voxel_sides(voxel_size, "voxel_size", 3)
    check_side("psf_size", psf_size)
    check_side("psf_depth", psf_depth)
    if not 0 <= bead_diameter <= MAX_PSF_SIZE / 4:
        raise ValueError(f"got bead_diameter={bead_diameter}; give 0 to 32 pixels")
    if volume and bead_diameter and voxel is None:
        raise ValueError("got a bead_diameter, but not the bead's depth; give voxel_size too")
    if mosaic is not None and images.shape[1] > 1:
        raise ValueError(f"got {images.shape[1]} channels; give mosaics as (H, W) or (N, 1, H, W)")
    shape = images.shape[2:]
    masks = as_masks(exclude, len(images), shape)
    given = None if sources is None else as_places(sources, len(images), shape)
    reader = read_stack if volume else read_plane
    read = [
        [reader(np.where(mask, np.nan, plane), index, saturation) for plane in image]
        if mosaic is None
        else read_mosaic(np.where(mask, np.nan, image[0]), index, saturation, mosaic)
        for index, (image, mask) in enumerate(zip(images, masks, strict=True))
    ]
    count = len(read[0])
    found = [
        select(
            [image[c] for image in read],
            images[:, 0 if mosaic else c],
            masks,
            given,
            f" in channel {c}" * (count > 1),
        )
        for c in range(count)
    ]
    box: Shape | None = (int(psf_size),) * 2 if psf_size else None
    if volume:
        box = _volume_box(found, psf_depth, psf_size)
    # The length of a pixel along a row, as a number of steps along each axis.
    steps = voxel[-1] / np.array(voxel) if voxel else np.ones(len(shape))

    # A mosaic's densest colour goes first, and tells the others where the sources are.
    order = np.argsort([-own.planes[0].sites.sum() for own in found], kind="stable").tolist()
    fits: dict[int, ChannelFit] = {}
    for c in order:
        progress((len(fits) + 0.2) / count)
        if mosaic is not None and fits:
            anchor(found[c].sources, fits[order[0]])
        fits[c] = fit_channel(found[c], box, lens, bead_diameter, steps)
    channels = [fits[c] for c in range(count)]
    if share := max(channel.summary["uncovered"] for channel in channels):
        message = f"{share:.0%} of the field is far from any source; its PSFs are extrapolated"
        warnings.warn(message, CoverageWarning, stacklevel=2)
    return Calibration(_operator(channels, voxel, psf_depth, psf_size), channels)


def _operator(
    channels: list[ChannelFit], voxel: tuple[float, ...] | None, depth: int | None, side: int | None
) -> ShiftVaryingBlur:
    """The channels' fields on one grid of nodes, each moved by its shift from the others."""
    shape, shifts = channels[0].picture.shape, Shifts(channels)
    nodes = np.max([channel.nodes for channel in channels], 0)
    nodes[-2:] = np.minimum(nodes[-2:], np.array(shape[-2:]) // 24 + 2)
    nodes[-2:] = (
        shifts.nodes().clip(max=MOST_NODES if len(shape) == 2 else MOST_SIDES).clip(nodes[-2:])
    )
    places = np.concatenate([channel.stamps.places for channel in channels])
    positions = node_grid(tuple(nodes.tolist()), shape, places)
    fields, offsets = [channel.field(positions) for channel in channels], shifts(positions)

    needed = np.max([psfs.shape[1:] for psfs in fields], 0)
    if len(shape) == 3:
        needed = np.max([enclosing_box(psfs.mean(0), *_ENCLOSED) for psfs in fields], 0)
    needed = (needed + 2 * abs(offsets).max((0, 1)).round().astype(int)).clip(max=MAX_PSF_SIZE)
    box = (int(depth or needed[0]), *[int(side or needed[-2:].max())] * 2)[-len(shape) :]
    psfs = np.stack([resize_box(moved(*own), box) for own in zip(fields, offsets, strict=True)], 1)
    for channel, own, shared in zip(channels, offsets, shifts.shared, strict=True):
        channel.summary.update(zip(("psf_size", "psf_depth"), box[::-2], strict=False))
        if len(channels) > 1:
            channel.summary["shift"] = float(np.linalg.norm(own, axis=1).max()) if shared else None
    error = max(channel.error for channel in channels)
    report = {"channels": [channel.summary for channel in channels]}
    with warnings.catch_warnings(action="ignore", category=PSFWarning):
        return ShiftVaryingBlur(
            psfs,
            shape,
            positions=positions,
            voxel_size=voxel,
            error=error,
            report=report,
            pedestal=0,
        )


def _volume_box(found: list[Selection], depth: int | None, side: int | None) -> Shape:
    """The box that the beads of every channel need, made narrower if there are very many."""
    boxes = [box_for(own.sources, own.planes[0].pixels.shape) for own in found]
    needed = np.max(boxes, 0).clip(3, MAX_PSF_SIZE)
    count = max(len(own.sources) for own in found)
    depth = int(depth or needed[0])
    room = (math.isqrt(_MOST_VOXELS // (count * depth)) - 1) | 1
    if (side or 3) > room:
        raise ValueError(
            f"got {count} beads in boxes of {format_shape((depth, side or 3, side or 3))}, which is over "
            f"{_MOST_VOXELS:,} voxels; give a smaller psf_size or psf_depth, or fewer beads"
        )
    return depth, *[int(side or min(needed[1], room))] * 2
