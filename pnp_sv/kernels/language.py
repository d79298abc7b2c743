"""A small tracing language: a kernel is Python that runs once and records LLVM instructions.

Arithmetic on a `Value` records an instruction. Python's loops and conditions run while the kernel
is traced, and so are unrolled. `loop` and `when` record branches that remain in the machine code.
"""

import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import reduce
from itertools import count
from typing import Any, NamedTuple

# These describe a float of single precision.
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127


class Machine(NamedTuple):
    """The processor to compile for.

    Attributes:
        name, features: The model and the instruction sets, as LLVM names them.
        lanes: The number of floats in a vector register.
        registers: The number of vector registers.
    """

    name: str
    features: str
    lanes: int
    registers: int


@dataclass
class Trace:
    """The body of the LLVM function that is being recorded.

    The ``allocations`` of its variables go before the ``instructions``, where LLVM looks for those
    that it can keep in registers.
    """

    machine: Machine
    allocations: list[str] = field(default_factory=list)
    instructions: list[str] = field(default_factory=list)
    name_counter: Iterator[int] = field(default_factory=count)


TRACE: ContextVar[Trace] = ContextVar("trace")


@contextmanager
def tracing(machine: Machine) -> Iterator[Trace]:
    """Record the instructions of a ``with`` block."""
    token = TRACE.set(Trace(machine))
    try:
        yield TRACE.get()
    finally:
        TRACE.reset(token)


def lanes() -> int:
    """The number of floats in a vector of the machine that is being traced for."""
    return TRACE.get().machine.lanes


def registers() -> int:
    """The number of vector registers of the machine that is being traced for."""
    return TRACE.get().machine.registers


def _vector_type(element: str = "float") -> str:
    return f"<{lanes()} x {element}>"


def _new_name() -> str:
    return f"v{next(TRACE.get().name_counter)}"


def _emit(*instructions: str) -> None:
    TRACE.get().instructions.extend(instructions)


def _assign(instruction: str) -> str:
    """Record an instruction that has a result, and return the result's name."""
    name = f"%{_new_name()}"
    _emit(f"{name} = {instruction}")
    return name


def _arithmetic(for_integers: str, for_floats: str = "", swapped: bool = False) -> Any:
    """Make an operator of `Value` from the names of its LLVM instructions."""

    def method(self: "Value", other: Any) -> "Value":
        a, b = _promote(other, self) if swapped else _promote(self, other)
        # "contract" lets LLVM fuse a multiplication and an addition.
        operation = f"{for_floats} contract" if a.is_float else for_integers
        return Value(_assign(f"{operation} {a}, {b.name}"), a.type)

    return method


def _comparison(relation: str) -> Any:
    """Make a comparison of `Value` from LLVM's name for the relation."""

    def method(self: "Value", other: Any) -> "Value":
        a, b = _promote(self, other)
        operation = f"fcmp o{relation}" if a.is_float else f"icmp s{relation}"
        boolean = _vector_type("i1") if a.type.startswith("<") else "i1"
        return Value(_assign(f"{operation} {a}, {b.name}"), boolean)

    return method


