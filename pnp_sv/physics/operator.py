"""The base class of every blur: what follows from the two methods `observe` and `backproject`."""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.base.atomic import StrPath
from pnp_sv.base.devices import has_double
from pnp_sv.physics.boundary import PAD_MODES, Boundary, Margin, Shape, trailing_index
from pnp_sv.physics.cache import CachingModule
from pnp_sv.physics.checks import PSFWarning, frame_shape
from pnp_sv.physics.data_step import proximal
from pnp_sv.physics.engines.choice import BlurForm, choose_engine
from pnp_sv.physics.engines.fused import can_fuse
from pnp_sv.physics.engines.protocol import Engine
from pnp_sv.physics.keywords import operator_keywords
from pnp_sv.physics.linear import LinearOperator
from pnp_sv.physics.nodes import corner_to_corner
from pnp_sv.physics.preconditioner import ImageSquaredMTF, SquaredMTF, VolumeSquaredMTF
from pnp_sv.physics.saving import check_rebuilds, save_operator_file

# The values of `least_error`, which are heuristics. A PSF that is computed from the optics' numbers
# lacks the instrument's aberrations. A measured one has them, as they were at another time.
_COMPUTED_PSF_ERROR = 0.08
_MEASURED_PSF_ERROR = 0.04
# Where a subclass does not say, its PSF is assumed to change this many times across the frame.
_ASSUMED_VARIATIONS = 8


