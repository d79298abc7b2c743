"""An image file of PSFs, brought to the channels, the pixels and the row order of an image."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from pnp_sv.io import Image, read_positions
from pnp_sv.physics.checks import format_shape
from pnp_sv.physics.pedestal import without_pedestal
from pnp_sv.physics.resampling import resample_psfs
from pnp_sv.pipeline.psf_library import read_psfs

logger = logging.getLogger("pnp_sv")

# Two pixel sizes that differ by less than this share are the same.
_SAME_SIZE = 0.005
# A PSF that resampling would make larger than this has the wrong size or unit in its file.
_MOST_VALUES = 2**26


@dataclass(frozen=True)
class PSFStack:
    """``image`` is in linear light. ``table`` is the file that its ``places`` are from, if any.

    It is read as 2-D PSFs. `interpreted` says whether they are planes of 3-D ones.
    """

    path: Path
    image: Image
    places: np.ndarray | None
    table: Path | None
    grid: tuple[int, ...] | None

    @classmethod
    def read(
        cls, path: Path, table: Path | None, grid: tuple[int, ...] | None, axes: str | None = None
    ) -> Self:
        if grid and table:
            raise ValueError("got both a grid and positions; give one of them")
        image, listed = read_psfs(path, axes)
        if image.metadata.mosaic:
            raise ValueError(f"{path} is a colour mosaic; make an operator of it with calibrate")
        light = image.white * image.curve().decode(np.asarray(image.data, float) / image.white)
        image = replace(image, data=light)
        if set(image.stack_axes) == {"Q"}:  # MATLAB has the rows and columns of a grid last.
            image = image.arranged("QYXS")
        places = _positions(table) if table else None if grid else listed
        return cls(path, image, places, table, grid)

    @property
    def count(self) -> int | None:
        """The number of PSFs that the grid or the positions call for."""
        return (
            math.prod(self.grid) if self.grid else None if self.places is None else len(self.places)
        )

    @property
    def may_be_mislabelled(self) -> bool:
        """Whether its colours may be depths. tifffile saves any three or four planes as colour."""
        planar = self.image.axes == "SYX" and self.count is None
        return planar and bool(np.ptp(self.image.data[:3], axis=0).any())

    def interpreted(self, channels: int, volume: bool) -> Self:
        """The stack for an image of so many ``channels``, which may be a ``volume``.

        Where it holds 3-D PSFs, its ``image`` is a view of volumes.
        """
        image = self.image
        if volume and self.may_be_mislabelled and image.size("S") != channels:
            axes = "ZYX" if image.size("S") == 3 else "QYX"
            logger.warning("took the %d colours of %s as planes", image.size("S"), self.path)
            return replace(self, image=replace(image, axes=axes)).interpreted(channels, volume)
        if not self._is_deep(channels, volume):
            return replace(self, places=read_positions(self.table)) if self.table else self
        if "Z" not in image.stack_axes:
            at = image.axes.rindex(image.stack_axes[-1])
            image = replace(image, axes=f"{image.axes[:at]}Z{image.axes[at + 1 :]}")
            logger.warning("took %s as 3-D, with the axes %s", self.path, image.axes)
        places = None if self.table is None else read_positions(self.table, depth=True)
        if places is not None and places.shape[1] == 2:
            places = np.insert(places, 0, 0, 1)
        grid = self.grid and (1, *self.grid)[-3:]
        return replace(self, image=replace(image, depth="Z"), places=places, grid=grid)

    def for_image(
        self, image: Image, channels: int, binning: int, background: float | None
    ) -> np.ndarray:
        """The PSFs as ``(n, C, *taps)`` if they have `places`, and else with a grid's axes."""
        stack = self.image.in_row_order(image.metadata.row_order)
        if stack is not self.image:
            logger.warning("turned the PSF over: its rows run the other way than the image's")
        psfs = without_pedestal(self._arranged(stack, channels), len(stack.space), background)
        # An angle is compared with an angle, or else a length with a length.
        angles = self.image.metadata.sky_scale, image.metadata.sky_scale, "arcsec"
        own, wanted, unit = angles if all(angles) else (self.image.spacing, image.spacing, "µm")
        steps = (stack.metadata.z_step, image.metadata.z_step) if image.depth else (None, None)
        psfs = resampled(psfs, (steps[0], own), (steps[1], wanted), binning, unit)
        if self.places is None:
            return psfs.reshape(*self._grid(len(psfs)), *psfs.shape[1:])
        if len(self.places) != len(psfs):
            raise ValueError(
                f"{self.path} has {len(psfs)} PSFs, but {self.table or 'its header'} has "
                f"{len(self.places)} positions"
            )
        return psfs

    def _is_deep(self, channels: int, volume: bool) -> bool:
        """A grid or positions that fit the planes make them 2-D PSFs, whatever the file says."""
        image, psfs = self.image, self._arranged(self.image, channels)
        declared = "Z" in image.stack_axes and image.size("Z") > 1
        sides = [n for n in image.stack_shape if n > 1]
        if self.grid and len(self.grid) == 3:
            return bool(sides)
        if self.count is not None:
            fits = len(psfs) == self.count and psfs.shape[1] in (1, channels)
            return not fits and (declared or volume) and len(sides) > (self.count > 1)
        if declared or not volume or len(psfs) == 1 or not sides:
            return declared
        if len(image.stack_axes) > 3:
            return True
        if len(sides) == 1 or (sides == [channels, image.stack_shape[-1]] and channels > 1):
            planes = image.planes[: sides[-1] * image.colours : image.colours]
            if _through_focus(planes):
                return self._unless_a_grid(len(psfs))
        return False

    def _unless_a_grid(self, count: int) -> bool:
        """Planes that pass through a focus are depths, but not silently where they fill a grid."""
        try:
            grid = self._grid(count)
        except ValueError:
            return True
        axes = "CZYX"[-len(self.image.stack_axes) - 2 :]
        raise ValueError(
            f"{self.path} does not name its axes, and its planes both pass through a focus and "
            f"fill a grid; give --psf-axes {axes} for a 3-D PSF, or --grid {grid[0]}x{grid[1]}"
        )

    def _arranged(self, stack: Image, channels: int) -> np.ndarray:
        """The PSFs as ``(n, C, *taps)``."""
        count, axes = self.count or 1, len(stack.space)
        if stack.axes == "SYX" and (count > 1 or stack.size("S") != 3):
            return stack.data[:, None]  # Some writers label any three or four planes as colour.
        one_for_each_place = self.count == len(stack.data) and stack.axes == "QQ" + stack.space
        if stack.axes == "Q" * (axes + 1) + stack.space or one_for_each_place:
            return stack.data.reshape(-1, *stack.data.shape[-axes - 1 :])
        stack = stack.arranged("QTZCSYX")
        psfs = np.stack(
            [stack.plane(i)[: stack.colours] * stack.measured(i) for i in stack.indices()]
        )
        if stack.colours == 3:
            return psfs if channels == 3 else psfs.mean(1, keepdims=True)
        # Others label a plain stack as channels, so that counts only where the image agrees.
        unlike = count > 1 or (stack.size("C") != channels and not stack.depth)
        alone = stack.stack_axes == "C" and unlike
        return psfs.reshape(-1, 1 if alone else stack.size("C"), *stack.shape)

    def _grid(self, count: int) -> tuple[int, ...]:
        image, axes = self.image, len(self.image.space)
        usual = (1, 1, 1) if image.depth else (math.isqrt(count),) * 2
        grid = self.grid or (
            image.data.shape[:axes] if image.axes.startswith("Q" * axes) else usual
        )
        if math.prod(grid) == count:
            return grid
        if self.grid:
            raise ValueError(
                f"{self.path} has {count} PSFs, which do not fill a {format_shape(grid)} grid"
            )
        if image.depth:
            raise ValueError(
                f"{self.path} has {count} 3-D PSFs; give their places by --grid DxRxC or "
                "--positions, or --psf-axes CZYX if they are those of the channels"
            )
        raise ValueError(
            f"{self.path} has {count} PSFs, which do not fill a square grid; give --grid RxC or "
            "--positions, or --psf-axes ZYX if they are the planes of one 3-D PSF"
        )


