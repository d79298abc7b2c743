"""The fields that an unknown lens may have."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.stats import norm, qmc
from torch import Tensor

from pnp_sv.calibration.blind.spots import SIZE, spots
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.nodes import Nodes, corner_to_corner, nodes_at

#: The spread of each number among lenses. Aberrations are in waves times λN in pixels: a blur
#: circle's radius is four times the defocus. The last six break the symmetry about the axis.
SPREADS = {
    "defocus": 0.4,
    "spherical": 0.35,
    "coma": 0.45,
    "astigmatism": 0.45,
    "field_curvature": 0.5,
    "log_resolution": 1.0,
    "gaussian": 0.6,
    "gaussian_radial": 0.3,
    "gaussian_tangential": 0.3,
    "tilt_row": 0.04,
    "tilt_col": 0.04,
    "astigmatism_0": 0.04,
    "astigmatism_45": 0.04,
    "gaussian_0": 0.05,
    "gaussian_45": 0.05,
}
#: So many of the first numbers make a Seidel lens, and so many any symmetric field.
SEIDEL, SYMMETRIC = 6, 9
COMA = list(SPREADS).index("coma")
_USUAL_RESOLUTION = math.log(0.2)
# Nodes lie about this many pixels apart, but there are at most so many each way.
_SPACING, _MOST_NODES = 64, 7


def grid_of(shape: Shape) -> Nodes:
    """Nodes from corner to corner, with one at the centre."""
    counts = [int(np.clip(2 * round(n / _SPACING / 2) + 1, 3, _MOST_NODES)) for n in shape]
    return nodes_at(corner_to_corner(tuple(counts), shape))


def lens_psfs(
    positions: np.ndarray, shape: Shape, size: int = SIZE, zoom: int = 1
) -> Callable[[Tensor], Tensor]:
    """From the first few of a lens's numbers to its ``(n, 1, size, size)`` PSFs.

    Its axis is at the frame's centre. With a ``zoom``, its unit of length is so many pixels.
    """
    half = (np.array(shape) - 1) / 2
    points = torch.from_numpy((positions - half) / np.hypot(*half)).float()

    def psfs(numbers: Tensor) -> Tensor:
        return spots(_local(numbers, points), size, zoom)[:, None]

    return psfs


def guesses(count: int) -> Tensor:
    """Seidel lenses, spread evenly over the prior. The sign of all even terms together changes no
    PSF, so their spherical aberration is positive."""
    points = torch.from_numpy(norm.ppf(qmc.Sobol(SEIDEL, seed=0).random(count))).float()
    points[:, 1] = points[:, 1].abs()
    return points


def named(numbers: Tensor) -> dict[str, Any]:
    """Each term in its own units. Those that are not among the ``numbers`` are 0."""
    values = [*numbers, *torch.zeros(len(SPREADS) - len(numbers))]
    return {name: spread * x for (name, spread), x in zip(SPREADS.items(), values, strict=True)}


def _local(numbers: Tensor, points: Tensor) -> Tensor:
    """The numbers of the spot at each of ``(n, 2)`` field points."""
    own, (u, v) = named(numbers), points.T
    h2 = u**2 + v**2
    focus = own["defocus"] + own["spherical"] + own["tilt_row"] * u + own["tilt_col"] * v
    radial, tangential = own["gaussian_radial"], own["gaussian_tangential"]
    columns = (
        focus + (own["field_curvature"] + own["astigmatism"] / 2) * h2,
        own["spherical"],
        own["coma"] * u,
        own["coma"] * v,
        own["astigmatism"] * (u**2 - v**2) + own["astigmatism_0"],
        own["astigmatism"] * 2 * u * v + own["astigmatism_45"],
        own["log_resolution"] + _USUAL_RESOLUTION,
        own["gaussian"] + radial * u**2 + tangential * v**2 + own["gaussian_0"],
        own["gaussian"] + radial * v**2 + tangential * u**2 - own["gaussian_0"],
        (radial - tangential) * u * v + own["gaussian_45"],
    )
    return torch.stack(torch.broadcast_tensors(*columns), 1)
