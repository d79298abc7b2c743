"""Sums of weighted convolutions one after another, with weight maps of low resolution."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pnp_sv.physics.boundary import Boundary, CropPlace, Margin, Shape
from pnp_sv.physics.engines.terms import TermEngine, WeightedKernels
from pnp_sv.physics.engines.tiles import NodePSFs
from pnp_sv.physics.nodes import GridNodes, corner_to_corner


@dataclass(frozen=True)
class Layers:
    """A blur of L layers of R terms, with the arguments of `ShiftVaryingNeuralOperator`."""

    kernels: Tensor
    before: Tensor
    after: Tensor
    shape: Shape
    boundary: Boundary
    place: CropPlace | None = None

    @property
    def rank(self) -> int:
        return self.kernels.shape[1]

    @property
    def margin(self) -> Margin:
        return Margin(self.shape, chained_psf_shape(self.kernels, len(self.kernels)))

    @property
    def full_frame(self) -> CropPlace:
        """Where this frame lies in the one that the maps span, which may be this frame itself."""
        return self.place or CropPlace((0, 0), self.shape, self.boundary == "circular")

    @property
    def grid(self) -> Shape:
        """The rows and columns of the maps that apply before the kernels."""
        return tuple(self.before.shape[3:])

    @property
    def is_psf_grid(self) -> bool:
        """Whether the blur equals a grid of PSFs that are mixed bilinearly.

        That takes one layer whose weights after the kernels are constant.
        """
        if len(self.kernels) > 1 or self.after.shape[3:] != (1, 1):
            return False
        sides = zip(self.grid, self.full_frame.full_shape, strict=True)
        return all(2 <= count <= pixels for count, pixels in sides)

    def as_psf_grid(self) -> NodePSFs:
        """The grid of a blur that `is_psf_grid`. A node's PSF is Σᵣ beforeᵣ(node) · afterᵣ · kᵣ."""
        kernels = self.kernels[0] * self.after[0]
        psfs = torch.einsum("rcn,rchw->nchw", self.before[0].flatten(2), kernels)
        full_frame = self.full_frame
        positions = corner_to_corner(self.grid, full_frame.full_shape) - full_frame.corner
        nodes = GridNodes(positions, self.place if full_frame.circular else None)
        return NodePSFs(psfs, nodes, self.margin, self.boundary)

    def terms(self, layer: int) -> WeightedKernels:
        """One layer, with its maps upsampled. Its output keeps the margin that later ones need."""
        kernels = self.kernels[layer]
        later = len(self.kernels) - 1 - layer
        input_margin = Margin(self.shape, chained_psf_shape(kernels, later + 1))
        output_margin = Margin(self.shape, chained_psf_shape(kernels, later))
        weights: list[Tensor | None] = []
        for maps, margin in (self.before[layer], input_margin), (self.after[layer], output_margin):
            if maps.shape[2:] == (1, 1):  # A constant joins the kernel, which halves the work.
                kernels = kernels * maps
                weights.append(None)
            else:
                weights.append(upsample_to_scene(maps, margin, self.full_frame))
        before, after = weights
        margin = Margin(output_margin.scene, tuple(kernels.shape[2:]))
        return WeightedKernels(kernels, before, after, margin)


class LayerEngine:
    """The `Engine` that applies one layer after another."""

    def __init__(self, layers: Layers) -> None:
        self.layers = [TermEngine(layers.terms(index)) for index in range(len(layers.kernels))]

    @property
    def cost(self) -> float:
        return sum(layer.cost for layer in self.layers)

    def forward(self, scene: Tensor) -> Tensor:
        for layer in self.layers:
            scene = layer.forward(scene)
        return scene

    def adjoint(self, frame: Tensor) -> Tensor:
        for layer in reversed(self.layers):
            frame = layer.adjoint(frame)
        return frame


def chained_psf_shape(kernels: Tensor, layers: int) -> Shape:
    """The shape of the PSF of so many ``layers`` in a row, each with ``(..., h, w)`` kernels."""
    return tuple(layers * (taps - 1) + 1 for taps in kernels.shape[-2:])


def upsample_to_scene(maps: Tensor, margin: Margin, place: CropPlace) -> Tensor:
    """Interpolate ``(..., n, m)`` maps that span the full frame, at the pixels of one scene."""
    for axis in (-1, -2):
        pixels = place.in_full_frame(margin.coordinates[axis], axis)
        on_grid = pixels * (maps.shape[axis] - 1) / max(place.full_shape[axis] - 1, 1)
        below = torch.from_numpy(np.floor(on_grid).astype(int)).to(maps.device)
        above = torch.from_numpy(np.ceil(on_grid).astype(int)).to(maps.device)
        fraction = torch.from_numpy(on_grid % 1).to(maps.dtype).to(maps.device)
        fraction = fraction if axis == -1 else fraction[:, None]
        maps = maps.index_select(axis, below).lerp(maps.index_select(axis, above), fraction)
    return maps
