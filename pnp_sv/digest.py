"""The identity of a piece of work: a hash of everything that decides its result.

Arrays, files and folders count by their content, wherever they are kept. An object counts by its
class and by the state that pickling would keep, or by what its ``__identity__()`` returns. The
user's own classes and functions count by their code, and by the values that this code names.
"""

import copyreg
import dis
import hashlib
import logging
import math
import os
import secrets
import sys
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial, reduce
from pathlib import Path
from types import CellType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

logger = logging.getLogger("pnp_sv")

_VALUES_AT_ONCE = 2**20
# Code from these packages counts by its name alone.
_KNOWN = {"pnp_sv", "torch", *sys.stdlib_module_names}
# Saved checkpoints hold a hash that begins with this text, so it is part of their format.
_CHECKPOINT_PREFIX = "0.2.0"
_HOOKS = [name for name in vars(nn.Module()) if "_hooks" in name]


class _UnreadableError(Exception):
    """An object does not show its state, so work that uses it never counts as done."""


def digest(*parts: Any) -> str:
    """The same for the same ``parts`` and the same source and weights of pnp-sv, in any process."""
    return content_hash([_package_hash(), *parts])


def training_digest(*parts: Any) -> str:
    """The same for the same ``parts`` in every release, so that checkpoints survive upgrades."""
    return content_hash([_CHECKPOINT_PREFIX, *parts])


@cache
def _package_hash() -> str:
    """The hash of the package's own source and bundled weights."""
    root = Path(__file__).parent
    files = (file for pattern in ("*.py", "*.safetensors") for file in root.rglob(pattern))
    return content_hash({file.relative_to(root).as_posix(): file for file in files})


def content_hash(whole: Any) -> str:
    """The same for the same content, in any version."""
    seen: dict[int | str, tuple[Any, str]] = {}

    def name(value: Any, depth: int) -> str:
        value = value.item() if isinstance(value, np.number | np.bool | np.str_) else value
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            return repr(value)
        key = os.path.realpath(value) if isinstance(value, Path) else id(value)
        if key not in seen:
            # Holding the value keeps its id from being used again. Where a value contains itself,
            # its depth stands in for it.
            seen[key] = value, f"cycle {depth}"
            text = _text(value, partial(name, depth=depth + 1))
            seen[key] = value, hashlib.sha256(text.encode()).hexdigest()
        return seen[key][1]

    try:
        return name(whole, 0)[:20]
    except _UnreadableError as error:
        logger.warning("work that uses a %s cannot be resumed: its state cannot be read", error)
        return secrets.token_hex(10)


def _text(value: Any, name: Callable[[Any], str]) -> str:
    """``value`` in terms of the names of its parts."""
    if type(value) in (list, tuple):
        return f"list {list(map(name, value))}"
    if type(value) in (set, frozenset):
        return f"set {sorted(map(name, value))}"
    if type(value) in (dict, MappingProxyType):
        return f"dict {[(name(key), name(value[key])) for key in sorted(value, key=name)]}"
    return f"object {name(_content(value))}"


def _content(value: Any) -> Any:
    """What ``value`` counts by, in simpler values."""
    match value:
        case type() | FunctionType() | ModuleType():
            return _definition(value)
        case _ if hasattr(type(value), "__identity__"):
            return type(value), value.__identity__()
        case Path() if value.is_dir():
            return {child.name: child for child in value.iterdir()}
        case Path() if value.is_file():
            with value.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
        case np.ma.MaskedArray():
            return value.data, np.ma.getmaskarray(value)
        case np.ndarray() if value.dtype.hasobject:
            return value.tolist()
        case Tensor() if value.layout != torch.strided:
            entries = value.detach().to_sparse_coo().coalesce()
            return entries.shape, entries.indices(), entries.values()
        case _ if all(hasattr(value, name) for name in ("__array__", "shape", "dtype")):
            return str(value.dtype).removeprefix("torch."), tuple(value.shape), _hashed(value)
        case torch.device():
            return "a device"
        case nn.Module():
            return type(value), _module_state(value)
        case CodeType():
            return value.co_code, value.co_consts, value.co_names, value.co_varnames
        case property():
            return value.fget, value.fset
        case cached_property():
            return value.func
        case staticmethod() | classmethod():
            return value.__func__
    return _reduced(value)


