"""FFTs inside a kernel, of as many lines at once as a vector has lanes.

An entry of a line is a vector of real parts followed by one of imaginary parts. The forward
transform decimates in frequency and the inverse in time, so neither has to reorder anything.
Between them the frequencies stand at `places`. Lengths are 8 times a product of small primes.
"""

import cmath
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from pnp_sv.kernels.language import Index, Pointer, Value, Variable, lanes, loop, shuffle, when

_RADICES = 8, 4, 2, 3, 5, 7, 11


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Any) -> "Complex":
        if not isinstance(other, Complex | complex):
            return Complex(self.real * other, self.imag * other)
        a, b = other.real, other.imag
        return Complex(self.real * a - self.imag * b, self.real * b + self.imag * a)

    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imag)

    def turned(self, sign: int) -> "Complex":
        """Times i or −i."""
        return Complex(-self.imag, self.real) if sign > 0 else Complex(self.imag, -self.real)


@dataclass(frozen=True)
class Line:
    """Complex entries that lie ``stride`` places apart."""

    start: Pointer
    stride: Index = 1

    def at(self, index: Index) -> Pointer:
        return self.start + index * self.stride * (2 * lanes())

    def after(self, index: Index, stride: Index = 1) -> "Line":
        """The line that begins at this entry, and takes every ``stride``-th."""
        return Line(self.at(index), self.stride * stride)

    def __getitem__(self, index: Index) -> Complex:
        place = self.at(index)
        return Complex(place.load(), place.load(lanes()))

    def __setitem__(self, index: Index, value: Complex) -> None:
        place = self.at(index)
        place.store(0, value.real)
        place.store(lanes(), value.imag)

    def clear(self, stop: Index, start: Index = 0) -> None:
        for index in loop(stop, start=start):
            self[index] = Complex(0, 0)  # type: ignore[arg-type]


@cache
def radices(size: int) -> tuple[int, ...]:
    """Those of all stages but the last, which has 8."""
    if size == 8:
        return ()
    radix = next(radix for radix in _RADICES if size % (8 * radix) == 0)
    return radix, *radices(size // radix)


@cache
def places(size: int) -> np.ndarray:
    """Where the forward transform leaves each frequency: at its digits in reverse."""
    return np.arange(size).reshape(*radices(size), 8).T.ravel()


@cache
def twiddles(size: int) -> np.ndarray:
    return np.exp(-2j * np.pi * np.arange(size) / size).view(float)


class Plan(NamedTuple):
    """A length, with its number of `radices`, and pointers to those and to its `twiddles`."""

    size: Value
    stages: Value
    radices: Pointer
    twiddles: Pointer

    def forward(self, line: Line) -> None:
        self._stages(line, -1)
        self._eights(line, lambda entries, first: _dft(entries, -1))

    def inverse(self, line: Line) -> None:
        """Without the division by the length."""
        self._eights(line, lambda entries, first: _dft(entries, 1))
        self._stages(line, 1)

    def filter(self, line: Line, gain: Callable[[Value], Any]) -> None:
        """`forward`, times the ``gain`` at each place, and `inverse`, with two passes fewer."""

        def middle(entries: Sequence[Complex], first: Value) -> Sequence[Complex]:
            return _dft([z * gain(first + k) for k, z in enumerate(_dft(entries, -1))], 1)

        self._stages(line, -1)
        self._eights(line, middle)
        self._stages(line, 1)

    def _eights(
        self, line: Line, change: Callable[[Sequence[Complex], Value], Sequence[Complex]]
    ) -> None:
        for first in loop(self.size, 8):
            group = line.after(first)
            for k, value in enumerate(change([group[k] for k in range(8)], first)):
                group[k] = value

    def _stages(self, line: Line, sign: int) -> None:
        """Forward, each stage cuts the spans that it is given. The inverse joins them again."""
        length = Variable(self.size if sign < 0 else 8)
        for stage in loop(self.stages):
            radix = self.radices[stage if sign < 0 else self.stages - 1 - stage]
            span = length.value if sign < 0 else length.value * radix
            length.value = span // radix if sign < 0 else span
            for known in _RADICES:
                with when((radix >= known) & (radix <= known)):
                    self._stage(line, known, span, sign)

    def _stage(self, line: Line, radix: int, span: Value, sign: int) -> None:
        part, blocks = span // radix, self.size // span
        for j in loop(part):
            turns = [self.twiddles + j * blocks * (2 * k) for k in range(1, radix)]
            factors = [Complex(turn[0], turn[1] if sign < 0 else -turn[1]) for turn in turns]

            def twiddled(z: Sequence[Complex], factors: Any = factors) -> Sequence[Complex]:
                return [z[0], *(entry * w for entry, w in zip(z[1:], factors, strict=True))]

            for first in loop(self.size, span, j):
                group = line.after(first, part)
                z = [group[k] for k in range(radix)]
                done = twiddled(_dft(z, sign)) if sign < 0 else _dft(twiddled(z), sign)
                for k, value in enumerate(done):
                    group[k] = value


def _dft(z: Sequence[Complex], sign: int) -> Sequence[Complex]:
    """Σⱼ zⱼ exp(sign · 2πi jk / n), written out, for a power of two or an odd length."""
    n = len(z)

    def root(k: int) -> complex:
        return cmath.exp(sign * 2j * cmath.pi * k / n)

    if n % 2 == 0:
        even, (first, *rest) = _dft(z[::2], sign), _dft(z[1::2], sign)
        odd = [
            first,
            *(v.turned(sign) if 4 * k == n else v * root(k) for k, v in enumerate(rest, 1)),
        ]
        pairs = list(zip(even, odd, strict=True))
        return [a + b for a, b in pairs] + [a - b for a, b in pairs]
    # Entries j and n − j meet the same cosines and opposite sines.
    half = range(1, n // 2 + 1)
    sums, gaps = [z[j] + z[-j] for j in half], [z[j] - z[-j] for j in half]
    result = [reduce(add, sums, z[0])] * n
    for k in half:
        cosines = reduce(add, (sums[j - 1] * root(j * k).real for j in half), z[0])
        sines = reduce(add, (gaps[j - 1] * root(j * k).imag for j in half)).turned(1)
        result[k], result[-k] = cosines + sines, cosines - sines
    return result


def transposed(rows: Sequence[Value]) -> Sequence[Value]:
    """The columns of a square of vectors. Interleaving the halves, log₂ n times, transposes it."""
    n = len(rows)
    low = [place for k in range(n // 2) for place in (k, n + k)]
    halves = low, [place + n // 2 for place in low]
    for _ in range(n.bit_length() - 1):
        rows = [shuffle(rows[k], rows[k + n // 2], half) for k in range(n // 2) for half in halves]
    return rows
