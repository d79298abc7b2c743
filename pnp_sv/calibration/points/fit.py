"""`fit_beads`: an operator from pictures of beads, pinholes or stars."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pnp_sv.calibration.coverage import warn_if_uncovered
from pnp_sv.calibration.inputs import (
    MAX_PSF_SIZE,
    as_images,
    as_masks,
    as_places,
    check_box_side,
    check_raw_frames,
)
from pnp_sv.calibration.pictures import Picture, repair_hot_pixels, screen
from pnp_sv.calibration.points.channel import (
    MAX_NODES,
    ChannelFit,
    fit_plane_channel,
    fit_stack_channel,
)
from pnp_sv.calibration.points.channel_shifts import ChannelShifts, anchor_sources, shift_psfs
from pnp_sv.calibration.points.planes import search_plane
from pnp_sv.calibration.points.selection import Selection, check_usable, select_sources
from pnp_sv.calibration.points.stacks import cone_box, search_stack
from pnp_sv.calibration.points.volume_field import MAX_LATERAL_NODES, node_grid
from pnp_sv.calibration.result import Calibration
from pnp_sv.calibration.stamps import enclosing_box, resize_box
from pnp_sv.optics import SeidelLens
from pnp_sv.physics import PSFWarning, ShiftVaryingBlur
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.checks import format_shape, voxel_sides
from pnp_sv.physics.export import returns_linear_physics

# This limits the voxels in the boxes of all the beads of a channel. The fit holds a few copies.
_MAX_VOXELS = 10**8
# A 3-D operator keeps these fractions of the light in depth and in width, which costs more time.
_OPERATOR_BOX_LIGHT = 0.995, 0.95
# A field of PSFs gets at most about one node in this many pixels (heuristic).
_MIN_NODE_SPACING = 24


@dataclass(frozen=True)
class BeadCalibration(Calibration):
    """The operator that was measured on beads or stars, and what each channel showed."""

    channels: list[ChannelFit]

    def table(self) -> dict[str, list]:
        """Every source that was found or given, as columns of plain values.

        ``verdict`` is "used", or the reason why not. ``flux`` is in the picture's units.
        ``residual`` is the model's error as a fraction of a used source, and NaN for the others.
        """
        rows = []
        for index, channel in enumerate(self.channels):
            residuals = iter(channel.residuals.tolist())
            for source in channel.sources:
                residual = next(residuals) if source.used else math.nan
                measures = float(source.flux), str(source.verdict), residual
                rows.append((source.picture, index, *source.place.tolist(), *measures))
        rows.sort(key=lambda row: row[:2])
        axes = ("plane", "row", "col")[-len(self.physics.shape) :]
        names = "picture", "channel", *axes, "flux", "verdict", "residual"
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}


@returns_linear_physics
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
) -> BeadCalibration:
    """Fit each channel's field of PSFs to one picture of beads or stars, or to a list of them.

    Args:
        sources: The only sources to use: ``(n, 2)`` positions as (row, col), or ``(n, 3)`` in a
            stack, good to 2 pixels. One array serves every picture, or a list has one for each.
        exclude: A boolean mask that is True at the pixels to leave out, or a list with one for
            each picture. For a stack, ``(H, W)`` serves every plane.
        volume: The images are Z stacks, and the result is a 3-D operator.
        voxel_size: The stacks' (z, y, x) spacing in µm, which the operator keeps.
        psf_size: The odd side of the PSFs' box. By default it follows the widest sources.
        psf_depth: The odd number of its planes, for a volume. By default all that show light.
        bead_diameter: The beads' diameter in pixels along a row. Their shape is deconvolved from
            the PSFs. For a volume this needs ``voxel_size``.
        lens: A lens with the right wavelength, f-number and pixel size. If it is given, Seidel
            coefficients and the optical centre are fitted, which needs only a few sources.
            Otherwise the field is free-form.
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
    images = as_images(beads, volume)
    voxel = voxel_sides(voxel_size, "voxel_size", 3)
    check_box_side("psf_size", psf_size)
    check_box_side("psf_depth", psf_depth)
    if not 0 <= bead_diameter <= MAX_PSF_SIZE / 4:
        raise ValueError(f"got bead_diameter={bead_diameter}; give 0 to 32 pixels")
    if volume and bead_diameter and voxel is None:
        raise ValueError("got a bead_diameter, but not the bead's depth; give voxel_size too")
    check_raw_frames(images, mosaic)

    selections = _find_sources(images, sources, exclude, saturation, mosaic)
    if volume:
        fit_channel = partial(
            fit_stack_channel,
            box=_stack_box(selections, psf_depth, psf_size),
            bead_diameter=bead_diameter,
            pixel_steps=voxel[-1] / np.array(voxel) if voxel else np.ones(3),
        )
    else:
        box = (int(psf_size), int(psf_size)) if psf_size else None
        fit_channel = partial(fit_plane_channel, box=box, lens=lens, bead_diameter=bead_diameter)

    # The densest colour of a mosaic goes first, and tells the others where the sources are.
    order = sorted(range(len(selections)), key=lambda c: -selections[c][0].image.sites.sum())
    fits: dict[int, ChannelFit] = {}
    for channel in order:
        progress((len(fits) + 0.2) / len(order))
        if mosaic is not None and fits:
            modelled = [source for part in selections[channel] for source in part.modelled]
            anchor_sources(modelled, fits[order[0]])
        fits[channel] = fit_channel(selections[channel])
    channels = [fits[channel] for channel in sorted(fits)]
    warn_if_uncovered(max(channel.summary["uncovered"] for channel in channels), "source")
    return _assemble(channels, voxel, psf_depth, psf_size)


