"""From the user's images to the pieces of them that can show a blur."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import fft
from torch import Tensor

from pnp_sv.base.filters import smooth
from pnp_sv.calibration.blind.blocks import Blocks
from pnp_sv.calibration.blind.cuts import Cuts
from pnp_sv.calibration.blind.field import Field
from pnp_sv.calibration.blind.fit import Fit
from pnp_sv.calibration.blind.judge import SIDE, bundled_judge
from pnp_sv.calibration.blind.shapes import Shapes
from pnp_sv.physics.mosaic import tile_of, tiled
from pnp_sv.sensor.clipping import clipping_level
from pnp_sv.sensor.defects import blank_pixels

# A block's sides in an image and in a volume. Smaller ones follow a changing scene more closely,
# and larger ones resolve more of a PSF's spectrum.
_SIDES = {2: (32, 32), 3: (16, 24, 24)}
# Beyond so many pixels, the scene's own oddities limit a fit, and not chance.
_PIXELS = 500_000
# Regions that were filled in with black are sought if this share of the pixels is black.
_FILLED = 0.005


@dataclass(frozen=True)
class Evidence:
    """``blocks`` for their spectra, and ``patches`` for the judge, which knows only 2-D images."""

    blocks: Blocks
    patches: Cuts | None
    aspect: float

    @classmethod
    def of(cls, y: np.ndarray, carriers: np.ndarray | None, aspect: float = 1) -> Self | None:
        """That of `screened` ``(B, C, *space)`` images, or None if they have no detail."""
        frame = y.shape[2:]
        sides = tuple(min(side, n - 1) for side, n in zip(_SIDES[len(frame)], frame, strict=True))
        if not (cuts := Cuts.of(y, sides, _PIXELS // int(np.prod(sides)))):
            return None
        patches = Cuts.of(y, (SIDE, SIDE), _PIXELS // SIDE**2) if len(frame) == 2 else None
        return cls(Blocks.of(cuts, carriers), patches, aspect)

    @property
    def pieces(self) -> list[Cuts]:
        return [self.blocks.cuts, self.patches] if self.patches else [self.blocks.cuts]

    @cached_property
    def _vectors(self) -> Tensor:
        assert self.patches is not None
        return bundled_judge().patches(self.patches.pixels)

    def fit(self, field: Field, numbers: Tensor) -> Fit:
        psfs, shapes = field.psfs(numbers), None
        if self.patches:
            shapes = Shapes.of(
                bundled_judge(), self.patches, self._vectors, field.nodes, psfs.shape[1]
            )
        return Fit.at(field, numbers, psfs, self.blocks, shapes, self.aspect)

    def thinned(self, most: int) -> Self:
        patches = self.patches and self.patches.taken(self.patches.sample(most))
        return replace(self, blocks=self.blocks.thinned(most), patches=patches)


def screened(y: np.ndarray) -> np.ndarray:
    """With NaN for clipped and for filled-in regions, whose outlines are sharper than any lens."""
    y = np.where(np.isfinite(y), y, np.nan).astype(np.float32)
    for plane in y.reshape(-1, 1, *y.shape[2:]):
        if (known := np.isfinite(plane)).any():
            values = plane[known]
            if (darkest := plane == values.min()).mean() > _FILLED:
                plane[darkest & blank_pixels(plane, known)] = np.nan
            plane[plane >= clipping_level(values)] = np.nan
    return y


def without_pattern(y: np.ndarray, mosaic: str) -> tuple[np.ndarray, np.ndarray]:
    """``(B, 1, H, W)`` raw frames as gray ones, and the frequencies at which colour is left over.

    Each pixel is scaled by how bright the place is over how bright it is in that pixel's colour.
    """
    tile = tile_of(mosaic)
    sites, side = tiled(tile, y.shape[2:]), len(tile[0])
    gray = np.empty_like(y)
    # A slight pedestal keeps the ratios of dark places from being those of their noise.
    lit = y - np.nanmin(y) + 0.02 * np.nanstd(y) + 1e-30
    for frame, result in zip(lit, gray, strict=True):
        known = (sites & np.isfinite(frame)).astype(np.float32)
        colours = smooth(np.nan_to_num(frame) * known, side) / smooth(known, side).clip(1e-6)
        result[:] = frame * colours.mean(0) / (colours * sites).sum(0).clip(1e-30)
    return gray, np.argwhere(abs(fft.fft2(tile)).sum(0) > 1e-9)[1:] / side
