"""The files beside a calibration's pictures: tables of sources, and masks of what to leave out."""

import logging
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from pnp_sv.base.atomic import atomic
from pnp_sv.calibration.points.sources import Verdict
from pnp_sv.io.tables import read_table
from pnp_sv.physics.checks import format_shape
from pnp_sv.pipeline.datasets import Frames, read_frames
from pnp_sv.reports.tables import csv_text

logger = logging.getLogger("pnp_sv")

# Lines of different channels are one source if they lie within this many pixels of each other.
_SAME_SOURCE = 3


def write_sources(path: Path, table: dict[str, list], frames: Frames) -> None:
    """A calibration's ``table`` as CSV, with the file of each picture.

    No position has three decimals, which could be read as a group of thousands.
    """

    def cell(name: str, value: Any) -> Any:
        if not isinstance(value, float):
            return value
        if math.isnan(value):
            return ""
        return round(value, 2) if name in ("plane", "row", "col") else float(f"{value:.5g}")

    names = ["".join(c if c.isprintable() else " " for c in file.name) for file in frames.files]
    columns = {name: [cell(name, value) for value in values] for name, values in table.items()}
    columns["file"] = [names[picture] for picture in table["picture"]]
    with atomic(path) as partial:
        partial.write_bytes(csv_text([columns, *zip(*columns.values(), strict=True)]).encode())


def read_sources(path: Path, frames: Frames) -> list[np.ndarray]:
    """The places of the sources in each frame, from a table of positions.

    The columns of `write_sources` count where it has them: a line is taken if its verdict is
    "used" or blank, for its own picture alone, and once for all channels.
    """
    count, _, *shape = frames.light.shape
    places, columns = read_table(path, "picture", "channel", "verdict", depth=len(shape) == 3)
    if places.shape[1] != len(shape):
        raise ValueError(f"{path} has no depths, and the beads are a Z stack; add a column z")
    verdicts = np.char.lower(columns.get("verdict", [""] * len(places)))
    used = np.isin(verdicts, [Verdict.USED, ""])
    if not used.any():
        raise ValueError(f"{path} has no line whose verdict is '{Verdict.USED}'")
    if others := Counter(verdicts[~used].tolist()):
        counts = ", ".join(f"{n} '{verdict}'" for verdict, n in others.most_common())
        logger.warning("%s: lines not taken, since they do not say 'used': %s", path, counts)
    channels = np.array(columns.get("channel", [""] * len(places)))
    shown = (
        _in_pictures(path, columns["picture"], count) if "picture" in columns else [used] * count
    )
    return [_once(places[used & own], channels[used & own]) for own in shown]


def read_excluded(path: Path, frames: Frames) -> list[np.ndarray]:
    """For each frame, where a mask is not 0, NaN or transparent in some channel."""
    count, _, *shape = frames.light.shape
    depth, order = "ZQ" * (len(shape) == 3), frames.metadata.row_order
    mask = read_frames([path], depth=depth, row_order=order, linearize=False).light
    if list(mask.shape[2:]) not in (shape, shape[-2:]) or len(mask) not in (1, count):
        raise ValueError(
            f"{path} has {len(mask)} mask(s) of {format_shape(mask.shape[2:])}, for {count} picture(s) of "
            f"{format_shape(shape)}; give one of their size, or one for each"
        )
    return list(np.nan_to_num(mask).any(1)) * (count // len(mask))


def _in_pictures(path: Path, cells: list[str], count: int) -> list[np.ndarray]:
    """For each of ``count`` pictures, which lines name it."""
    numbers = np.array([re.sub(r"[.,]0*$", "", cell) for cell in cells])
    known = list(map(str, range(count)))
    if (unknown := np.setdiff1d(numbers, known)).size:
        raise ValueError(
            f"{path} names the picture '{unknown[0]}'; number the {count} picture(s) from 0, in "
            "the order given, or take that column out"
        )
    return [numbers == number for number in known]


def _once(places: np.ndarray, channels: np.ndarray) -> np.ndarray:
    """The places, less those that an earlier channel has too."""
    first = np.ones(len(places), bool)
    for channel in np.unique(channels)[1:]:
        own = channels == channel
        first[own] = KDTree(places[channels < channel]).query(places[own])[0] > _SAME_SOURCE
    return places[first]
