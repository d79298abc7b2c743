"""What every blur operator shares: boundaries, caching, the data step and saving."""

import copy
import inspect
import json
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.base.atomic import StrPath
from pnp_sv.base.devices import has_double
from pnp_sv.base.storage import save_tensors
from pnp_sv.kernels.compiler import serves
from pnp_sv.physics.boundary import PAD_MODES, Boundary, Margin, Shape, trailing_index
from pnp_sv.physics.checks import PSFWarning, frame_shape
from pnp_sv.physics.data_step import proximal
from pnp_sv.physics.engines.fused import filters_work
from pnp_sv.physics.lineage import LinearPhysics, ZeroNoise
from pnp_sv.physics.nodes import corner_to_corner
from pnp_sv.physics.power import LocalPower, Power, VolumePower

T = TypeVar("T")

#: The classes that can be saved and loaded, by name. `pnp_sv.physics.loading` lists ours.
OPERATORS: dict[str, type["BlurOperator"]] = {}
# What our blurs and deepinv's call their PSFs. Such a keyword is never meant for a noise model.
_PSF_KEYWORDS = {"psf", "psfs", "kernel", "kernels", "filter", "filters"}
_ALIKE = 0.8  # A keyword that is this similar to one of ours is a misspelling of it.
# A PSF that is computed from the optics' numbers lacks the instrument's own aberrations. One that
# was measured has them, as they were on another day or at another place.
_COMPUTED_ERROR, _MEASURED_ERROR = 0.08, 0.04