@dataclass(frozen=True, eq=False)
class Value:
    """An integer, a boolean, a float or a vector of floats, by its LLVM ``name`` and ``type``.

    A float is broadcast to meet a vector. Division of integers rounds towards zero. The methods
    for vectors have the names and the meanings of a tensor's, so that one formula serves both.
    """

    name: str
    type: str

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__ = _arithmetic("sub", "fsub")
    __rsub__ = _arithmetic("sub", "fsub", swapped=True)
    __truediv__ = _arithmetic("", "fdiv")
    __rtruediv__ = _arithmetic("", "fdiv", swapped=True)
    __floordiv__ = _arithmetic("sdiv")
    __mod__ = _arithmetic("srem")
    __and__ = _arithmetic("and")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("lt", "le", "gt", "ge"))

    def __neg__(self) -> "Value":
        return Value(_assign(f"fneg contract {self}"), self.type)

    def abs(self) -> "Value":
        return self.clamp_min(-self)

    def square(self) -> "Value":
        return self * self

    def sqrt(self) -> "Value":
        return Value(_assign(f"call {self.type} @llvm.sqrt.v{lanes()}f32({self})"), self.type)

    def exp(self) -> "Value":
        """eˣ = 2ⁿ eʳ, with Taylor's series for the small r. It saturates where floats end."""
        x = self.clamp(-87, 88)
        n = _rounded(x * math.log2(math.e))
        series = [1 / math.factorial(k) for k in range(8)]
        return _polynomial(x - n * math.log(2), series) * _power_of_two(n)

    def log(self) -> "Value":
        """log x = n log 2 + 2 atanh((m − 1) / (m + 1)), for a positive x = 2ⁿ m with m near 1."""
        integers = _vector_type("i32")
        bits = _assign(f"bitcast {self} to {integers}")
        as_number = Value(_assign(f"sitofp {integers} {bits} to {self.type}"), self.type)
        n = _rounded(as_number * 2.0**-_MANTISSA_BITS - _EXPONENT_BIAS).clamp_max(126)
        m = self * _power_of_two(-n)
        ratio = (m - 1) / (m + 1)
        return n * math.log(2) + ratio * _polynomial(
            ratio.square(), [2, 2 / 3, 2 / 5, 2 / 7, 2 / 9]
        )

    def sigmoid(self) -> "Value":
        return 1 / (1 + (-self).exp())

    def tanh(self) -> "Value":
        return 2 * (2 * self).sigmoid() - 1

    def copysign(self, other: "Value") -> "Value":
        return where(other < 0, -self.abs(), self.abs())

    def clamp_min(self, least: Any) -> "Value":
        return where(self < least, least, self)

    def clamp_max(self, most: Any) -> "Value":
        return where(self > most, most, self)

    def clamp(self, least: Any, most: Any) -> "Value":
        return self.clamp_min(least).clamp_max(most)

    def lerp(self, end: Any, weight: Any) -> "Value":
        return self + weight * (end - self)

    def sum(self) -> "Sum":
        return Sum(self)

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the kernel runs; use when() or where()")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def is_float(self) -> bool:
        """Whether this is a float or a vector of them."""
        return "float" in self.type or "double" in self.type


@dataclass(frozen=True)
class Sum:
    """A result of a pointwise formula that is to be summed over all pixels."""

    terms: Value


#: An integer that is known either when the kernel runs or when it is traced.
Index = Value | int


def _as_value(number: Any, as_float: bool = False) -> Value:
    """Turn a Python number into a constant. A `Value` is returned as it is."""
    if isinstance(number, Value):
        return number
    if isinstance(number, int) and not as_float:
        return Value(str(number), "i64")
    # LLVM writes a single-precision constant as the bits of the double that equals it.
    (single,) = struct.unpack("f", struct.pack("f", number))
    return Value("0x" + struct.pack(">d", single).hex(), "float")


def broadcast(number: Any) -> Value:
    """A vector with this float in each lane. A vector is returned as it is."""
    value = _as_value(number, as_float=True)
    if value.type.startswith("<"):
        return value
    vector = _vector_type(value.type)
    in_first_lane = Value(_assign(f"insertelement {vector} poison, {value}, i64 0"), vector)
    return shuffle(in_first_lane, in_first_lane, [0] * lanes())


def _promote(*numbers: Any) -> list[Value]:
    """Convert operands to one type."""
    as_float = any(isinstance(number, Value) and number.is_float for number in numbers)
    values = [_as_value(number, as_float) for number in numbers]
    if len({value.type for value in values}) == 1:
        return values
    return [broadcast(value) for value in values]


def shuffle(a: Value, b: Value, indices: Sequence[int]) -> Value:
    """A vector of the lanes at these ``indices`` of ``a`` followed by ``b``."""
    mask = ", ".join(f"i32 {index}" for index in indices)
    return Value(_assign(f"shufflevector {a}, {b}, {_vector_type('i32')} <{mask}>"), a.type)


def where(condition: Value, a: Any, b: Any) -> Any:
    """Select between two numbers or two pointers, without a branch."""
    if isinstance(a, Pointer):
        return Pointer(_assign(f"select {condition}, ptr {a.name}, ptr {b.name}"), a.element)
    a, b = _promote(a, b)
    return Value(_assign(f"select {condition}, {a}, {b}"), a.type)


def minimum(a: Any, b: Any) -> Value:
    return where(a < b, a, b)


def maximum(a: Any, b: Any) -> Value:
    return where(a > b, a, b)


def _rounded(x: Value) -> Value:
    """The nearest whole number. A float as large as the addend has no bits for a fraction."""
    addend = 1.5 * 2**_MANTISSA_BITS
    return (x + addend) - addend


