"""Networks that map a measurement straight to the scene: ShiVaNet and its two comparators."""

from pnp_sv.solvers.networks.restorer import Restorer
from pnp_sv.solvers.networks.weights import Trained

__all__ = ["Restorer", "Trained"]
