"""Linear least squares for PSFs on a grid of nodes, by preconditioned conjugate gradients.

Once the sharp images are known, the blurred ones are linear in the nodes' PSFs: y = X p + offset.
X windows each scene around each node, and convolves that tile with the node's PSF.
"""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor
from torch.fft import irfft2, rfft2

from pnp_sv.calibration.pairs.image_pairs import ImagePairs
from pnp_sv.calibration.pairs.whitening import Whitening
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.data_step import conjugate_gradients
from pnp_sv.physics.engines.tiles import tile_batches
from pnp_sv.physics.nodes import GridNodes, corner_to_corner

# Up to this many bytes of the scenes' spectra are cached. The rest are recomputed at each step.
_CACHE_BYTES = 2**30
# Tiles are transformed in groups of about this many pixels, to suit a CPU's cache.
_GROUP_PIXELS = 2**18


class PSFRegression:
    """The map X from ``(rows · cols, h, w)`` node PSFs to the blurred images of one channel."""

    def __init__(self, pairs: ImagePairs, grid: Shape) -> None:
        self.pairs = pairs
        self.grid = grid
        nodes = GridNodes(corner_to_corner(grid, pairs.margin.frame))
        windows = nodes.windows(pairs.margin, pairs.boundary)
        pixels = _GROUP_PIXELS // len(next(pairs.batches()))
        self._tile_groups = list(tile_batches(windows, pairs.margin, pairs.weights, pixels))
        self._cached_spectra: list[list[Tensor]] = []

    def predict(self, psfs: Tensor) -> Tensor:
        """X p: the ``(N, 1, H, W)`` blurred images, without an offset."""
        transfers = self._transfer_functions(psfs)
        batches = enumerate(self.pairs.batches())
        return torch.cat([self._blur(self._scene_spectra(*batch), transfers) for batch in batches])

    def mse(self, psfs: Tensor) -> float:
        """The weighted mean squared error of the prediction, at the best offset."""
        return float(self.pairs.mse(self.predict(psfs)))

    def solve(self, start: Tensor, steps: int, damping: float = 0.0) -> Tensor:
        """The PSFs after so many ``steps`` on the normal equations, with the offset projected out.

        The ``damping`` acts only on the preconditioner: it changes the path, and not the limit.
        """

        # The solver wants a leading batch axis, which holds one item here.
        def normal_matrix(psfs: Tensor) -> Tensor:
            return self._back_project(psfs[0], lambda batch, predicted: predicted)[None]

        def precondition(residual: Tensor) -> Tensor:
            return self._whitening.solve(residual[0], damping)[None]

        right_side = self._back_project(start, lambda batch, predicted: batch.frames - predicted)
        correction = conjugate_gradients(
            normal_matrix, right_side[None], precondition, accuracy=0, steps=steps
        )
        return start + correction.u[0]

    @cached_property
    def _whitening(self) -> Whitening:
        return Whitening(self.pairs, self.grid)

    def _back_project(
        self, psfs: Tensor, residual_of: Callable[[ImagePairs, Tensor], Tensor]
    ) -> Tensor:
        """Xᵀ W (r − mean r), where r is ``residual_of`` each batch and its prediction X p.

        The mean is known only at the end, so its part is subtracted then. That way the pairs are
        read once.
        """
        transfers = self._transfer_functions(psfs)
        cross_spectra = [torch.zeros_like(transfer) for transfer in transfers]
        sum_of_means = 0.0
        for index, batch in enumerate(self.pairs.batches()):
            spectra = self._scene_spectra(index, batch)
            residual = residual_of(batch, self._blur(spectra, transfers))
            sum_of_means += float(batch.weighted_mean(residual)) * len(batch)
            self._add_cross_spectra(cross_spectra, spectra, batch.weights * residual)
        mean = sum_of_means / len(self.pairs)
        return self._correlations(cross_spectra) - mean * self._back_projected_ones

    @cached_property
    def _back_projected_ones(self) -> Tensor:
        """Xᵀ W 1, which depends only on the sum of the scenes."""
        batch_sums = [batch.scenes.sum(0) for batch in self.pairs.batches()]
        scene_sum = torch.stack(batch_sums).sum(0)[None]
        spectra = [group.cut(scene_sum, target=False) for group in self._tile_groups]
        cross_spectra = [torch.zeros_like(spectrum) for spectrum in spectra]
        self._add_cross_spectra(cross_spectra, spectra, self.pairs.weights[None, None])
        return self._correlations(cross_spectra)

    def _scene_spectra(self, index: int, batch: ImagePairs) -> list[Tensor]:
        """For each group of tiles, the spectra of the windowed scenes of batch number ``index``."""
        if index < len(self._cached_spectra):
            return self._cached_spectra[index]
        spectra = [group.cut(batch.scenes, target=False) for group in self._tile_groups]
        cache_bytes = (index + 1) * sum(spectrum.nbytes for spectrum in spectra)
        if index == len(self._cached_spectra) and cache_bytes < _CACHE_BYTES:
            self._cached_spectra.append(spectra)
        return spectra

    def _transfer_functions(self, psfs: Tensor) -> list[Tensor]:
        return [rfft2(psfs[group.nodes], group.size)[:, None, None] for group in self._tile_groups]

    def _blur(self, spectra: list[Tensor], transfers: list[Tensor]) -> Tensor:
        """Filter each tile of a batch, and overlap-add the tiles into frames."""
        frames = torch.zeros(spectra[0].shape[1], 1, *self.pairs.margin.frame)
        for group, spectrum, transfer in zip(self._tile_groups, spectra, transfers, strict=True):
            group.paste(frames, spectrum * transfer, target=True)
        return frames

    def _add_cross_spectra(self, sums: list[Tensor], spectra: list[Tensor], frames: Tensor) -> None:
        """Add to ``sums``, in place, each tile's cross-spectrum of the scenes with ``frames``."""
        for group, spectrum, total in zip(self._tile_groups, spectra, sums, strict=True):
            products = group.cut(frames, target=True).conj_physical_().mul_(spectrum)
            total += products.sum(1, keepdim=True)

    def _correlations(self, cross_spectra: list[Tensor]) -> Tensor:
        """Turn the tiles' cross-spectra into each node's correlations at the lags of its PSF."""
        height, width = self.pairs.margin.psf_shape
        correlations = torch.zeros(self.grid[0] * self.grid[1], height, width)
        for group, spectrum in zip(self._tile_groups, cross_spectra, strict=True):
            lags = irfft2(spectrum[:, 0, 0].conj(), group.size)
            correlations.index_add_(0, torch.tensor(group.nodes), lags[:, :height, :width])
        return correlations
