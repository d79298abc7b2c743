"""A blur as a sum of a few weighted convolutions, with its SVD and its refinement by L-BFGS."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

from pnp_sv.calibration.pairs.image_pairs import ImagePairs
from pnp_sv.calibration.pairs.whitening import Whitening
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.neural import layer_terms, upsample

# In scaling its maps, a term counts as at least this fraction of the strongest (a heuristic).
# A weak term would otherwise take steps far larger than its maps.
_MIN_RELATIVE_STRENGTH = 0.03
# Predicting this many images at a time bounds the memory.
_IMAGES_AT_ONCE = 4


@dataclass(frozen=True)
class LowRankTerms:
    """The R terms of one channel: ``(R, h, w)`` kernels, and ``(R, n, m)`` maps on each side.

        y = Σᵣ afterᵣ · (kernelᵣ ∗ (beforeᵣ · x))

    The maps are coarse, and are interpolated over the frame. Those on one side are 1×1 constants.
    """

    kernels: Tensor
    before: Tensor
    after: Tensor

    @classmethod
    def from_node_psfs(cls, psfs: Tensor, grid: Shape) -> Self:
        """One term for each node, whose map is 1 at that node and 0 at the others."""
        return cls(psfs, torch.eye(len(psfs)).view(-1, *grid), torch.ones(len(psfs), 1, 1))

    def __getitem__(self, terms: slice) -> "LowRankTerms":
        return LowRankTerms(self.kernels[terms], self.before[terms], self.after[terms])

    @property
    def rank(self) -> int:
        return len(self.kernels)

    @property
    def parameter_count(self) -> int:
        return self.kernels.numel() + self.before.numel() + self.after.numel()

    @property
    def varying_side(self) -> Literal["before", "after"]:
        """The side of the kernels on which the maps are not constant."""
        return "before" if self.before.numel() >= self.after.numel() else "after"

    def swap_sides(self) -> "LowRankTerms":
        return LowRankTerms(self.kernels, self.after, self.before)

    def upsample_maps(self, grid: Shape) -> Self:
        """A copy whose varying maps are interpolated onto a finer ``grid``."""
        side = self.varying_side
        return replace(self, **{side: upsample(getattr(self, side), grid)})

    def predict(self, pairs: ImagePairs) -> Tensor:
        """The ``(N, 1, H, W)`` blurred images of the pairs' scenes, without an offset."""
        kernels, before, after = self.kernels[:, None], self.before[:, None], self.after[:, None]
        blur = layer_terms(kernels, before, after, pairs.margin.frame, pairs.boundary)
        return torch.cat([blur.forward(scenes) for scenes in pairs.scenes.split(_IMAGES_AT_ONCE)])

    def strengths(self, whitening: Whitening) -> Tensor:
        """The rms that each term adds to the blurred images, if its maps have unit rms."""
        return whitening.whiten(self.kernels).norm(dim=1)

    def svd(self, whitening: Whitening) -> "LowRankTerms":
        """An equal operator whose terms are its singular vectors, with maps of unit rms.

        The kernels are compared after ``whitening``, so that the leading terms are the best
        approximation of their rank to the blurred images.
        """
        if self.varying_side == "after":
            return self.swap_sides().svd(whitening).swap_sides()
        root_count = self.before[0].numel() ** 0.5
        orthonormal, triangle = torch.linalg.qr(self.before.flatten(1).T.double() / root_count)
        kernels = torch.tensordot(triangle, (self.kernels * self.after).double(), 1)
        whitened = whitening.whiten(kernels.float()).double()
        rotation = torch.linalg.svd(whitened, full_matrices=False).U
        maps = (root_count * orthonormal @ rotation).T.reshape(-1, *self.before.shape[1:])
        kernels = torch.tensordot(rotation.T, kernels, 1)
        return LowRankTerms(kernels.float(), maps.float(), torch.ones(len(maps), 1, 1))


def refine_terms(
    start: LowRankTerms, pairs: ImagePairs, whitening: Whitening, evaluations: int
) -> LowRankTerms:
    """Run L-BFGS on the kernels and the maps together, for so many ``evaluations`` of the MSE.

    Its variables are changes from ``start``. They are scaled so that the MSE, relative to its
    first value, has a curvature of about 1 in every direction.
    """
    strengths = start.strengths(whitening).view(-1, 1, 1)
    strengths = strengths.clamp_min(_MIN_RELATIVE_STRENGTH * float(strengths.max()))
    with torch.no_grad():
        first_mse = float(pairs.mse(start.predict(pairs))) + 1e-20
    kernel_change = torch.zeros(start.rank, start.kernels[0].numel(), requires_grad=True)
    before_change = torch.zeros_like(start.before, requires_grad=True)
    after_change = torch.zeros_like(start.after, requires_grad=True)

    def update_maps(maps: Tensor, change: Tensor) -> Tensor:
        count = maps[0].numel()
        if count == 1:  # A constant map would only rescale its kernel.
            return maps
        return maps + change * (first_mse * count) ** 0.5 / strengths

    def current_terms() -> LowRankTerms:
        return LowRankTerms(
            start.kernels + first_mse**0.5 * whitening.unwhiten(kernel_change),
            update_maps(start.before, before_change),
            update_maps(start.after, after_change),
        )

    optimiser = torch.optim.LBFGS(
        [kernel_change, before_change, after_change],
        max_iter=evaluations,
        max_eval=evaluations,
        line_search_fn="strong_wolfe",
    )

    def evaluate() -> Tensor:
        optimiser.zero_grad()
        loss = pairs.mse(current_terms().predict(pairs)) / first_mse
        loss.backward()
        return loss

    optimiser.step(evaluate)
    with torch.no_grad():
        return current_terms()
