"""One picture of a chart: find its edges, and sample the pixels around them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage

from pnp_sv.calibration.chart.edges import Edges, EdgeVerdict, find_edges
from pnp_sv.calibration.chart.samples import ChartSamples
from pnp_sv.calibration.chart.tiles import ChartTiles
from pnp_sv.calibration.pictures import Picture

# A preview has at most this many pixels along each side.
_PREVIEW_SIDE = 1000


@dataclass(frozen=True)
class TracedChart:
    """A picture with the edges that were found in it.

    Attributes:
        hidden: An ``(H, W)`` mask of the areas in which the chart is not visible.
        preview: A small gray copy of the picture, for reports.
    """

    picture: Picture
    hidden: np.ndarray
    edges: Edges
    preview: np.ndarray

    @classmethod
    def of(cls, picture: Picture, name: str) -> Self:
        """Trace the edges of a picture. Errors refer to it by its ``name``."""
        hidden = ~np.asarray(picture.present.all(0))
        if hidden.any():
            # A few missing pixels do not hide an edge.
            hidden = ndimage.grey_opening(hidden, 3)
        gray = _gray(picture, name)
        edges = find_edges(gray, hidden)
        if not edges.used.any():
            pieces = np.count_nonzero(edges.verdicts != EdgeVerdict.RIM)
            raise ValueError(
                f"found no straight edge between two even levels among {pieces} pieces of outline "
                f"in {name}; give a chart of squares that are several times as wide as the blur"
            )
        step = max(gray.shape) // _PREVIEW_SIDE + 1
        return cls(picture, hidden, edges, gray[::step, ::step].copy())

    def sample(self, radius: int, max_tiles: int) -> ChartSamples:
        """Cut out tiles on the edges, for PSFs of this ``radius``."""
        tiles = ChartTiles.covering(self.edges, self.hidden.shape, radius, max_tiles)
        measured = tiles.cut(self.picture.measured) & ~tiles.outside()
        pixels = np.where(measured, tiles.cut(self.picture.values), np.nan)
        low, high = np.nanquantile(pixels, [0.01, 0.99], (1, 2, 3), keepdims=True)
        scale = np.where(high > low, high - low, 1)
        pixels = (pixels - low) / scale
        saturation = (self.picture.saturation.reshape(low.shape) - low) / scale
        # Scattered pixels that noise has clipped still show how high their level is. An area that
        # is clipped throughout shows little, and is left out.
        pixels[ndimage.minimum_filter(~(pixels < saturation), (1, 1, 3, 3))] = np.nan
        return ChartSamples(
            edges=self.edges,
            tiles=tiles,
            pixels=pixels,
            saturation=saturation.ravel(),
            unknown_scene=tiles.unknown_scene(self.edges, self.hidden),
            sides=tiles.nearest_sides(self.edges),
        )


def _gray(picture: Picture, name: str) -> np.ndarray:
    """The sum of the channels, each scaled to run from 0 to 1 and with its gaps filled."""
    gray = np.zeros(picture.values.shape[1:], np.float32)
    for index, (plane, measured) in enumerate(zip(picture.values, picture.measured, strict=True)):
        # A chart has only two levels, so clipping to these quantiles affects only faulty pixels.
        low, high = np.quantile(plane[measured], [0.001, 0.999]) if measured.any() else (0, 0)
        if low == high:
            channel = f"channel {index} of " if len(picture.values) > 1 else ""
            raise ValueError(f"found no edges: {channel}{name} is blank")
        scaled = ((plane.clip(low, high) - low) / (high - low)).astype(np.float32)
        gray += _fill_gaps(scaled, measured)
    return gray


def _fill_gaps(plane: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """Replace each pixel that is not ``measured`` by a weighted mean of the nearest that are."""
    if measured.all():
        return plane
    total = ndimage.gaussian_filter(np.where(measured, plane, np.float32(0)), 0.8)
    weight = ndimage.gaussian_filter(measured.astype(np.float32), 0.8)
    return np.where(measured, plane, total / weight.clip(1e-12))
