"""The micro-kernel of a matrix product: a small block of the result, accumulated in registers."""

from collections.abc import Callable
from typing import NamedTuple

from pnp_sv.kernels.language import (
    Index,
    Pointer,
    Value,
    Variable,
    broadcast,
    lanes,
    loop,
    registers,
)

# A block has at most this many rows, which is a heuristic.
_MAX_ROWS = 12


class Matrix(NamedTuple):
    """A strided view of memory, by its first entry and its strides in floats."""

    start: Pointer
    row_stride: int
    column_stride: int = 1

    def at(self, row: Index, column: Index) -> Pointer:
        return self.start + (row * self.row_stride + column * self.column_stride)


class RegisterBlock(NamedTuple):
    """The size of the block of a product that fits in the registers.

    A strip of the right factor that is this many ``columns`` wide is called a panel.
    """

    rows: int
    columns: int

    @classmethod
    def largest_for(cls, rows: int, columns: int) -> "RegisterBlock":
        """The largest block that divides a product of this size."""
        max_vectors = 5 if registers() > 16 else 2
        vectors = _largest_divisor(columns // lanes(), max_vectors)
        # A row of the right factor and one entry of the left need registers too.
        max_rows = min((registers() - 1 - vectors) // vectors, _MAX_ROWS)
        return cls(_largest_divisor(rows, max_rows), vectors * lanes())

    def multiply(
        self,
        left: Matrix,
        right: Matrix,
        out: Matrix,
        inner_size: Index,
        *,
        accumulate: bool = False,
        prefetch: Callable[[Value], None] = lambda k: None,
    ) -> None:
        """Set one block of ``out`` to ``left`` times ``right``, or with ``accumulate`` add that.

        ``prefetch`` is called with each index of the inner dimension.
        """
        columns = range(0, self.columns, lanes())
        sums = [
            [Variable(out.at(row, c).load() if accumulate else broadcast(0)) for c in columns]
            for row in range(self.rows)
        ]
        for k in loop(inner_size):
            prefetch(k)
            right_row = right.at(k, 0)
            vectors = [right_row.load(column) for column in columns]
            left_column = left.at(0, k)
            for row, row_sums in enumerate(sums):
                factor = broadcast(left_column[row * left.row_stride])
                for total, vector in zip(row_sums, vectors, strict=True):
                    total.value += factor * vector
        for row, row_sums in enumerate(sums):
            for column, total in zip(columns, row_sums, strict=True):
                out.at(row, 0).store(column, total.value)


def _largest_divisor(number: int, limit: int) -> int:
    return next(n for n in range(limit, 0, -1) if number % n == 0)
