"""PSFs on a grid of nodes from image pairs. The measurement is linear in them: a convex fit."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor
from torch.fft import irfft2, rfft2

from pnp_sv.calibration.pairs.stored import Pairs
from pnp_sv.calibration.pairs.whitening import Whitening
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.data_step import conjugate_gradients
from pnp_sv.physics.engines.tiles import batched
from pnp_sv.physics.nodes import GridNodes, corner_to_corner

# The bytes of the scenes' spectra that are kept from step to step. The rest are made again.
_KEPT = 2**30


class NodeModel:
    """The frames of ``pairs`` as a linear function of ``(rows · cols, h, w)`` node PSFs."""

    def __init__(self, pairs: Pairs, grid: Shape) -> None:
        self.pairs, self.grid, margin = pairs, grid, pairs.margin
        windows = GridNodes(corner_to_corner(grid, margin.frame)).windows(margin, pairs.boundary)
        pixels = 2**18 // len(next(pairs.batches()))
        self.groups = list(batched(windows, margin, pairs.weights, pixels))
        self._spectra: list[list[Tensor]] = []

    @cached_property
    def _whitening(self) -> Whitening:
        return Whitening(self.pairs, self.grid)

    def predict(self, psfs: Tensor) -> Tensor:
        transfers, batches = self._transfers(psfs), enumerate(self.pairs.batches())
        return torch.cat([self._blurred(self._cut(*batch), transfers) for batch in batches])

    def improve(self, psfs: Tensor, steps: int, damping: float = 0.0) -> Tensor:
        """Conjugate gradients on the normal equations, with the offset projected out.

        The ``damping`` is that of the preconditioner: it changes the path, and not the solution.
        """
        change = conjugate_gradients(
            lambda p: self._pull(p[0], lambda batch, blurred: blurred)[None],
            self._pull(psfs, lambda batch, blurred: batch.frames - blurred)[None],
            lambda r: self._whitening.solve(r[0], damping)[None],
            accuracy=0,
            steps=steps,
        )
        return psfs + change.u[0]

    def _pull(self, psfs: Tensor, misfit: Callable[[Pairs, Tensor], Tensor]) -> Tensor:
        """The transpose of `predict`, applied to a weighted misfit less its mean. One pass."""
        transfers, total = self._transfers(psfs), 0.0
        sums = [torch.zeros_like(transfer) for transfer in transfers]
        for index, batch in enumerate(self.pairs.batches()):
            spectra = self._cut(index, batch)
            frames = misfit(batch, self._blurred(spectra, transfers))
            total += float(batch.mean(frames)) * len(batch)
            self._correlate(sums, spectra, batch.weights * frames)
        return self._taps(sums) - total / len(self.pairs) * self._pull_of_offset

    @cached_property
    def _pull_of_offset(self) -> Tensor:
        """That of a misfit of 1, which depends only on the sum of the scenes."""
        scene = torch.stack([batch.scenes.sum(0) for batch in self.pairs.batches()]).sum(0)[None]
        spectra = [group.cut(scene, target=False) for group in self.groups]
        sums = [torch.zeros_like(part) for part in spectra]
        self._correlate(sums, spectra, self.pairs.weights[None, None])
        return self._taps(sums)

    def _cut(self, index: int, batch: Pairs) -> list[Tensor]:
        if index < len(self._spectra):
            return self._spectra[index]
        spectra = [group.cut(batch.scenes, target=False) for group in self.groups]
        if index == len(self._spectra) and (index + 1) * sum(s.nbytes for s in spectra) < _KEPT:
            self._spectra.append(spectra)
        return spectra

    def _transfers(self, psfs: Tensor) -> list[Tensor]:
        return [rfft2(psfs[group.nodes], group.size)[:, None, None] for group in self.groups]

    def _blurred(self, spectra: list[Tensor], transfers: list[Tensor]) -> Tensor:
        frames = torch.zeros(spectra[0].shape[1], 1, *self.pairs.margin.frame)
        for group, part, transfer in zip(self.groups, spectra, transfers, strict=True):
            group.paste(frames, part * transfer, target=True)
        return frames

    def _correlate(self, sums: list[Tensor], spectra: list[Tensor], frames: Tensor) -> None:
        for group, part, total in zip(self.groups, spectra, sums, strict=True):
            total += group.cut(frames, target=True).conj_physical_().mul_(part).sum(1, keepdim=True)

    def _taps(self, sums: list[Tensor]) -> Tensor:
        height, width = self.pairs.margin.psf_shape
        psfs = torch.zeros(self.grid[0] * self.grid[1], height, width)
        for group, total in zip(self.groups, sums, strict=True):
            lags = irfft2(total[:, 0, 0].conj(), group.size)
            psfs.index_add_(0, torch.tensor(group.nodes), lags[:, :height, :width])
        return psfs
