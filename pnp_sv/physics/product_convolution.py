"""Blur as a short sum of weighted convolutions, and the compression of a PSF field to one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fft import irfft2, rfft2

from pnp_sv.base.linalg import eigh
from pnp_sv.physics import checks
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.engines.terms import FusedTerms, Terms, responses
from pnp_sv.physics.engines.tiles import fast_length
from pnp_sv.physics.operator import BlurOperator
from pnp_sv.physics.shift_varying import ShiftVaryingBlur


class ProductConvolution(BlurOperator):
    """y = Σᵣ kᵣ ∗ (wᵣ · x) when scattering, and y = Σᵣ wᵣ · (kᵣ ∗ x) when gathering.

    Kernels and weights are used as given: either may be negative, and nothing is normalised.

    Args:
        kernels: ``(R, h, w)``, or ``(R, C, h, w)`` to differ per channel.
        weights: ``(R, H, W)`` or ``(R, C, H, W)``. Outside the frame, the nearest weight holds.
        shape: The frame, by default that of the weights. With it, scattering weights may instead
            cover the whole scene, ``(H + h - 1, W + w - 1)``.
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
        channels = {part.shape[1] for part in (kernels, weights) if part.ndim == 4} - {1}
        dimensions = {kernels.ndim, weights.ndim}
        if dimensions - {3, 4} or len(kernels) != len(weights) or len(channels) > 1:
            raise ValueError(
                f"got kernels of shape {tuple(kernels.shape)} and weights of shape "
                f"{tuple(weights.shape)}; give (R, h, w) and (R, H, W), each with or without a "
                "channel axis after R"
            )
        covered, taps = ((part.shape[-2], part.shape[-1]) for part in (weights, kernels))
        shape = covered if shape is None else shape
        super().__init__(shape=shape, psf_shape=taps, channels=max(channels, default=1), **settings)
        if covered != self.shape and (mode, covered) != ("scattering", self.margin.scene):
            raise ValueError(f"got weights of {covered} pixels for a frame of {self.shape}")
        self.keep("kernels", kernels)
        self.keep("weights", weights)
        self.mode = mode

    @staticmethod
    def from_blur(
        blur: ShiftVaryingBlur, *, error: float | None = None, rank: int | None = None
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
        eigen = EigenPSFs.of(blur)
        return eigen.truncated(rank or eigen.rank(1e-3 if error is None else error))

    @property
    def rank(self) -> int:
        return len(self.kernels)

    def observe(self, scene: Tensor) -> Tensor:
        return self._terms(scene)(scene)

    def backproject(self, frame: Tensor) -> Tensor:
        return self._terms(frame)(frame, transpose=True)

    def psfs_at(self, points: np.ndarray) -> Tensor:
        weights, kernels = _with_channels(self.weights), _with_channels(self.kernels)
        if weights.shape[2:] != self.shape:
            weights = self.margin.crop(weights)
        if self.mode == "gathering":
            return responses(kernels, None, weights, points)
        return responses(kernels, weights, None, points)

    def arguments(self) -> dict[str, Any]:
        kernels, weights = _with_channels(self.kernels), _with_channels(self.weights)
        return super().arguments() | {"kernels": kernels, "weights": weights, "mode": self.mode}

    def cropped(self, offset: tuple[int, int], shape: Shape) -> "ProductConvolution":
        """The operator of the part of the sensor whose first pixel is ``offset``, as (row, col)."""
        checks.check_crop(offset, shape, self.shape)
        weights, spans = _with_channels(self.weights), []
        pads = self.margin.widths if self.mode == "scattering" else ((0, 0), (0, 0))
        for start, n, (before, after), covered, whole in zip(
            offset, shape, pads, weights.shape[2:], self.shape, strict=True
        ):
            pixels = np.arange(before + n + after) + start - before * (covered == whole)
            wraps = self.boundary == "circular"
            spans.append(pixels % covered if wraps else pixels.clip(0, covered - 1))
        changes = {"weights": weights[:, :, spans[0][:, None], spans[1]], "shape": shape}
        return ProductConvolution.rebuild(self.arguments() | changes | {"boundary": "open"})

    def _terms(self, like: Tensor) -> Terms | FusedTerms:
        kind = FusedTerms if self.fuses(like) else Terms

        def build() -> Terms | FusedTerms:
            kernels, maps = (
                _with_channels(part).to(like.dtype).to(like.device)
                for part in (self.kernels, self.weights)
            )
            if self.mode == "gathering":
                return kind(kernels, None, maps, self.margin)
            if maps.shape[2:] == self.shape:
                maps = self.margin.extend_weights(maps, self.boundary)
            return kind(kernels, maps, None, self.margin)

        return self.cached(kind.__name__, like, build)


@dataclass(frozen=True, eq=False)
class EigenPSFs:
    """The ``(C, nodes, terms)`` mixes of a blur's PSFs, and the error that each rank leaves."""

    blur: ShiftVaryingBlur
    mixes: Tensor
    errors: Tensor

    @classmethod
    def of(cls, blur: ShiftVaryingBlur) -> Self:
        psfs = blur.kernels.detach().cpu().double()
        gram = natural_gram(psfs)
        sums = psfs.sum((2, 3)).T[..., None]
        # The first direction carries the sums; the others are the SVD of what it leaves.
        first = F.normalize(sums, dim=1)
        rest = torch.eye(len(psfs)) - first @ first.mT
        values, vectors = eigh(rest @ gram @ rest - first @ first.mT)
        mixes = torch.cat([first, vectors[..., 1:].flip(-1)], -1)
        left = F.pad(values[:, 1:].clamp_min(0).cumsum(1).flip(1), (0, 1))
        return cls(blur, mixes, (left.amax(0) / len(psfs)).sqrt())

    def rank(self, error: float) -> int:
        return 1 + int((self.errors > error).sum())

    def truncated(self, rank: int) -> ProductConvolution:
        blur, mixes = self.blur, self.mixes[..., :rank]
        weights = torch.zeros(mixes.shape[-1], blur.channels, *blur.margin.scene).double()
        for window in blur.nodes.windows(blur.margin, blur.boundary):
            share = mixes[:, window.node].T[..., None, None]
            weights[:, :, *window.box].addcmul_(share, torch.from_numpy(window.weights))
        return ProductConvolution(
            torch.einsum("cnr,nchw->rchw", mixes, blur.kernels.detach().cpu().double()),
            weights,
            blur.shape,
            boundary=blur.boundary,
            offset=blur.offset,
            error=float(np.hypot(blur.error, self.errors[mixes.shape[-1] - 1].item())),
        )


def _with_channels(part: Tensor) -> Tensor:
    return part if part.ndim == 4 else part[:, None]


def natural_gram(psfs: Tensor) -> Tensor:
    """The ``(C, n, n)`` covariances between one natural image blurred by each of the PSFs."""
    size = [fast_length(2 * n) for n in psfs.shape[2:]]
    radius2 = torch.fft.fftfreq(size[0])[:, None] ** 2 + torch.fft.fftfreq(size[1]) ** 2
    # Power c/f². Photographs in [0, 1] hold about 0.005 of variance in each octave.
    power = 0.005 / (2 * np.pi * np.log(2)) / radius2.clamp_min(1 / max(size) ** 2)
    half, (height, width) = power[:, : size[1] // 2 + 1], psfs.shape[2:]
    filtered = [irfft2(rfft2(psf, size) * half, size)[:, :height, :width].clone() for psf in psfs]
    return torch.einsum("mchw,nchw->cmn", psfs, torch.stack(filtered))


class MaskedMotionBlur(ProductConvolution):
    """y = k ∗ (m · x) + (1 − m) · x: what lies under the mask m moves, and the rest is still.

    Args:
        kernel: The ``(h, w)`` path of the motion, such as `motion_kernel`, at any scale.
        mask: ``(H, W)``, from 0 to 1.

    With ``mode="gathering"`` the mask applies to the blurred image instead, and no light crosses
    its edge. See `ProductConvolution` for the other settings.
    """

    def __init__(self, kernel: Any, mask: Any, **settings: Any) -> None:
        kernel, mask = checks.real_tensor(kernel, "kernel"), checks.real_tensor(mask, "mask")
        if kernel.ndim != 2 or mask.ndim != 2 or mask.min() < 0 or mask.max() > 1:
            raise ValueError(
                f"got a kernel of shape {tuple(kernel.shape)} and a mask of shape "
                f"{tuple(mask.shape)} from {mask.min():.3g} to {mask.max():.3g}; give an (h, w) "
                "kernel and an (H, W) mask from 0 to 1"
            )
        checks.check_light(kernel[None, None])
        still = torch.zeros_like(kernel)
        still[len(still) // 2, still.shape[1] // 2] = 1
        kernels = torch.stack([kernel / kernel.sum(), still])
        super().__init__(kernels, torch.stack([mask, 1 - mask]), **settings)

    def changed(self, **keywords: Any) -> Self:
        if any(keywords.get(name) is not None for name in self.channel_axes):
            raise ValueError("a MaskedMotionBlur takes a new kernel= or mask=, and not its terms")
        return super().changed(**keywords)

    @classmethod
    def rebuild(cls, arguments: Mapping[str, Any]) -> Self:
        rest = dict(arguments)
        return cls(
            **{"kernel": rest.pop("kernels")[0, 0], "mask": rest.pop("weights")[0, 0]} | rest
        )


def motion_kernel(length: float, angle: float = 0.0) -> np.ndarray:
    """A straight streak of ``length`` pixels, ``angle`` degrees anticlockwise from the right."""
    if not 0 <= length <= 1024:
        raise ValueError(f"got length={length}; give 0 to 1024 pixels")
    half, turn = int(np.ceil(length / 2)), np.radians(angle)
    path = np.linspace(-length / 2, length / 2, 16 * half + 1)
    down, across = (
        np.maximum(1 - abs(np.arange(-half, half + 1)[:, None] - path * slope), 0)
        for slope in (-np.sin(turn), np.cos(turn))
    )
    return down @ across.T / len(path)
