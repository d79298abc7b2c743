"""What all routes to a blur share: whether an image is taken as planes or as volumes."""

import logging
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pnp_sv.io import Image
from pnp_sv.physics import BlurOperator

logger = logging.getLogger("pnp_sv")


@dataclass(kw_only=True)
class Route(ABC):
    """With ``planes``, the operator is 2-D even for a volume."""

    planes: bool = False

    @property
    @abstractmethod
    def name(self) -> str:
        """What messages call the blur."""

    @abstractmethod
    def operator(self, image: Image) -> BlurOperator:
        """The blur of the image's planes, or of its volumes."""

    @abstractmethod
    def record(self, physics: BlurOperator) -> dict[str, Any]:
        """What a result's history says of this route's operator."""

    def note_planes(self, image: Image) -> None:
        """Say that a stack meets a 2-D blur, which may not have been meant."""
        if image.depth_axis == "Z":
            message = "%s is 2-D, so the Z stack is taken plane by plane; %s"
            logger.warning(message, self.name, "a 3-D PSF would remove the light of other depths")

    def volumes(self, image: Image) -> Image:
        """The view of an image that a 3-D blur acts on."""
        if image.rows == "Z":
            raise ValueError(f"{self.name} is 3-D, and a vertical section needs a PSF of Z by X")
        if self.planes:  # Any volume of these planes will do. The PSF keeps its own Z step.
            blank = np.broadcast_to(0, (image.size("Z"), *image.shape))
            flat = replace(image.metadata, z_step=None, z_direction=None)
            return Image(blank, "ZYX", flat, depth="Z")
        if not image.depth_axis:
            raise self.not_a_volume(image)
        if image.metadata.mosaic:
            raise ValueError("the blur is 3-D, and a colour mosaic is 2-D; give --planes")
        if image.depth_axis == "Q":
            logger.warning("took the image's %d planes as a Z stack", image.size("Q"))
        return image.as_volumes()

    def not_a_volume(self, image: Image, cause: str = "is 3-D", *others: str) -> ValueError:
        """``others`` are further options that would work."""
        axes = [f"--axes to say which of the image's {image.axes} is Z"] * (image.data.ndim > 2)
        ways = ", or ".join(["--planes for the plane in focus", *axes, *others])
        return ValueError(f"{self.name} {cause}, and the image has no Z axis; give {ways}")


def may_be_deep(image: Image) -> bool:
    """Whether it has depths, or unnamed stacks of which one may be that."""
    return bool(image.depth_axis) or ("Z" not in image.axes and image.axes.count("Q") > 1)
