"""Mixed-radix Cooley-Tukey FFTs inside a kernel, of as many lines at once as a vector has lanes.

The forward transform decimates in frequency and the inverse in time, so neither has to reorder its
data. Between them the frequencies are in digit-reversed order; see `frequency_positions`. A length
must be 8 times a product of the primes up to 11.
"""

import cmath
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from pnp_sv.kernels.language import Index, Pointer, Value, Variable, lanes, loop, shuffle, when

# The radices of the stages, in order of preference.
_RADICES = 8, 4, 2, 3, 5, 7, 11
# The last stage of every forward transform has this radix, and no twiddle factors.
_LAST_RADIX = 8
# The sign of the exponent in a transform.
_FORWARD, _INVERSE = -1, 1


@dataclass(frozen=True)
class Complex:
    """A complex number in a kernel, or a vector of them."""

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

    def times_i(self, sign: int = 1) -> "Complex":
        """Multiply by i, or by −i if ``sign`` is negative."""
        return Complex(-self.imag, self.real) if sign > 0 else Complex(self.imag, -self.real)


@dataclass(frozen=True)
class ComplexArray:
    """A strided array in memory. Each entry is a vector of real parts, then one of imaginary parts.

    Each lane of the vectors belongs to a different line of the image. ``stride`` counts entries.
    """

    start: Pointer
    stride: Index = 1

    def at(self, index: Index) -> Pointer:
        """The address of an entry."""
        return self.start + index * self.stride * (2 * lanes())

    def view(self, start: Index, step: Index = 1) -> "ComplexArray":
        """The slice ``[start::step]``."""
        return ComplexArray(self.at(start), self.stride * step)

    def __getitem__(self, index: Index) -> Complex:
        entry = self.at(index)
        return Complex(entry.load(), entry.load(lanes()))

    def __setitem__(self, index: Index, value: Complex) -> None:
        entry = self.at(index)
        entry.store(0, value.real)
        entry.store(lanes(), value.imag)

    def clear(self, stop: Index, start: Index = 0) -> None:
        for index in loop(stop, start=start):
            self[index] = Complex(0, 0)  # type: ignore[arg-type]


