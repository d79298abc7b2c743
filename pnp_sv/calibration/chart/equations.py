"""The normal equations of one picture, for a change of the amounts of a field's terms.

They take the field as even within each cell of a tile, so that the pixels are visited once for each
shape and not for each term. The residual does not, so repeated steps end at an unbiased fit.
"""

from itertools import pairwise

import numpy as np

from pnp_sv.calibration.chart.field import Terms
from pnp_sv.calibration.chart.view import Reading, View, steadied


def precisions(view: View, reading: Reading, terms: Terms) -> np.ndarray:
    """Roughly the diagonal of the Hessian, for any number of terms."""
    tiles, (_, shape, function) = view.tiles, terms.parts.T
    taper = np.hanning(tiles.side + 2 * tiles.radius)
    power = abs(tiles.spectra((view.sharp[0] - 0.5) * np.outer(taper, taper))) ** 2
    power = np.tensordot((reading.weights * reading.contrast**2).mean((1, 2)), power, 1)
    by_shape = np.mean(power * abs(tiles.spectra(terms.shapes.images)) ** 2, (1, 2))
    by_function = np.square(terms.functions(tiles.knots.reshape(-1, 2))).mean(0)
    return terms.sums @ (by_shape[shape] * by_function[function])


def normal_equations(view: View, reading: Reading, terms: Terms) -> tuple[np.ndarray, np.ndarray]:
    """The Hessian and the right-hand side, with the picture's levels left free."""
    needed, shape = np.unique(terms.parts[:, 1], return_inverse=True)
    grams, crossed, others = _products(view, reading, terms.shapes.images[needed])
    knots = view.tiles.knots
    at_knots = terms.functions(knots.reshape(-1, 2)).reshape(*knots.shape[:3], -1)
    rows = at_knots[:, 1:] + at_knots[:, :-1]
    values = ((rows[:, :, 1:] + rows[:, :, :-1]) / 4).reshape(grams.shape[1], -1).T
    values = values[terms.parts[:, 2]]

    # Parts are in the order of their shapes, so each shape has a band of the upper triangle.
    hessian, coupling = np.zeros((len(shape),) * 2), np.zeros((len(shape), len(others)))
    for index, (start, end) in enumerate(pairwise(np.searchsorted(shape, range(len(needed) + 1)))):
        own, later = values[start:end], grams[index].T[shape[start:]] * values[start:]
        hessian[start:end, start:], coupling[start:end] = own @ later.T, own @ crossed[index]
    hessian = np.triu(hessian) + np.triu(hessian, 1).T
    hessian, coupling = terms.sums @ (terms.sums @ hessian).T, terms.sums @ coupling
    freed = np.linalg.solve(np.linalg.cholesky(steadied(others[:-1, :-1])), coupling[:, :-1].T)
    return hessian - freed.T @ freed, coupling[:, -1]


def _products(view: View, reading: Reading, shapes: np.ndarray) -> tuple[np.ndarray, ...]:
    """Weighted inner products among the chart under each shape, and the other images.

    The others are the levels' columns and, last, the residual. Returns ``(shape, cell, shape)``,
    ``(shape, cell, other)`` and ``(other, other)``.
    """
    tiles, cells = view.tiles, view.tiles.cells**2
    scenes = tiles.spectra(view.sharp[0] + reading.unaliased * view.sharp[1] - 0.5)
    transfers = tiles.spectra(shapes)
    grams, crossed, others = np.empty((len(shapes), len(scenes) * cells, len(shapes))), [], []
    for n, scene in enumerate(scenes):
        root, contrast = np.sqrt(reading.weights[n]), reading.contrast[n]
        levels = view.columns(n, reading.blurred[n], contrast * reading.alias[n])
        rest = tiles.by_cell(root * np.concatenate([levels, reading.residual[n][None]]))
        shown = tiles.by_cell(root * contrast * tiles.pixels(scene * transfers))
        for place, cell in enumerate(shown, n * cells):
            grams[:, place] = cell @ cell.T
        crossed += list(shown @ rest.mT)
        others += list(rest @ rest.mT)
    return grams, np.stack(crossed, 1), np.sum(others, 0)
