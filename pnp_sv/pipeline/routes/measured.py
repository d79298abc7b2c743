"""A blur from a file belongs to a sensor, which an image may crop, bin or show upside down."""

import logging
from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F

from pnp_sv.io import Image
from pnp_sv.physics import BlurOperator, ShiftVaryingBlur
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.checks import format_shape
from pnp_sv.pipeline import focus
from pnp_sv.pipeline.routes.base import Route

logger = logging.getLogger("pnp_sv")


@dataclass(kw_only=True)
class FileRoute(Route):
    """See `OperatorSource` for the settings."""

    path: Path
    offset: Shape | None = None
    binning: int = 1

    @property
    def name(self) -> str:
        return str(self.path)

    def operator(self, image: Image) -> BlurOperator:
        physics, view = self.unbinned(image)
        physics = self.binned(physics, view.shape)
        if self.planes and view.depth:
            return focus.in_focus(of_psfs(physics, "give its plane in focus"))
        return physics

    def record(self, physics: BlurOperator) -> dict[str, Any]:
        return {"psf": self.path.name}

    @abstractmethod
    def unbinned(self, image: Image) -> tuple[BlurOperator, Image]:
        """The operator of the sensor's pixels under the image, and the view that it acts on."""

    @abstractmethod
    def standalone(self, shape: Any, guess: bool) -> BlurOperator:
        """The operator with no image to fit. To ``guess`` a frame, positions lie evenly in it."""

    def binned(self, physics: BlurOperator, shape: Shape) -> BlurOperator:
        """The operator of the image's own pixels, which must have this ``shape``."""
        size = physics.shape
        if self.offset or self.binning != 1:
            physics = of_psfs(physics, "be cropped or binned").binned(self.binning)
        if physics.shape != shape:
            raise ValueError(
                f"the image is {format_shape(shape[-2:])}, but {self.path} is for {format_shape(size[-2:])}; "
                "for a crop of the sensor give --offset, and for a binned frame --binning"
            )
        return physics

    def sensor(self, shape: Shape) -> Shape:
        """An image's ``shape`` before binning."""
        return *shape[:-2], shape[-2] * self.binning, shape[-1] * self.binning

    def corner(self, axes: int) -> Shape:
        """The ``offset`` along so many axes."""
        if len(self.offset or ()) > axes:
            raise ValueError(
                f"got --offset {format_shape(self.offset or ())} for a 2-D blur; give ROW,COL"
            )
        return (0, 0, 0, *(self.offset or ()))[-axes:]

    def voxel(self, image: Image, own: tuple[float, ...] | None) -> tuple[float, ...] | None:
        """The image's voxel before binning, with the PSF's ``own`` for what it does not state."""
        step, pixel = image.metadata.z_step or (own and own[0]), image.metadata.pixel_size
        sides = (pixel[0] / self.binning, pixel[1] / self.binning) if pixel else own and own[1:]
        return (step, *sides) if step and sides else None

    def along_depth(
        self, physics: ShiftVaryingBlur, image: Image, step: float | None, direction: str | None
    ) -> ShiftVaryingBlur:
        """Turned over, if the file's PSFs were recorded in the other ``direction`` than the image.

        ``step`` is the Z step that the file states.
        """
        meta = image.metadata
        if bool(step) != bool(meta.z_step) and not self.planes:
            message = "only %s states a Z step, of %.4g µm, so both are taken to have that one"
            logger.warning(message, self.path if step else "the image", step or meta.z_step)
        if len({direction, meta.z_direction} - {None}) < 2:
            return physics
        logger.warning("turned the PSF over: its planes run the other way than the image's")
        arguments, places = physics.arguments(), physics.positions
        places[:, 0] = physics.shape[0] - 1 - places[:, 0]
        # An even box gains a plane, so that its centre stays at index size // 2.
        psfs = F.pad(arguments["psfs"], (0, 0, 0, 0, 0, 1 - physics.psf_shape[0] % 2)).flip(-3)
        report = without_optics(physics.report, "microscope") | {"z_direction": meta.z_direction}
        return physics.rebuild(arguments | {"psfs": psfs, "positions": places, "report": report})


def without_optics(report: dict[str, Any], optics: str) -> dict[str, Any]:
    """The report, less the numbers of ``optics`` that no longer give the operator's PSFs."""
    return {name: value for name, value in report.items() if name not in (optics, "parts")}


def of_psfs(physics: BlurOperator, task: str) -> ShiftVaryingBlur:
    if not isinstance(physics, ShiftVaryingBlur):
        raise ValueError(f"a {type(physics).__name__} cannot {task}")
    return physics


def opposite(order: str | None, image: Image) -> bool:
    """Whether the image's rows are known to run against this ``order``."""
    return len({order, image.metadata.row_order} - {None}) == 2


def turned(places: np.ndarray, shape: Shape) -> np.ndarray:
    """Positions in the frame that is upside down."""
    other = places.copy()
    other[:, -2] = shape[-2] - 1 - places[:, -2]
    return other