@cache
def radices(size: int) -> tuple[int, ...]:
    """The radices of all stages but the last, for a transform of this length."""
    if size == _LAST_RADIX:
        return ()
    radix = next(radix for radix in _RADICES if size % (_LAST_RADIX * radix) == 0)
    return radix, *radices(size // radix)


@cache
def frequency_positions(size: int) -> np.ndarray:
    """The index at which the forward transform leaves each frequency: its digits in reverse."""
    return np.arange(size).reshape(*radices(size), _LAST_RADIX).T.ravel()


@cache
def twiddles(size: int) -> np.ndarray:
    """The roots of unity exp(−2πi k / size), with real and imaginary parts interleaved."""
    return np.exp(-2j * np.pi * np.arange(size) / size).view(float)


class FFTPlan(NamedTuple):
    """In-place transforms of a length that is known only when the kernel runs.

    Attributes:
        size: The length.
        stages: The number of its `radices`.
        radices, twiddles: The addresses of what the functions of these names return.
    """

    size: Value
    stages: Value
    radices: Pointer
    twiddles: Pointer

    def forward(self, data: ComplexArray) -> None:
        self._twiddled_stages(data, _FORWARD)
        self._last_stage(data, lambda entries, first: _dft(entries, _FORWARD))

    def inverse(self, data: ComplexArray) -> None:
        """Invert `forward`, but for the division by the length."""
        self._last_stage(data, lambda entries, first: _dft(entries, _INVERSE))
        self._twiddled_stages(data, _INVERSE)

    def filter(self, data: ComplexArray, gain: Callable[[Value], Any]) -> None:
        """Run `forward`, multiply by the ``gain`` at each index, and run `inverse`.

        The multiplication and the stages next to it share one pass over memory.
        """

        def multiply_spectrum(entries: Sequence[Complex], first: Value) -> Sequence[Complex]:
            spectrum = _dft(entries, _FORWARD)
            return _dft([z * gain(first + k) for k, z in enumerate(spectrum)], _INVERSE)

        self._twiddled_stages(data, _FORWARD)
        self._last_stage(data, multiply_spectrum)
        self._twiddled_stages(data, _INVERSE)

    def _last_stage(
        self, data: ComplexArray, butterfly: Callable[[Sequence[Complex], Value], Sequence[Complex]]
    ) -> None:
        """Replace each run of eight entries by the ``butterfly`` of them and their first index."""
        for first in loop(self.size, _LAST_RADIX):
            run = data.view(first)
            entries = [run[k] for k in range(_LAST_RADIX)]
            for k, value in enumerate(butterfly(entries, first)):
                run[k] = value

    def _twiddled_stages(self, data: ComplexArray, sign: int) -> None:
        """Run the other stages. Forward, each splits the transforms. The inverse joins them."""
        length = Variable(self.size if sign == _FORWARD else _LAST_RADIX)
        for stage in loop(self.stages):
            if sign == _FORWARD:
                radix = self.radices[stage]
                span = length.value
                length.value = span // radix
            else:
                radix = self.radices[self.stages - 1 - stage]
                span = length.value * radix
                length.value = span
            # A butterfly is unrolled for its radix, so the kernel has a branch for each.
            for candidate in _RADICES:
                with when((radix >= candidate) & (radix <= candidate)):
                    self._stage(data, candidate, span, sign)

    def _stage(self, data: ComplexArray, radix: int, span: Value, sign: int) -> None:
        """Run the butterflies of one stage on each run of ``span`` entries."""
        step, spans = span // radix, self.size // span
        for j in loop(step):
            roots = [self.twiddles + j * spans * (2 * k) for k in range(1, radix)]
            factors = [Complex(w[0], w[1] if sign == _FORWARD else -w[1]) for w in roots]
            for first in loop(self.size, span, j):
                group = data.view(first, step)
                entries = [group[k] for k in range(radix)]
                if sign == _FORWARD:
                    results = _twiddle(_dft(entries, sign), factors)
                else:
                    results = _dft(_twiddle(entries, factors), sign)
                for k, value in enumerate(results):
                    group[k] = value


def _twiddle(z: Sequence[Complex], factors: Sequence[Complex]) -> Sequence[Complex]:
    """Multiply all entries but the first, whose factor is 1."""
    return [z[0], *(entry * factor for entry, factor in zip(z[1:], factors, strict=True))]


def _dft(z: Sequence[Complex], sign: int) -> Sequence[Complex]:
    """The unrolled sums Σⱼ zⱼ exp(sign · 2πi jk / n), for a power of two or an odd length n."""
    n = len(z)

    def root(k: int) -> complex:
        return cmath.exp(sign * 2j * cmath.pi * k / n)

    if n % 2 == 0:
        even, odd = _dft(z[::2], sign), list(_dft(z[1::2], sign))
        for k in range(1, n // 2):
            odd[k] = odd[k].times_i(sign) if 4 * k == n else odd[k] * root(k)
        pairs = list(zip(even, odd, strict=True))
        return [a + b for a, b in pairs] + [a - b for a, b in pairs]

    # Entries j and n − j meet the same cosines and opposite sines.
    half = range(1, n // 2 + 1)
    sums = [z[j] + z[-j] for j in half]
    differences = [z[j] - z[-j] for j in half]
    result = [reduce(add, sums, z[0])] * n
    for k in half:
        cosines = reduce(add, (sums[j - 1] * root(j * k).real for j in half), z[0])
        sines = reduce(add, (differences[j - 1] * root(j * k).imag for j in half)).times_i()
        result[k], result[-k] = cosines + sines, cosines - sines
    return result


def transpose(rows: Sequence[Value]) -> Sequence[Value]:
    """Transpose a square of n vectors in registers, by interleaving its halves log₂ n times."""
    n = len(rows)
    low = [lane for k in range(n // 2) for lane in (k, n + k)]
    high = [lane + n // 2 for lane in low]
    for _ in range(n.bit_length() - 1):
        pairs = zip(rows[: n // 2], rows[n // 2 :], strict=True)
        rows = [shuffle(a, b, half) for a, b in pairs for half in (low, high)]
    return rows
