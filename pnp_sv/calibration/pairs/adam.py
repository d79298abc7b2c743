"""Train a neural operator as its paper does: Adam on the blurred images' squared error.

Yismaw, Hegde and Asif, "Efficient Methods for Modeling Shift-Varying Operators".
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from typing import Literal

import numpy as np
import torch

from pnp_sv.calibration.pairs.image_pairs import ImagePairs
from pnp_sv.physics import ShiftVaryingNeuralOperator


@dataclass(frozen=True, kw_only=True)
class AdamRecipe:
    """The settings that the paper leaves open. `docs/learning.md` has the search that chose them.

    Attributes:
        kernel_rate: The kernels' learning rate, as a fraction of their mean tap at the start.
        map_rate: The learning rate of the maps, which start near 1.
        start: ``"random"`` kernels add up to about a box blur, and ``"point"`` ones to no blur.
        map_std: The standard deviation of the first maps about 1, which makes the terms differ.
        momentum: Adam's β₁.
        border_weight: The weight of the pixels that light from outside the frame can reach.
    """

    rank: int = 4
    layers: int = 1
    downsample: int = 16
    kernel_rate: float = 0.05
    map_rate: float = 0.1
    start: Literal["random", "point"] = "random"
    map_std: float = 0.01
    momentum: float = 0.9
    border_weight: float = 0.1

    def fit(
        self,
        pairs: ImagePairs,
        *,
        seconds: float,
        steps: int | None,
        seed: int,
        progress: Callable[[float], object] = lambda fraction: None,
    ) -> ShiftVaryingNeuralOperator:
        """Train on one random pair a step, for so many ``steps`` or else so many ``seconds``.

        The learning rates fall linearly to zero over that span.
        """
        rng = np.random.default_rng(seed)
        side = pairs.margin.psf_shape[0]
        physics = ShiftVaryingNeuralOperator.untrained(
            pairs.margin.frame,
            psf_size=side,
            channels=pairs.sharp.shape[1],
            seed=seed,
            rank=self.rank,
            layers=self.layers,
            downsample=self.downsample,
        )
        mean_tap = float(physics.kernels.mean())
        if self.start == "point":
            physics.kernels.sub_(mean_tap)
            physics.kernels[..., side // 2, side // 2] += 1 / self.rank
        for maps in physics.before, physics.after:
            maps.copy_(torch.from_numpy(rng.normal(1, self.map_std, maps.shape)))
        physics.requires_grad_()

        groups = [{"params": [p]} for p in (physics.kernels, physics.before, physics.after)]
        rates = self.kernel_rate * mean_tap, self.map_rate, self.map_rate
        optimiser = torch.optim.Adam(groups, betas=(self.momentum, 0.999))
        interior = pairs.interior_mask()
        weights = interior + self.border_weight * (1 - interior)
        pairs = replace(pairs, weights=pairs.weights * weights)

        start_time = time.perf_counter()
        for step in count():
            fraction = step / steps if steps else (time.perf_counter() - start_time) / seconds
            if fraction >= 1:
                break
            for group, rate in zip(optimiser.param_groups, rates, strict=True):
                group["lr"] = rate * (1 - fraction)
            index = int(rng.integers(len(pairs)))
            pair = pairs[index : index + 1]
            optimiser.zero_grad()
            pair.mse(physics.A(pair.sharp[pair.indices]), offset=0).backward()
            optimiser.step()
            progress(fraction)
        return physics.requires_grad_(False)
