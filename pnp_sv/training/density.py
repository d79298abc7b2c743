"""The outer search for the density of a weighted convolution."""

from collections.abc import Callable

from scipy.optimize import direct
from torch import nn

from pnp_sv.denoisers.layers.adaptive_weights import DensityConv

# The search begins in the middle, at plain convolution.
_BOUNDS = [(0.1, 1.9)]


def set_density(network: nn.Module, rim: float) -> None:
    for layer in network.modules():
        if isinstance(layer, DensityConv):
            layer.rim.fill_(rim)


def best_density(score: Callable[[float], float], trials: int) -> float:
    """DIRECT-L over the ``score`` of a network trained at each density, in about ``trials``."""
    found = direct(lambda rim: -score(float(rim[0])), _BOUNDS, maxfun=trials, locally_biased=True)
    return float(found.x[0])
