"""The files beside a calibration's pictures: tables of sources, and masks of what to leave out."""

import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from pnp_sv.base.atomic import atomic
from pnp_sv.base.notes import note
from pnp_sv.calibration.points.sources import SourceVerdict
from pnp_sv.io.tables import read_table
from pnp_sv.physics.checks import format_shape
from pnp_sv.pipeline.datasets import Frames, read_frames
from pnp_sv.reports.tables import csv_text

# Lines of different channels are one source if they lie within this many pixels. A heuristic.
_SAME_SOURCE_DISTANCE = 3


def write_sources(path: Path, table: dict[str, list], frames: Frames) -> None:
    """Write a calibration's ``table`` of sources as CSV, with a column for each picture's file."""
    columns = {name: [_cell(name, entry) for entry in column] for name, column in table.items()}
    file_names = [_printable(file.name) for file in frames.files]
    columns["file"] = [file_names[picture] for picture in table["picture"]]
    header = list(columns)
    lines = zip(*columns.values(), strict=True)
    with atomic(path) as file:
        file.write_bytes(csv_text([header, *lines]).encode())


def read_sources(path: Path, frames: Frames) -> list[np.ndarray]:
    """The ``(n, ndim)`` positions of the sources in each frame, from a table of positions.

    If the table has the columns that `write_sources` writes, a line counts only if its verdict is
    "used" or blank, and only for its picture. A source that several channels list counts once.
    """
    count, _, *shape = frames.light.shape
    positions, columns = read_table(path, "picture", "channel", "verdict", depth=frames.are_volumes)
    if positions.shape[1] != len(shape):
        raise ValueError(f"{path} has no depths, and the beads are a Z stack; add a column z")
    blank_column = [""] * len(positions)

    verdicts = np.char.lower(columns.get("verdict", blank_column))
    used = np.isin(verdicts, [SourceVerdict.USED, ""])
    if not used.any():
        raise ValueError(f"{path} has no line whose verdict is '{SourceVerdict.USED}'")
    if rejected := Counter(verdicts[~used].tolist()):
        counts = ", ".join(f"{n} '{verdict}'" for verdict, n in rejected.most_common())
        note(f"{path}: lines not taken, since they do not say 'used': {counts}")

    if "picture" in columns:
        selections = [used & lines for lines in _lines_by_picture(path, columns["picture"], count)]
    else:
        selections = [used] * count
    channels = np.array(columns.get("channel", blank_column))
    return [_without_duplicates(positions[lines], channels[lines]) for lines in selections]


def read_excluded(path: Path, frames: Frames) -> list[np.ndarray]:
    """The pixels to leave out of each frame: where a mask is not 0, NaN or transparent."""
    count, _, *shape = frames.light.shape
    masks = read_frames(
        [path],
        depth_axes="ZQ" if frames.are_volumes else "",
        row_order=frames.metadata.row_order,
        linearize=False,
    ).light
    mask_shape = list(masks.shape[2:])
    if mask_shape not in (shape, shape[-2:]) or len(masks) not in (1, count):
        raise ValueError(
            f"{path} has {len(masks)} mask(s) of {format_shape(mask_shape)}, for {count} "
            f"picture(s) of {format_shape(shape)}; give one of their size, or one for each"
        )
    excluded = list(np.nan_to_num(masks).any(axis=1))
    return excluded * count if len(excluded) == 1 else excluded


def _cell(column: str, entry: Any) -> Any:
    """A table's entry, rounded. No position gets three decimals, which could pass for thousands."""
    if not isinstance(entry, float):
        return entry
    if math.isnan(entry):
        return ""
    return round(entry, 2) if column in ("plane", "row", "col") else float(f"{entry:.5g}")


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _lines_by_picture(path: Path, cells: list[str], count: int) -> list[np.ndarray]:
    """For each of ``count`` pictures, a mask of the lines whose cell names it."""
    # A spreadsheet may have rewritten 1 as 1.0 or 1,00.
    numbers = np.array([re.sub(r"[.,]0*$", "", cell) for cell in cells])
    known = list(map(str, range(count)))
    unknown = np.setdiff1d(numbers, known)
    if unknown.size:
        raise ValueError(
            f"{path} names the picture '{unknown[0]}'; number the {count} picture(s) from 0, in "
            "the order given, or take that column out"
        )
    return [numbers == number for number in known]


def _without_duplicates(positions: np.ndarray, channels: np.ndarray) -> np.ndarray:
    """The positions, less those that an earlier channel lists too."""
    is_new = np.ones(len(positions), bool)
    for channel in np.unique(channels)[1:]:
        in_channel = channels == channel
        distances, _ = KDTree(positions[channels < channel]).query(positions[in_channel])
        is_new[in_channel] = distances > _SAME_SOURCE_DISTANCE
    return positions[is_new]
