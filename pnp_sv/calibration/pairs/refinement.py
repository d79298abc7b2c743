"""From node PSFs to a few weighted convolutions, and their refinement by gradient descent."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pnp_sv.calibration.pairs.stored import Pairs
from pnp_sv.calibration.pairs.whitening import Whitening
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.neural import layer_terms, upsample


@dataclass(frozen=True)
class Factors:
    """One layer of one channel: ``(R, h, w)`` kernels, and ``(R, n, m)`` maps on each side."""

    kernels: Tensor
    before: Tensor
    after: Tensor

    @classmethod
    def of_nodes(cls, psfs: Tensor, grid: Shape) -> "Factors":
        return cls(psfs, torch.eye(len(psfs)).view(-1, *grid), torch.ones(len(psfs), 1, 1))

    @property
    def rank(self) -> int:
        return len(self.kernels)

    @property
    def size(self) -> int:
        return self.kernels.numel() + self.before.numel() + self.after.numel()

    @property
    def side(self) -> str:
        """The side that has the finer maps."""
        return "before" if self.before.numel() >= self.after.numel() else "after"

    def terms(self, which: slice) -> "Factors":
        return Factors(self.kernels[which], self.before[which], self.after[which])

    def resized(self, side: str, grid: Shape) -> "Factors":
        return replace(self, **{side: upsample(getattr(self, side), grid)})

    def predict(self, pairs: Pairs) -> Tensor:
        kernels, before, after = self.kernels[:, None], self.before[:, None], self.after[:, None]
        terms = layer_terms(kernels, before, after, pairs.margin.frame, pairs.boundary)
        return torch.cat([terms(scenes) for scenes in pairs.scenes.split(4)])

    def ordered(self, whitening: Whitening) -> "Factors":
        """The same operator as its singular value decomposition, with maps of unit rms.

        Leading terms are then the best approximation of their rank. One side must be constant.
        """
        other = self.after if self.side == "before" else self.before
        maps = getattr(self, self.side)
        root = maps[0].numel() ** 0.5
        basis, mix = torch.linalg.qr(maps.flatten(1).T.double() / root)
        kernels = torch.tensordot(mix, (self.kernels * other).double(), 1)
        turn = torch.linalg.svd(whitening.whiten(kernels.float()).double(), full_matrices=False).U
        maps = (root * basis @ turn).T.reshape(-1, *maps.shape[1:]).float()
        ones = torch.ones(len(maps), 1, 1)
        sides = (maps, ones) if self.side == "before" else (ones, maps)
        return Factors(torch.tensordot(turn.T, kernels, 1).float(), *sides)


def refine(start: Factors, pairs: Pairs, whitening: Whitening, evaluations: int) -> Factors:
    """L-BFGS on kernels and maps together, scaled so that each direction curves about alike."""
    strength = whitening.whiten(start.kernels).norm(dim=1).view(-1, 1, 1)
    # Weak terms would otherwise take steps far larger than their maps.
    strength = strength.clamp_min(0.03 * float(strength.max()))
    with torch.no_grad():
        first = float(pairs.error(start.predict(pairs))) + 1e-20
    white = torch.zeros(start.rank, start.kernels[0].numel(), requires_grad=True)
    before, after = (torch.zeros_like(m, requires_grad=True) for m in (start.before, start.after))

    def current() -> Factors:
        def moved(maps: Tensor, change: Tensor) -> Tensor:
            count = maps[0].numel()
            return maps + change * (first * count) ** 0.5 / strength if count > 1 else maps

        kernels = start.kernels + first**0.5 * whitening.colour(white)
        return Factors(kernels, moved(start.before, before), moved(start.after, after))

    optimiser = torch.optim.LBFGS(
        [white, before, after],
        max_iter=evaluations,
        max_eval=evaluations,
        line_search_fn="strong_wolfe",
    )

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = pairs.error(current().predict(pairs)) / first
        value.backward()
        return value

    optimiser.step(loss)
    with torch.no_grad():
        return current()
