"""Memory budgets: how a user writes one, and how much of it a solve takes."""

import re
from collections.abc import Sequence

import numpy as np

from pnp_sv.physics.info import operator_info
from pnp_sv.solvers.frames import Frame

#: The budget of one block, by the number of spatial axes. A volume gets more, because its small
#: blocks would be mostly margin.
DEFAULT_MEMORY = {2: "1.5GiB", 3: "2.5GiB"}
#: No block can be solved in fewer bytes, so a smaller number is a size that lacks its unit.
SMALLEST_BUDGET = 100_000

# These are rough figures for the peak memory of a solve, and are not derived. The first two are
# the bytes for each pixel of the scene and of the frame, by the number of spatial axes. The last
# is how many times as much memory frames take when they are fused as when each is solved alone.
_BYTES_PER_SCENE_PIXEL = {2: 500, 3: 70}
_BYTES_PER_FRAME_PIXEL = {2: 0, 3: 160}
_FUSION_OVERHEAD = 1.3

# humanfriendly, bitmath and Dask each read a bare "G" and "GB" as the same unit, so they cannot
# replace this pattern: "8G" is binary here, as it is for Slurm, and "8GB" is decimal.
_SIZE = re.compile(r"(?P<number>\d+\.?\d*|\.\d+)\s*(?:(?P<prefix>[kmgt])(?P<suffix>i?b?)|b?)")
_PREFIX_POWERS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}


def in_bytes(memory: int | str) -> float:
    """Read a number of bytes, or a size such as ``"500MB"``, ``"4 GiB"`` or ``"8G"``."""
    if size := _SIZE.fullmatch(str(memory).strip().lower()):
        base = 1000 if size["suffix"] == "b" else 1024
        count = float(size["number"]) * base ** _PREFIX_POWERS[size["prefix"]]
        if count >= SMALLEST_BUDGET:
            return count
    raise ValueError(f"got a memory of {memory}; give a size with its unit, such as 4GB or 500MB")


def needed_bytes(frames: Sequence[Frame], shape: Sequence[int], colours: int) -> float:
    """Estimate the peak memory of solving a block of this ``shape`` from all the ``frames``."""
    total = 0.0
    for frame in frames:
        info = operator_info(frame.physics)
        total += colours * image_bytes(shape, info.psf_shape) + info.footprint(tuple(shape))
    return _FUSION_OVERHEAD * total if len(frames) > 1 else total


def image_bytes(shape: Sequence[int], psf_shape: Sequence[int]) -> float:
    """Estimate the memory that a solve holds for one colour, not counting its operator."""
    axes = len(shape)
    scene_pixels = np.add(shape, psf_shape).prod(dtype=float)
    frame_pixels = np.prod(shape, dtype=float)
    return float(
        _BYTES_PER_SCENE_PIXEL[axes] * scene_pixels + _BYTES_PER_FRAME_PIXEL[axes] * frame_pixels
    )
