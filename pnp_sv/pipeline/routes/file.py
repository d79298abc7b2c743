"""A blur from a file. It belongs to a sensor, which an image may crop, bin or show flipped."""

from abc import abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F

from pnp_sv.base.notes import note
from pnp_sv.io import Image
from pnp_sv.physics import BlurOperator, ShiftVaryingBlur
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.checks import format_shape
from pnp_sv.pipeline.focus import focal_plane_operator
from pnp_sv.pipeline.routes.base import Route
from pnp_sv.pipeline.settings import BlurSettings


class FileRoute(Route):
    """A subclass builds the operator on the sensor's pixels, and this class bins it."""

    def __init__(self, settings: BlurSettings, path: Path) -> None:
        super().__init__(settings)
        self.path = path
        self.name = str(path)

    def operator(self, image: Image) -> BlurOperator:
        unbinned, view = self.unbinned_operator(image)
        physics = self.binned_operator(unbinned, view.shape)
        if self.settings.planes and view.depth:
            return focal_plane_operator(require_psf_field(physics, "give its plane in focus"))
        return physics

    def record(self, physics: BlurOperator) -> dict[str, Any]:
        return {"psf": self.path.name}

    @abstractmethod
    def unbinned_operator(self, image: Image) -> tuple[BlurOperator, Image]:
        """The operator of the sensor's pixels under the image, and the view that it acts on."""

    @abstractmethod
    def standalone(self, shape: Shape | None, guess: bool) -> BlurOperator:
        """The operator where there is no image, for a frame of this ``shape`` if it needs one.

        With ``guess``, whatever the shape lacks is chosen so that the PSFs' positions are centred.
        """

    def binned_operator(self, unbinned: BlurOperator, shape: Shape) -> BlurOperator:
        """The operator of the image's own pixels. It is refused unless it has this ``shape``."""
        physics = unbinned
        binning = self.settings.binning
        if self.settings.offset or binning != 1:
            physics = require_psf_field(unbinned, "be cropped or binned").binned(binning)
        if physics.shape != shape:
            raise ValueError(
                f"the image is {format_shape(shape[-2:])}, but {self.path} is for "
                f"{format_shape(unbinned.shape[-2:])}; for a crop of the sensor give --offset, and "
                "for a binned frame --binning"
            )
        return physics

    def unbinned_shape(self, shape: Shape) -> Shape:
        """An image's ``shape`` in the sensor's pixels. Binning does not affect depth."""
        *depth, height, width = shape
        return *depth, height * self.settings.binning, width * self.settings.binning

    def crop_corner(self, ndim: int) -> Shape:
        """Where on the sensor the image begins, along ``ndim`` axes."""
        offset = self.settings.offset or ()
        if len(offset) > ndim:
            raise ValueError(f"got --offset {format_shape(offset)} for a 2-D blur; give ROW,COL")
        return (0,) * (ndim - len(offset)) + tuple(offset)

    def unbinned_voxel_size(
        self, image: Image, psf_voxel: tuple[float, ...] | None
    ) -> tuple[float, ...] | None:
        """(z, y, x) in µm before binning. What the image does not state is taken from the PSF."""
        z_step = image.metadata.z_step or (psf_voxel and psf_voxel[0])
        if image.metadata.pixel_size:
            pixel = tuple(side / self.settings.binning for side in image.metadata.pixel_size)
        else:
            pixel = psf_voxel[1:] if psf_voxel else ()
        return (z_step, *pixel) if z_step and pixel else None

    def aligned_in_depth(
        self, physics: ShiftVaryingBlur, image: Image, z_step: float | None, direction: str | None
    ) -> ShiftVaryingBlur:
        """The operator, flipped along Z if its PSFs were recorded in the other direction.

        ``z_step`` and ``direction`` are what the PSFs' file states.
        """
        meta = image.metadata
        if bool(z_step) != bool(meta.z_step) and not self.settings.planes:
            stated_by = self.path if z_step else "the image"
            note(
                f"only {stated_by} states a Z step, of {z_step or meta.z_step:.4g} µm, so both are "
                "taken to have that one"
            )
        if not known_to_differ(direction, meta.z_direction):
            return physics
        note("turned the PSF over: its planes run the other way than the image's")
        arguments = physics.arguments()
        positions = physics.positions
        positions[:, 0] = physics.shape[0] - 1 - positions[:, 0]
        # A PSF of even depth gains a plane, so that its centre is still at index size // 2.
        extra_planes = 1 - physics.psf_shape[0] % 2
        psfs = F.pad(arguments["psfs"], (0, 0, 0, 0, 0, extra_planes)).flip(-3)
        report = without_optics(physics.report, "microscope") | {"z_direction": meta.z_direction}
        return physics.rebuild(arguments | {"psfs": psfs, "positions": positions, "report": report})


def without_optics(report: dict[str, Any], optics: str) -> dict[str, Any]:
    """An operator's report without its ``"lens"`` or ``"microscope"``, once the PSFs differ."""
    return {name: entry for name, entry in report.items() if name not in (optics, "parts")}


def require_psf_field(physics: BlurOperator, task: str) -> ShiftVaryingBlur:
    """Refuse an operator that is not made of PSFs at positions, since it cannot do the ``task``."""
    if not isinstance(physics, ShiftVaryingBlur):
        raise ValueError(f"a {type(physics).__name__} cannot {task}")
    return physics


def known_to_differ(first: str | None, second: str | None) -> bool:
    """Whether two files both state an orientation, and disagree."""
    return first is not None and second is not None and first != second


def flipped_positions(positions: np.ndarray, shape: Shape) -> np.ndarray:
    """Where ``(n, ndim)`` positions lie when a frame of this ``shape`` is turned upside down."""
    flipped = positions.copy()
    flipped[:, -2] = shape[-2] - 1 - positions[:, -2]
    return flipped
