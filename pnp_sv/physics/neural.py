"""The shift-varying neural operator."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.physics import checks
from pnp_sv.physics.boundary import Boundary, Margin, Place, Shape
from pnp_sv.physics.engines.terms import Terms, responses
from pnp_sv.physics.nodes import Blur, GridNodes, corner_to_corner
from pnp_sv.physics.operator import BlurOperator

# Measured for each pixel: a term's two maps and its spectrum, at the peak while they are made.
_BYTES_A_TERM = 42


class ShiftVaryingNeuralOperator(BlurOperator):
    """L layers, each x ↦ Σᵣ ((x · beforeᵣ) ∗ kᵣ) · afterᵣ, with maps kept at a low resolution.

    Yismaw, Hegde and Asif, "Efficient Methods for Modeling Shift-Varying Operators", Eqs. 2 and 3.
    `learn_operator` fits one to image pairs. Its tensors are parameters, frozen until
    ``requires_grad_()`` is called.

    Args:
        kernels: ``(L, R, C, h, w)``.
        before: ``(L, R, C, n, m)`` values on a grid from corner to corner of the frame, upsampled
            bilinearly. Outside the frame, the nearest holds.
        after: Likewise, on a grid of its own.
        shape: The frame's ``(height, width)``.
        place: Set by `cropped`. The maps then span the whole frame, of which this is a part.

    See `BlurOperator` for ``boundary`` and the other settings.
    """

    channel_axes: ClassVar = {"kernels": 2, "before": 2, "after": 2}
    croppable = True
    kernels: Tensor
    before: Tensor
    after: Tensor

    def __init__(
        self,
        kernels: Any,
        before: Any,
        after: Any,
        shape: Shape,
        *,
        place: Place | None = None,
        **settings: Any,
    ) -> None:
        given = {"kernels": kernels, "before": before, "after": after}
        parts = {name: checks.real_tensor(part, name) for name, part in given.items()}
        shapes = [tuple(part.shape) for part in parts.values()]
        if any(len(s) != 5 or s[:3] != shapes[0][:3] for s in shapes):
            raise ValueError(
                f"got kernels and maps of shapes {shapes}; each must be (L, R, C, ·, ·)"
            )
        layers, _, channels, height, width = shapes[0]
        if layers > 1 and not height % 2 == width % 2 == 1:
            raise ValueError(f"got {height}×{width} kernels; several layers need odd sizes")
        reach = _reach(parts["kernels"], layers)
        super().__init__(shape=shape, psf_shape=reach, channels=channels, **settings)
        for name, part in parts.items():
            self.keep(name, part if part.requires_grad else nn.Parameter(part.float(), False))
        self.place = checks.as_place(place, self.shape)

    @classmethod
    def untrained(
        cls,
        shape: Shape,
        *,
        psf_size: int = 25,
        rank: int = 16,
        layers: int = 1,
        downsample: int = 16,
        channels: int = 1,
        seed: int = 0,
        **settings: Any,
    ) -> Self:
        """A random start near a box blur, with maps ``downsample`` times coarser than pixels."""
        rng, lead = np.random.default_rng(seed), (layers, rank, channels)
        grid = [-(-n // downsample) for n in shape]
        kernels = rng.uniform(0, 2, (*lead, psf_size, psf_size)) / (rank * psf_size**2)
        before, after = rng.normal(1, 0.1, (2, *lead, *grid))
        return cls(kernels, before, after, shape, **settings)

    @property
    def parameter_count(self) -> int:
        return self.kernels.numel() + self.before.numel() + self.after.numel()

    def weight_maps(self) -> tuple[Tensor, Tensor]:
        """The maps before and after the kernels, each ``(L, R, C, H, W)``."""
        frame, place = Margin(self.shape, (1, 1)), _placed(self.shape, self.boundary, self.place)
        return _over_scene(self.before, frame, place), _over_scene(self.after, frame, place)

    def observe(self, scene: Tensor) -> Tensor:
        for layer in self._layers(scene):
            scene = layer(scene)
        return scene

    def backproject(self, frame: Tensor) -> Tensor:
        for layer in reversed(self._layers(frame)):
            frame = layer(frame, transpose=True)
        return frame

    def psfs_at(self, points: np.ndarray) -> Tensor:
        if len(self.kernels) == 1:
            before, after = self.cached("maps", self.kernels, self.weight_maps)
            return responses(self.kernels[0], before[0], after[0], points)
        # Each is the response to an impulse, in a frame that just holds it.
        size, place, psfs = self.psf_shape, _placed(self.shape, self.boundary, self.place), []
        impulse = self.kernels.new_zeros(1, self.channels, *Margin(size, size).scene)
        impulse[..., size[0] - 1, size[1] - 1] = 1
        for corner in points.round().astype(int) - np.array(size) // 2:
            image = impulse
            for layer in self._terms(impulse, size, place.moved(corner)):
                image = layer(image)
            psfs.append(image)
        return torch.cat(psfs)

    def arguments(self) -> dict[str, Any]:
        # Views, which are no parameters, yet pass on any gradient.
        own = {name: getattr(self, name)[:] for name in self.channel_axes}
        return super().arguments() | own | ({"place": self.place} if self.place else {})

    def cropped(self, offset: tuple[int, int], shape: Shape) -> Self:
        """The operator of the part of the sensor whose first pixel is ``offset``, as (row, col)."""
        checks.check_crop(offset, shape, self.shape)
        shared = {name: getattr(self, name) for name in self.channel_axes}
        place = _placed(self.shape, self.boundary, self.place).moved(offset)
        moved = {"shape": shape, "place": place, "boundary": "open"}
        return self.rebuild(self.arguments() | shared | moved)

    def footprint(self, shape: Shape) -> float:
        terms = self.kernels.shape[:3].numel()
        return _BYTES_A_TERM * terms * np.add(shape, self.psf_shape).prod(dtype=float)

    def _layers(self, like: Tensor) -> Sequence[Terms | Blur]:
        if not self._is_coarse_grid():
            return self.cached("layers", like, lambda: self._terms(like, self.shape, self.place))
        name = "fused grid" if (fused := self.fuses(like)) else "grid"
        return [self.cached(name, like, lambda: self._grid(like, fused))]

    def _is_coarse_grid(self) -> bool:
        """Whether this is a grid of PSFs, and its tiles have fewer pixels than all the terms."""
        (layers, rank), grid = self.kernels.shape[:2], np.array(self.before.shape[3:])
        whole = np.array(self.place.whole if self.place else self.shape)
        if layers > 1 or self.after.shape[3:] != (1, 1) or min(grid) < 2 or any(grid > whole):
            return False
        spacing = whole / (grid - 1)
        tiles = (self.shape / spacing + 1) * (2 * spacing + self.psf_shape)
        return bool(tiles.prod() < rank * np.prod(self.margin.scene))

    def _grid(self, like: Tensor, fused: bool) -> Blur:
        """Bilinear maps before the kernels mix node PSFs, each Σᵣ beforeᵣ(node) · kᵣ."""
        parts = self.kernels, self.before, self.after
        kernels, before, after = (part[0].to(like.dtype).to(like.device) for part in parts)
        psfs = torch.einsum("rcn,rchw->nchw", before.flatten(2), kernels * after)
        place = _placed(self.shape, self.boundary, self.place)
        positions = corner_to_corner(self.before.shape[3:], place.whole) - place.corner
        nodes = GridNodes(positions, self.place if self.place and place.circular else None)
        return nodes.blur(psfs, self.margin, self.boundary, fused)

    def _terms(self, like: Tensor, shape: Shape, place: Place | None) -> list[Terms]:
        parts = self.kernels, self.before, self.after
        kernels, before, after = (part.to(like.dtype).to(like.device) for part in parts)
        return [
            layer_terms(kernels[i], before[i], after[i], shape, self.boundary, later, place)
            for i, later in enumerate(reversed(range(len(kernels))))
        ]


def layer_terms(
    kernels: Tensor,
    before: Tensor,
    after: Tensor,
    shape: Shape,
    boundary: Boundary,
    later: int = 0,
    place: Place | None = None,
) -> Terms:
    """One ``(R, C, ·, ·)`` layer. Its output keeps the margin that so many ``later`` ones need."""
    margins = [Margin(shape, _reach(kernels, layers)) for layers in (later + 1, later)]
    place = _placed(shape, boundary, place)
    sides: list[Tensor | None] = []
    for maps, margin in zip((before, after), margins, strict=True):
        constant = maps.shape[2:] == (1, 1)  # It joins the kernel, which halves the work.
        kernels = kernels * maps if constant else kernels
        sides.append(None if constant else _over_scene(maps, margin, place))
    taps = kernels.shape[2], kernels.shape[3]
    return Terms(kernels, sides[0], sides[1], Margin(margins[1].scene, taps))


def _placed(shape: Shape, boundary: Boundary, place: Place | None) -> Place:
    return place or Place((0, 0), shape, boundary == "circular")


def _over_scene(maps: Tensor, margin: Margin, place: Place) -> Tensor:
    """What `upsample` gives for the whole frame, at the pixels of this scene alone."""
    for axis in (-1, -2):
        last = maps.shape[axis] - 1
        knots = place.sources(margin.coordinates[axis], axis) * last / max(place.whole[axis] - 1, 1)
        low, high = (
            maps.index_select(axis, torch.from_numpy(side(knots).astype(int)).to(maps.device))
            for side in (np.floor, np.ceil)
        )
        share = torch.from_numpy(knots % 1).to(maps.dtype).to(maps.device)
        maps = low.lerp(high, share if axis == -1 else share[:, None])
    return maps


def _reach(kernels: Tensor, layers: int) -> Shape:
    """The shape of the PSF of so many layers in a row."""
    return layers * (kernels.shape[-2] - 1) + 1, layers * (kernels.shape[-1] - 1) + 1


def upsample(maps: Tensor, shape: Shape) -> Tensor:
    """Bilinear, from corner to corner, over the last two axes."""
    flat = F.interpolate(maps.flatten(0, -3)[:, None], shape, mode="bilinear", align_corners=True)
    return flat.view(*maps.shape[:-2], *shape)
