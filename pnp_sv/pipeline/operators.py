"""From what the user says of a blur to the operator for one image."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pnp_sv.io import Image
from pnp_sv.physics import BlurOperator
from pnp_sv.physics.boundary import PAD_MODES, Shape
from pnp_sv.pipeline import routes
from pnp_sv.pipeline.channels import channel_count
from pnp_sv.pipeline.estimation import Pixels, estimated
from pnp_sv.pipeline.routes.base import may_be_deep
from pnp_sv.pipeline.routes.measured import FileRoute

logger = logging.getLogger("pnp_sv")

_FOR_A_STACK = "positions", "grid", "psf_axes", "normalize", "psf_background", "centre_psf"
_FOR_A_FILE = "offset", "binning"
_OF_A_LENS = {"f_number", "seidel"}
# What the operator of any route can depend on, beside an image's layout.
_DESCRIPTION = (
    *("pixel_size", "z_step", "sky_scale", "row_order", "z_direction", "mosaic", "modes"),
    *("na", "immersion", "magnification", "emissions", "excitations", "pinholes", "airy_units"),
)


@dataclass(kw_only=True)
class OperatorSource:
    """One route to a blur: a ``psf``, a ``fwhm`` or ``optics``. A file is read once.

    With none of them, the blur is that of the microscope which each image describes.

    Attributes:
        psf: A saved operator, an image of one PSF or a stack of them, or ``"auto"`` to estimate it.
        fwhm: The width of a Gaussian in pixels: one value, (y, x) or (z, y, x).
        optics: Arguments of `LensRoute` or of `microscope_of`.
        psf_size: The box of their PSFs: one side, (y, x) or (z, y, x).
        memory: What a block may take to solve, which limits the box of a computed PSF.
        refine: Mend the route's operator from the image.
        pixels: How an estimate takes the image's values.
        positions: A table with the place of each PSF of a stack.
        grid: The rows and columns of a stack without positions, after its depths if it has any.
        psf_axes: The axes of the PSF file, if it is wrong or silent.
        boundary: By default the saved one, or ``"open"``.
        offset: Where on the sensor a cropped image begins, as (row, col) in unbinned pixels, or as
            (plane, row, col).
        binning: How many sensor pixels each way make one pixel of the image.
        psf_background: A level to take off the PSFs, whose values then stop at zero. By default
            any pedestal is found and taken off.
        centre_psf: Move the PSFs' common core to the centre of their box.
        planes: Give a 2-D operator even for a volume: that of a 3-D PSF's plane in focus.
    """

    psf: Path | Literal["auto"] | None = None
    fwhm: Sequence[float] | None = None
    optics: Mapping[str, Any] = field(default_factory=dict)
    psf_size: Shape | None = None
    memory: int | str | None = None
    refine: bool = False
    pixels: Pixels = field(default_factory=Pixels)
    positions: Path | None = None
    grid: Shape | None = None
    psf_axes: str | None = None
    boundary: str | None = None
    normalize: bool = True
    offset: Shape | None = None
    binning: int = 1
    psf_background: float | None = None
    centre_psf: bool = False
    planes: bool = False

    def __post_init__(self) -> None:
        if self.boundary not in (None, *PAD_MODES):
            raise ValueError(f"got --boundary {self.boundary}; use one of {', '.join(PAD_MODES)}")
        if self.psf == "auto" and self.refine:
            raise ValueError("--refine mends a blur that is given, and --psf auto needs none")
        self._check_one_route()
        self._latest: tuple[Any, BlurOperator] | None = None
        #: None if nothing is known of the blur.
        self.route = self._route()

    @property
    def estimates(self) -> bool:
        """Whether the operator depends on an image's pixels."""
        return self.refine or self.route is None

    def operator(
        self, *images: Image, progress: Callable[[float], object] = lambda fraction: None
    ) -> BlurOperator:
        """It is 3-D if the blur is, unless ``planes`` are asked for.

        An estimate draws on all the ``images``, which must be of one size and kind.
        """
        physics = self.stated(images[0])
        if physics is None and images[0].depth_axis == "Z" and not self.planes:
            logger.warning(
                "the Z stack is taken plane by plane; for 3-D, give --refine with its microscope "
                "or with --fwhm Z,Y,X"
            )
        if physics is not None and not self.refine:
            return physics
        return self._bounded(estimated(images, physics, self.pixels, progress))

    def stated(self, image: Image) -> BlurOperator | None:
        """The route's operator, before any estimate. Images that are described alike share it."""
        if self.route is None:
            return None
        if self._latest is None or self._latest[0] != _description(image):
            physics, channels = self._bounded(self.route.operator(image)), channel_count(image)
            if physics.channels not in (1, channels):
                raise ValueError(
                    f"the image has {channels} channels and {self.route.name} has "
                    f"{physics.channels}"
                )
            if len(physics.shape) == 2 and may_be_deep(image) and not self.planes:
                self.route.note_planes(image)
            self._latest = _description(image), physics
        return self._latest[1]

    def record(self, image: Image) -> dict[str, Any]:
        """What the history of the image's result says of its blur."""
        if self.route is None or (physics := self.stated(image)) is None:
            return {"psf": "auto"}
        return self.route.record(physics) | ({"refined": True} if self.refine else {})

    def standalone(self, shape: Any = None, *, guess: bool = True) -> BlurOperator:
        """A file's operator, with no image to fit. To ``guess`` a frame, positions fill it."""
        if not isinstance(self.route, FileRoute):
            raise ValueError("this blur needs an image; give a PSF file or a saved operator")
        return self._bounded(self.route.standalone(shape, guess))

    def _check_one_route(self) -> None:
        optics = self.optics.keys() - {"voxel_size"}
        lens = optics & (_OF_A_LENS | {"wavelength"}) if optics & _OF_A_LENS else set()
        named = ["--psf"] * (self.psf is not None) + ["--fwhm"] * (self.fwhm is not None)
        for kind, names in {"a lens": lens, "a microscope": optics - lens}.items():
            named += [f"{kind}'s {_options(names)}"] * bool(names)
        if len(named) > 1:
            raise ValueError(f"got both {named[0]} and {named[1]}; give one or the other")
        if lens and "f_number" not in lens:
            raise ValueError("got --seidel without the lens's --f-number")

    def _route(self) -> routes.Route | None:
        stack, sensor = self._changed(_FOR_A_STACK), self._changed(_FOR_A_FILE)
        if self.psf_size and (self.psf or self.fwhm):
            raise ValueError(
                "--psf-size is the box of a lens's or a microscope's computed PSF; leave it out "
                "with --psf or --fwhm"
            )
        if isinstance(self.psf, Path):
            if self.psf.suffix.lower() != ".safetensors":
                return routes.PSFRoute(path=self.psf, planes=self.planes, **stack, **sensor)
            if stack:
                raise ValueError(
                    f"{self.psf} is a saved operator; options for a PSF stack do not apply"
                )
            return routes.SavedRoute(path=self.psf, planes=self.planes, **sensor)
        if stack or sensor:
            raise ValueError("got options for a PSF file, but none; name it with --psf")
        if self.fwhm is not None:
            return routes.WidthRoute(fwhm=self.fwhm, planes=self.planes, memory=self.memory)
        if "f_number" in self.optics:
            lens = {name: value for name, value in self.optics.items() if name != "voxel_size"}
            return routes.LensRoute(planes=self.planes, psf_size=self.psf_size, **lens)
        if self.psf:
            return None
        return routes.MicroscopeRoute(
            optics=self.optics, planes=self.planes, psf_size=self.psf_size, memory=self.memory
        )

    def _changed(self, names: Sequence[str]) -> dict[str, Any]:
        """Those of the settings that differ from their defaults."""
        own = {name: getattr(self, name) for name in names}
        return {name: value for name, value in own.items() if value != getattr(type(self), name)}

    def _bounded(self, physics: BlurOperator) -> BlurOperator:
        if self.boundary in (None, physics.boundary):
            return physics
        return physics.rebuild(physics.arguments() | {"boundary": self.boundary})


def _description(image: Image) -> tuple[Any, ...]:
    meta, depth = image.metadata, image.size(image.depth_axis or "Z")
    layout = image.axes, image.shape, image.depth_axis, depth, channel_count(image)
    return layout, [getattr(meta, name) for name in _DESCRIPTION]


def _options(names: set[str]) -> str:
    spelt = ("outward" if name == "inward" else name.replace("_", "-") for name in sorted(names))
    return ", ".join(f"--{name}" for name in spelt)