def _hashed(array: Any) -> bytes:
    """The hash of the values of any kind of array, which is read a part at a time."""
    shape, total = tuple(array.shape), hashlib.sha256()
    # The trailing axes from this one on fit in one part.
    whole = next(i for i in range(len(shape) + 1) if math.prod(shape[i:]) <= _VALUES_AT_ONCE)
    parts: Any = [array]
    if whole:
        step = _VALUES_AT_ONCE // math.prod(shape[whole:])
        rows = [slice(first, first + step) for first in range(0, shape[whole - 1], step)]
        parts = (array[*lead, row] for lead in np.ndindex(shape[: whole - 1]) for row in rows)
    for part in parts:
        if isinstance(part, Tensor):  # Copied as bytes, since NumPy lacks some of torch's types.
            part = torch.empty(part.shape, dtype=part.dtype).copy_(part.detach())
            part = part.view(-1).view(torch.uint8).numpy()
        total.update(np.asarray(part).tobytes())
    return total.digest()


def _module_state(module: nn.Module) -> Any:
    parametrized = nn.utils.parametrize.is_parametrized(module)  # These refuse to be pickled.
    state = _without_caches(module, vars(module) if parametrized else module.__getstate__())
    if not isinstance(state, dict):
        return state
    # Layers and hooks run in their order, and the key of a hook is only a serial number.
    hooks = {name: list(vars(module)[name].values()) for name in _HOOKS}
    return state | hooks | {"_modules": list(module._modules.items())}


def _reduced(value: Any) -> Any:
    """What pickling would keep: how to build ``value``, its state and its items."""
    try:
        own = copyreg.dispatch_table.get(type(value))
        recipe = own(value) if own else value.__reduce_ex__(4)
    except Exception as error:  # Each library refuses in its own way.
        raise _UnreadableError(type(value).__name__) from error
    if isinstance(recipe, str):  # A name, as of a built-in or a memoised function.
        return recipe, getattr(value, "__module__", None), getattr(value, "__wrapped__", None)
    parts = [list(part) if isinstance(part, Iterator) else part for part in recipe]
    return [_without_caches(value, part) for part in parts]


def _without_caches(owner: Any, state: Any) -> Any:
    if not isinstance(state, dict):
        return state
    lazy = {k for k in state if isinstance(getattr(type(owner), str(k), None), cached_property)}
    return {name: value for name, value in state.items() if name not in lazy} or None


def _definition(value: Any) -> Any:
    """A library's class, function or module counts by its name, and any other by what it holds."""
    if isinstance(value, ModuleType):
        return _library(value.__name__) or _members(value)
    found: Any = sys.modules.get(value.__module__)
    found = reduce(lambda at, name: getattr(at, name, None), value.__qualname__.split("."), found)
    if found is value and (library := _library(value.__module__)):
        return library, value.__qualname__
    if isinstance(value, type):
        return value.__qualname__, value.__bases__, _members(value)
    scope = {} if _library(value.__globals__.get("__name__", "")) else value.__globals__
    used = {name: scope[name] for name in _globals_of(value.__code__) if name in scope}
    cells = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]
    return value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), cells, used


def _library(module: str) -> Any:
    """What identifies an installed module: its name and, unless it is `_KNOWN`, its file."""
    if module.partition(".")[0] in _KNOWN:
        return module
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    return (module, file) if {"site-packages", "dist-packages"} & set(file.parts) else None


def _members(owner: Any) -> dict[str, Any]:
    """The attributes of a class or a module, without the records that Python keeps there."""
    return {
        name: value
        for name, value in vars(owner).items()
        if isinstance(value, FunctionType) or not name.startswith(("__", "_abc_"))
    }


def _globals_of(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _globals_of(instruction.argval)
