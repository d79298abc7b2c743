"""The innermost loop of a matrix product, with its sums in registers."""

from collections.abc import Callable
from typing import NamedTuple

from pnp_sv.kernels.language import Index, Pointer, Value, Variable, lanes, loop, registers, spread


class Block(NamedTuple):
    """The part of a product that fits in the registers: so many rows of a panel of columns."""

    rows: int
    panel: int

    @classmethod
    def of(cls, rows: int, columns: int) -> "Block":
        """The largest that divides a product of this size."""
        vectors = _divisor(columns // lanes(), 5 if registers() > 16 else 2)
        # A row of the right factor and one entry of the left need registers too.
        most = min((registers() - 1 - vectors) // vectors, 12)
        return cls(_divisor(rows, most), vectors * lanes())

    def multiply(
        self,
        left: "Matrix",
        right: "Matrix",
        out: "Matrix",
        length: Index,
        *,
        accumulate: bool = False,
        meanwhile: Callable[[Value], None] = lambda k: None,
    ) -> None:
        """out = left · right, over ``length`` terms. ``meanwhile`` runs at each."""
        columns = range(0, self.panel, lanes())
        sums = [
            [Variable(out.at(row, c).load() if accumulate else spread(0)) for c in columns]
            for row in range(self.rows)
        ]
        for k in loop(length):
            meanwhile(k)
            vectors, column = list(map(right.at(k, 0).load, columns)), left.at(0, k)
            for row, totals in enumerate(sums):
                factor = spread(column[row * left.down])
                for total, vector in zip(totals, vectors, strict=True):
                    total.value += factor * vector
        for row, totals in enumerate(sums):
            for c, total in zip(columns, totals, strict=True):
                out.at(row, 0).store(c, total.value)


class Matrix(NamedTuple):
    """Its first entry, and the steps from one row and from one column to the next."""

    start: Pointer
    down: int
    across: int = 1

    def at(self, row: Index, column: Index) -> Pointer:
        return self.start + (row * self.down + column * self.across)


def _divisor(number: int, most: int) -> int:
    return next(n for n in range(most, 0, -1) if number % n == 0)
