"""WNNM with thresholds that a network predicts."""

from functools import partial

import torch
from torch import Tensor, nn

from pnp_sv.denoisers.network import Trainable
from pnp_sv.denoisers.planes import PlaneDenoiser
from pnp_sv.denoisers.wnnm import SIZE, wnnm


class LearnedThresholds(Trainable):
    """B̂ = U diag(S − λ) Vᵀ, where λ = network(S) for each group of similar patches.

    Cammarasana and Patanè, "Learning-Based Low-Rank Denoising". It takes two rounds where `wnnm`
    takes eight. Each threshold is a share of its singular value, so none changes sign.
    """

    def __init__(self, *, channels: int, layer: str) -> None:
        super().__init__(channels, layer=layer)
        self.predict = nn.Sequential(nn.Linear(SIZE**2, 64), nn.GELU(), nn.Linear(64, SIZE**2))
        self.predict[-1].get_parameter("weight").data *= 0.1

    def thresholds(self, values: Tensor, count: int) -> Tensor:
        # Measured against the largest singular value that noise alone would give.
        excess = (values / (count**0.5 + SIZE)).clamp(0.05, 50).log()
        return values * torch.sigmoid(self.predict(excess) - 6 * excess)

    def forward(self, x: Tensor, sigma: Tensor | float) -> Tensor:
        def shrink(values: Tensor, count: int) -> Tensor:
            return values - self.thresholds(values, count)

        return PlaneDenoiser(partial(wnnm, shrink=shrink, counts=(50, 40)))(x, sigma)
