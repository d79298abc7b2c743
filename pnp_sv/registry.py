"""Solvers by name."""

from typing import Any

from pnp_sv.networks.solver import ShiVaNet
from pnp_sv.physics.linear import AnyOperator
from pnp_sv.solvers import DPIR, FISTA, RED, HQSplitting, RichardsonLucy, Solver, Wiener
from pnp_sv.solvers.plug_and_play import PlugAndPlay

#: Those that need nothing but an operator.
SOLVERS: dict[str, type[Solver]] = {
    "dpir": DPIR,
    "hqs": HQSplitting,
    "red": RED,
    "fista": FISTA,
    "rl": RichardsonLucy,
    "wiener": Wiener,
}
_NAMES = SOLVERS | {"shivanet": ShiVaNet}


def solver_class(name: str) -> type[Solver]:
    known = {kind.__name__.lower(): kind for kind in SOLVERS.values()} | _NAMES
    if name.lower() not in known:
        raise ValueError(f"got the solver {name!r}; use one of {', '.join(_NAMES)}")
    return known[name.lower()]


def make_solver(name: str, physics: AnyOperator, **settings: Any) -> Solver:
    """Build a solver from its name. Settings that are None keep their defaults."""
    kind = solver_class(name)
    settings = {key: value for key, value in settings.items() if value is not None}
    takers = {"denoiser": PlugAndPlay, "weights": PlugAndPlay | ShiVaNet, "any_operator": ShiVaNet}
    for setting in sorted(settings.keys() & takers.keys()):
        if not issubclass(kind, takers[setting]):
            raise ValueError(f"the solver {name!r} takes no {setting}")
    return kind(physics, **settings)
