"""An image file of PSFs, brought to the channels, the pixels and the row order of an image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from pnp_sv.base.notes import note
from pnp_sv.io import Image, read_positions
from pnp_sv.physics.checks import format_shape
from pnp_sv.physics.pedestal import without_pedestal
from pnp_sv.physics.resampling import resample_psfs
from pnp_sv.pipeline.psf_library import read_psfs

#: Pixel sizes that differ by less than this fraction are taken as equal, since files round them.
SIZE_TOLERANCE = 0.005
# If resampling would give a PSF more values than this, a file has the wrong pixel size or unit.
_MAX_PSF_VALUES = 2**26


@dataclass(frozen=True)
class PSFStack:
    """The PSFs of one file, and where in the field they lie.

    A stack is first read as 2-D PSFs. Files often label their axes wrongly or not at all, so
    `interpreted` decides, for each image, whether they are the planes of 3-D PSFs.

    Attributes:
        image: The file's values in linear light. For 3-D PSFs it is a view of volumes.
        positions: ``(n, ndim)`` in pixels, from the ``table`` or from the file's header.
        table: The file of positions that the user gave.
        grid: The numbers of PSFs along each axis that the user gave.
    """

    path: Path
    image: Image
    positions: np.ndarray | None
    table: Path | None
    grid: tuple[int, ...] | None

    @classmethod
    def read(
        cls, path: Path, table: Path | None, grid: tuple[int, ...] | None, axes: str | None = None
    ) -> Self:
        if grid and table:
            raise ValueError("got both a grid and positions; give one of them")
        image, positions = read_psfs(path, axes)
        if image.metadata.mosaic:
            raise ValueError(f"{path} is a colour mosaic; make an operator of it with calibrate")
        light = image.white * image.curve().decode(np.asarray(image.data, float) / image.white)
        image = replace(image, data=light)
        if set(image.stack_axes) == {"Q"}:  # MATLAB puts the rows and columns of a grid last.
            image = image.with_axis_order("QYXS")
        if table:
            positions = _positions_of_any_dimension(table)
        elif grid:
            positions = None
        return cls(path, image, positions, table, grid)

    @property
    def expected_count(self) -> int | None:
        """The number of PSFs that the grid or the positions call for, if there are any."""
        if self.grid:
            return math.prod(self.grid)
        return None if self.positions is None else len(self.positions)

    @property
    def colours_may_be_planes(self) -> bool:
        """Whether the file's colours may be depths: tifffile saves any 3 or 4 planes as colour."""
        planar_colour = self.image.axes == "SYX" and self.expected_count is None
        return planar_colour and bool(np.ptp(self.image.data[:3], axis=0).any())

    def interpreted(self, channels: int, *, for_volume: bool) -> Self:
        """The stack as 2-D or 3-D PSFs, for an image of so many ``channels``.

        ``for_volume`` says that the image may be a volume, which makes 3-D PSFs plausible.
        """
        image = self.image
        colours = image.size("S")
        if for_volume and self.colours_may_be_planes and colours != channels:
            note(f"took the {colours} colours of {self.path} as planes")
            # Four planes could be a 2×2 grid as well, so their axis stays unnamed.
            relabelled = replace(image, axes="ZYX" if colours == 3 else "QYX")
            return replace(self, image=relabelled).interpreted(channels, for_volume=for_volume)
        if not self._holds_3d_psfs(channels, for_volume):
            return replace(self, positions=read_positions(self.table)) if self.table else self

        if "Z" not in image.stack_axes:
            last = image.axes.rindex(image.stack_axes[-1])
            image = replace(image, axes=f"{image.axes[:last]}Z{image.axes[last + 1 :]}")
            note(f"took {self.path} as 3-D, with the axes {image.axes}")
        # Positions or a grid without depths put all the PSFs at one depth.
        positions = None if self.table is None else read_positions(self.table, depth=True)
        if positions is not None and positions.shape[1] == 2:
            positions = np.insert(positions, 0, 0, axis=1)
        grid = self.grid and (1, *self.grid)[-3:]
        return replace(self, image=replace(image, depth="Z"), positions=positions, grid=grid)

    def for_image(
        self, image: Image, channels: int, binning: int, background: float | None
    ) -> np.ndarray:
        """The PSFs without their ``background``, on the image's pixels before its ``binning``.

        They are ``(n, C, *psf_shape)`` with `positions`, and else ``(*grid, C, *psf_shape)``.
        """
        stack = self.image.in_row_order(image.metadata.row_order)
        if stack is not self.image:
            note("turned the PSF over: its rows run the other way than the image's")
        psfs = without_pedestal(self._listed(stack, channels), len(stack.space), background)

        # Pixels are compared as angles on the sky if both files state one, and else as lengths.
        psf_pixel, image_pixel = stack.metadata.sky_scale, image.metadata.sky_scale
        unit = "arcsec"
        if not (psf_pixel and image_pixel):
            psf_pixel, image_pixel = stack.spacing, image.spacing
            unit = "µm"
        source = GridSpacing(stack.metadata.z_step if image.depth else None, psf_pixel)
        target = GridSpacing(image.metadata.z_step, image_pixel)
        psfs = match_spacing(psfs, source, target, binning, unit)

        if self.positions is None:
            return psfs.reshape(*self._grid_for(len(psfs)), *psfs.shape[1:])
        if len(self.positions) != len(psfs):
            raise ValueError(
                f"{self.path} has {len(psfs)} PSFs, but {self.table or 'its header'} has "
                f"{len(self.positions)} positions"
            )
        return psfs

    def _holds_3d_psfs(self, channels: int, for_volume: bool) -> bool:
        image = self.image
        flat_psfs = self._listed(image, channels)
        has_z_axis = "Z" in image.stack_axes and image.size("Z") > 1
        stack_sizes = [size for size in image.stack_shape if size > 1]
        if self.grid and len(self.grid) == 3:
            return bool(stack_sizes)

        count = self.expected_count
        if count is not None:
            # A position for each plane makes the planes 2-D PSFs, whatever the file says.
            if len(flat_psfs) == count and flat_psfs.shape[1] in (1, channels):
                return False
            # 3-D PSFs need an axis for depth and, if there are several, another to count them.
            axes_needed = 2 if count > 1 else 1
            return (has_z_axis or for_volume) and len(stack_sizes) >= axes_needed

        if has_z_axis:
            return True
        if not for_volume or len(flat_psfs) == 1 or not stack_sizes:
            return False
        if len(image.stack_axes) > 3:  # A 2-D grid has at most rows, columns and channels.
            return True
        one_stack_per_channel = channels > 1 and stack_sizes == [channels, image.stack_shape[-1]]
        if len(stack_sizes) != 1 and not one_stack_per_channel:
            return False
        first_stack = image.planes[: stack_sizes[-1] * image.colours : image.colours]
        if not _passes_through_focus(first_stack):
            return False
        self._refuse_if_also_a_grid(len(flat_psfs))
        return True

    def _refuse_if_also_a_grid(self, count: int) -> None:
        """Ask the user about planes that look like a Z stack, but whose number fills a grid."""
        try:
            grid = self._grid_for(count)
        except ValueError:
            return
        axes = "CZYX"[-len(self.image.stack_axes) - 2 :]
        raise ValueError(
            f"{self.path} does not name its axes, and its planes both pass through a focus and "
            f"fill a grid; give --psf-axes {axes} for a 3-D PSF, or --grid {grid[0]}x{grid[1]}"
        )

    def _listed(self, stack: Image, channels: int) -> np.ndarray:
        """The PSFs of ``stack`` as ``(n, C, *psf_shape)``, for an image of so many channels."""
        several = (self.expected_count or 1) > 1
        ndim = len(stack.space)
        if stack.axes == "SYX" and (several or stack.size("S") != 3):
            return stack.data[:, None]  # Some writers label any three or four planes as colour.

        # Unnamed axes are read as a grid's axes, or as one for the positions, and then channels.
        grid_of_channels = stack.axes == "Q" * (ndim + 1) + stack.space
        one_per_position = self.expected_count == len(stack.data)
        if grid_of_channels or (one_per_position and stack.axes == "QQ" + stack.space):
            return stack.data.reshape(-1, *stack.data.shape[-ndim - 1 :])

        stack = stack.with_axis_order("QTZCSYX")
        psfs = np.stack(
            [stack.plane(i)[: stack.colours] * stack.measured_mask(i) for i in stack.indices()]
        )
        if stack.colours == 3:
            return psfs if channels == 3 else psfs.mean(1, keepdims=True)
        # Other writers label any stack as channels, so that label counts only if the image agrees.
        implausible = several or (stack.size("C") != channels and not stack.depth)
        psf_channels = 1 if stack.stack_axes == "C" and implausible else stack.size("C")
        return psfs.reshape(-1, psf_channels, *stack.shape)

    def _grid_for(self, count: int) -> tuple[int, ...]:
        """The grid that ``count`` PSFs fill: the user's, the file's own axes, or else a square."""
        image = self.image
        ndim = len(image.space)
        if self.grid:
            grid = self.grid
        elif image.axes.startswith("Q" * ndim):
            grid = image.data.shape[:ndim]
        else:
            grid = (1, 1, 1) if image.depth else (math.isqrt(count),) * 2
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


