"""The hash by which a checkpoint recognises its training run.

A run must resume after pnp-sv is upgraded, so this hash depends only on content and on public
names. `pnp_sv.digest.digest` would not do: it covers the package's source, and knows an object by
the module of its class and by the names of its attributes.
"""

import dis
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from pnp_sv.digest import content_hash, content_of, without_caches
from pnp_sv.networks.weights import noise_response
from pnp_sv.physics.loading import OPERATORS
from pnp_sv.physics.operator import BlurOperator

# Saved hashes begin with this text, so it is part of the format. It is not the current version.
HASH_PREFIX = "0.2.0"


def training_digest(*parts: Any) -> str:
    """A hash of ``parts`` that is equal in every release, however pnp-sv is rearranged."""
    return content_hash([HASH_PREFIX, *parts], _without_internal_names)


def defined_in_package(definition: type | FunctionType) -> bool:
    """Whether a class or a function belongs to pnp-sv."""
    return str(definition.__module__).partition(".")[0] == "pnp_sv"


def _without_internal_names(value: Any) -> Any:
    """`content_of`, but with pnp-sv's classes, functions and objects reduced to their content."""
    if isinstance(value, type | FunctionType):
        return _exported_name(value) if defined_in_package(value) else content_of(value)
    cls = type(value)
    if isinstance(value, ModuleType) or not any(map(defined_in_package, cls.__mro__)):
        return content_of(value)
    if hasattr(cls, "__identity__"):
        identity = value.__identity__()
        return identity if defined_in_package(cls) else (cls, identity)
    if defined_in_package(cls):
        return _object_content(value)
    # The object is of a user's subclass, which also counts by its code and by what that stores.
    stored = {name: getattr(value, name, None) for name in _names_stored_by_subclass(cls)}
    return cls, _object_content(value), stored


def _exported_name(definition: type | FunctionType) -> str | None:
    """The name of a class or function that pnp-sv exports, or None for an internal one."""
    package = ".".join(definition.__module__.split(".")[:2])
    name = definition.__name__
    exported = hasattr(sys.modules["pnp_sv"], name) or hasattr(sys.modules[package], name)
    return name if exported else None


def _object_content(value: Any) -> Any:
    """What one of pnp-sv's objects holds, under no names but those that files record."""
    if isinstance(value, BlurOperator):
        return _operator_content(value)
    if isinstance(value, nn.Module):
        return getattr(value, "settings", None), dict(value.state_dict())
    if isinstance(value, tuple):
        return list(value)
    state = without_caches(value, value.__getstate__())
    return type(value), list(state.values()) if isinstance(state, dict) else state


def _operator_content(physics: BlurOperator) -> Any:
    """The arguments that an operator saves, without the report, which does not affect the blur."""
    arguments = physics.arguments() | {"report": None}
    if type(physics).__name__ in OPERATORS:
        return arguments
    # The arguments of an operator that cannot be saved may be incomplete, so its response to white
    # noise counts too. Four digits are kept, since the last ones depend on the machine.
    energy = noise_response(physics).square().sum()
    return arguments, f"{energy:.4g}"


def _names_stored_by_subclass(cls: type) -> Iterator[str]:
    """The attributes that the methods of a user's class, and of the user's bases, assign to."""
    for base in cls.__mro__:
        # The classes above pnp-sv's own, such as torch's Module, are not the user's either.
        if defined_in_package(base):
            return
        yield from getattr(base, "__annotations__", {})  # These are a dataclass's fields.
        for method in vars(base).values():
            if isinstance(method, FunctionType):
                instructions = dis.get_instructions(method)
                yield from (step.argval for step in instructions if step.opname == "STORE_ATTR")
