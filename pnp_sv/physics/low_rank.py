"""Replace a field of PSFs by a few eigen-PSFs, where that is accurate enough and faster."""

import math

from torch import Tensor

from pnp_sv.physics.eigen_psfs import EigenPSFs
from pnp_sv.physics.operator import BlurOperator
from pnp_sv.physics.product_convolution import ProductConvolution
from pnp_sv.physics.shift_varying import ShiftVaryingBlur

# The limits below are heuristics.
# The low-rank form must cost at most this share of the exact one.
_MAX_RELATIVE_COST = 0.8
# Where fewer terms than this are affordable, the blur is a small part of a solve, and stays exact.
_MIN_TERMS = 12
# With more nodes than this, the decomposition takes longer than it saves.
_MAX_NODES = 512
# The weight maps may hold this many values in all.
_MAX_WEIGHTS = 2**24
# The rank is rounded up to a multiple of this, so that the images of a series share one form.
_RANK_STEP = 4


def low_rank_if_faster(physics: BlurOperator, like: Tensor, error: float) -> BlurOperator:
    """An approximation of ``physics`` that is faster for images ``like`` this, or else itself.

    ``error`` is the rms error that is allowed, as `ProductConvolution.from_blur` defines it.
    """
    if not isinstance(physics, ShiftVaryingBlur) or like.ndim != 4:
        return physics
    if not physics.uses_kernels(like):
        return physics
    # The cost of one term is the number of pixels in the scene.
    pixels = math.prod(physics.margin.scene)
    terms_in_time = _MAX_RELATIVE_COST * physics.engine(like).cost / pixels
    terms_in_memory = _MAX_WEIGHTS / (pixels * physics.channels)
    affordable = min(terms_in_time, terms_in_memory)
    if affordable < _MIN_TERMS or len(physics.positions) > _MAX_NODES:
        return physics
    eigen_psfs = physics.cached("eigen-PSFs", like, lambda: EigenPSFs.of(physics))
    rank = _RANK_STEP * math.ceil(eigen_psfs.rank(error) / _RANK_STEP)
    if rank > affordable:
        return physics
    return physics.cached(
        f"rank {rank}", like, lambda: ProductConvolution(**eigen_psfs.arguments(rank)).float()
    )
