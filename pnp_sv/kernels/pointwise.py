"""Formulas of each pixel alone, evaluated in one pass over memory and without temporaries.

A formula is an ordinary function of tensors. Torch runs it as it stands wherever a kernel cannot:
on a GPU, in double precision, with gradients, and on small tensors.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from pnp_sv.base.allocation import uninitialised
from pnp_sv.base.gradients import wants_gradient
from pnp_sv.kernels.compiler import (
    Floats,
    Integer,
    Integers,
    Kernel,
    KernelError,
    KernelThread,
    can_use_kernels,
    first_use_check,
    machine,
    random_input,
)
from pnp_sv.kernels.language import (
    Pointer,
    Sum,
    Value,
    Variable,
    broadcast,
    lanes,
    loop,
    minimum,
    tracing,
)

# A tensor of fewer values stays in the cache, where torch is as fast.
_LEAST_VALUES = 2**16
# The kernel works along a tensor's last axis, and allows this many other axes.
_OUTER_AXES = 4
# A thread takes this many rows at a time.
_ROWS_PER_TASK = 16
# In a row of at least this many values, finding the row's start is a small part of the work.
_LONG_ROW = 256


def pointwise(formula: Callable[..., Any]) -> Callable[..., Any]:
    """Fuse a function of numbers and of tensors that broadcast against each other.

    It may use arithmetic and the other methods that `Value` shares with a tensor. Each of its
    results must have the full shape, or else be the ``sum()`` of such a map.
    """

    @wraps(formula)
    def fused(*arguments: Tensor | float) -> Any:
        if _suits_kernel([a for a in arguments if isinstance(a, Tensor)]) and _kernel_works():
            with suppress(KernelError):
                return _by_kernel(formula, arguments)
        return formula(*arguments)

    return fused


def _suits_kernel(tensors: Sequence[Tensor]) -> bool:
    return (
        any(tensor.numel() >= _LEAST_VALUES for tensor in tensors)
        and can_use_kernels(*tensors)
        and not any(map(wants_gradient, tensors))
    )


@dataclass(frozen=True)
class _Formula:
    """A function, and whether each of its results is a sum.

    Its ``instructions`` tell it from all others in the cache of machine code.
    """

    function: Callable[..., Any]
    sums: tuple[bool, ...]
    instructions: str

    def __repr__(self) -> str:
        return self.instructions


@cache
def _traced(function: Callable[..., Any], argument_count: int) -> _Formula:
    with tracing(machine()) as trace:
        results = _as_tuple(function(*(broadcast(0) for _ in range(argument_count))))
    sums = tuple(isinstance(result, Sum) for result in results)
    return _Formula(function, sums, repr((trace.instructions, results)))


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _by_kernel(function: Callable[..., Any], arguments: Sequence[Tensor | float]) -> Any:
    formula, width = _traced(function, len(arguments)), machine().lanes
    given = (torch.as_tensor(a, dtype=torch.float32, device="cpu") for a in arguments)
    inputs = torch.broadcast_tensors(*given)
    # The results are laid out in memory as the first input is, which may have its channels last.
    order, strides = list(range(inputs[0].ndim)), inputs[0].stride()
    if all(strides):  # Tensor.dim_order would import SymPy, which takes longer than a small solve.
        order.sort(key=lambda axis: -strides[axis])
    inputs = [tensor.permute(*order) for tensor in inputs]
    shape, inputs = inputs[0].shape, _with_long_rows(inputs)
    like = inputs[0]
    *outer, length = like.shape
    if length < width or len(outer) > _OUTER_AXES or any(t.stride(-1) > 1 for t in inputs):
        return function(*arguments)
    # A sum is kept for each row and lane, so that it does not depend on the threads.
    outputs = [uninitialised((*outer, width if s else length), like) for s in formula.sums]

    unused = _OUTER_AXES - len(outer)
    table = [1] * unused + outer
    for tensor in *inputs, *outputs:
        table += [tensor.data_ptr(), *[0] * unused, *tensor.stride()[:-1]]
    _evaluate(
        torch.tensor(table, device="cpu"),
        torch.tensor([0] * width + [1] * width, dtype=torch.float32, device="cpu"),
        math.prod(outer),
        length,
        formula=formula,
        along_rows=tuple(tensor.stride(-1) > 0 for tensor in inputs),
    )
    results = [
        out.sum() if is_sum else out.view(shape).movedim(tuple(range(len(shape))), tuple(order))
        for out, is_sum in zip(outputs, formula.sums, strict=True)
    ]
    return tuple(map(Tensor.detach, results)) if len(results) > 1 else results[0].detach()


def _with_long_rows(tensors: list[Tensor]) -> list[Tensor]:
    """Join short rows, for as long as they follow each other in the memory of every tensor."""
    while tensors[0].ndim > 2 and tensors[0].shape[-1] < _LONG_ROW:
        if any(t.stride(-2) != t.stride(-1) * t.shape[-1] for t in tensors):
            break
        tensors = [tensor.flatten(-2) for tensor in tensors]
    return tensors


@Kernel
def _evaluate(
    thread: KernelThread,
    table: Integers,
    zeros_then_ones: Floats,
    rows: Integer,
    length: Integer,
    *,
    formula: _Formula,
    along_rows: tuple[bool, ...],
) -> None:
    """Apply a formula to each row. An input that does not vary ``along_rows`` is read once.

    The ``table`` has the outer sides, and then the address and the outer strides of each tensor.
    """

    def row_starts(row: Value) -> list[Pointer]:
        indices = {}
        for axis in reversed(range(_OUTER_AXES)):
            row, indices[axis] = row // table[axis], row % table[axis]
        starts = []
        for number in range(len(along_rows) + len(formula.sums)):
            entry = table + (_OUTER_AXES + number * (1 + _OUTER_AXES))
            offset = sum(index * entry[1 + axis] for axis, index in indices.items())
            starts.append(entry.load_pointer(0, "float") + offset)
        return starts

    def evaluate_row(inputs: list[Pointer], outputs: list[Pointer]) -> None:
        firsts = [broadcast(start[0]) for start in inputs]
        totals = [Variable(broadcast(0)) for _ in outputs]
        for position in loop(length, lanes()):
            # The last vector overlaps the one before, and a sum must not count those lanes twice.
            offset = minimum(position, length - lanes())
            is_new = zeros_then_ones.load(lanes() - (position - offset))
            sources = zip(inputs, firsts, along_rows, strict=True)
            values = [start.load(offset) if varies else first for start, first, varies in sources]
            results = _as_tuple(formula.function(*values))
            for result, out, total in zip(results, outputs, totals, strict=True):
                if isinstance(result, Sum):
                    total.value += result.terms * is_new
                else:
                    out.store(offset, result)
        for out, total, is_sum in zip(outputs, totals, formula.sums, strict=True):
            if is_sum:
                out.store(0, total.value)

    for row in thread.rows(rows, _ROWS_PER_TASK):
        starts = row_starts(row)
        evaluate_row(starts[: len(along_rows)], starts[len(along_rows) :])


@first_use_check
def _kernel_works() -> Iterator[tuple[Tensor, Tensor]]:
    def formula(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return (a.abs().sqrt() / b.exp()).lerp(a, 0.3), (1 + (a * b).square()).log().sum()

    arguments = random_input(2, 3, 37), random_input(3, 1)
    yield from zip(_by_kernel(formula, arguments), formula(*arguments), strict=True)
