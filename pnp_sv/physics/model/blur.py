"""The forward models of our blurs and mosaics, which state their PSFs and their margin."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pnp_sv.base.gradients import without_gradient
from pnp_sv.physics.linear import Linear
from pnp_sv.physics.low_rank import low_rank_if_faster
from pnp_sv.physics.model.generic import ForwardModel
from pnp_sv.physics.mosaic import Mosaic
from pnp_sv.physics.operator import BlurOperator
from pnp_sv.physics.preconditioner import ImageSquaredMTF, SquaredMTF
from pnp_sv.physics.resampling import voxel_aspect
from pnp_sv.physics.sampling import ColourFilter

# The numbers below are heuristics.
# PSFs are sampled this many times over the distance in which they change noticeably.
_SAMPLES_PER_VARIATION = 3
# An image has at most 7 samples along each axis, and a volume at most 2.
_MAX_SAMPLES = {2: 7, 3: 2}
# Solvers take local means over the reach, which needs a few pixels even under a tiny PSF.
_MIN_REACH = 4
# A blur's FFTs err by about this many times the precision of one number.
_ROUNDINGS = 4


class BlurModel(ForwardModel):
    """The model of a `BlurOperator`. With an open boundary, the scene includes the margin."""

    def __init__(self, physics: BlurOperator, like: Tensor) -> None:
        physics = physics.for_one_pass()
        #: The operator that `A` applies: ``physics``, or its low-rank approximation.
        self.applied_operator = physics
        self.has_margin = physics.boundary == "open"
        self.circular = physics.boundary == "circular"
        self.error = physics.error
        self.least_error = physics.least_error
        self.reach = max(max(physics.psf_shape) // 2, _MIN_REACH)
        self.aspect = voxel_aspect(physics.voxel_size)
        super().__init__(physics, like)
        if self.needs_gradient:
            # A checkpointed step must do the same work both times, so it must not build this.
            _ = self.squared_mtf

    def approximated(self, error: float) -> Self:
        faster = low_rank_if_faster(self.physics, self.like, without_gradient(error * self.gain))
        if faster is self.physics:
            return self
        model = copy.copy(self)
        model.applied_operator = faster
        return model

    def crop(self, x: Tensor) -> Tensor:
        return self.physics.margin.crop(x) if self.has_margin else x

    def frame_box(self, halo: Sequence[int]) -> tuple[slice, ...]:
        if not self.has_margin:
            return ()
        axes = zip(self.physics.margin.box, halo, strict=True)
        return tuple(slice(max(span.start - width, 0), span.stop + width) for span, width in axes)

    def to_scene(self, image: Tensor) -> Tensor:
        return self.physics.margin.extend(image, "edge") if self.has_margin else image

    @cached_property
    def squared_mtf(self) -> SquaredMTF:
        with_gain = self.physics.squared_mtf(self.like, learning=self.needs_gradient)
        return with_gain.scaled(1 / self.gain**2)

    @cached_property
    def psfs(self) -> np.ndarray:
        return self._psf_tensor().detach().numpy()

    @cached_property
    def unobserved(self) -> np.ndarray:
        return np.zeros(self.like.shape[1:], bool)

    @cached_property
    def is_camera(self) -> bool:
        return self.preserves_positivity

    def _scene_shape(self) -> tuple[int, ...]:
        return *self.like.shape[:2], *self.physics.sharp_shape

    def _forward(self, x: Tensor) -> Tensor:
        blur = self.applied_operator
        return blur.observe(x) if self.has_margin else blur.A(x)

    def _adjoint(self, y: Tensor) -> Tensor:
        blur = self.applied_operator
        return blur.backproject(y) if self.has_margin else blur.A_adjoint(y)

    def _over_gain(self, image: Tensor) -> Tensor:
        """Most PSFs have unit sum, to within rounding, and so save a pass over the image."""
        rounding = _ROUNDINGS * torch.finfo(image.dtype).eps
        has_unit_sum = not self.needs_gradient and abs(self.gain - 1) < rounding
        return image if has_unit_sum else image / self.gain

    def _keeps_points_positive(self) -> bool:
        return True

    def _psf_tensor(self) -> Tensor:
        physics = self.physics
        most = _MAX_SAMPLES[len(physics.shape)]
        axes = zip(physics.shape, physics.variation_length(), strict=True)
        grid = tuple(
            min(1 + round(_SAMPLES_PER_VARIATION * n / length), most) for n, length in axes
        )
        psfs = physics.cached("PSF samples", self.like, lambda: physics.psf_grid(grid))
        return psfs.cpu().double() / self.gain


class MosaicModel(BlurModel):
    """The model of a raw frame as three colour planes, each observed only at its colour's pixels.

    No map over the sensor then has a checkerboard, and the weights of the data term are the mask.
    """

    sampling: ColourFilter
    squared_mtf: ImageSquaredMTF

    def __init__(self, mosaic: Mosaic, like: Tensor) -> None:
        super().__init__(mosaic.blur, like.expand(-1, 3, -1, -1))
        self.sampling = ColourFilter(mosaic.tile, mosaic.shape)

    def preconditioner(self, damping: Tensor, spectrum: Linear | None = None) -> Linear:
        if spectrum is None and not self.needs_gradient:
            return self._aliased_mtf.inverse(damping)
        return self.squared_mtf.aliased(self.sampling.tile, spectrum).inverse(damping)

    @cached_property
    def _aliased_mtf(self) -> ImageSquaredMTF:
        return self.squared_mtf.aliased(self.sampling.tile)

    @cached_property
    def unobserved(self) -> np.ndarray:
        return ~self.sampling.sites
