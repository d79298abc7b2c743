"""The light under the beads of a Z stack: a level for each plane, plus one smooth pattern.

The cone of a wide-field PSF is as faint and broad as any background, but it leaves the plane in
focus dark. So the pattern is stiff and shared by all planes, and it is fitted where there is least
light, whether of a known bead or of something else. The constants are heuristics.
"""

import numpy as np

from pnp_sv.physics.nodes import hat_functions

# The fit works on the means of square cells with this side, in pixels.
_CELL = 16
# The pattern is bilinear between knots that are about this many pixels apart.
_KNOT_SPACING = 96
_ITERATIONS = 20


def fit_stack_background(
    voxels: np.ndarray, model: np.ndarray, valid: np.ndarray, noise_std: float
) -> np.ndarray:
    """The ``(D, H, W)`` background under a ``model`` of the beads, from the ``valid`` voxels.

    The fit is by iteratively reweighted least squares. A cell has the weight
    1 / ((3σ)² + model² + excess²), where the excess is its light above the background.
    """
    counts = _cell_sums(valid)
    residual = _cell_sums((voxels - model) * valid) / counts.clip(1)
    bead_light = _cell_sums(model * valid) / counts.clip(1)
    measured = counts > 0
    cell_variance = np.maximum(noise_std**2 / counts.clip(1), _roughness(residual, measured) ** 2)

    # From here on, the arrays are (planes, cells).
    residual = residual.reshape(len(voxels), -1)
    bead_light = bead_light.reshape(len(voxels), -1)
    measured = measured.reshape(len(voxels), -1)
    tolerance = 3**2 * cell_variance.reshape(len(voxels), -1)
    variance = tolerance + bead_light**2

    down, across = (_knot_weights(size) for size in voxels.shape[1:])
    basis = np.kron(_cell_means(down), _cell_means(across))
    knots = np.zeros(len(basis))
    levels = np.full(len(voxels), np.quantile(residual[measured], 0.1))
    for _ in range(_ITERATIONS):
        excess = residual - levels[:, None] - knots @ basis
        weights = measured / (variance + excess.clip(0) ** 2) + 1e-9 / variance.max()
        gram = basis * weights.sum(0) @ basis.T
        gram += 1e-6 * gram.max() * np.eye(len(basis))
        knots += np.linalg.solve(gram, basis @ (weights * excess).sum(0))

        without_pattern = residual - knots @ basis
        levels = np.average(without_pattern, 1, weights)
        light = np.average(without_pattern + bead_light, 1, measured + 1e-9) - levels
        haze = _haze(levels, light)
        # The darkest planes have no haze, so their level is right as it is. In a gel, all planes
        # are equally dark.
        darkness = (measured / (tolerance + (bead_light + haze[:, None]) ** 2)).sum(1)
        levels = levels - (haze - np.average(haze, 0, darkness)).clip(0)
    pattern = down.T @ knots.reshape(len(down), -1) @ across
    return np.add(levels[:, None, None], pattern, dtype=np.float32)


def _haze(levels: np.ndarray, light: np.ndarray) -> np.ndarray:
    """The part of each plane's level that comes from the beads, given the ``light`` above it.

    Out of focus, wide-field cones merge into an even haze. The level then rises on both sides of
    the beads, by as much as their light falls. A true background does not mirror them like that.
    """
    lost = light.max() - light
    focus = light.argmax()
    slopes = [
        np.cov(lost[side], levels[side])[0, 1] / lost[side].var(ddof=1)
        for side in (slice(focus + 1), slice(focus, None))
        if np.ptp(lost[side])
    ]
    return np.clip(min(slopes, default=0), 0, 1) * lost


def _roughness(cells: np.ndarray, measured: np.ndarray) -> float:
    """The standard deviation of the cells, from the smallest steps between neighbours."""
    steps = abs(np.diff(cells)[measured[..., 1:] & measured[..., :-1]])
    # A quarter of the differences between two normal values are smaller than 0.45 σ.
    return np.quantile(steps, 0.25) / 0.45 if steps.size else 0


def _knot_weights(size: int) -> np.ndarray:
    """The ``(knots, size)`` weights of linear interpolation along one side of a plane."""
    intervals = max(round(size / _KNOT_SPACING), 1)
    return hat_functions(np.linspace(0, size - 1, intervals + 1), np.arange(size))


def _cell_means(rows: np.ndarray) -> np.ndarray:
    starts = np.arange(0, rows.shape[1], _CELL)
    return np.add.reduceat(rows, starts, 1) / np.diff(starts, append=rows.shape[1])


def _cell_sums(values: np.ndarray) -> np.ndarray:
    """The sums over the cells of each plane. Those at the far edges may be smaller."""
    for axis in (2, 1):
        values = np.add.reduceat(values, np.arange(0, values.shape[axis], _CELL), axis, np.float32)
    return values.astype(float)
