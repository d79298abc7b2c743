"""One picture of a chart as it is given: which pixels count, and where its edges are."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage

from pnp_sv.calibration.chart.edges import Edges, Verdict, find_edges
from pnp_sv.calibration.chart.tiles import Tiles
from pnp_sv.calibration.chart.view import View
from pnp_sv.physics.mosaic import tile_of, tiled
from pnp_sv.sensor.clipping import clipping_level


@dataclass(frozen=True)
class Picture:
    """``(C, H, W)`` planes, of which only the ``known`` pixels count.

    Attributes:
        hidden: The areas in which the chart is not seen.
        levels: Each channel's level of saturation.
    """

    planes: np.ndarray
    known: np.ndarray
    hidden: np.ndarray
    levels: np.ndarray
    edges: Edges
    preview: np.ndarray

    @classmethod
    def read(
        cls,
        planes: np.ndarray,
        excluded: np.ndarray,
        saturation: float | None,
        mosaic: str | None,
        name: str,
    ) -> Self:
        known = np.isfinite(planes) & ~excluded
        if (hidden := ~known.all(0)).any():
            hidden = ndimage.grey_opening(hidden, 3)  # A few missing pixels hide nothing.
        if mosaic is not None:
            known = known & tiled(tile_of(mosaic), excluded.shape)
            planes = np.broadcast_to(planes, known.shape)
        gray, levels = np.zeros(excluded.shape, np.float32), []
        for index, (plane, own) in enumerate(zip(planes, known, strict=True)):
            values = plane[own]
            # A chart has no true outliers, so these limits only take out faulty pixels.
            low, high = np.quantile(values, [0.001, 0.999]) if len(values) else (0, 0)
            if low == high:
                where = f"channel {index} of " * (len(planes) > 1)
                raise ValueError(f"found no edges: {where}{name} is blank")
            levels.append(clipping_level(values) if saturation is None else saturation)
            gray += _filled(((plane.clip(low, high) - low) / (high - low)).astype(np.float32), own)
        edges = find_edges(gray, hidden)
        if not edges.used.any():
            seen = np.count_nonzero(edges.verdicts != Verdict.RIM)
            raise ValueError(
                f"found no straight edge between two even levels among {seen} pieces of outline "
                f"in {name}; give a chart of squares that are several times as wide as the blur"
            )
        step = max(gray.shape) // 1000 + 1
        return cls(planes, known, hidden, np.array(levels), edges, gray[::step, ::step].copy())

    def view(self, radius: int, most: int) -> View:
        """At ``most`` tiles, for PSFs of this ``radius``, with each channel at a spread of 1."""
        tiles = Tiles.over(self.edges, self.hidden.shape, radius, most)
        pixels = np.where(tiles.cut(self.known) & ~tiles.outside(), tiles.cut(self.planes), np.nan)
        low, high = np.nanquantile(pixels, [0.01, 0.99], (1, 2, 3), keepdims=True)
        levels = self.levels.reshape(low.shape)
        pixels, ceilings = (
            (a - low) / np.where(high > low, high - low, 1) for a in (pixels, levels)
        )
        # Noise clips scattered pixels, which say how high their level is. A whole area says little.
        pixels[ndimage.minimum_filter(~(pixels < ceilings), (1, 1, 3, 3))] = np.nan
        doubtful, sides = tiles.doubtful(self.edges, self.hidden), tiles.nearest(self.edges)
        return View(self.edges, tiles, pixels, ceilings.ravel(), doubtful, sides)


def _filled(plane: np.ndarray, known: np.ndarray) -> np.ndarray:
    """With the mean of the nearest ``known`` pixels in place of each other one."""
    if known.all():
        return plane
    total, share = (
        ndimage.gaussian_filter(np.where(known, a, np.float32(0)), 0.8) for a in (plane, known)
    )
    return np.where(known, plane, total / share.clip(1e-12))
