"""The identity of a piece of work: a hash of everything that decides its result.

Arrays, files and folders count by their content, wherever they are kept. An object counts by its
class and by the state that pickling would keep, or by what its ``__identity__()`` returns. The
user's own classes and functions count by their code, and by the values that this code names.

Saved files hold these hashes, so the text that is hashed for each kind of value must not change.
"""

import copyreg
import dis
import hashlib
import math
import os
import secrets
import sys
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from pathlib import Path
from types import CellType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pnp_sv.base.notes import note

# An array is hashed in chunks of at most this many values, so a lazy one is never loaded whole.
_CHUNK_VALUES = 2**20
# Code from these packages counts by its name alone.
_NAMED_PACKAGES = {"pnp_sv", "torch", *sys.stdlib_module_names}
_HOOK_ATTRIBUTES = [name for name in vars(nn.Module()) if "_hooks" in name]


class _UnreadableError(Exception):
    """An object does not show its state, so work that uses it never counts as done."""


def digest(*parts: Any) -> str:
    """A hash of ``parts`` and of pnp-sv's source and weights, which is equal in every process."""
    return content_hash([_package_hash(), *parts])


@cache
def _package_hash() -> str:
    """The hash of the package's own source and bundled weights."""
    root = Path(__file__).parent
    files = [*root.rglob("*.py"), *root.rglob("*.safetensors")]
    return content_hash({file.relative_to(root).as_posix(): file for file in files})


def content_of(value: Any) -> Any:
    """The simpler values by which ``value`` counts, if it is no scalar, list, set or dict."""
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
            return str(value.dtype).removeprefix("torch."), tuple(value.shape), _array_hash(value)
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
    return _pickled_state(value)


def content_hash(content: Any, simplify: Callable[[Any], Any] = content_of) -> str:
    """A hash of ``content`` alone, in 20 hexadecimal digits, without pnp-sv's source.

    ``simplify`` replaces each object by the simpler values that it counts by.
    """
    # Each value is kept beside its hash, so that Python cannot give its id to another.
    visited: dict[int | str, tuple[Any, str]] = {}

    def hash_of(value: Any, depth: int) -> str:
        if isinstance(value, np.number | np.bool | np.str_):
            value = value.item()
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            return repr(value)
        key = os.path.realpath(value) if isinstance(value, Path) else id(value)
        if key not in visited:
            # Where a value contains itself, its depth stands in for it.
            visited[key] = value, f"cycle {depth}"
            text = _text(value, partial(hash_of, depth=depth + 1), simplify)
            visited[key] = value, hashlib.sha256(text.encode()).hexdigest()
        return visited[key][1]

    try:
        return hash_of(content, 0)[:20]
    except _UnreadableError as error:
        note(f"work that uses a {error} cannot be resumed: its state cannot be read")
        return secrets.token_hex(10)


def without_caches(owner: Any, state: Any) -> Any:
    """The pickled ``state`` of ``owner``, without the values of its cached properties."""
    if not isinstance(state, dict):
        return state
    kept = {
        name: value
        for name, value in state.items()
        if not isinstance(getattr(type(owner), str(name), None), cached_property)
    }
    return kept or None


def _text(value: Any, hash_of: Callable[[Any], str], simplify: Callable[[Any], Any]) -> str:
    """The text that is hashed for ``value``: its kind, and the hashes of its parts."""
    if type(value) in (list, tuple):
        return f"list {list(map(hash_of, value))}"
    if type(value) in (set, frozenset):
        return f"set {sorted(map(hash_of, value))}"
    if type(value) in (dict, MappingProxyType):
        entries = [(hash_of(key), hash_of(value[key])) for key in sorted(value, key=hash_of)]
        return f"dict {entries}"
    return f"object {hash_of(simplify(value))}"


def _array_hash(array: Any) -> bytes:
    """The hash of the values of a NumPy, torch, Dask, Zarr or similar array, in C order."""
    hasher = hashlib.sha256()
    for chunk in _chunks(array):
        if isinstance(chunk, Tensor):
            # A tensor is viewed as bytes, since NumPy lacks some of torch's types.
            contiguous = torch.empty(chunk.shape, dtype=chunk.dtype).copy_(chunk.detach())
            chunk = contiguous.view(-1).view(torch.uint8).numpy()
        hasher.update(np.asarray(chunk).tobytes())
    return hasher.digest()


def _chunks(array: Any) -> Iterator[Any]:
    """Consecutive slices of ``array``, each of at most `_CHUNK_VALUES` values."""
    shape = tuple(array.shape)
    if math.prod(shape) <= _CHUNK_VALUES:
        yield array
        return
    # The array is cut along the first axis whose entries each fit in a chunk.
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= _CHUNK_VALUES)
    step = _CHUNK_VALUES // math.prod(shape[axis + 1 :])
    for leading in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            yield array[*leading, start : start + step]


def _module_state(module: nn.Module) -> Any:
    """The attributes of a torch module, with its layers and hooks as lists."""
    # A parametrized module refuses to be pickled.
    parametrized = nn.utils.parametrize.is_parametrized(module)
    state = without_caches(module, vars(module) if parametrized else module.__getstate__())
    if not isinstance(state, dict):
        return state
    # Layers and hooks run in their order, and the key of a hook is only a serial number.
    hooks = {name: list(getattr(module, name).values()) for name in _HOOK_ATTRIBUTES}
    return state | hooks | {"_modules": list(module._modules.items())}


def _pickled_state(value: Any) -> Any:
    """What pickling would keep of ``value``: how to build it, its state and its items."""
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception as error:  # Each library refuses in its own way.
        raise _UnreadableError(type(value).__name__) from error
    if isinstance(reduced, str):  # A built-in or a memoised function is pickled by its name.
        return reduced, getattr(value, "__module__", None), getattr(value, "__wrapped__", None)
    parts = [list(part) if isinstance(part, Iterator) else part for part in reduced]
    return [without_caches(value, part) for part in parts]


def _definition(value: Any) -> Any:
    """A library's class, function or module counts by its name, and a user's by what it holds."""
    if isinstance(value, ModuleType):
        return _library_identity(value.__name__) or _members(value)
    library = _library_identity(value.__module__)
    if library and _is_importable(value):
        return library, value.__qualname__
    if isinstance(value, type):
        return value.__qualname__, value.__bases__, _members(value)
    in_library = _library_identity(value.__globals__.get("__name__", ""))
    scope = {} if in_library else value.__globals__
    used = {name: scope[name] for name in _global_names(value.__code__) if name in scope}
    closure = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]
    return value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), closure, used


def _is_importable(definition: Any) -> bool:
    """Whether a class or function can be found by its module and name, unlike a local one."""
    target: Any = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        target = getattr(target, name, None)
    return target is definition


def _library_identity(module: str | None) -> Any:
    """An installed module's name and source file, or None if the module is the user's."""
    if module is None:
        return None
    if module.partition(".")[0] in _NAMED_PACKAGES:
        return module
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    installed = {"site-packages", "dist-packages"} & set(file.parts)
    return (module, file) if installed else None


def _members(owner: Any) -> dict[str, Any]:
    """The attributes of a class or a module, without the records that Python keeps there."""
    return {
        name: value
        for name, value in vars(owner).items()
        if isinstance(value, FunctionType) or not name.startswith(("__", "_abc_"))
    }


def _global_names(code: CodeType) -> Iterator[str]:
    """The global names that ``code`` reads, with those of the functions nested in it."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _global_names(instruction.argval)
