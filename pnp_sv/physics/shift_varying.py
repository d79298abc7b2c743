"""Blur by PSFs that are known at some positions and mixed in between."""

import json
import warnings
from dataclasses import asdict
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from pnp_sv.optics import Lens, SeidelLens
from pnp_sv.physics import checks
from pnp_sv.physics.boundary import Boundary, Place, Shape
from pnp_sv.physics.nodes import corner_to_corner, nodes_at
from pnp_sv.physics.operator import BlurOperator
from pnp_sv.physics.resampling import bin_psfs
from pnp_sv.physics.strips import StripFilter
from pnp_sv.physics.tiles import TiledFilter


class ShiftVaryingBlur(BlurOperator):
    """y = Σₙ kₙ ∗ (wₙ · x): each source pixel spreads by its own mix of the nodes' PSFs.

    The weights wₙ are bilinear on a grid and linear on the triangles between scattered positions.
    Beyond the outermost nodes, the nearest holds. A PSF's centre is index ``size // 2``.

    Args:
        psfs: One ``(h, w)`` PSF, a ``(rows, cols, h, w)`` grid from corner to corner, or
            ``(n, h, w)`` with ``positions``. For PSFs that differ per channel, put a channel axis
            before ``h``: ``(rows, cols, C, h, w)`` or ``(n, C, h, w)``.
        shape: The frame's ``(height, width)``.
        positions: ``(n, 2)`` rows and columns in pixels of the frame, in any order.
        normalize: Scale each PSF to unit sum. False keeps vignetting.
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
        place: Place | None = None,
        **settings: Any,
    ) -> None:
        psfs = checks.real_tensor(psfs, "PSFs")
        places, layout = _arrange(tuple(psfs.shape), checks.frame_shape(shape), positions)
        super().__init__(shape=shape, psf_shape=layout[2:], channels=layout[1], **settings)
        self.keep("psfs", psfs)
        if normalize not in (True, False):
            raise ValueError(f"got normalize={normalize!r}; give True or False")
        self.nodes, self.normalize = nodes_at(places, checks.as_place(place, self.shape)), normalize
        stack = psfs.reshape(layout)
        checks.check_light(stack if normalize else stack.abs().sum(0, keepdim=True))
        checks.check_unwrapped(stack)
        checks.warn_if_suspicious(stack)

    @classmethod
    def from_lens(
        cls,
        lens: Lens,
        shape: Shape,
        *,
        grid: Shape = (9, 9),
        psf_size: int | None = None,
        centred: bool = False,
        boundary: Boundary = "open",
    ) -> Self:
        """Sample a lens whose axis meets the frame's centre, with field height 1 at its corners.

        ``psf_size`` defaults to the box that holds 98% of the light of the widest PSF.
        ``centred`` centres each PSF on its centroid, which leaves distortion out. The ``report``
        records a Seidel lens, so that training can vary it.
        """
        half = (np.array(checks.frame_shape(shape)) - 1) / 2
        positions = corner_to_corner(grid, shape)
        fields = (positions - half) / (np.hypot(*half) or 1)
        if psf_size is None:
            widest = max(fields, key=lambda field: lens.spot_radius(tuple(field)))
            psf_size = lens.psf_size(tuple(widest))
        psfs = torch.stack([lens.psf(tuple(field), psf_size, centred=centred) for field in fields])
        report = {"lens": asdict(lens), "fields": fields.tolist(), "centred": centred}
        known = json.loads(json.dumps(report, default=float)) if type(lens) is SeidelLens else {}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(pedestal|off centre)", checks.PSFWarning)
            return cls(psfs, shape, positions=positions, boundary=boundary, report=known)

    @property
    def positions(self) -> np.ndarray:
        """The ``(n, 2)`` rows and columns of the nodes."""
        return self.nodes.positions.copy()

    @property
    def kernels(self) -> Tensor:
        """The ``(n, C, h, w)`` PSFs as they are applied."""
        kernels = self.psfs.reshape(-1, self.channels, *self.psf_shape)
        return kernels / kernels.sum((2, 3), keepdim=True) if self.normalize else kernels

    def observe(self, scene: Tensor) -> Tensor:
        return self._filter(scene)(scene)

    def backproject(self, frame: Tensor) -> Tensor:
        return self._filter(frame)(frame, transpose=True)

    def psfs_at(self, points: np.ndarray) -> Tensor:
        nodes, weights = self.nodes.mix(points)
        kernels = self.kernels
        shares = torch.from_numpy(weights).to(kernels)[..., None, None, None]
        return torch.stack([(kernels[n] * s).sum(0) for n, s in zip(nodes, shares, strict=True)])

    def variation_length(self) -> tuple[float, float]:
        down, across = self.nodes.spacing(self.shape)
        return float(down), float(across)

    def arguments(self) -> dict[str, Any]:
        own = {
            "psfs": self.psfs.reshape(-1, self.channels, *self.psf_shape),
            "positions": torch.from_numpy(self.positions),
            "normalize": self.normalize,
        }
        return super().arguments() | own | ({"place": self.nodes.place} if self.nodes.place else {})

    def cropped(self, offset: tuple[int, int], shape: Shape) -> Self:
        """The operator of the part of the sensor whose first pixel is ``offset``, as (row, col)."""
        checks.check_crop(offset, shape, self.shape)
        moved = {"shape": shape, "positions": self.positions - offset, "boundary": "open"}
        place = Place((0, 0), self.shape, True) if self.boundary == "circular" else self.nodes.place
        return self.rebuild(self.arguments() | moved | {"place": place and place.moved(offset)})

    def binned(self, factor: int) -> Self:
        """The operator of the sensor with ``factor`` × ``factor`` pixels joined into one."""
        if factor % 1 or not 1 <= factor <= min(self.shape):
            raise ValueError(f"got a binning of {factor}; give a whole number of pixels")
        changes = {
            "psfs": bin_psfs(self.kernels.detach(), int(factor)),
            "shape": (int(self.shape[0] // factor), int(self.shape[1] // factor)),
            "positions": (self.positions + 0.5) / factor - 0.5,
            "place": None,
            "report": {k: v for k, v in self.report.items() if k != "lens" or factor == 1},
        }
        return self.rebuild(self.arguments() | changes)

    def _filter(self, like: Tensor) -> StripFilter | TiledFilter:
        def build() -> StripFilter | TiledFilter:
            kernels = self.kernels.to(like.dtype).to(like.device)
            return self.nodes.blur(kernels, self.margin, self.boundary)

        return self.cached("filter", like, build)


def _arrange(
    given: tuple[int, ...], shape: Shape, positions: Any
) -> tuple[np.ndarray, tuple[int, int, int, int]]:
    """The nodes' positions, and the ``(n, C, h, w)`` that PSFs of shape ``given`` amount to."""
    lead = given[:-2]
    if positions is None:
        if len(given) not in (2, 4, 5) and lead != (1,):
            raise ValueError(
                f"got PSFs of shape {given} and no positions; give one (h, w) PSF, a "
                "(rows, cols, h, w) or (rows, cols, C, h, w) grid, or (n, h, w) with positions"
            )
        places = corner_to_corner((*lead, 1, 1)[:2], shape)
    else:
        places = checks.real_tensor(positions, "positions").detach().numpy()
        if places.shape[-1:] != (2,):
            raise ValueError(f"got positions of shape {places.shape}; give (n, 2) rows and columns")
        places = places.reshape(-1, 2)
        if len(given) < 2 or len(places) not in (np.prod(lead), np.prod(lead[:-1] or [0])):
            raise ValueError(
                f"got PSFs of shape {given} and {len(places)} positions; give one position a PSF"
            )
    return places, (len(places), int(np.prod(lead)) // len(places), given[-2], given[-1])
