"""Networks that map a measurement straight to the scene: ShiVaNet and its comparators."""

from pnp_sv.networks.restorer import Restorer
from pnp_sv.networks.solver import ShiVaNet
from pnp_sv.networks.weights import TrainedNetwork

__all__ = ["Restorer", "ShiVaNet", "TrainedNetwork"]
