"""Keeping what is computed from a module's tensors, such as the spectra of its PSFs."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from pnp_sv.base.devices import tensors_of

Built = TypeVar("Built")


class _CacheEntry(NamedTuple):
    #: The address and the number of in-place changes of each tensor, when ``value`` was built.
    versions: list[tuple[int, int]]
    value: Any
    #: Holding the tensors' memory keeps new tensors from taking the same addresses.
    tensors: list[Tensor]


class CachingModule(nn.Module):
    """A module with a cache that follows its parameters and buffers, and is not pickled."""

    #: In a copy from `for_one_pass`, the values that were built with their autograd graphs.
    _graph_cache: dict[Any, Any] | None = None

    def __init__(self) -> None:
        super().__init__()
        self._cache: dict[Any, _CacheEntry] = {}

    @property
    def is_learning(self) -> bool:
        """Whether autograd is recording gradients for any of the module's tensors."""
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_of(self))

    def register_tensor(self, name: str, tensor: Tensor) -> None:
        """Hold a tensor as a parameter if it is one, and as a buffer otherwise."""
        if isinstance(tensor, nn.Parameter):
            self.register_parameter(name, tensor)
        else:
            self.register_buffer(name, tensor)

    def cached(self, name: str, like: Tensor, build: Callable[[], Built]) -> Built:
        """Call ``build`` once for the dtype and device of ``like``, and again if a tensor changes.

        A module that is learning builds every time, since a backward pass frees the graph.
        """
        key = name, like.dtype, like.device
        if self.is_learning:
            if self._graph_cache is None:
                return build()
            if key not in self._graph_cache:
                self._graph_cache[key] = build()
            return self._graph_cache[key]

        tensors = tensors_of(self)
        versions = [(t.data_ptr(), 0 if t.is_inference() else t._version) for t in tensors]
        if key not in self._cache or self._cache[key].versions != versions:
            # Autograd could not use a value that was built in inference mode.
            with torch.inference_mode(False), torch.no_grad():
                self._cache[key] = _CacheEntry(versions, build(), [t.detach() for t in tensors])
        return self._cache[key].value

    def for_one_pass(self) -> Self:
        """A copy that caches even while it is learning, and so serves only one backward pass.

        A module that is not learning is returned itself.
        """
        if not self.is_learning:
            return self
        duplicate = copy.copy(self)
        duplicate._graph_cache = {}
        return duplicate

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cache": {}}
