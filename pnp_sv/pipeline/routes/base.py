"""What all routes to a blur share: deciding whether an image is taken as planes or as volumes."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np

from pnp_sv.base.notes import note
from pnp_sv.io import Image
from pnp_sv.physics import BlurOperator
from pnp_sv.pipeline.settings import BlurSettings


class Route(ABC):
    """Builds an image's operator from one kind of description of the blur."""

    #: What messages call the blur.
    name: str

    def __init__(self, settings: BlurSettings) -> None:
        self.settings = settings

    @abstractmethod
    def operator(self, image: Image) -> BlurOperator:
        """The blur of the image's planes, or of its volumes."""

    @abstractmethod
    def record(self, physics: BlurOperator) -> dict[str, Any]:
        """What a result's history says of this route's operator."""

    def note_plane_by_plane(self, image: Image) -> None:
        """Tell the user that a stack has got a 2-D blur, which may not have been meant."""
        if image.depth_axis == "Z":
            note(
                f"{self.name} is 2-D, so the Z stack is taken plane by plane; a 3-D PSF would "
                "remove the light of other depths"
            )

    def volume_view(self, image: Image) -> Image:
        """The view of an image that a 3-D blur acts on."""
        if image.rows == "Z":
            raise ValueError(f"{self.name} is 3-D, and a vertical section needs a PSF of Z by X")
        if self.settings.planes:
            # Only the PSF's plane in focus will be used, so a blank volume will do. It states no
            # Z step, so that the PSF is not resampled along Z.
            blank = np.broadcast_to(0, (image.size("Z"), *image.shape))
            metadata = replace(image.metadata, z_step=None, z_direction=None)
            return Image(blank, "ZYX", metadata, depth="Z")
        if not image.depth_axis:
            raise self.no_depth_error(image)
        if image.metadata.mosaic:
            raise ValueError("the blur is 3-D, and a colour mosaic is 2-D; give --planes")
        if image.depth_axis == "Q":
            note(f"took the image's {image.size('Q')} planes as a Z stack")
        return image.as_volumes()

    def no_depth_error(self, image: Image, cause: str = "is 3-D", *remedies: str) -> ValueError:
        """The error for a 3-D blur on a flat image. ``remedies`` are further options that work."""
        options = ["--planes for the plane in focus"]
        if image.data.ndim > 2:
            options.append(f"--axes to say which of the image's {image.axes} is Z")
        advice = ", or ".join([*options, *remedies])
        return ValueError(f"{self.name} {cause}, and the image has no Z axis; give {advice}")


def may_be_volume(image: Image) -> bool:
    """Whether an image has a depth axis, or several unnamed axes of which one may be depth."""
    return bool(image.depth_axis) or ("Z" not in image.axes and image.axes.count("Q") > 1)