#: The distance between planes, and those between rows and between columns, where they are known.
Sampling = tuple[float | None, Sequence[float] | None]


def resampled(
    psfs: np.ndarray, own: Sampling, wanted: Sampling, binning: int, unit: str = "µm"
) -> np.ndarray:
    """PSFs on the ``wanted`` planes, and on the pixels of a sensor before its ``binning``."""
    (own_step, own_pixel), (step, pixel) = own, wanted
    if not np.isfinite(psfs).all():
        return psfs
    deeper = step / own_step if own_step and step else 1.0
    wider = np.divide(pixel, own_pixel) / binning if own_pixel and pixel else np.ones(2)
    if (size := psfs[0, 0].size / deeper / wider.prod()) > max(_MOST_VALUES, psfs[0, 0].size):
        raise ValueError(
            f"by the sizes that the two files state, the PSF covers {size:.2g} of the image's "
            "pixels; compare them with pnp-sv info, and correct the image's with --voxel-size"
        )
    if abs(deeper - 1) > _SAME_SIZE:
        psfs = np.moveaxis(resample_psfs(np.moveaxis(psfs, -3, -1), [deeper]), -1, -3)
        message = "resampled the PSF from a Z step of %.4g µm to the image's %.4g"
        logger.warning(message, own_step, step)
    if own_pixel and pixel and abs(wider - 1).max() > _SAME_SIZE:
        psfs = resample_psfs(psfs, wider.tolist())
        message = "resampled the PSF from pixels of %.4g %s to the image's %.4g"
        logger.warning(message, own_pixel[1], unit, pixel[1])
    return psfs


def _positions(table: Path) -> np.ndarray:
    """With their depths or without, since it is not yet known whether the PSFs are 3-D."""
    try:
        return read_positions(table, depth=True)
    except ValueError:
        return read_positions(table)


def _through_focus(planes: np.ndarray) -> bool:
    """Whether n planes blur steadily on both sides of the sharpest.

    In a grid, the PSFs √n before and after the sharpest are its neighbours too, and about as sharp
    as those next to it. In a Z stack they are far out of focus.
    """
    sharpness, row = planes.var((1, 2)), math.ceil(len(planes) ** 0.5)
    near, far = (
        sharpness.take(sharpness.argmax() + np.array([-step, step]), mode="clip")
        for step in (1, row)
    )
    return bool((far < near / 2).all())
