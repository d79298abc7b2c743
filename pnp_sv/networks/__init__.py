"""Networks that map a measurement straight to the scene: ShiVaNet and its comparators."""

from pnp_sv.networks.restorer import Restorer
from pnp_sv.networks.solver import ShiVaNet
from pnp_sv.networks.weights import Trained

__all__ = ["Restorer", "ShiVaNet", "Trained"]