def _power_of_two(exponent: Value) -> Value:
    """2 to a whole ``exponent``, by writing that into a float's bits."""
    integers, as_number = _vector_type("i32"), (exponent + _EXPONENT_BIAS) * 2**_MANTISSA_BITS
    # "freeze" gives a NaN some integer, where LLVM would otherwise be free to do anything.
    bits = _assign(f"freeze {integers} {_assign(f'fptosi {as_number} to {integers}')}")
    return Value(_assign(f"bitcast {integers} {bits} to {exponent.type}"), exponent.type)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's scheme, for ``coefficients`` in ascending order."""
    return reduce(lambda total, factor: total * x + factor, coefficients[::-1], broadcast(0))


def ceil_divide(number: Value, divisor: int) -> Value:
    return (number + (divisor - 1)) // divisor


@dataclass(frozen=True)
class Pointer:
    """An address in an array of floats, doubles or integers. Nothing checks its bounds.

    Offsets count elements. Indexing reads and writes one element, and `load` and `store` a vector.
    """

    name: str
    element: str = "float"

    def __add__(self, offset: Index) -> "Pointer":
        moved = _assign(f"getelementptr {self.element}, ptr {self.name}, {_as_value(offset)}")
        return Pointer(moved, self.element)

    def __getitem__(self, offset: Index) -> Value:
        return Value(_assign(f"load {self.element}, ptr {(self + offset).name}"), self.element)

    def __setitem__(self, offset: Index, number: Any) -> None:
        value = _as_value(number, as_float=self.element == "float")
        _emit(f"store {value}, ptr {(self + offset).name}")

    def load(self, offset: Index = 0) -> Value:
        vector = _vector_type(self.element)
        return Value(_assign(f"load {vector}, ptr {(self + offset).name}, align 4"), vector)

    def store(self, offset: Index, vector: Any) -> None:
        _emit(f"store {broadcast(vector)}, ptr {(self + offset).name}, align 4")

    def prefetch(self, offset: Index) -> None:
        """Ask for a cache line that will soon be read. Its address need not be valid."""
        _emit(f"call void @llvm.prefetch.p0(ptr {(self + offset).name}, i32 0, i32 3, i32 1)")

    def fetch_and_increment(self) -> Value:
        """Atomically add one to the integer here, and return its earlier value."""
        return Value(_assign(f"atomicrmw add ptr {self.name}, i64 1 monotonic"), "i64")

    def load_pointer(self, offset: int, element: str) -> "Pointer":
        """Read the address that is stored at ``offset``, of an array of such ``element``s."""
        return Pointer(_assign(f"load ptr, ptr {(self + offset).name}"), element)


class Variable:
    """A value that a loop can change. LLVM keeps it in a register."""

    def __init__(self, initial: Any) -> None:
        self.name = f"%{_new_name()}"
        self.type = _as_value(initial).type
        TRACE.get().allocations.append(f"{self.name} = alloca {self.type}")
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(_assign(f"load {self.type}, ptr {self.name}"), self.type)

    @value.setter
    def value(self, new: Any) -> None:
        _emit(f"store {_as_value(new)}, ptr {self.name}")


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """Record the body of a ``with`` block as a branch that runs if ``condition`` holds."""
    body, end = _new_name(), _new_name()
    _emit(f"br {condition}, label %{body}, label %{end}", f"{body}:")
    yield
    _emit(f"br label %{end}", f"{end}:")


def loop(stop: Index, step: Index = 1, start: Index = 0) -> Iterator[Value]:
    """Record a loop over ``range(start, stop, step)``, for a positive step.

    The Python ``for`` over this runs once, and its body becomes that of the recorded loop.
    """
    index = Variable(start)
    with _while_below(index, stop):
        current = index.value
        yield current
        index.value = current + step


def shared_loop(counter: Pointer, stop: Index) -> Iterator[Value]:
    """Record a loop over ``range(stop)``, of which each thread takes the next index when free."""
    index = Variable(counter.fetch_and_increment())
    with _while_below(index, stop):
        yield index.value
        index.value = counter.fetch_and_increment()


@contextmanager
def _while_below(index: Variable, stop: Index) -> Iterator[None]:
    top = _new_name()
    _emit(f"br label %{top}", f"{top}:")
    with when(index.value < stop):
        yield
        # `when` ends with a jump, which LLVM allows only in a block of its own after this one.
        _emit(f"br label %{top}", f"{_new_name()}:")
