"""Blur by PSFs that are known at some positions and mixed in between."""

import inspect
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from pnp_sv.optics import Optics
from pnp_sv.physics import checks
from pnp_sv.physics.boundary import Boundary, CropPlace, Shape
from pnp_sv.physics.engines.protocol import Engine
from pnp_sv.physics.engines.tiles import NodePSFs
from pnp_sv.physics.nodes import corner_to_corner, nodes_at
from pnp_sv.physics.operator import BlurOperator
from pnp_sv.physics.pedestal import without_pedestal
from pnp_sv.physics.resampling import bin_psfs, resample_psfs, voxel_aspect

# Messages use these words for the axes of a PSF, a grid and a position, in an image or a volume.
_AXIS_NAMES = {
    2: ("h, w", "rows, cols", "rows and columns"),
    3: ("d, h, w", "depths, rows, cols", "planes, rows and columns"),
}
# These entries of a report hold for one size of pixel only, so binning drops them.
_OPTICS_KEYS = "lens", "microscope", "parts"
# A half spectrum in single precision takes this much memory for each voxel of its FFT.
_BYTES_PER_VOXEL = 4
# The memory estimate allows for this many copies of the PSFs. A heuristic.
_PSF_COPIES = 3


class ShiftVaryingBlur(BlurOperator):
    """y = Σₙ kₙ ∗ (wₙ · x): each source pixel spreads by its own mix of the nodes' PSFs.

    The weights wₙ are linear along each axis of a grid, and on the triangles or tetrahedra between
    scattered positions. Beyond the outermost nodes, the nearest holds. A PSF's centre is index
    ``size // 2``.

    Args:
        psfs: One ``(h, w)`` PSF, a ``(rows, cols, h, w)`` grid from corner to corner, or
            ``(n, h, w)`` with ``positions``. For PSFs that differ per channel, put a channel axis
            before ``h``: ``(rows, cols, C, h, w)`` or ``(n, C, h, w)``. In a volume a PSF is
            ``(d, h, w)``, and a grid ``(depths, rows, cols)``.
        shape: The frame's ``(height, width)``, or a volume's ``(depth, height, width)``.
        positions: Each PSF's ``(row, col)`` or ``(plane, row, col)`` in the frame, in any order.
        voxel_size: The frame's ``(z, y, x)`` or ``(y, x)`` spacing. Priors use its aspect.
        psf_voxel_size: The PSFs' spacing, if it differs. They are resampled to the frame's.
        normalize: Scale each PSF to unit sum. False keeps vignetting.
        pedestal: A level to take off the PSFs. By default any is found, as under a bead that was
            cut out with its camera offset. With 0, or with gradients, they are used as given.
        place: Set by `cropped`, for a part of a circular frame.

    See `BlurOperator` for ``boundary`` and the other settings.
    """

    channel_axes: ClassVar = {"psfs": 1}
    croppable = True
    psfs: Tensor

    def __init__(
        self,
        psfs: Any,
        shape: Shape,
        *,
        positions: Any = None,
        normalize: bool = True,
        pedestal: float | None = None,
        voxel_size: Sequence[float] | None = None,
        psf_voxel_size: Sequence[float] | None = None,
        place: CropPlace | None = None,
        **settings: Any,
    ) -> None:
        psfs = checks.real_tensor(psfs, "PSFs")
        shape = checks.frame_shape(shape, (2, 3))
        axes = len(shape)
        positions, channels = _parse_layout(tuple(psfs.shape), shape, positions)

        def stacked(psfs: Tensor) -> Tensor:
            return psfs.reshape(len(positions), channels, *psfs.shape[-axes:])

        # Both corrections below would hide a PSF that wraps round its box, so that is tested first.
        if pedestal != 0:
            checks.check_unwrapped(stacked(psfs))
            if not (psfs.requires_grad or isinstance(psfs, torch.nn.Parameter)):
                psfs = torch.from_numpy(without_pedestal(psfs.numpy(), axes, pedestal))
            elif pedestal:
                raise ValueError("got a pedestal for PSFs that are learned; take it off first")
        frame_voxel = checks.voxel_sides(voxel_size, "voxel_size", axes)
        psf_voxel = checks.voxel_sides(psf_voxel_size, "psf_voxel_size", axes)
        if psf_voxel is not None:
            if frame_voxel is None:
                raise ValueError("got psf_voxel_size alone; give the frame's voxel_size too")
            checks.check_unwrapped(stacked(psfs))
            ratio = np.divide(frame_voxel, psf_voxel).tolist()
            psfs = torch.from_numpy(resample_psfs(psfs.detach().cpu().numpy(), ratio))

        psf_shape = tuple(psfs.shape[-axes:])
        super().__init__(shape=shape, psf_shape=psf_shape, channels=channels, **settings)
        if normalize not in (True, False):
            raise ValueError(f"got normalize={normalize!r}; give True or False")
        self.register_tensor("psfs", psfs)
        self.normalize = normalize
        self.voxel_size = frame_voxel
        self.nodes = nodes_at(positions, checks.as_place(place, self.shape))

        stack = stacked(psfs)
        # PSFs that keep their vignetting may be dark at some nodes, but not at all of them.
        checks.check_light(stack if normalize else stack.abs().sum(0, keepdim=True))
        checks.check_unwrapped(stack)
        checks.warn_if_suspicious(stack)

    @classmethod
    def from_lens(
        cls,
        lens: Optics,
        shape: Shape,
        *,
        grid: Shape | None = None,
        psf_size: int | Sequence[int] | None = None,
        centred: bool = False,
        boundary: Boundary = "open",
    ) -> Self:
        """Sample a `Lens` over a frame, or a `Microscope` through a volume or in its focal plane.

        A lens's axis meets the frame's centre, with field height 1 at its corners, and ``grid`` is
        9×9. A microscope gets as many depths as its PSF needs. ``psf_size`` defaults to a box that
        holds 98% of the light of the widest PSF, or 95% of a volume's kept planes. ``centred``
        centres each PSF on its centroid, which leaves distortion out. The ``report`` records a
        microscope, or a Seidel lens so that training can vary it.
        """
        shape = checks.frame_shape(shape, (2, 3))
        field = lens.psf_field(shape, grid=grid, size=psf_size, centred=centred)
        with warnings.catch_warnings():
            # A lens's distortion moves its PSFs off centre on purpose.
            warnings.filterwarnings("ignore", ".*off centre", checks.PSFWarning)
            return cls(shape=shape, boundary=boundary, pedestal=0, **vars(field))

    @classmethod
    def rebuild(cls, arguments: Mapping[str, Any]) -> Self:
        """Build from `arguments`, with the PSFs as given: any pedestal has already come off."""
        takes_pedestal = "pedestal" in inspect.signature(cls).parameters
        return super().rebuild({"pedestal": 0, **arguments} if takes_pedestal else arguments)

    @property
    def positions(self) -> np.ndarray:
        """The ``(n, axes)`` positions of the nodes."""
        return self.nodes.positions.copy()

    @property
    def kernels(self) -> Tensor:
        """The ``(n, C, *psf_shape)`` PSFs as they are applied."""
        kernels = self.psfs.reshape(-1, self.channels, *self.psf_shape)
        axes = tuple(range(2, kernels.ndim))
        return kernels / kernels.sum(axes, keepdim=True) if self.normalize else kernels

    def engine(self, like: Tensor) -> Engine:
        """The engine that applies the blur to images of the dtype and device of ``like``."""
        return self._cached_engine(like, self._form)

    def observe(self, scene: Tensor) -> Tensor:
        return self.engine(scene).forward(scene)

    def backproject(self, frame: Tensor) -> Tensor:
        return self.engine(frame).adjoint(frame)

    def psfs_at(self, points: np.ndarray) -> Tensor:
        kernels = self.kernels
        nodes, weights = self.nodes.mix(points)
        weight_tensor = torch.from_numpy(weights).to(kernels)
        mixed = kernels.new_zeros(len(points), *kernels.shape[1:])
        for point, k in np.argwhere(weights).tolist():
            mixed[point].addcmul_(kernels[nodes[point, k]], weight_tensor[point, k])
        return mixed

    def variation_length(self) -> tuple[float, ...]:
        return tuple(map(float, self.nodes.spacing(self.shape)))

    def footprint(self, shape: Shape) -> float:
        """The bytes of a volume's spectra. An image's are small, and count as 0."""
        if len(shape) == 2:
            return 0
        cells = np.divide(shape, self.variation_length())
        # Where the PSF varies, each voxel lies in two windows. Each FFT is also a PSF longer.
        windowed = np.where(cells > 0, np.multiply(shape, 2), shape)
        fft_sides = windowed + (np.ceil(cells) + 1) * self.psf_shape
        spectra = _BYTES_PER_VOXEL * self.channels * float(fft_sides.prod())
        return spectra + _PSF_COPIES * self.psfs.nbytes

    def arguments(self) -> dict[str, Any]:
        arguments = super().arguments() | {
            "psfs": self.psfs.reshape(-1, self.channels, *self.psf_shape),
            "positions": torch.from_numpy(self.positions),
            "normalize": self.normalize,
        }
        optional = {"place": self.nodes.place, "voxel_size": self.voxel_size}
        return arguments | {name: value for name, value in optional.items() if value}

    def cropped(self, offset: Shape, shape: Shape) -> Self:
        """The operator of the part of the sensor whose first pixel is at ``offset``."""
        checks.check_crop(offset, shape, self.shape)
        place = self.nodes.place
        if self.boundary == "circular":
            place = CropPlace((0,) * len(shape), self.shape, circular=True)
        changes = {
            "shape": shape,
            "positions": self.positions - offset,
            "boundary": "open",
            "place": None if place is None else place.moved(offset),
        }
        return self.rebuild(self.arguments() | changes)

    def binned(self, factor: int | Sequence[int]) -> Self:
        """The operator of the sensor with ``factor`` × ``factor`` pixels joined into one.

        A factor for each axis bins a volume's planes too.
        """
        axes = len(self.shape)
        factors = np.array([1, factor, factor][-axes:] if np.isscalar(factor) else factor)
        fits = factors.shape == (axes,) and (factors <= self.shape).all()
        if not fits or (factors % 1).any() or factors.min() < 1:
            raise ValueError(f"got a binning of {factor}; give a whole number of pixels")
        factors = factors.astype(int)
        report = self.report
        if factors.max() > 1:
            report = {key: value for key, value in report.items() if key not in _OPTICS_KEYS}
        psfs = bin_psfs(self.kernels.detach(), factors.tolist())
        return self._on_bins(factors, psfs, self.voxel_size, report)

    def downsampled(self, factors: Shape) -> Self:
        """The operator from a scene that is sampled at the centres of bins, to the bins' means.

        The result is exact for a scene and PSFs that have no detail finer than the bins.
        """
        psfs = bin_psfs(self.kernels, factors, points=True)
        # Unequal factors change the aspect, so the one that priors would assume must be stated.
        voxel_size = self.voxel_size or (voxel_aspect(None), 1.0, 1.0)[-len(factors) :]
        return self._on_bins(np.array(factors), psfs, voxel_size, self.report)

    def _on_bins(
        self, factors: np.ndarray, psfs: Tensor, voxel_size: tuple[float, ...] | None, report: Any
    ) -> Self:
        """The operator with binned ``psfs``. ``voxel_size`` is the size before the binning."""
        changes = {
            "psfs": psfs,
            "shape": tuple((self.shape // factors).tolist()),
            "positions": (self.positions + 0.5) / factors - 0.5,
            "voxel_size": None if voxel_size is None else (factors * voxel_size).tolist(),
            "place": None,
            "report": report,
        }
        return self.rebuild(self.arguments() | changes)

    def _form(self, like: Tensor) -> NodePSFs:
        kernels = self.kernels.to(like.dtype).to(like.device)
        return NodePSFs(kernels, self.nodes, self.margin, self.boundary)


def _parse_layout(array_shape: Shape, frame: Shape, positions: Any) -> tuple[np.ndarray, int]:
    """The ``(n, axes)`` positions of the nodes and the number of channels, for an array of PSFs."""
    axes = len(frame)
    leading = array_shape[:-axes]
    psf_axes, grid_axes, position_axes = _AXIS_NAMES[axes]
    if positions is None:
        if len(array_shape) - axes not in (0, axes, axes + 1) and leading != (1,):
            raise ValueError(
                f"got PSFs of shape {array_shape} and no positions; give one ({psf_axes}) PSF, a "
                f"({grid_axes}, {psf_axes}) or ({grid_axes}, C, {psf_axes}) grid, or "
                f"(n, {psf_axes}) with positions"
            )
        grid = leading[:axes] if len(leading) >= axes else (1,) * axes
        positions = corner_to_corner(grid, frame)
    else:
        positions = checks.real_tensor(positions, "positions").detach().numpy()
        if positions.shape[-1:] != (axes,):
            raise ValueError(
                f"got positions of shape {positions.shape}; give (n, {axes}) {position_axes}"
            )
        positions = positions.reshape(-1, axes)
        # The leading axes count the nodes, except for a last one that may count channels.
        node_counts = math.prod(leading), math.prod(leading[:-1] or [0])
        if len(array_shape) < axes or len(positions) not in node_counts:
            raise ValueError(
                f"got PSFs of shape {array_shape} and {len(positions)} positions; give one "
                "position a PSF"
            )
    return positions, math.prod(leading) // len(positions)
