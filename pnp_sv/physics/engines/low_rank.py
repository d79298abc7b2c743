"""When a few eigen-PSFs blur as well as the whole field does, and sooner."""

import math

from torch import Tensor

from pnp_sv.physics.operator import BlurOperator
from pnp_sv.physics.product_convolution import EigenPSFs
from pnp_sv.physics.shift_varying import ShiftVaryingBlur

# A blur that costs fewer terms than this is a small part of a solve, and is left exact.
_FEWEST_TERMS = 12
# Past these, the decomposition takes longer than it saves, or the weights take too much memory.
_MOST_NODES, _MOST_WEIGHTS = 512, 2**24
_SAVING = 0.8


def cheapest(physics: BlurOperator, like: Tensor, error: float) -> BlurOperator:
    """``physics``, or a faster form of it within this rms ``error``, as `from_blur` defines it."""
    if not isinstance(physics, ShiftVaryingBlur) or like.ndim != 4 or not physics.fuses(like):
        return physics
    pixels = math.prod(physics.margin.scene)
    terms = min(_SAVING * physics.work(like) / pixels, _MOST_WEIGHTS / (pixels * physics.channels))
    if terms < _FEWEST_TERMS or len(physics.positions) > _MOST_NODES:
        return physics
    eigen = physics.cached("eigen", like, lambda: EigenPSFs.of(physics))
    rank = eigen.rank(error)
    rank += -rank % 4  # The images of a series then share one form.
    if rank > terms:
        return physics
    return physics.cached(f"rank {rank}", like, lambda: eigen.truncated(rank).float())