class BlurOperator(LinearPhysics, ABC):
    """A linear blur of a frame, with PSFs of at most ``psf_shape``.

    A subclass writes `observe` and its transpose, `backproject`. They map between the frame and
    the scene, which is the frame plus the margin from which light can reach it.

    Args:
        boundary: What lies outside the frame: ``"open"`` (unknown), ``"zero"``, ``"reflect"`` or
            ``"circular"``.
        error: The operator's own inaccuracy: the rms error of ``A x`` as a share of the image's
            intensity range. Solvers count it as noise.
        offset: What the sensor adds to ``A x``, for all channels or for each. Solvers take it off.
        report: Figures from the calibration that made the operator.
    """

    #: Each constructor argument that can hold one entry a channel, with that axis.
    channel_axes: ClassVar[dict[str, int]] = {}
    #: Whether it has ``cropped(offset, shape)``, so that a frame can be solved in blocks.
    croppable: ClassVar[bool] = False
    #: Whether light from one channel reaches another.
    mixes_channels = False
    #: A pixel's sides in any one unit, if they are known. Priors use their ratio.
    voxel_size: tuple[float, ...] | None = None
    _graphs: dict[Any, Any] | None = None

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
        # deepinv's defaults are lambdas, which could not be sent to another process.
        super().__init__(A=None, noise_model=ZeroNoise(), sensor_model=nn.Identity())
        self.noise_model.noise_model = nn.Identity()
        if not isinstance(boundary, str) or boundary not in PAD_MODES:
            raise ValueError(f"got boundary={boundary!r}; use one of {', '.join(PAD_MODES)}")
        if not 0 <= error < 1:
            raise ValueError(f"got error={error}; give a share of the intensity range, 0 to 1")
        self.shape, self.psf_shape = frame_shape(shape, [len(psf_shape)]), psf_shape
        self.boundary, self.channels, self.error = boundary, channels, float(error)
        self.offset: list[float] = np.broadcast_to(np.asarray(offset, float), channels).tolist()
        if not np.isfinite(self.offset).all():
            raise ValueError(f"got offset={offset}; give a finite number, or one for each channel")
        self.report = dict(report or {})
        self.margin = Margin(self.shape, psf_shape)
        self._cache: dict[Any, tuple[Any, Any, list[Tensor]]] = {}

    @property
    def is_builtin(self) -> bool:
        """Whether this package defines the class. A user's subclass may blur in any other way."""
        return type(self).__module__.startswith("pnp_sv.")

    @property
    def sharp_shape(self) -> Shape:
        """That of the images which decide a measurement: with the margin only if it is open."""
        return self.margin.scene if self.boundary == "open" else self.shape

    @property
    def least_error(self) -> float:
        """No PSF is exact: the rms error of ``A x`` that solvers assume if none larger is stated.

        It is a share of the image's local detail, and depends on where the PSFs came from.
        """
        origins = self.report.get("parts", [self.report])
        computed = any("lens" in origin or "microscope" in origin for origin in origins)
        return _COMPUTED_ERROR if computed else _MEASURED_ERROR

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
        if torch.compiler.is_dynamo_compiling():  # The filters are compiled kernels already.
            return torch.compiler.disable(BlurOperator.A)(self, x, **kwargs)
        own = self._with(kwargs)
        return own.observe(own.margin.extend(own._checked(x), PAD_MODES[own.boundary]))

    def A_adjoint(self, y: Tensor, **kwargs: Any) -> Tensor:
        """The exact transpose of `A`."""
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(BlurOperator.A_adjoint)(self, y, **kwargs)
        own = self._with(kwargs)
        return own.margin.fold(own.backproject(own._checked(y)), PAD_MODES[own.boundary])

    def A_dagger(self, y: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """deepinv's least-squares solution."""
        rest = {name: kwargs[name] for name in kwargs.keys() - self._own(kwargs).keys()}
        return LinearPhysics.A_dagger(self._with(kwargs), y, *args, **rest)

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
        """Minimise γ/2 ‖Ax − y‖² + ½ ‖x − z‖², at any scale of the data, with gradients."""
        if (own := self._with(kwargs)) is not self:
            return own.prox_l2(z, y, gamma, solver, max_iter, tol)
        z = z if isinstance(z, Tensor) else torch.full_like(y, z or 0)
        rho = 1 / torch.as_tensor(gamma).to(y)
        rho = rho.reshape(rho.shape + (1,) * (y.ndim - rho.ndim))
        return proximal(self, z, y, rho, self.local_power(y), steps=max_iter, tolerance=tol)

    def psf_at(self, *position: float, **named: float) -> Tensor:
        """The impulse response at ``(row, col)``, or at ``(plane, row, col)`` in a volume.

        It has the ``psf_shape``, after a channel axis if the channels differ.
        """
        return self.psfs_at(self._point(position, named))[0].squeeze(0)

    def psfs_at(self, points: np.ndarray) -> Tensor:
        """The ``(p, C, *psf_shape)`` responses at ``(p, axes)`` points, measured with impulses.

        Light that leaves the frame cannot be measured so, and reads as zero. A subclass that knows
        its PSFs overrides this.
        """
        before, after = np.transpose(self.margin.widths)
        padding = np.transpose([after, before])[::-1].ravel().tolist()
        pixels = points.round().clip(0, np.array(self.shape) - 1).astype(int)
        responses = self._device_holder.new_zeros(len(pixels), self.channels, *self.psf_shape)
        for response, pixel in zip(responses, pixels, strict=True):
            scene = response.new_zeros(1, self.channels, *self.margin.scene)
            scene[trailing_index(pixel + before)] = 1
            padded = F.pad(self.observe(scene).detach(), padding)
            response.copy_(padded[0][trailing_index(map(slice, pixel, pixel + self.psf_shape))])
        return responses

    def psf_grid(self, grid: Shape) -> Tensor:
        """The ``(*grid, C, *psf_shape)`` PSFs on a grid from corner to corner."""
        return self.psfs_at(corner_to_corner(grid, self.shape)).unflatten(0, grid)

    def variation_length(self) -> tuple[float, ...]:
        """The distance along each axis over which the PSF changes noticeably."""
        return tuple(n / 8 for n in self.shape)

    def footprint(self, shape: Shape) -> float:
        """The bytes that a crop of this shape holds, where that is far more than a few images."""
        return 0

    def local_power(self, like: Tensor, *, learning: bool = False) -> Power:
        """|H|² over the field: a model of A Aᵀ that is easy to invert."""
        kind = LocalPower if len(self.shape) == 2 else VolumePower
        with torch.set_grad_enabled(learning):
            return self.cached("power", like, lambda: kind.of(self, like))

    def arguments(self) -> dict[str, Any]:
        """Constructor arguments that rebuild the operator: tensors, and values that fit JSON."""
        names = "shape", "boundary", "error", "offset", "report"
        return {name: getattr(self, name) for name in names}

    def channel(self, index: int) -> Self:
        """The operator of one channel."""
        if self.channels == 1:
            return self
        arguments: dict[str, Any] = self.arguments() | {"offset": self.offset[index]}
        for name, axis in self.channel_axes.items():
            if arguments[name].shape[axis] > 1:
                arguments[name] = arguments[name].narrow(axis, index, 1)
        return self.rebuild(arguments)

    def changed(self, **keywords: Any) -> Self:
        """The operator with other values of its constructor's arguments, such as ``psfs=``."""
        if not (changes := self._own(keywords, strict=True)):
            return self
        # The tensors themselves, so that those which are being trained go on being trained.
        arguments = self.arguments()
        arguments |= {name: part for name, part in self.named_parameters() if name in arguments}
        self._check_rebuilds(arguments)
        try:
            return self.rebuild(arguments | changes)
        except TypeError as error:
            raise ValueError(f"cannot change {', '.join(changes)} ({error})") from error

    def update_parameters(self, **kwargs: Any) -> None:
        """Become the `changed` operator, as deepinv's ``update`` asks. The noise model stays."""
        if (other := self._with(kwargs)) is self:
            return
        other.noise_model, other.sensor_model = self.noise_model, self.sensor_model
        other._device_holder = self._device_holder
        kept = vars(LinearPhysics()).keys() - {"_parameters", "_buffers", "_modules"}
        self.__dict__.update({name: part for name, part in vars(other).items() if name not in kept})

    @classmethod
    def rebuild(cls, arguments: Mapping[str, Any]) -> Self:
        """The inverse of `arguments`. It does not repeat the warnings of the first building."""
        with warnings.catch_warnings(action="ignore", category=PSFWarning):
            return cls(**arguments)

    def save(self, path: StrPath) -> None:
        """Write a safetensors file for `load_physics`."""
        kind, arguments = type(self).__name__, self.arguments()
        if OPERATORS.get(kind) is not type(self):
            raise ValueError(
                f"load_physics could not open a saved {kind}; first add the class to "
                "pnp_sv.physics.loading.OPERATORS, under its name"
            )
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        try:
            plain = json.loads(json.dumps({k: v for k, v in arguments.items() if k not in tensors}))
        except TypeError as error:
            raise ValueError(f"a saved {kind} holds only tensors and JSON ({error})") from error
        self._check_rebuilds(plain | tensors)
        save_tensors(path, "operator", tensors, {"class": kind, "arguments": plain})

    def cached(self, name: str, like: Tensor, build: Callable[[], T]) -> T:
        """Build once for each dtype and device, and again when the operator's tensors change."""
        key, tensors = (name, like.dtype, like.device), [*self.parameters(), *self.buffers()]
        if self._learning():
            kept = {} if self._graphs is None else self._graphs
            return kept[key] if key in kept else kept.setdefault(key, build())
        stamp = [(t.data_ptr(), 0 if t.is_inference() else t._version) for t in tensors]
        if key not in self._cache or self._cache[key][0] != stamp:
            with torch.inference_mode(False), torch.no_grad():
                # Holding the tensors' memory keeps new ones from taking the same addresses.
                self._cache[key] = stamp, build(), [tensor.detach() for tensor in tensors]
        return self._cache[key][1]

    def for_one_pass(self) -> Self:
        """If it is learning, a copy that keeps what it builds, and serves one backward pass."""
        if not self._learning():
            return self
        other = copy.copy(self)
        other._graphs = {}
        return other

    def fuses(self, like: Tensor) -> bool:
        """Whether compiled kernels can filter ``like``. They give no gradient to the operator."""
        return serves(like) and not self._learning() and filters_work(len(self.shape))

    def keep(self, name: str, tensor: Tensor) -> None:
        """Hold a tensor as a parameter if it is one, and as a buffer otherwise."""
        if isinstance(tensor, nn.Parameter):
            self.register_parameter(name, tensor)
        else:
            self.register_buffer(name, tensor)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Serves ``to(device)``. PSFs are float64 only where the device can hold that."""
        if not has_double(fn(torch.empty(0)).device):
            super()._apply(lambda part: part.float() if part.dtype == torch.float64 else part)
        return super()._apply(fn, recurse)

    def __setattr__(self, name: str, value: Any) -> None:
        """A new value of a setting, such as ``boundary``, outdates all that was built with it."""
        super().__setattr__(name, value)
        if name in ("boundary", "normalize", "voxel_size"):
            self._cache = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cache": {}}

    def extra_repr(self) -> str:
        return f"shape={self.shape}, psf_shape={self.psf_shape}, boundary={self.boundary!r}"

    def _learning(self) -> bool:
        tensors = *self.parameters(), *self.buffers()
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)

    def _point(self, position: tuple[float, ...], named: dict[str, float]) -> np.ndarray:
        names = ("plane", "row", "col")[-len(self.shape) :]
        position += tuple(named.pop(name, np.nan) for name in names[len(position) :])
        if named or len(position) != len(names) or not np.isfinite(position).all():
            raise ValueError(
                f"got the position {position}; give finite pixel coordinates ({', '.join(names)})"
            )
        return np.array([position], float)

    def _with(self, keywords: Mapping[str, Any]) -> Self:
        """`changed`, for deepinv's calls, which also pass the keywords of noise and other parts."""
        return self.changed(**self._own(keywords)) if keywords else self

    def _own(self, keywords: Mapping[str, Any], *, strict: bool = False) -> dict[str, Any]:
        """Those of the ``keywords`` that name an argument or a tensor of this operator.

        Any other is refused if the call is ``strict``, and always if it looks like one of them.
        """
        if not keywords:
            return {}
        parameters = inspect.signature(type(self)).parameters
        names = {*self.arguments(), *parameters, *self.state_dict()}
        given = {name: value for name, value in keywords.items() if value is not None}
        for name in sorted(given.keys() - names):
            near = get_close_matches(name, names, 1, _ALIKE)
            if strict or near or name in _PSF_KEYWORDS:
                advice = f"an argument of its constructor: {', '.join(parameters)}"
                raise ValueError(
                    f"got {name}=, which a {type(self).__name__} does not have; give "
                    + (f"{near[0]}=" if near else advice)
                )
        return {name: value for name, value in given.items() if name in names}

    @torch.no_grad()
    def _check_rebuilds(self, arguments: Mapping[str, Any]) -> None:
        """Refuse a user's class if its `arguments` build an operator that blurs differently."""
        if type(self).__module__.startswith("pnp_sv."):
            return
        x = torch.rand(1, self.channels, *self.shape, generator=torch.Generator().manual_seed(0))
        x = x.to(self._device_holder.device)
        try:
            same = self.rebuild(arguments).to(x.device).A(x).allclose(self.A(x), atol=1e-6)
        except (TypeError, ValueError):
            same = False
        if not same:
            raise ValueError(
                f"{type(self).__name__}.arguments() does not rebuild this operator; add to it "
                "every argument of the constructor"
            )

    def _checked(self, x: Tensor) -> Tensor:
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
