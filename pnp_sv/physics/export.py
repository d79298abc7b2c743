"""The decorator for public functions that make an operator, and the way round it."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import wraps
from inspect import unwrap
from typing import Any, ParamSpec, TypeVar

from pnp_sv.physics.operator import BlurOperator

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


def returns_linear_physics(
    function: Callable[Arguments, Returned],
) -> Callable[Arguments, Returned]:
    """Make a function return the classes of `pnp_sv.physics.public`, which deepinv accepts.

    The function returns an operator, or a dataclass that has operators among its fields.
    """

    @wraps(function)
    def for_users(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        return _with_public_operators(function(*args, **kwargs))

    return for_users


def without_deepinv(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """A function as it was before `returns_linear_physics`, for callers inside the package."""
    return unwrap(function)


def _with_public_operators(result: Any) -> Any:
    from pnp_sv.physics.public import as_public

    if isinstance(result, BlurOperator):
        return as_public(result)
    values = {field.name: getattr(result, field.name) for field in fields(result)}
    operators = {name: value for name, value in values.items() if isinstance(value, BlurOperator)}
    return replace(result, **{name: as_public(operator) for name, operator in operators.items()})
