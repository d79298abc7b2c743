"""Checks of the numbers that a solver is given."""

import math
from typing import Any

#: Single precision holds no solution under more noise, in the units of y.
NOISIEST = 1e35


def number(name: str, value: Any, *, zero: bool = False, most: float = math.inf) -> float:
    """``value`` as a finite float above zero, or at zero if that is allowed, and up to ``most``."""
    try:
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not (0 < result < math.inf or (zero and result == 0)):
        kind = "non-negative" if zero else "positive"
        raise ValueError(f"got {name}={value!r}; give a {kind} number")
    if result > most:
        raise ValueError(f"got {name}={value!r}; give a number of at most {most:g}")
    return result


def optional(name: str, value: Any, *, zero: bool = False) -> float | None:
    """A `number`, or None for a setting that the solver is to choose."""
    return None if value is None else number(name, value, zero=zero)
