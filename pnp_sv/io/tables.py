"""Reading tables of positions, in the many forms in which people and spreadsheets save them."""

import csv
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import charset_normalizer
import numpy as np

from pnp_sv.base.atomic import StrPath

MAX_TEXT_BYTES = 2**24
# Digits, delimiters and column names are the same in every Windows code page, so Latin-1, which
# decodes any byte, reads a table in any of them.
_ENCODINGS = ["utf_8", "utf_16", "latin_1"]
_DELIMITERS = "\t;,| "

# In each of these three lists of column names, an earlier entry wins over a later one.
_VERTICAL_AND_HORIZONTAL_NAMES = [
    ("row", "col"),
    ("row", "column"),
    ("y", "x"),
    ("ym", "xm"),
    ("ycentroid", "xcentroid"),
]
_DEPTH_NAMES = ["z", "plane", "zm", "zcentroid"]
_SERIAL_NUMBER_NAMES = ["slice", "psf", "index", "frame", "id", ""]
# These words are dropped from a title before it is compared with the names above.
_FILLER_WORDS = {"px", "pix", "pixel", "pixels", "pos", "position", "coord", "coordinate"}

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
# In a number such as 1,024 or 12.500, the mark may separate thousands or decimals.
_AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d?([.,])\d{3}")
# A comment begins with #, but so do a spreadsheet's errors, such as #N/A and #VALUE!.
_COMMENT = re.compile(r"#(?!N/[AV]|[A-Z/0]+[!?])")
# This finds a unit in brackets that does not count pixels or planes, as in "x (µm)".
_PHYSICAL_UNIT = re.compile(r"[(\[]\s*(?!pix|px|plane|slice|vox)([^)\]]+)", re.IGNORECASE)


class PositionTable(NamedTuple):
    """Positions in pixels, and the text of further ``columns`` by name, in the same order."""

    positions: np.ndarray
    columns: dict[str, list[str]]


class _Row(NamedTuple):
    line_number: int
    cells: list[str]

    def cell(self, column: int) -> str:
        """Return the text in a column, which is empty if the row is too short."""
        return self.cells[column] if column < len(self.cells) else ""


def read_positions(path: StrPath, *, depth: bool = False) -> np.ndarray:
    """Read a table of positions as ``(n, 2)`` rows and columns, in the order of the PSFs.

    Without a header, its two columns are x and y. Line i belongs to PSF i, unless a column such as
    Fiji's ``Slice`` numbers the lines. With ``depth``, a column z or a third one without a header
    is read too, and gives ``(n, 3)`` planes, rows and columns.
    """
    return read_table(path, depth=depth).positions


def read_table(path: StrPath, *extra_columns: str, depth: bool = False) -> PositionTable:
    """Read positions as `read_positions` does, and any of the ``extra_columns`` that exist."""
    if Path(path).stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(f"{path} is larger than 16 MiB, the limit for a table")
    text = charset_normalizer.from_path(path, cp_isolation=_ENCODINGS, threshold=np.inf).best()
    lines = re.split(r"\r\n?|\n", str(text))
    try:
        # The right delimiter is the first that reveals a header, or a row with two numbers.
        for delimiter in _DELIMITERS:
            rows = _split_rows(lines, delimiter)
            for first, row in enumerate(rows):
                if _coordinate_columns(row.cells):
                    return _parse_with_header(rows[first:], extra_columns, delimiter, depth)
                if sum(map(_is_number, row.cells)) >= 2:
                    return PositionTable(_parse_without_header(rows, first, delimiter, depth), {})
        raise ValueError("found no two columns of numbers; give x and y, in pixels")
    except (ValueError, csv.Error) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def _split_rows(lines: list[str], delimiter: str) -> list[_Row]:
    """Split lines into cells. Blank lines are skipped, as are comments that are not a header."""
    ignored_prefix = "# " if delimiter == " " else "#"
    rows = []
    for line_number, line in enumerate(lines, 1):
        text = line.replace("\N{MINUS SIGN}", "-").lstrip(ignored_prefix)
        reader = csv.reader([text], delimiter=delimiter, skipinitialspace=True)
        cells = [cell.strip() for cell in next(reader, [])]
        is_comment = _COMMENT.match(line) and not _coordinate_columns(cells)
        if any(cells) and not is_comment:
            rows.append(_Row(line_number, cells))
    return rows


def _column_name(title: str) -> str:
    """Reduce a title to its essential name. ``X (px)`` and ``x_pos`` both become ``x``."""
    without_unit = re.sub(r"[(\[].*", "", title)
    words = re.findall(r"[^\W_]+", without_unit.lower())
    return "".join(word for word in words if word not in _FILLER_WORDS)


def _coordinate_columns(titles: list[str]) -> list[tuple[int, int]]:
    """List the pairs of a vertical and a horizontal column that a header names, the best first."""
    names = [_column_name(title) for title in titles]
    return [
        (names.index(vertical), names.index(horizontal))
        for vertical, horizontal in _VERTICAL_AND_HORIZONTAL_NAMES
        if vertical in names and horizontal in names
    ]


