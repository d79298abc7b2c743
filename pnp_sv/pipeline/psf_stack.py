"""An image file of PSFs, brought to the channels, the pixels and the row order of an image."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from scipy.interpolate import CubicSpline

from pnp_sv.io import Image, read_image, read_positions
from pnp_sv.io.fits_cards import psf_library
from pnp_sv.physics.resampling import resample_psfs

logger = logging.getLogger("pnp_sv")


@dataclass(frozen=True)
class PSFStack:
    """``image`` is in linear light. ``table`` is the file that its ``places`` are from, if any."""

    path: Path
    image: Image
    places: np.ndarray | None
    table: Path | None
    grid: tuple[int, int] | None

    @classmethod
    def read(cls, path: Path, table: Path | None, grid: tuple[int, int] | None) -> Self:
        if grid and table:
            raise ValueError("got both a grid and positions; give one of them")
        image = read_image(path)
        if image.metadata.mosaic:
            raise ValueError(f"{path} is a colour mosaic; make an operator of it with calibrate")
        if "Z" in image.stack_axes and image.size("Z") > 1 and not (grid or table):
            side = math.isqrt(count := image.size("Z"))
            example = f"{side}x{side}" if side**2 == count else "RxC"
            raise ValueError(
                f"{path} declares {count} planes along Z, and restoration is 2-D; give the plane "
                f"in focus or, for PSFs from across the field, --grid {example} or --positions"
            )
        light = image.white * image.curve().decode(np.asarray(image.data, float) / image.white)
        image = replace(image, data=light)
        if set(image.stack_axes) == {"Q"}:  # MATLAB has the rows and columns of a grid last.
            image = image.arranged("QYXS")
        places = None if table is None else read_positions(table)
        if library := psf_library(image.metadata):
            image = _on_detector_pixels(image, library[1])
            places = places if grid or table else library[0]
        return cls(path, image, places, table, grid)

    @property
    def count(self) -> int:
        return len(self.image.planes)

    def for_image(self, image: Image, channels: int, binning: int, background: float) -> np.ndarray:
        """The PSFs as ``(n, C, h, w)`` if they have `places`, and else with a grid's two axes."""
        stack = self.image.in_row_order(image.metadata.row_order)
        if stack is not self.image:
            logger.warning("turned the PSF over: its rows run the other way than the image's")
        psfs = self._arranged(stack, channels)
        if background:
            psfs = np.maximum(psfs - background, 0)
        # An angle is compared with an angle, or else a length with a length.
        angles = self.image.metadata.sky_scale, image.metadata.sky_scale, "arcsec"
        own, wanted, unit = angles if all(angles) else (self.image.spacing, image.spacing, "µm")
        if own and wanted and np.isfinite(psfs).all():
            down, across = np.divide(wanted, own) / binning
            if max(abs(down - 1), abs(across - 1)) > 0.005:
                psfs = resample_psfs(psfs, (down, across))
                message = "resampled the PSF from pixels of %.4g %s to the image's %.4g"
                logger.warning(message, own[1], unit, wanted[1])
        if self.places is None:
            return psfs.reshape(*self._grid(len(psfs)), *psfs.shape[1:])
        if len(self.places) != len(psfs):
            raise ValueError(
                f"{self.path} has {len(psfs)} PSFs, but {self.table or 'its header'} has "
                f"{len(self.places)} positions"
            )
        return psfs

    def _arranged(self, stack: Image, channels: int) -> np.ndarray:
        """The PSFs as ``(n, C, h, w)``."""
        count = (
            math.prod(self.grid) if self.grid else 1 if self.places is None else len(self.places)
        )
        if stack.axes == "SYX" and (count > 1 or stack.size("S") != 3):
            return stack.data[:, None]  # Some writers label any three or four planes as colour.
        one_for_each_place = self.places is not None and count == len(stack.data)
        if stack.axes == "QQQYX" or (stack.axes == "QQYX" and one_for_each_place):
            return stack.data.reshape(-1, *stack.data.shape[-3:])
        stack = stack.arranged("QTZCSYX")
        psfs = np.stack(
            [stack.plane(i)[: stack.colours] * stack.opaque(i) for i in stack.indices()]
        )
        if stack.colours == 3:
            return psfs if channels == 3 else psfs.mean(1, keepdims=True)
        # Others label a plain stack as channels, so that counts only where the image agrees.
        alone = stack.stack_axes == "C" and (count > 1 or stack.size("C") != channels)
        return psfs.reshape(-1, 1 if alone else stack.size("C"), *stack.shape)

    def _grid(self, count: int) -> tuple[int, int]:
        side = math.isqrt(count)
        bare_grid = self.image.axes.startswith("QQ")
        rows, cols = self.grid or (self.image.data.shape[:2] if bare_grid else (side, side))
        if rows * cols != count:
            square = "a square grid; give --grid RxC or --positions"
            wanted = f"a {rows}×{cols} grid" if self.grid else square
            raise ValueError(f"{self.path} has {count} PSFs, which do not fill {wanted}")
        return rows, cols


def _on_detector_pixels(library: Image, factor: float) -> Image:
    """An oversampled library is already integrated over a detector pixel, so it is only sampled.

    Anderson and King, "Toward High-Precision Astrometry with WFPC2", call that an effective PSF.
    It is centred on the middle of its box, between two samples if their number is even.
    """
    psfs, meta = library.data, library.metadata
    if factor == 1 or not np.isfinite(psfs).all():
        return library
    for axis in (-2, -1):
        middle = (psfs.shape[axis] - 1) / 2
        places = middle + factor * np.arange(-(middle // factor), middle // factor + 1)
        psfs = factor * CubicSpline(np.arange(psfs.shape[axis]), psfs, axis)(places)
    scale = meta.sky_scale and (factor * meta.sky_scale[0], factor * meta.sky_scale[1])
    return Image(psfs, library.axes, replace(meta, sky_scale=scale, pixel_size=None))
