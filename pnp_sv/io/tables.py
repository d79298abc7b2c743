"""Tables of positions, as people and their spreadsheets save them."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

import charset_normalizer
import numpy as np

from pnp_sv.base.atomic import StrPath

MAX_TEXT_BYTES = 2**24
# Digits, delimiters and column names are the same in every Windows code page, so Latin-1, which
# decodes any byte, reads a table in any of them.
_ENCODINGS = ["utf_8", "utf_16", "latin_1"]

# Column names, as (vertical, horizontal), in the order in which they are trusted.
_COORDINATES = [
    ("row", "col"),
    ("row", "column"),
    ("y", "x"),
    ("ym", "xm"),
    ("ycentroid", "xcentroid"),
]
_DEPTHS = ("z", "plane", "zm", "zcentroid")
_NUMBERING = ("slice", "psf", "index", "frame", "id", "")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d?([.,])\d{3}")
_COMMENT = re.compile(r"#(?!N/[AV]|[A-Z/0]+[!?])")  # But not a spreadsheet's #VALUE!.

Row = tuple[int, list[str]]


class Table(NamedTuple):
    """``columns`` holds the text of further columns by name, in the order of ``positions``."""

    positions: np.ndarray
    columns: dict[str, list[str]]


def read_positions(path: StrPath, *, depth: bool = False) -> np.ndarray:
    """The ``(n, 2)`` rows and columns in a table, in the order of the PSFs.

    Without a header, its two columns are x and y. Line i belongs to PSF i, unless a column such as
    Fiji's ``Slice`` numbers the lines. With ``depth``, a column z or a third one without a header
    is read too, and gives ``(n, 3)`` planes, rows and columns.
    """
    return read_table(path, depth=depth).positions


def read_table(path: StrPath, *others: str, depth: bool = False) -> Table:
    """What `read_positions` gives, and those of the ``others`` that the table has as columns."""
    if Path(path).stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(f"{path} is larger than 16 MiB, the limit for a table")
    text = charset_normalizer.from_path(path, cp_isolation=_ENCODINGS, threshold=np.inf).best()
    lines = re.split(r"\r\n?|\n", str(text))
    try:
        for delimiter in "\t;,| ":
            rows = _rows(lines, delimiter)
            for at, (_, cells) in enumerate(rows):
                if columns := _named_columns(cells):
                    return _under_header(rows[at:], columns, {*others}, delimiter, depth)
                if sum(map(_is_number, cells)) >= 2:
                    return Table(_without_header(rows, at, delimiter, depth), {})
        raise ValueError("found no two columns of numbers; give x and y, in pixels")
    except (ValueError, csv.Error) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def _rows(lines: list[str], delimiter: str) -> list[Row]:
    rows = []
    for number, line in enumerate(lines, 1):
        line = line.replace("\N{MINUS SIGN}", "-").lstrip("#" + " " * (delimiter == " "))
        reader = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        cells = [cell.strip() for cell in next(reader, [])]
        comment = _COMMENT.match(lines[number - 1]) and not _named_columns(cells)
        if any(cells) and not comment:
            rows.append((number, cells))
    return rows


def _name(cell: str) -> str:
    """``X (px)`` and ``x_pos`` are both ``x``."""
    words = re.findall(r"[^\W_]+", re.sub(r"[(\[].*", "", cell).lower())
    plain = {"px", "pix", "pixel", "pixels", "pos", "position", "coord", "coordinate"}
    return "".join(word for word in words if word not in plain)


def _named_columns(cells: list[str]) -> list[tuple[int, int]]:
    names = [_name(cell) for cell in cells]
    return [(names.index(a), names.index(b)) for a, b in _COORDINATES if a in names and b in names]


def _under_header(
    rows: list[Row], columns: list[tuple[int, int]], others: set[str], delimiter: str, depth: bool
) -> Table:
    line, titles = rows[0]
    names = [_name(title) for title in titles]
    if {"row", "x", "y"} <= set(names) and len(columns) > 1:
        raise ValueError(
            f"line {line} names both x, y and row, col; keep the pair that is in pixels"
        )
    wanted = *[names.index(name) for name in _DEPTHS if depth and name in names][:1], *columns[0]
    for column in wanted:
        if names.count(names[column]) > 1:
            raise ValueError(f"line {line} has two columns named {titles[column]!r}")
        if unit := re.search(
            r"[(\[]\s*(?!pix|px|plane|slice|vox)([^)\]]+)", titles[column], re.IGNORECASE
        ):
            raise ValueError(f"column {titles[column]!r} is in {unit[1]}; give positions in pixels")
    rows = [row for row in rows if row[1] != titles]
    for line, cells in rows:
        if any(cells[len(titles) :]):
            raise ValueError(f"line {line} has more cells than the header has names")
    positions = _numbers(rows, wanted, delimiter)
    for name in (name for name in _NUMBERING if name in names):
        cells = _column(rows, names.index(name))
        order = np.array([_value(cell) if _is_number(cell) else np.nan for cell in cells])
        if order.min() in (0, 1) and (np.sort(order) - order.min() == np.arange(len(rows))).all():
            positions, rows = positions[order.argsort()], [rows[i] for i in order.argsort()]
            break
    return Table(positions, {name: _column(rows, names.index(name)) for name in others & {*names}})


def _column(rows: list[Row], index: int) -> list[str]:
    return [cells[index] if index < len(cells) else "" for _, cells in rows]


def _without_header(rows: list[Row], first: int, delimiter: str, depth: bool) -> np.ndarray:
    above = [cell for cell in rows[first - 1][1] if cell] if first else []
    if len(above) <= 2 and any(map(_is_number, above)):
        raise ValueError(f"line {rows[first - 1][0]} has one number, not two")
    if len(above) == 2 and not any(" " in cell for cell in above):
        raise ValueError(f"cannot tell which of {above} is horizontal; name the columns x and y")
    rows = [(line, [cell for cell in cells if cell]) for line, cells in rows[first:]]
    columns = (2, 1, 0) if depth and len(rows[0][1]) == 3 else (1, 0)
    if len(columns) == len(above) == 3 and not any(" " in cell for cell in above):
        raise ValueError(f"cannot tell which of {above} is depth; name the columns x, y and z")
    for line, cells in rows:
        if len(cells) != len(columns):
            raise ValueError(
                f"line {line} has {len(cells)} cells, not {len(columns)}; add a header that names "
                "x and y"
            )
    return _numbers(rows, columns, delimiter)


def _numbers(rows: list[Row], columns: tuple[int, ...], delimiter: str) -> np.ndarray:
    cells = [(line, row[c] if c < len(row) else "") for line, row in rows for c in columns]
    if not cells:
        raise ValueError("it has a header but no positions")
    for line, cell in cells:
        if not _is_number(cell):
            raise ValueError(f"line {line} has {cell!r} where a number should be")
    # 1,024 may be a thousand and twenty-four, unless another cell shows that mark to be decimal.
    # A point is also decimal where commas separate the cells or, as in Fiji's tables, all have one.
    plain = "".join(cell for _, cell in cells if not _GROUPED.fullmatch(cell))
    if delimiter == "," or (delimiter != ";" and all("." in cell for _, cell in cells)):
        plain += "."
    for line, cell in cells:
        if (grouped := _GROUPED.fullmatch(cell)) and grouped[1] not in plain:
            raise ValueError(
                f"line {line} has {cell}, which is ambiguous; remove thousands marks, or give "
                "another number of decimals"
            )
    return np.array([_value(cell) for _, cell in cells]).reshape(-1, len(columns))


def _value(cell: str) -> float:
    return float(cell.replace(",", "."))


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None
