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
from pnp_sv.physics.boundary import Boundary, Place, Shape
from pnp_sv.physics.nodes import Blur, corner_to_corner, nodes_at
from pnp_sv.physics.operator import BlurOperator
from pnp_sv.physics.pedestal import without_pedestal
from pnp_sv.physics.power import aspect
from pnp_sv.physics.resampling import bin_psfs, resample_psfs

# How messages name a PSF's axes, a grid's and a position's, in an image and in a volume.
_AXES = {
    2: ("h, w", "rows, cols", "rows and columns"),
    3: ("d, h, w", "depths, rows, cols", "planes, rows and columns"),
}
# The entries of a report that hold for one size of pixel only.
_OPTICS = "lens", "microscope", "parts"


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
        psf_voxel_size: That of the PSFs, if it differs. They are resampled to the frame's.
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
        place: Place | None = None,
        **settings: Any,
    ) -> None:
        psfs, shape = checks.real_tensor(psfs, "PSFs"), checks.frame_shape(shape, (2, 3))
        places, counts = _arrange(tuple(psfs.shape), shape, positions)
        if pedestal != 0:
            checks.check_unwrapped(psfs.reshape(*counts, *psfs.shape[-len(shape) :]))
            if not (psfs.requires_grad or isinstance(psfs, torch.nn.Parameter)):
                psfs = torch.from_numpy(without_pedestal(psfs.numpy(), len(shape), pedestal))
            elif pedestal:
                raise ValueError("got a pedestal for PSFs that are learned; take it off first")
        voxel = checks.voxel_sides(voxel_size, "voxel_size", len(shape))
        if own := checks.voxel_sides(psf_voxel_size, "psf_voxel_size", len(shape)):
            if voxel is None:
                raise ValueError("got psf_voxel_size alone; give the frame's voxel_size too")
            checks.check_unwrapped(psfs.reshape(*counts, *psfs.shape[-len(shape) :]))
            ratio = np.divide(voxel, own).tolist()
            psfs = torch.from_numpy(resample_psfs(psfs.detach().cpu().numpy(), ratio))
        taps = tuple(psfs.shape[-len(shape) :])
        super().__init__(shape=shape, psf_shape=taps, channels=counts[1], **settings)
        self.voxel_size = voxel
        self.keep("psfs", psfs)
        if normalize not in (True, False):
            raise ValueError(f"got normalize={normalize!r}; give True or False")
        self.nodes, self.normalize = nodes_at(places, checks.as_place(place, self.shape)), normalize
        stack = psfs.reshape(*counts, *taps)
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
            warnings.filterwarnings("ignore", ".*off centre", checks.PSFWarning)
            return cls(shape=shape, boundary=boundary, pedestal=0, **vars(field))

    @classmethod
    def rebuild(cls, arguments: Mapping[str, Any]) -> Self:
        """The PSFs are used as given, since any pedestal came off in the first building."""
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

    def observe(self, scene: Tensor) -> Tensor:
        return self._filter(scene)(scene)

    def backproject(self, frame: Tensor) -> Tensor:
        return self._filter(frame)(frame, transpose=True)

    def psfs_at(self, points: np.ndarray) -> Tensor:
        nodes, weights = self.nodes.mix(points)
        kernels = self.kernels
        shares = torch.from_numpy(weights).to(kernels)
        mixed = kernels.new_zeros(len(points), *kernels.shape[1:])
        for point, k in np.argwhere(weights).tolist():
            mixed[point].addcmul_(kernels[nodes[point, k]], shares[point, k])
        return mixed

    def variation_length(self) -> tuple[float, ...]:
        return tuple(map(float, self.nodes.spacing(self.shape)))

    def footprint(self, shape: Shape) -> float:
        """A volume's spectra: each node's window, widened by the PSF, at four bytes a voxel."""
        if len(shape) == 2:
            return 0
        windows = np.divide(shape, self.variation_length())
        sides = np.where(windows > 0, np.multiply(shape, 2), shape)
        sides = sides + (np.ceil(windows) + 1) * self.psf_shape
        return 4 * self.channels * float(sides.prod()) + 3 * self.psfs.nbytes

    def work(self, like: Tensor) -> float:
        """The time to blur an image, in that of one pixel of one term of a low-rank form."""
        return self._filter(like).work

    def arguments(self) -> dict[str, Any]:
        own = {
            "psfs": self.psfs.reshape(-1, self.channels, *self.psf_shape),
            "positions": torch.from_numpy(self.positions),
            "normalize": self.normalize,
        }
        optional = {"place": self.nodes.place, "voxel_size": self.voxel_size}
        return super().arguments() | own | {name: v for name, v in optional.items() if v}

    def cropped(self, offset: Shape, shape: Shape) -> Self:
        """The operator of the part of the sensor whose first pixel is at ``offset``."""
        checks.check_crop(offset, shape, self.shape)
        moved = {"shape": shape, "positions": self.positions - offset, "boundary": "open"}
        ring = Place((0,) * len(shape), self.shape, True)
        place = ring if self.boundary == "circular" else self.nodes.place
        return self.rebuild(self.arguments() | moved | {"place": place and place.moved(offset)})

    def binned(self, factor: int | Sequence[int]) -> Self:
        """The operator of the sensor with ``factor`` × ``factor`` pixels joined into one.

        A factor for each axis bins a volume's planes too.
        """
        factors = np.array(
            [1, factor, factor][-len(self.shape) :] if np.isscalar(factor) else factor
        )
        fits = factors.shape == (len(self.shape),) and (factors <= self.shape).all()
        if not fits or (factors % 1).any() or factors.min() < 1:
            raise ValueError(f"got a binning of {factor}; give a whole number of pixels")
        factors, same = factors.astype(int), factors.max() == 1
        report = {k: v for k, v in self.report.items() if same or k not in _OPTICS}
        psfs = bin_psfs(self.kernels.detach(), factors.tolist())
        return self._on_bins(factors, psfs, self.voxel_size, report)

    def downsampled(self, factors: Shape) -> Self:
        """The operator from a scene that is sampled at the centres of bins, to the bins' means.

        It is exact for a scene and PSFs that have no detail finer than the bins.
        """
        psfs = bin_psfs(self.kernels, factors, points=True)
        voxel = self.voxel_size or (aspect(None), 1.0, 1.0)[-len(factors) :]
        return self._on_bins(np.array(factors), psfs, voxel, self.report)

    def _on_bins(
        self, factors: np.ndarray, psfs: Tensor, voxel: tuple[float, ...] | None, report: Any
    ) -> Self:
        changes = {
            "psfs": psfs,
            "shape": tuple((self.shape // factors).tolist()),
            "positions": (self.positions + 0.5) / factors - 0.5,
            "voxel_size": voxel and (factors * voxel).tolist(),
            "place": None,
            "report": report,
        }
        return self.rebuild(self.arguments() | changes)

    def _filter(self, like: Tensor) -> Blur:
        fused = self.fuses(like)

        def build() -> Blur:
            kernels = self.kernels.to(like.dtype).to(like.device)
            return self.nodes.blur(kernels, self.margin, self.boundary, fused)

        return self.cached("fused filter" if fused else "filter", like, build)


def _arrange(given: Shape, shape: Shape, positions: Any) -> tuple[np.ndarray, tuple[int, int]]:
    """The nodes' positions, and the numbers of nodes and channels in PSFs of shape ``given``."""
    axes = len(shape)
    lead = given[:-axes]
    taps, grid, names = _AXES[axes]
    if positions is None:
        if len(given) - axes not in (0, axes, axes + 1) and lead != (1,):
            raise ValueError(
                f"got PSFs of shape {given} and no positions; give one ({taps}) PSF, a ({grid}, "
                f"{taps}) or ({grid}, C, {taps}) grid, or (n, {taps}) with positions"
            )
        places = corner_to_corner((*lead, 1, 1, 1)[:axes], shape)
    else:
        places = checks.real_tensor(positions, "positions").detach().numpy()
        if places.shape[-1:] != (axes,):
            raise ValueError(f"got positions of shape {places.shape}; give (n, {axes}) {names}")
        places = places.reshape(-1, axes)
        if len(given) < axes or len(places) not in (math.prod(lead), math.prod(lead[:-1] or [0])):
            raise ValueError(
                f"got PSFs of shape {given} and {len(places)} positions; give one position a PSF"
            )
    return places, (len(places), math.prod(lead) // len(places))
