"""Whittle's likelihood of a periodogram, with a heavy tail.

Whittle ("Estimation and Information in Stationary Time Series") treats the values of a periodogram
as independent and exponentially distributed about the expected power. Images are not stationary:
an edge puts its power into a few frequencies. The ratio z of the periodogram to its expectation is
therefore given the Lomax density

    p(z) ∝ (1 + z / (ν k))^−(ν + 1),

which tends to the exponential as ν grows, and gives outliers less weight.
"""

from typing import TypeVar

import numpy as np
from torch import Tensor

Array = TypeVar("Array", np.ndarray, Tensor)

# The tail index ν is a heuristic. The scale k leaves a fit to Gaussian noise unbiased: it solves
# E[(ν + 1) z / (ν k + z)] = 1 for an exponential z.
_NU = 5
_K = 0.8526


def whittle_cost(periodogram: Tensor, expected: Tensor) -> Tensor:
    """The negative log likelihood of each value of a periodogram, up to a constant."""
    ratio = periodogram / expected
    return expected.log() + (_NU + 1) * (1 + ratio / (_NU * _K)).log()


def whittle_score(ratio: Array) -> Array:
    """The derivative of the log likelihood with respect to the log of the expected power.

    ``ratio`` is the periodogram over the expected power.
    """
    return ratio * robust_weights(ratio) - 1


def robust_weights(ratio: Array) -> Array:
    """The weights with which least squares follows this likelihood. They fall as ``ratio`` grows.

    ``ratio`` is the periodogram over the expected power.
    """
    return (_NU + 1) / (_NU * _K + ratio)