class GridSpacing(NamedTuple):
    """The distance between planes, and the (y, x) size of a pixel. Either may be unknown."""

    z_step: float | None
    pixel: Sequence[float] | None


def match_spacing(
    psfs: np.ndarray, source: GridSpacing, target: GridSpacing, binning: int, unit: str = "µm"
) -> np.ndarray:
    """Resample ``(n, C, *psf_shape)`` PSFs to the ``target``, as it was before its ``binning``.

    An axis is left alone unless both spacings along it are known. ``unit`` is that of the pixels.
    """
    if not np.isfinite(psfs).all():
        return psfs  # They cannot be resampled, and the operator will refuse them.
    z_ratio = target.z_step / source.z_step if source.z_step and target.z_step else 1.0
    pixel_ratios = np.ones(2)
    if source.pixel and target.pixel:
        pixel_ratios = np.divide(target.pixel, source.pixel) / binning
    old_size = psfs[0, 0].size
    new_size = old_size / z_ratio / pixel_ratios.prod()
    if new_size > max(_MAX_PSF_VALUES, old_size):
        raise ValueError(
            f"by the sizes that the two files state, the PSF covers {new_size:.2g} of the image's "
            "pixels; compare them with pnp-sv info, and correct the image's with --voxel-size"
        )
    if abs(z_ratio - 1) > SIZE_TOLERANCE:
        depth_last = resample_psfs(np.moveaxis(psfs, -3, -1), [z_ratio])
        psfs = np.moveaxis(depth_last, -1, -3)
        note(
            f"resampled the PSF from a Z step of {source.z_step:.4g} µm to the image's "
            f"{target.z_step:.4g}"
        )
    if source.pixel and target.pixel and abs(pixel_ratios - 1).max() > SIZE_TOLERANCE:
        psfs = resample_psfs(psfs, pixel_ratios.tolist())
        note(
            f"resampled the PSF from pixels of {source.pixel[1]:.4g} {unit} to the image's "
            f"{target.pixel[1]:.4g}"
        )
    return psfs


def _positions_of_any_dimension(table: Path) -> np.ndarray:
    """A table's positions, with depths if it has any: the PSFs may yet turn out 2-D or 3-D."""
    try:
        return read_positions(table, depth=True)
    except ValueError:
        return read_positions(table)


def _passes_through_focus(planes: np.ndarray) -> bool:
    """Whether ``(n, H, W)`` planes lose sharpness steadily on both sides of the sharpest.

    In a square grid, the PSFs √n before and after the sharpest are its neighbours too, and about as
    sharp as those next to it. In a Z stack they are far out of focus. Sharpness is the variance,
    and the factor of two that separates the cases is a heuristic.
    """
    sharpness = planes.var((1, 2))

    def on_both_sides(distance: int) -> np.ndarray:
        return sharpness.take(sharpness.argmax() + np.array([-distance, distance]), mode="clip")

    grid_side = math.ceil(len(planes) ** 0.5)
    return bool((on_both_sides(grid_side) < on_both_sides(1) / 2).all())
