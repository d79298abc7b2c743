"""The shift-varying neural operator."""

from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.physics import checks
from pnp_sv.physics.boundary import Boundary, CropPlace, Margin, Shape
from pnp_sv.physics.engines.layers import LayerEngine, Layers, chained_psf_shape, upsample_to_scene
from pnp_sv.physics.engines.terms import TermEngine, impulse_responses
from pnp_sv.physics.operator import BlurOperator

# The peak memory of a term's two maps and its spectrum, for each pixel. It was measured.
_BYTES_PER_TERM = 42


class ShiftVaryingNeuralOperator(BlurOperator):
    """L layers, each x ↦ Σᵣ ((x · beforeᵣ) ∗ kᵣ) · afterᵣ, with maps kept at a low resolution.

    Yismaw, Hegde and Asif, "Efficient Methods for Modeling Shift-Varying Operators", Eqs. 2 and 3.
    `learn_operator` fits one to image pairs. Its tensors are parameters, frozen until
    ``requires_grad_()`` is called.

    Args:
        kernels: ``(L, R, C, h, w)``.
        before: ``(L, R, C, n, m)`` values on a grid from corner to corner of the frame, upsampled
            bilinearly. Outside the frame, the nearest holds.
        after: The maps that apply after the kernels, in the same layout, on a grid of any size.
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
        place: CropPlace | None = None,
        **settings: Any,
    ) -> None:
        given = {"kernels": kernels, "before": before, "after": after}
        tensors = {name: checks.real_tensor(values, name) for name, values in given.items()}
        shapes = [tuple(tensor.shape) for tensor in tensors.values()]
        if any(len(sides) != 5 or sides[:3] != shapes[0][:3] for sides in shapes):
            raise ValueError(
                f"got kernels and maps of shapes {shapes}; each must be (L, R, C, ·, ·)"
            )
        layers, _, channels, height, width = shapes[0]
        if layers > 1 and (height % 2 == 0 or width % 2 == 0):
            raise ValueError(f"got {height}×{width} kernels; several layers need odd sizes")
        psf_shape = chained_psf_shape(tensors["kernels"], layers)
        super().__init__(shape=shape, psf_shape=psf_shape, channels=channels, **settings)
        for name, tensor in tensors.items():
            if not tensor.requires_grad:
                tensor = nn.Parameter(tensor.float(), requires_grad=False)
            self.register_tensor(name, tensor)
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
        rng = np.random.default_rng(seed)
        terms = layers, rank, channels
        grid = [-(-n // downsample) for n in shape]
        # On average, a layer's kernels sum to 1 and its maps are 1.
        kernels = rng.uniform(0, 2, (*terms, psf_size, psf_size)) / (rank * psf_size**2)
        before, after = rng.normal(1, 0.1, (2, *terms, *grid))
        return cls(kernels, before, after, shape, **settings)

    @property
    def parameter_count(self) -> int:
        return self.kernels.numel() + self.before.numel() + self.after.numel()

    def weight_maps(self) -> tuple[Tensor, Tensor]:
        """The maps before and after the kernels, each ``(L, R, C, H, W)``."""
        no_margin = Margin(self.shape, (1, 1))
        place = self._form(self.kernels).full_frame
        before = upsample_to_scene(self.before, no_margin, place)
        after = upsample_to_scene(self.after, no_margin, place)
        return before, after

    def observe(self, scene: Tensor) -> Tensor:
        return self._cached_engine(scene, self._form).forward(scene)

    def backproject(self, frame: Tensor) -> Tensor:
        return self._cached_engine(frame, self._form).adjoint(frame)

    def psfs_at(self, points: np.ndarray) -> Tensor:
        if len(self.kernels) == 1:
            before, after = self.cached("maps", self.kernels, self.weight_maps)
            return impulse_responses(self.kernels[0], before[0], after[0], points)
        # Each PSF of several layers is the response to an impulse, in a crop that just holds it.
        size = self.psf_shape
        impulse = self.kernels.new_zeros(1, self.channels, *Margin(size, size).scene)
        impulse[..., size[0] - 1, size[1] - 1] = 1
        layers = self._form(impulse)
        psfs = []
        for corner in points.round().astype(int) - np.array(size) // 2:
            crop = replace(layers, shape=size, place=layers.full_frame.moved(corner))
            psfs.append(LayerEngine(crop).forward(impulse))
        return torch.cat(psfs)

    def arguments(self) -> dict[str, Any]:
        # A view of a parameter is a plain tensor, yet passes on any gradient.
        views = {name: getattr(self, name)[:] for name in self.channel_axes}
        return super().arguments() | views | ({"place": self.place} if self.place else {})

    def cropped(self, offset: Shape, shape: Shape) -> Self:
        """The operator of the part of the sensor whose first pixel is ``offset``, as (row, col)."""
        checks.check_crop(offset, shape, self.shape)
        parameters = {name: getattr(self, name) for name in self.channel_axes}
        place = self._form(self.kernels).full_frame.moved(offset)
        changes = {"shape": shape, "place": place, "boundary": "open"}
        return self.rebuild(self.arguments() | parameters | changes)

    def footprint(self, shape: Shape) -> float:
        terms = self.kernels.shape[:3].numel()
        return _BYTES_PER_TERM * terms * np.add(shape, self.psf_shape).prod(dtype=float)

    def _form(self, like: Tensor) -> Layers:
        tensors = self.kernels, self.before, self.after
        kernels, before, after = (tensor.to(like.dtype).to(like.device) for tensor in tensors)
        return Layers(kernels, before, after, self.shape, self.boundary, self.place)


def layer_terms(
    kernels: Tensor, before: Tensor, after: Tensor, shape: Shape, boundary: Boundary
) -> TermEngine:
    """The engine of one layer of ``(R, C, ·, ·)`` tensors, for a fit that needs no operator."""
    return TermEngine(Layers(kernels[None], before[None], after[None], shape, boundary).terms(0))


def upsample(maps: Tensor, shape: Shape) -> Tensor:
    """Interpolate the last two axes bilinearly to ``shape``, from corner to corner."""
    flat = F.interpolate(maps.flatten(0, -3)[:, None], shape, mode="bilinear", align_corners=True)
    return flat.view(*maps.shape[:-2], *shape)
