"""The decorator for public functions that make an operator, and the way round it."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


def returns_linear_physics(
    function: Callable[Arguments, Returned],
) -> Callable[Arguments, Returned]:
    return function


def without_deepinv(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    return function
