"""Checks of the numbers that a solver is given."""

import math
from collections.abc import Iterable
from typing import Any

#: Single precision holds no solution under more noise than this, in the units of y.
LARGEST_NOISE = 1e35


def number(name: str, value: Any, *, zero: bool = False, most: float = math.inf) -> float:
    """Return ``value`` as a finite float up to ``most``. It is positive, unless ``zero`` is set."""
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


def optional_number(name: str, value: Any, *, zero: bool = False) -> float | None:
    """Return a checked `number`, or None for a setting that the solver is to choose."""
    return None if value is None else number(name, value, zero=zero)


def optional_numbers(name: str, values: Iterable[Any] | None) -> list[float] | None:
    return None if values is None else [number(name, value) for value in values]