def _parse_with_header(
    rows: list[_Row], extra_columns: Collection[str], delimiter: str, depth: bool
) -> PositionTable:
    """Parse a table whose first row is its header."""
    header = rows[0]
    names = [_column_name(title) for title in header.cells]
    columns = _position_columns(header, depth)
    body = [row for row in rows if row.cells != header.cells]  # Joined tables repeat the header.
    for row in body:
        if any(row.cells[len(names) :]):
            raise ValueError(f"line {row.line_number} has more cells than the header has names")
    positions = _parse_numbers(body, columns, delimiter)
    order = _row_order(body, names)
    extras = {
        name: [body[i].cell(names.index(name)) for i in order]
        for name in extra_columns
        if name in names
    }
    return PositionTable(positions[order], extras)


def _position_columns(header: _Row, depth: bool) -> list[int]:
    """Return the columns of the depth, if it is wanted and present, the row and the column."""
    line, titles = header
    names = [_column_name(title) for title in titles]
    pairs = _coordinate_columns(titles)
    if {"row", "x", "y"} <= set(names) and len(pairs) > 1:
        raise ValueError(
            f"line {line} names both x, y and row, col; keep the pair that is in pixels"
        )
    depth_columns = [names.index(name) for name in _DEPTH_NAMES if depth and name in names]
    columns = [*depth_columns[:1], *pairs[0]]
    for column in columns:
        if names.count(names[column]) > 1:
            raise ValueError(f"line {line} has two columns named {titles[column]!r}")
        if unit := _PHYSICAL_UNIT.search(titles[column]):
            raise ValueError(f"column {titles[column]!r} is in {unit[1]}; give positions in pixels")
    return columns


def _row_order(rows: list[_Row], names: list[str]) -> np.ndarray:
    """Return the indices that sort the rows by a column of serial numbers, if there is one.

    A column only counts if it has each number once, from 0 or from 1.
    """
    file_order = np.arange(len(rows))
    for name in _SERIAL_NUMBER_NAMES:
        if name not in names:
            continue
        cells = [row.cell(names.index(name)) for row in rows]
        numbers = np.array([_to_float(cell) if _is_number(cell) else np.nan for cell in cells])
        first = numbers.min()
        if first in (0, 1) and (np.sort(numbers) - first == file_order).all():
            return numbers.argsort()
    return file_order


def _parse_without_header(rows: list[_Row], first: int, delimiter: str, depth: bool) -> np.ndarray:
    """Parse x, y and perhaps z, from the row with the index ``first`` on."""
    # The row above is skipped as a title, unless it looks like damaged data or an unknown header.
    above = [cell for cell in rows[first - 1].cells if cell] if first else []
    above_may_be_header = not any(" " in cell for cell in above)
    if len(above) <= 2 and any(map(_is_number, above)):
        raise ValueError(f"line {rows[first - 1].line_number} has one number, not two")
    if len(above) == 2 and above_may_be_header:
        raise ValueError(f"cannot tell which of {above} is horizontal; name the columns x and y")

    body = [_Row(row.line_number, [cell for cell in row.cells if cell]) for row in rows[first:]]
    has_depth = depth and len(body[0].cells) == 3
    if has_depth and len(above) == 3 and above_may_be_header:
        raise ValueError(f"cannot tell which of {above} is depth; name the columns x, y and z")
    columns = (2, 1, 0) if has_depth else (1, 0)
    for line, cells in body:
        if len(cells) != len(columns):
            raise ValueError(
                f"line {line} has {len(cells)} cells, not {len(columns)}; add a header that names "
                "x and y"
            )
    return _parse_numbers(body, columns, delimiter)


def _parse_numbers(rows: list[_Row], columns: Sequence[int], delimiter: str) -> np.ndarray:
    """Return the numbers in these columns, as ``(len(rows), len(columns))``."""
    cells = [(row.line_number, row.cell(column)) for row in rows for column in columns]
    if not cells:
        raise ValueError("it has a header but no positions")
    for line, cell in cells:
        if not _is_number(cell):
            raise ValueError(f"line {line} has {cell!r} where a number should be")
    decimal_marks = _decimal_marks([cell for _, cell in cells], delimiter)
    for line, cell in cells:
        ambiguous = _AMBIGUOUS_NUMBER.fullmatch(cell)
        if ambiguous and ambiguous[1] not in decimal_marks:
            raise ValueError(
                f"line {line} has {cell}, which is ambiguous; remove thousands marks, or give "
                "another number of decimals"
            )
    return np.array([_to_float(cell) for _, cell in cells]).reshape(-1, len(columns))


def _decimal_marks(cells: list[str], delimiter: str) -> set[str]:
    """Return those of the point and the comma that this table clearly uses for decimals."""
    unambiguous = "".join(cell for cell in cells if not _AMBIGUOUS_NUMBER.fullmatch(cell))
    marks = {mark for mark in ".," if mark in unambiguous}
    # A point is also decimal where commas separate the cells or, as in Fiji's tables, where every
    # cell has one. Semicolons suggest a locale in which it separates thousands.
    if delimiter == "," or (delimiter != ";" and all("." in cell for cell in cells)):
        marks.add(".")
    return marks


def _to_float(cell: str) -> float:
    return float(cell.replace(",", "."))


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None
