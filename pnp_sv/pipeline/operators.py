"""From what the user says of a blur to the operator for one image."""

from collections.abc import Callable
from typing import Any

from pnp_sv.base.notes import note
from pnp_sv.io import Image
from pnp_sv.physics import BlurOperator
from pnp_sv.physics.boundary import PAD_MODES, Shape
from pnp_sv.pipeline.channels import channel_count
from pnp_sv.pipeline.estimation import PixelSelection, estimate_operator
from pnp_sv.pipeline.routes import choose_route
from pnp_sv.pipeline.routes.base import may_be_volume
from pnp_sv.pipeline.routes.file import FileRoute
from pnp_sv.pipeline.settings import BlurSettings

# The fields of `Metadata` on which the operator of any route can depend.
_OPTICAL_METADATA = (
    *("pixel_size", "z_step", "sky_scale", "row_order", "z_direction", "mosaic", "modes"),
    *("na", "immersion", "magnification", "emissions", "excitations", "pinholes", "airy_units"),
)


class OperatorSource:
    """Builds the operator that the ``settings`` describe for each image. A file is read only once.

    Args:
        voxel_size: (z, y, x) or (y, x) in µm, if the user gave one in place of the images' own.
        memory: What a block may take to solve, which limits the size of a computed PSF.
        pixels: Which of an image's pixels an estimate uses. By default all that were measured.
    """

    def __init__(
        self,
        settings: BlurSettings,
        *,
        voxel_size: tuple[float, ...] | None = None,
        memory: int | str | None = None,
        pixels: PixelSelection | None = None,
    ) -> None:
        if settings.boundary not in (None, *PAD_MODES):
            raise ValueError(
                f"got --boundary {settings.boundary}; use one of {', '.join(PAD_MODES)}"
            )
        self.settings = settings
        self._pixels = pixels or PixelSelection()
        self._route = choose_route(settings, voxel_size, memory)
        # The images of a batch are usually alike, so the latest operator is kept with its key.
        self._cache: tuple[Any, BlurOperator] | None = None

    def operator(
        self, *images: Image, progress: Callable[[float], object] = lambda fraction: None
    ) -> BlurOperator:
        """The images' operator, which is 3-D if the blur is, unless the settings ask for planes.

        An estimate draws on all the ``images``, which must be of one size and kind.
        """
        given = self.given_operator(images[0])
        if given is not None and not self.settings.refine:
            return given
        if given is None and images[0].depth_axis == "Z" and not self.settings.planes:
            note(
                "the Z stack is taken plane by plane; for 3-D, give --refine with its microscope "
                "or with --fwhm Z,Y,X"
            )
        return self._with_boundary(estimate_operator(images, given, self._pixels, progress))

    def given_operator(self, image: Image) -> BlurOperator | None:
        """The image's operator before any estimate, or None if nothing is known of the blur."""
        if self._route is None:
            return None
        key = _cache_key(image)
        if self._cache is None or self._cache[0] != key:
            physics = self._with_boundary(self._route.operator(image))
            channels = channel_count(image)
            if physics.channels not in (1, channels):
                raise ValueError(
                    f"the image has {channels} channels and {self._route.name} has "
                    f"{physics.channels}"
                )
            if len(physics.shape) == 2 and may_be_volume(image) and not self.settings.planes:
                self._route.note_plane_by_plane(image)
            self._cache = key, physics
        return self._cache[1]

    def record(self, image: Image) -> dict[str, Any]:
        """What the history of the image's result says of its blur."""
        given = self.given_operator(image)
        if self._route is None or given is None:
            return {"psf": "auto"}
        return self._route.record(given) | ({"refined": True} if self.settings.refine else {})

    def standalone(self, shape: Shape | None = None, *, guess: bool = True) -> BlurOperator:
        """A file's operator where there is no image, as `FileRoute.standalone` gives it."""
        if not isinstance(self._route, FileRoute):
            raise ValueError("this blur needs an image; give a PSF file or a saved operator")
        return self._with_boundary(self._route.standalone(shape, guess))

    def _with_boundary(self, physics: BlurOperator) -> BlurOperator:
        boundary = self.settings.boundary
        if boundary in (None, physics.boundary):
            return physics
        return physics.rebuild(physics.arguments() | {"boundary": boundary})


def _cache_key(image: Image) -> tuple[Any, ...]:
    """All of an image but its values that can decide its operator."""
    depth = image.size(image.depth_axis or "Z")
    layout = image.axes, image.shape, image.depth_axis, depth, channel_count(image)
    return layout, [getattr(image.metadata, name) for name in _OPTICAL_METADATA]
