"""The model of an unknown lens: Seidel aberrations, a Gaussian blur, and slight misalignment."""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy.stats import norm, qmc
from torch import Tensor

from pnp_sv.calibration.blind.fast_psfs import PSF_SIZE, draw_psfs
from pnp_sv.calibration.blind.psf_model import PSFModel
from pnp_sv.calibration.lens_fit import field_points
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.nodes import Nodes, corner_to_corner, nodes_at

#: These are the lens's parameters in order, each with its prior standard deviation. Aberrations
#: are in waves times λN in pixels, so a blur circle's radius is four times the defocus. Gaussian
#: widths are in pixels.
PRIOR_STDS = {
    # The first six make a Seidel lens.
    "defocus": 0.4,
    "spherical": 0.35,
    "coma": 0.45,
    "astigmatism": 0.45,
    "field_curvature": 0.5,
    "log_resolution": 1.0,
    # The next three add a Gaussian that is still symmetric about the axis.
    "gaussian": 0.6,
    "gaussian_radial": 0.3,
    "gaussian_tangential": 0.3,
    # The last six break that symmetry.
    "tilt_row": 0.04,
    "tilt_col": 0.04,
    "astigmatism_0": 0.04,
    "astigmatism_45": 0.04,
    "gaussian_0": 0.05,
    "gaussian_45": 0.05,
}
SEIDEL_COUNT = 6
SYMMETRIC_COUNT = 9
SPHERICAL = list(PRIOR_STDS).index("spherical")
COMA = list(PRIOR_STDS).index("coma")

# The prior's median λN lies 0.2 pixels above the least that `draw_psfs` allows.
_MEAN_LOG_RESOLUTION = math.log(0.2)
# Nodes lie about this many pixels apart, but there are at most this many along an axis.
_NODE_SPACING = 64
_MAX_NODES_PER_AXIS = 7


def lens_nodes(frame: Shape) -> Nodes:
    """A grid from corner to corner. Its sides are odd, so that one node lies on the axis."""
    counts = [2 * round(n / _NODE_SPACING / 2) + 1 for n in frame]
    grid = tuple(np.clip(counts, 3, _MAX_NODES_PER_AXIS).tolist())
    return nodes_at(corner_to_corner(grid, frame))


def lens_model(frame: Shape, parameter_count: int) -> PSFModel:
    """The model that has the first ``parameter_count`` of the parameters, with the rest at 0."""
    nodes = lens_nodes(frame)
    return PSFModel(nodes, parameter_count, lens_psfs(nodes.positions, frame))


def lens_psfs(
    positions: np.ndarray, frame: Shape, size: int = PSF_SIZE, binning: int = 1
) -> Callable[[Tensor], Tensor]:
    """The function from standardised parameters to ``(n, 1, size, size)`` PSFs at ``positions``.

    The lens's axis is at the frame's centre, and its unit of length is ``binning`` pixels. The
    ``size`` is odd.
    """
    points = torch.from_numpy(field_points(positions, frame)).float()
    folded, mirroring = _fold_into_octant(points, size)

    def psfs(parameters: Tensor) -> Tensor:
        if len(parameters) > SYMMETRIC_COUNT:
            return draw_psfs(_local_coefficients(parameters, points), size, binning)[:, None]
        return draw_psfs(_local_coefficients(parameters, folded), size, binning).take(mirroring)

    return psfs


def _fold_into_octant(points: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The few points whose mirror images the ``points`` are, and how their PSFs are mirrored.

    The second result holds ``(n, 1, size, size)`` indices into the flattened PSFs of the first.
    """
    distances, order = points.abs().sort(1)
    folded, sources = distances.round(decimals=6).unique(dim=0, return_inverse=True)
    indices = torch.arange(len(folded) * size**2).view(-1, 1, size, size)[sources]
    indices = indices.mT.where(order[:, 0, None, None, None] > 0, indices)
    for axis, coordinate in enumerate(points.T, 2):
        indices = indices.flip(axis).where(coordinate.view(-1, 1, 1, 1) < 0, indices)
    return folded, indices


def seidel_guesses(count: int) -> Tensor:
    """The ``(count, 6)`` parameters of Seidel lenses that cover the prior, as a Sobol sequence."""
    guesses = torch.from_numpy(norm.ppf(qmc.Sobol(SEIDEL_COUNT, seed=0).random(count))).float()
    # Negating all even aberrations together changes no PSF, so one sign can be fixed.
    guesses[:, SPHERICAL] = guesses[:, SPHERICAL].abs()
    return guesses


def _local_coefficients(parameters: Tensor, points: Tensor) -> Tensor:
    """The ``(n, 10)`` coefficients that `draw_psfs` takes, at ``(n, 2)`` field points."""
    padded = [*parameters, *torch.zeros(len(PRIOR_STDS) - len(parameters))]
    lens = {name: std * z for (name, std), z in zip(PRIOR_STDS.items(), padded, strict=True)}
    u, v = points.T
    # Balancing the spherical aberration, and the astigmatism, moves part of each into the defocus.
    focus = lens["defocus"] + lens["spherical"] + lens["tilt_row"] * u + lens["tilt_col"] * v
    curvature = lens["field_curvature"] + lens["astigmatism"] / 2
    radial, tangential = lens["gaussian_radial"], lens["gaussian_tangential"]
    columns = (
        focus + curvature * (u**2 + v**2),
        lens["spherical"],
        lens["coma"] * u,
        lens["coma"] * v,
        lens["astigmatism"] * (u**2 - v**2) + lens["astigmatism_0"],
        lens["astigmatism"] * 2 * u * v + lens["astigmatism_45"],
        lens["log_resolution"] + _MEAN_LOG_RESOLUTION,
        lens["gaussian"] + radial * u**2 + tangential * v**2 + lens["gaussian_0"],
        lens["gaussian"] + radial * v**2 + tangential * u**2 - lens["gaussian_0"],
        (radial - tangential) * u * v + lens["gaussian_45"],
    )
    return torch.stack(torch.broadcast_tensors(*columns), 1)
