"""From the files or the optics that describe a blur to the operator for one image."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from pnp_sv.io import Image, Metadata
from pnp_sv.physics import BlurOperator, ShiftVaryingBlur, load_physics
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.checks import by, check_crop
from pnp_sv.pipeline import focus
from pnp_sv.pipeline.microscope import microscope_of
from pnp_sv.pipeline.psf_stack import PSFStack, resampled

logger = logging.getLogger("pnp_sv")

# The volume in which a 3-D PSF is shown is this deep, and any frame this wide, if nothing says.
_SOME_FRAME = 64, 512, 512


@dataclass(kw_only=True)
class OperatorSource:
    """A saved operator, or an image of one PSF or a stack of them. It is read once.

    Without a ``psf``, the blur is that of the microscope which each image describes.

    Attributes:
        optics: Arguments of `microscope_of`, for what an image lacks or has wrong.
        positions: A table with the place of each PSF of a stack.
        grid: The rows and columns of a stack without positions, after its depths if it has any.
        psf_axes: The axes of the PSF file, if it is wrong or silent.
        boundary: By default the saved one, or ``"open"``.
        offset: Where on the sensor a cropped image begins, as (row, col) in unbinned pixels, or as
            (plane, row, col).
        binning: How many sensor pixels each way make one pixel of the image.
        psf_background: A level to take off the PSFs, whose values then stop at zero.
        centre_psf: Move the PSFs' common core to the centre of their box.
        planes: Give a 2-D operator even for a volume: that of a 3-D PSF's plane in focus.
    """

    psf: Path | None = None
    optics: Mapping[str, Any] = field(default_factory=dict)
    positions: Path | None = None
    grid: Shape | None = None
    psf_axes: str | None = None
    boundary: str | None = None
    normalize: bool = True
    offset: Shape | None = None
    binning: int = 1
    psf_background: float = 0.0
    centre_psf: bool = False
    planes: bool = False

    def __post_init__(self) -> None:
        self._latest: tuple[Any, BlurOperator] | None = None
        self.saved: BlurOperator | None = None
        for_a_stack = self.positions, self.grid, self.psf_axes, self.psf_background, self.centre_psf
        if self.psf is None:
            if any(for_a_stack) or not self.normalize or self.offset or self.binning != 1:
                raise ValueError("got options for a PSF file, but none; name it with --psf")
        elif self.optics:
            raise ValueError(
                f"got both --psf and a microscope's {', '.join(self.optics)}; give one or the other"
            )
        elif self.psf.suffix.lower() != ".safetensors":
            self.stack = PSFStack.read(self.psf, self.positions, self.grid, self.psf_axes)
        elif any(for_a_stack) or not self.normalize:
            raise ValueError(
                f"{self.psf} is a saved operator; options for a PSF stack do not apply"
            )
        else:
            self.saved = load_physics(self.psf)

    def operator(self, image: Image) -> BlurOperator:
        """It is 3-D if the blur is, unless ``planes`` are asked for."""
        if self.psf is None:
            return self._from_microscope(image)
        meta = image.metadata
        channels = 3 if meta.mosaic else max(image.size("C"), image.colours)
        sizes = image.shape, image.depth_axis, image.size(image.depth_axis or "Z"), channels
        key = sizes, image.spacing, meta.z_step, meta.sky_scale, meta.row_order, meta.mosaic
        if self._latest is None or self._latest[0] != key:
            physics = self._built(image, channels)
            if physics.channels not in (1, channels):
                raise ValueError(
                    f"the image has {channels} channels and {self.psf} has {physics.channels}"
                )
            if len(physics.shape) == 2 and image.depth_axis and not self.planes:
                self._note_planes(image)
            self._latest = key, physics
        return self._latest[1]

    def standalone(self, shape: Any = None, *, guess: bool = True) -> BlurOperator:
        """The operator with no image to fit. To ``guess`` a frame, positions lie evenly in it."""
        if self.saved is not None:
            return self._fitted(self.saved, self.saved.shape)
        if shape is None and not guess:
            raise ValueError(f"{self.psf} does not say how large the frame is; give --shape HxW")
        own = self.stack.image
        stack = self.stack.interpreted(own.colours, guess and (shape is None or len(shape) == 3))
        space, places = stack.image.depth + "YX", stack.places
        usual = _SOME_FRAME[-len(space) :]
        if places is not None:
            usual = tuple(int(end) + 1 for end in places.max(0) + places.min(0).clip(0))
        if guess and shape is not None:
            shape = (usual[0], *shape)[-len(space) :]
        channels = max(own.colours, own.size("C")) if stack.image.depth else own.colours
        shape = usual if shape is None else tuple(shape)
        blank = np.broadcast_to(0, (channels, *shape))
        axes = "C" + "ZYX"[-len(shape) :]
        image = Image(blank, axes, Metadata(), depth=axes[1:-2])
        if len(shape) != len(space):
            raise self._not_a_volume(stack, image)
        return self._fitted(self._from_stack(stack, image, channels), shape)

    def _note_planes(self, image: Image) -> None:
        """Say that a stack meets a 2-D blur, where either of them may have been meant as 3-D."""
        if self.saved is None and len(self.stack.image.planes) > 3 and not self.stack.count:
            message = "took %s as 2-D PSFs, and the image plane by plane; if it is 3-D, give %s"
            logger.warning(message, self.psf, "--psf-axes, such as ZYX")
        elif image.depth_axis == "Z":
            message = "%s is 2-D, so the Z stack is taken plane by plane; %s"
            logger.warning(message, self.psf, "a 3-D PSF would remove the light of other depths")

    def _from_microscope(self, image: Image) -> BlurOperator:
        meta, optics = image.metadata, dict(self.optics)
        if self.planes and not meta.z_step:
            optics.setdefault("voxel_size", meta.pixel_size)
        scope = microscope_of(image, **optics)
        if _may_be_deep(image) and not self.planes:
            if len(scope.voxel_size) == 3:
                image = self._as_volumes(image, None)
            elif image.depth_axis == "Z":
                raise ValueError("the Z step is not known; give --voxel-size Z,Y,X, or --planes")
            else:
                logger.warning("taken plane by plane; for a Z stack give --voxel-size Z,Y,X")
        if self._latest is None or self._latest[0] != (scope, image.shape):
            physics = ShiftVaryingBlur.from_lens(scope, image.shape)
            self._latest = (scope, image.shape), self._fitted(physics, image.shape)
        return self._latest[1]

    def _built(self, image: Image, channels: int) -> BlurOperator:
        if self.saved is None:
            stack = self.stack.interpreted(channels, _may_be_deep(image) or self.planes)
            image = self._as_volumes(image, stack) if stack.image.depth else image
            whole = self._from_stack(stack, image, channels)
        else:
            whole = self._upright(self.saved, image)
            if len(whole.shape) == 3:
                whole = self._refitted(whole, image := self._as_volumes(image, None))
        physics = self._fitted(whole, image.shape)
        if not (self.planes and image.depth):
            return physics
        return focus.in_focus(self._of_psfs(physics, "give its plane in focus"))

    def _as_volumes(self, image: Image, stack: PSFStack | None) -> Image:
        """The view of an image that a 3-D blur acts on."""
        if image.rows == "Z":
            raise ValueError(f"{self.psf} is 3-D, and a vertical section needs a PSF of Z by X")
        if self.planes:  # Any volume of these planes will do. The PSF keeps its own Z step.
            blank = np.broadcast_to(0, (image.size("Z"), *image.shape))
            return Image(blank, "ZYX", replace(image.metadata, z_step=None), depth="Z")
        if not image.depth_axis:
            raise self._not_a_volume(stack, image)
        if image.metadata.mosaic:
            raise ValueError("the blur is 3-D, and a colour mosaic is 2-D; give --planes")
        if image.depth_axis == "Q":
            logger.warning("took the image's %d planes as a Z stack", image.size("Q"))
        return image.as_volumes()

    def _not_a_volume(self, stack: PSFStack | None, image: Image) -> ValueError:
        cause, ways = "is 3-D", ["--planes for the plane in focus"]
        if image.data.ndim > 2:
            ways.append(f"--axes to say which of the image's {image.axes} is Z")
        if stack is not None and not stack.count:
            side = math.isqrt(count := stack.image.size("Z"))
            example = f"{side}x{side}" if side**2 == count else "RxC"
            cause = f"declares {count} planes along Z"
            ways.append(f"--grid {example} or --positions for PSFs from across the field")
        name = self.psf or "the blur"
        return ValueError(f"{name} {cause}, and the image has no Z axis; give {', or '.join(ways)}")

    def _of_psfs(self, physics: BlurOperator, task: str) -> ShiftVaryingBlur:
        if not isinstance(physics, ShiftVaryingBlur):
            raise ValueError(f"a {type(physics).__name__} cannot {task}")
        return physics

    def _sensor(self, shape: Shape) -> Shape:
        return *shape[:-2], shape[-2] * self.binning, shape[-1] * self.binning

    def _corner(self, axes: int) -> Shape:
        """The ``offset`` along so many axes."""
        if len(self.offset or ()) > axes:
            raise ValueError(f"got --offset {by(self.offset or ())} for a 2-D blur; give ROW,COL")
        return (0, 0, 0, *(self.offset or ()))[-axes:]

    def _fitted(self, physics: BlurOperator, shape: Shape) -> BlurOperator:
        size = physics.shape
        if self.offset or self.binning != 1:
            physics = self._of_psfs(physics, "be cropped or binned")
            if self.offset and self.saved is not None and len(shape) == 2:
                physics = physics.cropped(self._corner(2), self._sensor(shape))
            physics = physics.binned(self.binning)
        if physics.shape != shape:
            raise ValueError(
                f"the image is {by(shape[-2:])}, but {self.psf} is for {by(size[-2:])}; "
                "for a crop of the sensor give --offset, and for a binned frame --binning"
            )
        if self.boundary not in (None, physics.boundary):
            physics = physics.rebuild(physics.arguments() | {"boundary": self.boundary})
        return physics

    def _from_stack(self, stack: PSFStack, image: Image, channels: int) -> BlurOperator:
        shape, places, axes = self._sensor(image.shape), stack.places, len(image.shape)
        psfs = stack.for_image(image, channels, self.binning, self.psf_background)
        nodes = psfs.reshape(-1, *psfs.shape[-axes - 1 :])
        if (
            self.offset
            and places is None
            and (np.array(psfs.shape[:axes]) > 1)[-len(self.offset) :].any()
        ):
            raise ValueError("a crop needs a saved operator or PSF positions on the sensor")
        if (
            places is not None
            and not stack.table
            and _opposite(stack.image.metadata.row_order, image)
        ):
            if self.offset:
                raise ValueError(
                    f"the rows of {self.psf} run the other way; a crop needs --positions"
                )
            places = _turned(places, shape)
        if places is not None and self.offset:
            places = places - self._corner(axes)
        elif places is not None and len(places) > 1 and _far_outside(places, shape):
            raise ValueError(
                f"{stack.table or self.psf} reaches x = {places[:, -1].max():g}, y = "
                f"{places[:, -2].max():g}, far outside the {by(image.shape[-2:])} image; "
                "give positions in its pixels, or --offset for a crop of the sensor, or --binning"
            )
        voxel = self._voxel(image, stack.image.voxel_size) if image.depth else None
        if self.centre_psf:
            nodes = focus.centred(nodes)
            psfs = nodes.reshape(*psfs.shape[:-axes], *nodes.shape[2:])
        physics = ShiftVaryingBlur(
            psfs, shape, positions=places, normalize=self.normalize, voxel_size=voxel
        )
        if image.depth and not self.planes and focus.core(nodes).any(1).all():
            logger.warning(
                "the PSF's core lies %d planes, %d rows and %d columns off its centre, which "
                "shifts the result; --centre-psf moves it there",
                *focus.off_centre(nodes),
            )
        return physics

    def _refitted(self, saved: BlurOperator, image: Image) -> BlurOperator:
        """A saved 3-D operator on the image's planes. Depths count from the first plane of each.

        One that is the same across the field fits any width and height too.
        """
        if not isinstance(saved, ShiftVaryingBlur):
            return saved
        arguments, own, meta = saved.arguments(), saved.voxel_size, image.metadata
        places, shape = saved.positions - self._corner(3), self._sensor(image.shape)
        if len(np.unique(places[:, 1:], axis=0)) > 1:
            if self.offset:
                check_crop(self._corner(3)[1:], shape[1:], saved.shape[1:])
            else:
                shape = shape[0], *saved.shape[1:]
        if own:
            sampling = (own[0], own[1:]), (meta.z_step, meta.pixel_size)
            arguments["psfs"] = resampled(arguments["psfs"].numpy(), *sampling, self.binning)
            places[:, 0] *= own[0] / (meta.z_step or own[0])
        if shape != saved.shape or self.offset:
            arguments |= {"place": None} | ({"boundary": "open"} if self.offset else {})
        changes = {"shape": shape, "positions": places, "voxel_size": self._voxel(image, own)}
        return saved.rebuild(arguments | changes)

    def _voxel(self, image: Image, own: tuple[float, ...] | None) -> tuple[float, ...] | None:
        """The image's voxel before binning, with the PSF's ``own`` for what it does not state."""
        step, pixel = image.metadata.z_step or (own and own[0]), image.metadata.pixel_size
        sides = (pixel[0] / self.binning, pixel[1] / self.binning) if pixel else own and own[1:]
        return (step, *sides) if step and sides else None

    def _upright(self, saved: BlurOperator, image: Image) -> BlurOperator:
        """An operator has the row order of the frames that it was measured in."""
        if not _opposite(saved.report.get("row_order"), image):
            return saved
        if not isinstance(saved, ShiftVaryingBlur) or saved.psf_shape[-2] % 2 == 0:
            raise ValueError(f"{self.psf} is for frames whose rows run {saved.report['row_order']}")
        logger.warning("turned the operator over: its rows run the other way than the image's")
        arguments, places = saved.arguments(), _turned(saved.positions, saved.shape)
        return saved.rebuild(arguments | {"psfs": arguments["psfs"].flip(-2), "positions": places})


def _may_be_deep(image: Image) -> bool:
    """Whether it has depths, or unnamed stacks of which one may be that."""
    return bool(image.depth_axis) or ("Z" not in image.axes and image.axes.count("Q") > 1)


def _opposite(order: str | None, image: Image) -> bool:
    return len({order, image.metadata.row_order} - {None}) == 2


def _far_outside(places: np.ndarray, shape: Shape) -> bool:
    """Only across the field: a stack may well be shallower than the depths that were measured."""
    return bool((abs(places[:, -2:] / shape[-2:] - 0.5) > 0.75).any())


def _turned(places: np.ndarray, shape: Shape) -> np.ndarray:
    turned = places.copy()
    turned[:, -2] = shape[-2] - 1 - places[:, -2]
    return turned
