"""Solvers by name."""

from dataclasses import fields
from typing import Any

from pnp_sv.networks.solver import ShiVaNet
from pnp_sv.physics.linear import AnyOperator
from pnp_sv.solvers import DPIR, FISTA, RED, HQSplitting, RichardsonLucy, Solver, Wiener

#: These solvers need nothing but an operator.
SOLVERS: dict[str, type[Solver]] = {
    "dpir": DPIR,
    "hqs": HQSplitting,
    "red": RED,
    "fista": FISTA,
    "rl": RichardsonLucy,
    "wiener": Wiener,
}
_ALL_SOLVERS = SOLVERS | {"shivanet": ShiVaNet}


def solver_class(name: str) -> type[Solver]:
    known = {kind.__name__.lower(): kind for kind in SOLVERS.values()} | _ALL_SOLVERS
    if name.lower() not in known:
        raise ValueError(f"got the solver {name!r}; use one of {', '.join(_ALL_SOLVERS)}")
    return known[name.lower()]


def make_solver(name: str, physics: AnyOperator, **settings: Any) -> Solver:
    """Build a solver from its name. Settings that are None keep their defaults."""
    kind = solver_class(name)
    settings = {key: value for key, value in settings.items() if value is not None}
    accepted = {field.name for field in fields(kind)}
    # The command has these three options whichever solver is chosen.
    for setting in "any_operator", "denoiser", "weights":
        if setting in settings and setting not in accepted:
            raise ValueError(f"the solver {name!r} takes no {setting}")
    return kind(physics, **settings)
