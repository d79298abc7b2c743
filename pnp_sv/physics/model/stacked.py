"""The forward model of several frames that see one scene."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pnp_sv.physics.composite import Moved, Stacked, crop_or_pad_centred
from pnp_sv.physics.linear import Linear
from pnp_sv.physics.model.blur import BlurModel
from pnp_sv.physics.model.generic import ForwardModel
from pnp_sv.physics.preconditioner import SquaredMTF, VolumeSquaredMTF


class StackedModel(BlurModel):
    """One model for K frames, whose measurements lie one after another along the channel axis.

    Where a solver asks how wide the blur and how strong the noise is, the stack answers for an
    equivalent frame: a single one that would hold as much information about fine detail.

    Args:
        models: The model of each frame alone.
        parts: Each frame's operator on the common frame, at unit gain.
        precisions: 1 / σ² of each frame's noise.
    """

    def __init__(
        self, models: Sequence[ForwardModel], parts: Sequence[Moved], precisions: np.ndarray
    ) -> None:
        self.frame_count = len(models)
        like = torch.cat([models[0].like] * self.frame_count, 1)
        super().__init__(Stacked(parts, models[0].physics.boundary), like)
        # Each part is at unit gain already, so the stack's estimate of its gain is undone.
        self.flat_field = self.flat_field * self.gain
        self.gain = 1.0

        # A PSF passes the share Σk² = 1 / area of the power of fine detail.
        areas = np.array([model.psf_area for model in models])
        information = precisions / areas
        #: Each frame's share of the information about fine detail.
        self.shares = information / information.sum()
        self.psf_area = 1 / float(self.shares @ (1 / areas))
        self.psf_energy = like.new_full((1,) * like.ndim, 1 / self.psf_area)
        best = models[self.shares.argmax()]
        self.reach = best.reach
        self.core_width = best.core_width
        #: The standard deviation of the equivalent frame's noise.
        self.sigma = float(self.psf_area * information.sum()) ** -0.5
        #: The precision of each frame, relative to the equivalent frame's.
        self.weights = precisions * self.sigma**2

    def to_scene(self, image: Tensor) -> Tensor:
        """Carry a map of one frame to the scene, or the mean of the maps of all frames."""
        channels = self.unit_scene.shape[1]
        return super().to_scene(image[0].unflatten(0, (-1, channels)).mean(0, keepdim=True))

    def frame_scene(self, index: int, x: Tensor) -> Tensor:
        """Resample the common scene ``x`` to the scene of one frame's model."""
        moved = self.physics.parts[index]
        x = x if self.has_margin else self.physics.margin.extend(x, "constant")
        scene = moved.part_scene(crop_or_pad_centred(x, moved.margin.scene))
        return scene if moved.part.boundary == "open" else moved.part.margin.crop(scene)

    @property
    def squared_mtf(self) -> None:  # type: ignore[override]
        """A Aᵀ ties the frames to each other, so no one filter models it."""
        return None

    def preconditioner(self, damping: Tensor, spectrum: Linear | None = None) -> Linear:
        """Precondition each frame alone, and leave the coupling between them to the iteration."""
        dampings = damping.expand_as(self.like).chunk(self.frame_count, 1)
        frames = zip(self._squared_mtfs, dampings, strict=True)
        inverses = [mtf.inverse(frame_damping, spectrum) for mtf, frame_damping in frames]

        def apply(residual: Tensor) -> Tensor:
            residuals = zip(inverses, residual.chunk(self.frame_count, 1), strict=True)
            return torch.cat([inverse(of_frame) for inverse, of_frame in residuals], 1)

        return apply

    def noise_gain(self, rho: float) -> float:
        """The noise gain of all frames together, whose |H|² is the weighted sum of theirs."""
        frames = zip(self.weights, self._squared_mtfs, strict=True)
        power = sum(w * mtf.diagonal for w, mtf in frames if isinstance(mtf, VolumeSquaredMTF))
        return float(torch.as_tensor(power / (power + rho) ** 2).mean().sqrt())

    @cached_property
    def _squared_mtfs(self) -> list[SquaredMTF]:
        return [part.squared_mtf(self.like) for part in self.physics.parts]

    def _scene_shape(self) -> tuple[int, ...]:
        return 1, self.like.shape[1] // self.frame_count, *self.physics.sharp_shape