def _find_sources(
    images: np.ndarray, sources: Any, exclude: Any, saturation: float | None, mosaic: str | None
) -> list[list[Selection]]:
    """The sources to fit, by channel and then by picture. The arguments are the user's."""
    count, _, *shape = images.shape
    masks = as_masks(exclude, count, tuple(shape))
    places = [None] * count if sources is None else as_places(sources, count, tuple(shape))
    search = search_stack if len(shape) == 3 else search_plane

    by_picture = []
    for index, (image, mask, given) in enumerate(zip(images, masks, places, strict=True)):
        picture = screen(image, exclude=mask, saturation=saturation, mosaic=mosaic)
        _check_not_blank(picture)
        selections = []
        for repaired, raw_pixels in zip(repair_hot_pixels(picture), picture.values, strict=True):
            source_image, detected = search(repaired, index)
            selections.append(select_sources(source_image, detected, raw_pixels, mask, given))
        by_picture.append(selections)
    by_channel = [list(selections) for selections in zip(*by_picture, strict=True)]
    for channel, selections in enumerate(by_channel):
        check_usable(selections, channel if len(by_channel) > 1 else None, sources is not None)
    return by_channel


def _check_not_blank(picture: Picture) -> None:
    for values, present in zip(picture.values, picture.present, strict=True):
        if not present.any() or not np.ptp(values[present]):
            raise ValueError("found no sources: the image is blank")


def _stack_box(selections: list[list[Selection]], depth: int | None, side: int | None) -> Shape:
    """The box that the beads of every channel need, made narrower if there are very many."""
    shape = selections[0][0].image.pixels.shape
    beads = [[bead for part in channel for bead in part.modelled] for channel in selections]
    needed = np.max([cone_box(channel, shape) for channel in beads], 0).clip(3, MAX_PSF_SIZE)
    count = max(map(len, beads))
    depth = int(depth or needed[0])
    max_side = (math.isqrt(_MAX_VOXELS // (count * depth)) - 1) | 1
    min_side = side or 3
    if min_side > max_side:
        raise ValueError(
            f"got {count} beads in boxes of {format_shape((depth, min_side, min_side))}, which is "
            f"over {_MAX_VOXELS:,} voxels; give a smaller psf_size or psf_depth, or fewer beads"
        )
    side = int(side or min(needed[1], max_side))
    return depth, side, side


def _assemble(
    channels: list[ChannelFit], voxel: tuple[float, ...] | None, depth: int | None, side: int | None
) -> BeadCalibration:
    """Put the channels' fields on one grid of nodes, each moved by its shift from the others."""
    shifts = ChannelShifts(channels)
    positions = _node_positions(channels, shifts)
    centred = [channel.psfs_at(positions) for channel in channels]
    offsets = shifts(positions)
    box = _operator_box(centred, offsets, depth, side)
    psfs = [resize_box(moved, box) for moved in map(shift_psfs, centred, offsets)]

    reported = []
    for channel, channel_offsets, measured in zip(channels, offsets, shifts.measured, strict=True):
        summary = channel.summary.copy()
        summary["psf_size"] = box[-1]
        if len(box) == 3:
            summary["psf_depth"] = box[0]
        if len(channels) > 1:
            largest_shift = float(np.linalg.norm(channel_offsets, axis=1).max())
            summary["shift"] = largest_shift if measured else None
        reported.append(replace(channel, summary=summary))
    with warnings.catch_warnings(action="ignore", category=PSFWarning):
        physics = ShiftVaryingBlur(
            np.stack(psfs, 1),
            channels[0].picture.shape,
            positions=positions,
            voxel_size=voxel,
            error=max(channel.error for channel in channels),
            report={"channels": [channel.summary for channel in reported]},
            pedestal=0,
        )
    return BeadCalibration(physics, reported)


def _node_positions(channels: list[ChannelFit], shifts: ChannelShifts) -> np.ndarray:
    """A grid that is fine enough for the field of every channel, and for their shifts."""
    shape = channels[0].picture.shape
    counts = np.max([channel.nodes for channel in channels], 0)
    for_fields = np.minimum(counts[-2:], np.array(shape[-2:]) // _MIN_NODE_SPACING + 2)
    for_shifts = shifts.node_counts().clip(max=MAX_NODES if len(shape) == 2 else MAX_LATERAL_NODES)
    counts[-2:] = np.maximum(for_fields, for_shifts)
    places = np.concatenate([channel.stamps.places for channel in channels])
    return node_grid(tuple(counts.tolist()), shape, places)


def _operator_box(
    fields: list[np.ndarray], offsets: np.ndarray, depth: int | None, side: int | None
) -> Shape:
    """The box that holds each channel's PSFs after their shift, unless the user chose its size."""
    volume = offsets.shape[-1] == 3
    if volume:
        boxes = [enclosing_box(psfs.mean(0), *_OPERATOR_BOX_LIGHT) for psfs in fields]
    else:
        boxes = [psfs.shape[1:] for psfs in fields]
    margins = abs(offsets).max((0, 1)).round().astype(int)
    needed = (np.max(boxes, 0) + 2 * margins).clip(max=MAX_PSF_SIZE)
    side = int(side or needed[-2:].max())
    return (int(depth or needed[0]), side, side) if volume else (side, side)
