"""Turning the numbers in a file's header into metadata, in which None means "unknown"."""

import math
from collections.abc import Iterable
from typing import Any


def positive_or_none(value: Any, unit: float | None = 1.0) -> float | None:
    """Return ``value`` times ``unit`` if that is a positive, finite number, and otherwise None.

    Files mark an unknown quantity by leaving it out, or by zero or a negative number.
    """
    try:
        number = float(value) * (unit or 0)
    except (TypeError, ValueError):
        return None
    if not 0 < number < math.inf:
        return None
    return float(f"{number:.15g}")  # This removes the rounding error of the conversion.


def magnitude_or_none(step: Any, unit: float | None = 1.0) -> float | None:
    """Return the size of ``step`` times ``unit``, or None if that is unknown or 0.

    The sign of a step only says in which order the planes were taken.
    """
    if unit is None:
        return None
    return positive_or_none(step, unit) or positive_or_none(step, -unit)


def pair_or_none(vertical: float | None, horizontal: float | None) -> tuple[float, float] | None:
    """Return both sizes as a pair, or None unless both are known."""
    return (vertical, horizontal) if vertical and horizontal else None


def per_channel(values: Iterable[Any]) -> Any:
    """Return a tuple with one value for each channel, or None if no channel's value is known."""
    values = tuple(values)
    return values if any(values) else None
