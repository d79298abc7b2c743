"""One loop, and one short file for each algorithm."""

from pnp_sv.solvers.base import DivergenceError as DivergenceError
from pnp_sv.solvers.base import Solver as Solver
from pnp_sv.solvers.dpir import DPIR as DPIR
from pnp_sv.solvers.fista import FISTA as FISTA
from pnp_sv.solvers.hqs import HQSplitting as HQSplitting
from pnp_sv.solvers.reconstructor import as_reconstructor as as_reconstructor
from pnp_sv.solvers.red import RED as RED
from pnp_sv.solvers.results import Result as Result
from pnp_sv.solvers.results import Step as Step
from pnp_sv.solvers.richardson_lucy import RichardsonLucy as RichardsonLucy
from pnp_sv.solvers.wiener import Wiener as Wiener
