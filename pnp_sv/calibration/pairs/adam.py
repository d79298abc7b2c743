"""The recipe of the neural operator paper: Adam on the measurement's squared error."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from typing import Literal

import numpy as np
import torch

from pnp_sv.calibration.pairs.stored import Pairs
from pnp_sv.physics import ShiftVaryingNeuralOperator


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What the paper leaves open. `docs/learning.md` has the search that chose the defaults.

    Attributes:
        kernel_rate: Adam's step for a tap, as a share of the taps' mean at the start.
        map_rate: Its step for the maps, which start near 1.
        start: ``"random"`` kernels add up to about a box blur, and ``"point"`` ones to no blur.
        spread: The standard deviation of the first maps about 1, by which the terms differ.
        momentum: Adam's β₁.
        border: The weight of the pixels that light from outside the frame can reach.
    """

    rank: int = 4
    layers: int = 1
    downsample: int = 16
    kernel_rate: float = 0.05
    map_rate: float = 0.1
    start: Literal["random", "point"] = "random"
    spread: float = 0.01
    momentum: float = 0.9
    border: float = 0.1

    def fit(
        self,
        pairs: Pairs,
        *,
        seconds: float,
        steps: int | None,
        seed: int,
        progress: Callable[[float], object] = lambda fraction: None,
    ) -> ShiftVaryingNeuralOperator:
        """One pair a step, with rates that fall linearly over the ``steps``, or else the time."""
        side, rng = pairs.margin.psf_shape[0], np.random.default_rng(seed)
        sizes = {"rank": self.rank, "layers": self.layers, "downsample": self.downsample}
        physics = ShiftVaryingNeuralOperator.untrained(
            pairs.margin.frame, psf_size=side, channels=pairs.sharp.shape[1], seed=seed, **sizes
        )
        tap = float(physics.kernels.mean())
        if self.start == "point":
            physics.kernels.sub_(tap)[..., side // 2, side // 2] += 1 / self.rank
        for maps in (physics.before, physics.after):
            maps.copy_(torch.from_numpy(rng.normal(1, self.spread, maps.shape)))
        physics.requires_grad_()
        rates = {"kernels": self.kernel_rate * tap, "before": self.map_rate, "after": self.map_rate}
        groups = [{"params": [getattr(physics, name)]} for name in rates]
        optimiser = torch.optim.Adam(groups, betas=(self.momentum, 0.999))
        inside = pairs.inside()
        pairs = replace(pairs, weights=pairs.weights * (inside + self.border * (1 - inside)))
        started = time.perf_counter()
        for step in count():
            if (spent := step / steps if steps else (time.perf_counter() - started) / seconds) >= 1:
                break
            for group, rate in zip(optimiser.param_groups, rates.values(), strict=True):
                group["lr"] = rate * (1 - spent)
            pair = pairs[int(rng.integers(len(pairs))) :][:1]
            optimiser.zero_grad()
            pair.error(physics.A(pair.sharp[pair.chosen]), 0).backward()
            optimiser.step()
            progress(spent)
        return physics.requires_grad_(False)
