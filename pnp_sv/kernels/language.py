"""Writing a kernel: Python that runs once, and leaves LLVM instructions behind.

Arithmetic on a `Value` records an instruction. Python's own loops and conditions therefore unroll,
while `loop` and `when` remain in the machine code.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple


class Machine(NamedTuple):
    """A processor, which has so many vector ``registers``, each of so many floats."""

    name: str
    features: str
    lanes: int
    registers: int


@dataclass
class Trace:
    """The function that is being written."""

    machine: Machine
    variables: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    numbers: Iterator[int] = field(default_factory=count)


TRACE: ContextVar[Trace] = ContextVar("trace")


def lanes() -> int:
    return TRACE.get().machine.lanes


def registers() -> int:
    return TRACE.get().machine.registers


def _vector(element: str = "float") -> str:
    return f"<{lanes()} x {element}>"


def _name() -> str:
    return f"v{next(TRACE.get().numbers)}"


def _write(*lines: str) -> None:
    TRACE.get().lines.extend(lines)


def _record(instruction: str) -> str:
    _write(f"%{(name := _name())} = {instruction}")
    return f"%{name}"


def _arithmetic(whole: str, real: str = "", swapped: bool = False) -> Any:
    def method(self: "Value", other: Any) -> "Value":
        a, b = _alike(other, self) if swapped else _alike(self, other)
        # "contract" lets a product and a sum become one instruction.
        operation = f"{real} contract" if "float" in a.kind else whole
        return Value(_record(f"{operation} {a}, {b.name}"), a.kind)

    return method


def _comparison(relation: str) -> Any:
    def method(self: "Value", other: Any) -> "Value":
        a, b = _alike(self, other)
        test = f"fcmp o{relation}" if "float" in a.kind else f"icmp s{relation}"
        return Value(_record(f"{test} {a}, {b.name}"), _vector("i1") if "<" in a.kind else "i1")

    return method


@dataclass(frozen=True, eq=False)
class Value:
    """An integer, a truth, a float or a vector of floats. A float spreads to meet a vector.

    Division of integers rounds towards zero.
    """

    name: str
    kind: str

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swapped=True)
    __floordiv__, __mod__, __and__ = _arithmetic("sdiv"), _arithmetic("srem"), _arithmetic("and")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("lt", "le", "gt", "ge"))

    def __neg__(self) -> "Value":
        return Value(_record(f"fneg contract {self}"), self.kind)

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the kernel runs; use when() or where()")

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


Index = Value | int


def _value(number: Any, real: bool = False) -> Value:
    if isinstance(number, Value):
        return number
    if not real and isinstance(number, int):
        return Value(str(number), "i64")
    # LLVM writes a single-precision constant as the bits of the double that equals it.
    return Value(
        "0x" + struct.pack(">d", *struct.unpack("f", struct.pack("f", number))).hex(), "float"
    )


def spread(number: Any) -> Value:
    """A vector with this number in each lane."""
    if (value := _value(number, real=True)).kind != "float":
        return value
    first = Value(_record(f"insertelement {_vector()} poison, {value}, i64 0"), _vector())
    return shuffle(first, first, [0] * lanes())


def _alike(*numbers: Any) -> list[Value]:
    real = any(isinstance(n, Value) and "float" in n.kind for n in numbers)
    values = [_value(number, real) for number in numbers]
    return list(map(spread, values)) if len({value.kind for value in values}) > 1 else values


def shuffle(a: Value, b: Value, places: Sequence[int]) -> Value:
    """The lanes at these ``places`` of ``a`` followed by ``b``."""
    mask = ", ".join(f"i32 {place}" for place in places)
    return Value(_record(f"shufflevector {a}, {b}, {_vector('i32')} <{mask}>"), a.kind)


def where(condition: Value, a: Any, b: Any) -> Any:
    if isinstance(a, Pointer):
        return Pointer(_record(f"select {condition}, ptr {a.name}, ptr {b.name}"), a.element)
    a, b = _alike(a, b)
    return Value(_record(f"select {condition}, {a}, {b}"), a.kind)


def minimum(a: Any, b: Any) -> Value:
    return where(a < b, a, b)


def maximum(a: Any, b: Any) -> Value:
    return where(a > b, a, b)


@dataclass(frozen=True)
class Pointer:
    """A place in an array of floats, or of integers. Nothing checks its bounds."""

    name: str
    element: str = "float"

    def __add__(self, offset: Index) -> "Pointer":
        moved = _record(f"getelementptr {self.element}, ptr {self.name}, {_value(offset)}")
        return Pointer(moved, self.element)

    def __getitem__(self, offset: Index) -> Value:
        return Value(_record(f"load {self.element}, ptr {(self + offset).name}"), self.element)

    def __setitem__(self, offset: Index, number: Any) -> None:
        _write(f"store {_value(number, self.element == 'float')}, ptr {(self + offset).name}")

    def load(self, offset: Index = 0) -> Value:
        """The vector that begins at ``offset``."""
        return Value(_record(f"load {_vector()}, ptr {(self + offset).name}, align 4"), _vector())

    def store(self, offset: Index, vector: Any) -> None:
        _write(f"store {spread(vector)}, ptr {(self + offset).name}, align 4")

    def prefetch(self, offset: Index) -> None:
        """Ask for a line of memory that will soon be read. It need not exist."""
        _write(f"call void @llvm.prefetch.p0(ptr {(self + offset).name}, i32 0, i32 3, i32 1)")

    def ticket(self) -> Value:
        """Add one to the integer here, and return what it was. No two threads get the same."""
        return Value(_record(f"atomicrmw add ptr {self.name}, i64 1 monotonic"), "i64")

    def pointer(self, offset: int, element: str) -> "Pointer":
        """The address that is stored at ``offset``."""
        return Pointer(_record(f"load ptr, ptr {(self + offset).name}"), element)


class Variable:
    """A value that a loop changes. It lives in a register."""

    def __init__(self, start: Any) -> None:
        self.name, self.kind = f"%{_name()}", _value(start).kind
        TRACE.get().variables.append(f"{self.name} = alloca {self.kind}")
        self.value = start

    @property
    def value(self) -> Value:
        return Value(_record(f"load {self.kind}, ptr {self.name}"), self.kind)

    @value.setter
    def value(self, new: Any) -> None:
        _write(f"store {_value(new)}, ptr {self.name}")


@contextmanager
def when(condition: Value) -> Iterator[None]:
    then, after = _name(), _name()
    _write(f"br {condition}, label %{then}, label %{after}", f"{then}:")
    yield
    _write(f"br label %{after}", f"{after}:")


def loop(stop: Index, step: Index = 1, start: Index = 0) -> Iterator[Value]:
    """``range(start, stop, step)``, for a positive step."""
    index = Variable(start)
    for _ in _repeat(index, stop):
        yield (now := index.value)
        index.value = now + step


def shared_loop(counter: Pointer, stop: Index) -> Iterator[Value]:
    """``range(stop)``, of which each thread takes the next number whenever it is free."""
    index = Variable(counter.ticket())
    for _ in _repeat(index, stop):
        yield index.value
        index.value = counter.ticket()


def _repeat(index: Variable, stop: Index) -> Iterator[None]:
    top = _name()
    _write(f"br label %{top}", f"{top}:")
    with when(index.value < stop):
        yield
        _write(f"br label %{top}", f"{_name()}:")
