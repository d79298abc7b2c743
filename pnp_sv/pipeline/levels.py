"""The black and white levels that a file states, as a solver's offset and saturation."""

from dataclasses import replace

import numpy as np

from pnp_sv.io import Image
from pnp_sv.io.colour import LINEAR
from pnp_sv.io.image import Index
from pnp_sv.io.lazy import part, pieces
from pnp_sv.sensor.clipping import level_near_white
from pnp_sv.solvers import Solver

_PLANES = 8  # The values of about so many planes are counted.


def with_stated_levels(image: Image, solver: Solver, linearize: bool | None) -> Solver:
    """What the user gave, or turned off, takes precedence."""
    given = solver.frames[0].assumptions
    if image.curve(linearize) is not LINEAR:
        return solver
    if given.saturation is None and "faults" in given.stages:
        given = replace(given, saturation=stated_saturation(image))
    # A known background, or an operator's offset, may already stand for the black level.
    taken_off = np.any(solver.background) or np.any(getattr(solver.physics, "offset", 0))
    if image.metadata.black and "offset" in given.stages and not taken_off:
        given = replace(given, black=image.metadata.black)
    return solver.for_frames([replace(solver.frames[0], assumptions=given)])


def stated_saturation(image: Image, index: Index | None = None) -> float | None:
    """The level from which a sensor's counts are clipped, if any reach its stated white level.

    It is found in the plane or volume at ``index``, and by default in a few from all over.
    """
    meta = image.metadata
    computed = any(line.startswith("pnp-sv") for line in meta.history)
    counts = image.data.dtype.kind == "u" and image.data.dtype.itemsize <= 2
    if not (meta.white and counts) or computed or image.curve() is not LINEAR:
        return None
    indices = list(image.indices()) if index is None else [index]
    histogram = np.zeros(2**16, np.int64)
    for at in indices[:: -(-len(indices) // _PLANES)]:
        for colour in range(image.colours):
            plane = part(image.plane(at), [colour])
            for box in pieces(plane.shape):
                histogram += np.bincount(np.ravel(plane[box]), minlength=len(histogram))
    return level_near_white(histogram, meta.white, meta.black or 0)