class BlurOperator(CachingModule, LinearOperator):
    """A linear blur of a frame, with PSFs of at most ``psf_shape``.

    A subclass writes `observe` and its transpose, `backproject`. They map between the frame and
    the scene, which is the frame plus the margin from which light can reach it.

    Args:
        boundary: What lies outside the frame: ``"open"`` (unknown), ``"zero"``, ``"reflect"`` or
            ``"circular"``.
        error: The inaccuracy of the PSFs: the rms error of ``A x`` as a share of the image's
            intensity range. Solvers count it as noise.
        offset: What the sensor adds to ``A x``, for all channels or for each. Solvers take it off.
        report: Figures from the calibration that made the operator.
    """

    #: The constructor's tensors that can differ between channels, each with its channel axis.
    channel_axes: ClassVar[dict[str, int]] = {}
    #: Whether the class implements `cropped`, so that a frame can be solved in blocks.
    croppable: ClassVar[bool] = False
    #: Whether light from one channel reaches another.
    mixes_channels = False
    #: A pixel's sides in any one unit, if they are known. Priors use their ratio.
    voxel_size: tuple[float, ...] | None = None
    _device_holder: Tensor

    def __init__(
        self,
        *,
        shape: Shape,
        psf_shape: Shape,
        boundary: Boundary = "open",
        channels: int = 1,
        error: float = 0.0,
        offset: float | Sequence[float] = 0.0,
        report: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(boundary, str) or boundary not in PAD_MODES:
            raise ValueError(f"got boundary={boundary!r}; use one of {', '.join(PAD_MODES)}")
        if not 0 <= error < 1:
            raise ValueError(f"got error={error}; give a share of the intensity range, 0 to 1")
        self.shape = frame_shape(shape, [len(psf_shape)])
        self.psf_shape = psf_shape
        self.margin = Margin(self.shape, psf_shape)
        self.boundary = boundary
        self.channels = channels
        self.error = float(error)
        self.offset: list[float] = np.broadcast_to(np.asarray(offset, float), channels).tolist()
        if not np.isfinite(self.offset).all():
            raise ValueError(f"got offset={offset}; give a finite number, or one for each channel")
        self.report = dict(report or {})
        # This buffer follows ``to()``, so that even an operator without tensors knows its device
        # and dtype. deepinv looks for it under this name.
        self.register_buffer("_device_holder", torch.zeros(()), persistent=False)

    @property
    def is_builtin(self) -> bool:
        """Whether this package defines the class. A user's subclass may blur in any other way."""
        return type(self).__module__.startswith("pnp_sv.")

    @property
    def sharp_shape(self) -> Shape:
        """The shape of the unknown image: the scene if the boundary is open, or else the frame."""
        return self.margin.scene if self.boundary == "open" else self.shape

    @property
    def least_error(self) -> float:
        """No PSF is exact: the rms error of ``A x`` that solvers assume if none larger is stated.

        The error is a share of the image's local detail, and depends on where the PSFs came from.
        """
        reports = self.report.get("parts", [self.report])
        computed = any("lens" in report or "microscope" in report for report in reports)
        return _COMPUTED_PSF_ERROR if computed else _MEASURED_PSF_ERROR

    # Applying the operator.

    @abstractmethod
    def observe(self, scene: Tensor) -> Tensor:
        """The frame that the sensor records of a ``(B, C, *margin.scene)`` scene."""

    @abstractmethod
    def backproject(self, frame: Tensor) -> Tensor:
        """The exact transpose of `observe`."""

    def A(self, x: Tensor, **kwargs: Any) -> Tensor:
        """Blur a ``(B, C, *shape)`` frame, continued outward as the boundary says.

        Keywords such as ``psfs=`` hold for this call alone, here and in the methods below.
        """
        if torch.compiler.is_dynamo_compiling():  # The engines are compiled kernels already.
            return torch.compiler.disable(BlurOperator.A)(self, x, **kwargs)
        blur = self._for_call(kwargs)
        scene = blur.margin.extend(blur._validate_input(x), PAD_MODES[blur.boundary])
        return blur.observe(scene)

    def A_adjoint(self, y: Tensor, **kwargs: Any) -> Tensor:
        """The exact transpose of `A`."""
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(BlurOperator.A_adjoint)(self, y, **kwargs)
        blur = self._for_call(kwargs)
        scene = blur.backproject(blur._validate_input(y))
        return blur.margin.fold(scene, PAD_MODES[blur.boundary])

    def prox_l2(
        self,
        z: Tensor | float | None,
        y: Tensor,
        gamma: Tensor | float,
        solver: str | None = None,
        max_iter: int | None = None,
        tol: float | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """Minimise γ/2 ‖Ax − y‖² + ½ ‖x − z‖², at any scale of the data, with gradients.

        The arguments are deepinv's. ``solver`` is ignored: the method is conjugate gradients.
        """
        blur = self._for_call(kwargs)
        if blur is not self:
            return blur.prox_l2(z, y, gamma, solver, max_iter, tol)
        z = z if isinstance(z, Tensor) else torch.full_like(y, z or 0)
        rho = 1 / torch.as_tensor(gamma).to(y)
        rho = rho.reshape(rho.shape + (1,) * (y.ndim - rho.ndim))
        return proximal(self, z, y, rho, self.squared_mtf(y), steps=max_iter, tolerance=tol)

    def uses_kernels(self, like: Tensor) -> bool:
        """Whether compiled kernels, which give PSFs no gradient, can blur images ``like`` this."""
        return not self.is_learning and can_fuse(like, len(self.shape))

    def _cached_engine(self, like: Tensor, form: Callable[[Tensor], BlurForm]) -> Engine:
        """The engine for images ``like`` this. If there is none yet, it is built from ``form``."""
        fused = self.uses_kernels(like)
        name = "fused engine" if fused else "engine"
        return self.cached(name, like, lambda: choose_engine(form(like), fused=fused))

    # What solvers and reports ask about the PSFs.

    def psf_at(self, *position: float, **named: float) -> Tensor:
        """The impulse response at ``(row, col)``, or at ``(plane, row, col)`` in a volume.

        Its shape is ``psf_shape``, after a channel axis if the channels differ.
        """
        return self.psfs_at(self._parse_position(position, named))[0].squeeze(0)

    def psfs_at(self, points: np.ndarray) -> Tensor:
        """The ``(p, C, *psf_shape)`` responses at ``(p, axes)`` points, measured with impulses.

        Light that leaves the frame cannot be measured so, and reads as zero. A subclass that knows
        its PSFs overrides this.
        """
        before, after = np.transpose(self.margin.widths)
        # With this padding, the response to a pixel lies in the box that begins at that pixel.
        padding = np.transpose([after, before])[::-1].ravel().tolist()
        pixels = points.round().clip(0, np.array(self.shape) - 1).astype(int)
        responses = self._device_holder.new_zeros(len(pixels), self.channels, *self.psf_shape)
        for response, pixel in zip(responses, pixels, strict=True):
            impulse = response.new_zeros(1, self.channels, *self.margin.scene)
            impulse[trailing_index(pixel + before)] = 1
            padded = F.pad(self.observe(impulse).detach(), padding)
            box = trailing_index(map(slice, pixel, pixel + self.psf_shape))
            response.copy_(padded[0][box])
        return responses

    def psf_grid(self, grid: Shape) -> Tensor:
        """The ``(*grid, C, *psf_shape)`` PSFs on a grid from corner to corner."""
        return self.psfs_at(corner_to_corner(grid, self.shape)).unflatten(0, grid)

    def variation_length(self) -> tuple[float, ...]:
        """The distance in pixels, along each axis, over which the PSF changes noticeably."""
        return tuple(side / _ASSUMED_VARIATIONS for side in self.shape)

    def footprint(self, shape: Shape) -> float:
        """The bytes that a crop of this shape holds, or 0 if that is only a few images' worth."""
        return 0

    def squared_mtf(self, like: Tensor, *, learning: bool = False) -> SquaredMTF:
        """|H|² over the field: a model of A Aᵀ that is easy to invert.

        With ``learning``, the model passes gradients on to the PSFs.
        """
        model_class = ImageSquaredMTF if len(self.shape) == 2 else VolumeSquaredMTF
        with torch.set_grad_enabled(learning):
            return self.cached("squared MTF", like, lambda: model_class.of(self, like))

    # Other operators, and files, are made from the constructor's arguments.

    def arguments(self) -> dict[str, Any]:
        """Constructor arguments that rebuild the operator: tensors, and values that fit JSON."""
        names = "shape", "boundary", "error", "offset", "report"
        return {name: getattr(self, name) for name in names}

    @classmethod
    def rebuild(cls, arguments: Mapping[str, Any]) -> Self:
        """Build an operator from its `arguments`, without repeating the warnings about its PSFs."""
        with warnings.catch_warnings(action="ignore", category=PSFWarning):
            return cls(**arguments)

    def channel(self, index: int) -> Self:
        """The operator of one channel."""
        if self.channels == 1:
            return self
        arguments: dict[str, Any] = self.arguments() | {"offset": self.offset[index]}
        for name, axis in self.channel_axes.items():
            if arguments[name].shape[axis] > 1:
                arguments[name] = arguments[name].narrow(axis, index, 1)
        return self.rebuild(arguments)

    def cropped(self, offset: Shape, shape: Shape) -> "BlurOperator":
        """The operator of the part of the sensor whose first pixel is at ``offset``.

        A class that is `croppable` overrides this.
        """
        raise NotImplementedError(f"a {type(self).__name__} cannot be cropped")

    def changed(self, **keywords: Any) -> Self:
        """The operator with other values of its constructor's arguments, such as ``psfs=``."""
        changes = operator_keywords(self, keywords, strict=True)
        if not changes:
            return self
        arguments = self.arguments()
        # The new operator shares the parameters themselves, so that training goes on.
        arguments |= {name: tensor for name, tensor in self.named_parameters() if name in arguments}
        check_rebuilds(self, arguments)
        try:
            return self.rebuild(arguments | changes)
        except TypeError as error:
            raise ValueError(f"cannot change {', '.join(changes)} ({error})") from error

    def save(self, path: StrPath) -> None:
        """Write a safetensors file for `load_physics`."""
        save_operator_file(self, path)

    def _for_call(self, keywords: Mapping[str, Any]) -> Self:
        """The operator `changed` by a call's keywords, among which may be a noise model's."""
        return self.changed(**operator_keywords(self, keywords)) if keywords else self

    # Overrides of torch's module, and checks of arguments.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Serve ``to(device)``. PSFs become float32 on a device that has no float64."""
        if not has_double(fn(torch.empty(0)).device):
            super()._apply(lambda t: t.float() if t.dtype == torch.float64 else t)
        return super()._apply(fn, recurse)

    def __setattr__(self, name: str, value: Any) -> None:
        """Empty the cache when a setting changes, since the cache itself watches only tensors."""
        super().__setattr__(name, value)
        if name in ("boundary", "normalize", "voxel_size"):
            self._cache = {}

    def extra_repr(self) -> str:
        return f"shape={self.shape}, psf_shape={self.psf_shape}, boundary={self.boundary!r}"

    def _parse_position(self, position: tuple[float, ...], named: dict[str, float]) -> np.ndarray:
        """The ``(1, axes)`` point that the arguments of `psf_at` give."""
        names = ("plane", "row", "col")[-len(self.shape) :]
        position += tuple(named.pop(name, np.nan) for name in names[len(position) :])
        if named or len(position) != len(names) or not np.isfinite(position).all():
            raise ValueError(
                f"got the position {position}; give finite pixel coordinates ({', '.join(names)})"
            )
        return np.array([position], float)

    def _validate_input(self, x: Tensor) -> Tensor:
        """Refuse a tensor that does not fit the frame. Any dtype but float64 becomes float32."""
        if not isinstance(x, Tensor) or x.shape[2:] != self.shape:
            raise ValueError(
                f"got {type(x).__name__} of shape {tuple(np.shape(x))}; this operator takes "
                f"tensors of shape (B, C, {', '.join(map(str, self.shape))})"
            )
        if self.channels not in (1, x.shape[1]):
            raise ValueError(f"got {x.shape[1]} channels; this operator has {self.channels}")
        if x.is_complex():
            raise ValueError(f"got a tensor of {x.dtype}; this operator takes real values")
        return x if x.dtype == torch.float64 else x.float()
