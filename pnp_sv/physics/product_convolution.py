"""Blur as a short sum of weighted convolutions."""

from typing import Any, ClassVar, Literal

import numpy as np
from torch import Tensor

from pnp_sv.physics import checks
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.eigen_psfs import EigenPSFs
from pnp_sv.physics.engines.terms import WeightedKernels, impulse_responses
from pnp_sv.physics.operator import BlurOperator
from pnp_sv.physics.shift_varying import ShiftVaryingBlur

# By default, `from_blur` allows an rms error that is below most cameras' noise.
_DEFAULT_ERROR = 1e-3


class ProductConvolution(BlurOperator):
    """y = Σᵣ kᵣ ∗ (wᵣ · x) when scattering, and y = Σᵣ wᵣ · (kᵣ ∗ x) when gathering.

    Kernels and weights are used as given: either may be negative, and nothing is normalised.

    Args:
        kernels: ``(R, h, w)``, or ``(R, C, h, w)`` to differ per channel.
        weights: ``(R, H, W)`` or ``(R, C, H, W)``. Outside the frame, the nearest weight holds.
        shape: The frame's shape, by default the weights'. If it is given, scattering weights may
            instead cover the whole scene, ``(H + h - 1, W + w - 1)``.
        mode: Whether the weights belong to the source pixel or to the sensor pixel.

    See `BlurOperator` for ``boundary`` and the other settings.
    """

    channel_axes: ClassVar = {"kernels": 1, "weights": 1}
    croppable = True
    kernels: Tensor
    weights: Tensor

    def __init__(
        self,
        kernels: Any,
        weights: Any,
        shape: Shape | None = None,
        *,
        mode: Literal["scattering", "gathering"] = "scattering",
        **settings: Any,
    ) -> None:
        kernels = checks.real_tensor(kernels, "kernels")
        weights = checks.real_tensor(weights, "weights")
        if mode not in ("scattering", "gathering"):
            raise ValueError(f"got mode={mode!r}; use 'scattering' or 'gathering'")
        channel_counts = {t.shape[1] for t in (kernels, weights) if t.ndim == 4} - {1}
        axes_fit = kernels.ndim in (3, 4) and weights.ndim in (3, 4)
        if not axes_fit or len(kernels) != len(weights) or len(channel_counts) > 1:
            raise ValueError(
                f"got kernels of shape {tuple(kernels.shape)} and weights of shape "
                f"{tuple(weights.shape)}; give (R, h, w) and (R, H, W), each with or without a "
                "channel axis after R"
            )
        map_shape = tuple(weights.shape[-2:])
        super().__init__(
            shape=map_shape if shape is None else shape,
            psf_shape=tuple(kernels.shape[-2:]),
            channels=max(channel_counts, default=1),
            **settings,
        )
        covers_scene = mode == "scattering" and map_shape == self.margin.scene
        if map_shape != self.shape and not covers_scene:
            raise ValueError(f"got weights of {map_shape} pixels for a frame of {self.shape}")
        self.register_tensor("kernels", kernels)
        self.register_tensor("weights", weights)
        self.mode = mode

    @classmethod
    def from_blur(
        cls, blur: ShiftVaryingBlur, *, error: float | None = None, rank: int | None = None
    ) -> "ProductConvolution":
        """Keep the leading eigen-PSFs: ``rank`` of them, or the fewest that reach ``error``.

        The error is the rms change of ``A x``, as a share of the intensity range, for an image
        with the 1/f² spectrum of photographs. Its default, 0.001, is below most cameras' noise.
        The truncated SVD is taken in that same norm, which favours the frequencies that images
        hold, and it keeps each PSF's sum.
        """
        if error is not None and rank is not None:
            raise ValueError(f"got error={error} and rank={rank}; give one of them")
        if (rank is not None and rank < 1) or (error is not None and not error >= 0):
            raise ValueError(f"got error={error} and rank={rank}; give error ≥ 0 or rank ≥ 1")
        eigen_psfs = EigenPSFs.of(blur)
        if rank is None:
            rank = eigen_psfs.rank(_DEFAULT_ERROR if error is None else error)
        return cls._general_class()(**eigen_psfs.arguments(rank))

    @property
    def rank(self) -> int:
        """The number of terms, R."""
        return len(self.kernels)

    def observe(self, scene: Tensor) -> Tensor:
        return self._cached_engine(scene, self._form).forward(scene)

    def backproject(self, frame: Tensor) -> Tensor:
        return self._cached_engine(frame, self._form).adjoint(frame)

    def psfs_at(self, points: np.ndarray) -> Tensor:
        kernels, weights = _with_channel_axis(self.kernels), _with_channel_axis(self.weights)
        if weights.shape[2:] != self.shape:
            weights = self.margin.crop(weights)
        if self.mode == "gathering":
            return impulse_responses(kernels, None, weights, points)
        return impulse_responses(kernels, weights, None, points)

    def arguments(self) -> dict[str, Any]:
        kernels, weights = _with_channel_axis(self.kernels), _with_channel_axis(self.weights)
        return super().arguments() | {"kernels": kernels, "weights": weights, "mode": self.mode}

    def cropped(self, offset: Shape, shape: Shape) -> "ProductConvolution":
        """The operator of the part of the sensor whose first pixel is ``offset``, as (row, col)."""
        checks.check_crop(offset, shape, self.shape)
        rows, cols = (self._weight_indices(axis, offset[axis], shape[axis]) for axis in (0, 1))
        weights = _with_channel_axis(self.weights)[:, :, rows[:, None], cols]
        changes = {"weights": weights, "shape": shape, "boundary": "open"}
        return self._general_class().rebuild(self.arguments() | changes)

    @staticmethod
    def _general_class() -> type["ProductConvolution"]:
        """The class of crops and compressed blurs, whose terms a subclass might not accept."""
        return ProductConvolution

    def _weight_indices(self, axis: int, start: int, length: int) -> np.ndarray:
        """The indices of the weights that a crop of ``length`` pixels from ``start`` needs."""
        before, after = self.margin.widths[axis] if self.mode == "scattering" else (0, 0)
        map_length = self.weights.shape[axis - 2]
        indices = start + np.arange(before + length + after)
        if map_length == self.shape[axis]:  # The weights begin at the frame, not at its margin.
            indices -= before
        if self.boundary == "circular":
            return indices % map_length
        return indices.clip(0, map_length - 1)

    def _form(self, like: Tensor) -> WeightedKernels:
        kernels = _with_channel_axis(self.kernels).to(like.dtype).to(like.device)
        weights = _with_channel_axis(self.weights).to(like.dtype).to(like.device)
        if self.mode == "gathering":
            return WeightedKernels(kernels, None, weights, self.margin)
        if weights.shape[2:] == self.shape:
            weights = self.margin.extend_weights(weights, self.boundary)
        return WeightedKernels(kernels, weights, None, self.margin)


def _with_channel_axis(terms: Tensor) -> Tensor:
    return terms if terms.ndim == 4 else terms[:, None]
