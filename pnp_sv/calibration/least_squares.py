"""PSFs on a grid of nodes from image pairs. The measurement is linear in them: a convex fit."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.fft import irfft2, rfft2

from pnp_sv.physics.boundary import Boundary, Margin, Shape
from pnp_sv.physics.data_step import conjugate_gradients
from pnp_sv.physics.nodes import GridNodes, corner_to_corner, hats
from pnp_sv.physics.tiles import batched, fast_length


@dataclass(frozen=True)
class Pairs:
    """``(N, 1, ·, ·)`` sharp scenes with their margin, blurred frames, and each pixel's weight."""

    scenes: Tensor
    frames: Tensor
    weights: Tensor
    margin: Margin
    boundary: Boundary = "open"

    def __getitem__(self, index: slice | list[int]) -> "Pairs":
        scenes, frames, weights = self.scenes[index], self.frames[index], self.weights[index]
        return Pairs(scenes, frames, weights, self.margin, self.boundary)

    def channel(self, index: int) -> "Pairs":
        return replace(self, scenes=self.scenes[:, [index]], frames=self.frames[:, [index]])

    def mean(self, values: Tensor) -> Tensor:
        return (self.weights * values).sum() / self.weights.sum()

    def error(self, predicted: Tensor, offset: Tensor | float | None = None) -> Tensor:
        """The weighted mean squared error, by default at the offset that makes it least."""
        residual = self.frames - predicted
        return self.mean((residual - (self.mean(residual) if offset is None else offset)).square())


class Whitening:
    """The scenes' autocorrelation matrix over a PSF's taps, which is the Hessian for one PSF.

    Photographs are smooth, so it is very ill conditioned. In coordinates where it is the identity,
    every direction of a PSF is learned equally fast, and length means error in the image.
    With a ``grid``, it is that of the scenes under one node's window, whose slopes make even a
    plain background sensitive to where a PSF puts its light.
    """

    def __init__(self, pairs: Pairs, grid: Shape = (1, 1)) -> None:
        (height, width), scenes = pairs.margin.psf_shape, pairs.scenes[:, 0]
        # Tapered, so that the edges of the images add no false detail.
        down, across = (torch.hann_window(n + 2, periodic=False)[1:-1] for n in scenes.shape[1:])
        taper = torch.outer(down, across)
        size = [fast_length(n + k) for n, k in zip(scenes.shape[1:], (height, width), strict=True)]
        power = sum(rfft2(((s - s.mean()) * taper).double(), size).abs().square() for s in scenes)
        lags = irfft2(power, size) / (len(scenes) * taper.square().sum())
        lags[0, 0] *= 1 + 1e-4
        lags += scenes.mean((1, 2)).square().mean()
        for axis, (n, count) in enumerate(zip(pairs.margin.frame, grid, strict=True)):
            steps = torch.fft.fftfreq(size[axis]).double() * size[axis] * (count - 1) / n
            lags *= torch.exp(-2 * steps**2).unsqueeze(1 - axis)
        rows, cols = (torch.arange(k)[:, None] - torch.arange(k) for k in (height, width))
        matrix = lags[rows[:, None, :, None], cols[None, :, None, :]].reshape(height * width, -1)
        self.factor = torch.linalg.cholesky(matrix).float()
        self.psf_shape = height, width

    def whiten(self, psfs: Tensor) -> Tensor:
        return psfs.flatten(-2) @ self.factor

    def colour(self, white: Tensor) -> Tensor:
        """The inverse of `whiten`."""
        flat = torch.linalg.solve_triangular(self.factor, white, upper=False, left=False)
        return flat.unflatten(-1, self.psf_shape)

    def solve(self, psfs: Tensor) -> Tensor:
        return torch.cholesky_solve(psfs.flatten(1).T, self.factor).T.reshape(psfs.shape)


class NodeModel:
    """The frames of ``pairs`` as a linear function of ``(rows · cols, h, w)`` node PSFs."""

    def __init__(self, pairs: Pairs, grid: Shape) -> None:
        self.pairs, self.grid, margin = pairs, grid, pairs.margin
        windows = GridNodes(corner_to_corner(grid, margin.frame)).windows(margin, pairs.boundary)
        batches = batched(windows, margin, pairs.scenes, 2**19 // len(pairs.scenes))
        self.parts = [(batch, batch.cut(pairs.scenes, target=False)) for batch in batches]

    @cached_property
    def _whitening(self) -> Whitening:
        return Whitening(self.pairs, self.grid)

    def predict(self, psfs: Tensor) -> Tensor:
        frames = torch.zeros_like(self.pairs.frames)
        for batch, spectra in self.parts:
            transfer = rfft2(psfs[batch.nodes], batch.size)[:, None, None]
            batch.paste(frames, spectra * transfer, target=True)
        return frames

    def correlate(self, frames: Tensor) -> Tensor:
        """The transpose of `predict`."""
        height, width = self.pairs.margin.psf_shape
        psfs = frames.new_zeros(self.grid[0] * self.grid[1], height, width)
        for batch, spectra in self.parts:
            product = batch.cut(frames, target=True).conj_physical_().mul_(spectra).sum((1, 2))
            lags = irfft2(product.conj(), batch.size)
            psfs.index_add_(0, torch.tensor(batch.nodes), lags[:, :height, :width])
        return psfs

    def improve(self, psfs: Tensor, steps: int) -> Tensor:
        """Conjugate gradients on the normal equations, with the offset projected out.

        The preconditioner is the inverse of autocorrelation ⊗ the Gram matrix of the windows.
        """
        pairs, whitening = self.pairs, self._whitening
        inverse = torch.linalg.inv(window_gram(pairs, self.grid)).float()

        def pull(frames: Tensor) -> Tensor:
            return self.correlate(pairs.weights * (frames - pairs.mean(frames)))[None]

        change = conjugate_gradients(
            lambda p: pull(self.predict(p[0])),
            pull(pairs.frames - self.predict(psfs)),
            lambda r: torch.tensordot(inverse, whitening.solve(r[0]), 1)[None],
            accuracy=0,
            steps=steps,
        )
        return psfs + change.u[0]


def window_gram(pairs: Pairs, grid: Shape) -> Tensor:
    """How much the nodes' windows overlap on the pixels that count, as shares of the frame."""
    grams = []
    for axis, (count, n) in enumerate(zip(grid, pairs.margin.frame, strict=True)):
        windows = torch.from_numpy(hats(np.linspace(0, n - 1, count), np.arange(n)))
        # Light from a pixel that does not count still reaches some that do.
        weight = pairs.weights.mean((0, 1, 3 - axis)).double()
        weight = weight.clamp_min(0.1 * float(weight.max()))
        grams.append(windows * weight @ windows.T / weight.sum())
    return torch.kron(*grams)
