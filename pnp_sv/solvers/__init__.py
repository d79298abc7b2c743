"""One loop, and one short file for each algorithm."""

from pnp_sv.solvers.base import DivergenceError, Solver
from pnp_sv.solvers.dpir import DPIR
from pnp_sv.solvers.fista import FISTA
from pnp_sv.solvers.hqs import HQSplitting
from pnp_sv.solvers.reconstructor import as_reconstructor
from pnp_sv.solvers.red import RED
from pnp_sv.solvers.results import Result, Step
from pnp_sv.solvers.richardson_lucy import RichardsonLucy
from pnp_sv.solvers.wiener import Wiener

__all__ = [
    "DPIR",
    "FISTA",
    "RED",
    "DivergenceError",
    "HQSplitting",
    "Result",
    "RichardsonLucy",
    "Solver",
    "Step",
    "Wiener",
    "as_reconstructor",
]
