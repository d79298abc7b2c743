"""The normal equations of one picture, for a change in the coefficients of a field's terms.

They treat the field as constant within each cell of a tile, so that the pixels are visited once for
each basis image and not for each term. The residual makes no such approximation, so repeated steps
end at an unbiased fit.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pnp_sv.calibration.chart.field import FieldTerms
from pnp_sv.calibration.chart.samples import ChartResidual, ChartSamples, with_level_prior


class _InnerProducts(NamedTuple):
    """Weighted inner products among two kinds of image.

    A response is the chart convolved with one basis image. The others are the images of the level
    design and, last, the residual.

    Attributes:
        responses: The ``(images, cells, images)`` products of responses, in each cell of each tile.
        mixed: The ``(images, cells, others)`` products of a response and another image.
        others: The ``(others, others)`` products over the whole picture.
    """

    responses: np.ndarray
    mixed: np.ndarray
    others: np.ndarray


def approximate_precisions(
    samples: ChartSamples, fit: ChartResidual, terms: FieldTerms
) -> np.ndarray:
    """Roughly the diagonal of the Hessian, which is cheap for any number of terms."""
    tiles = samples.tiles
    taper = np.hanning(tiles.side + 2 * tiles.radius)
    tile_power = abs(tiles.spectra((samples.sharp.averages - 0.5) * np.outer(taper, taper))) ** 2
    power = np.tensordot((fit.weights * fit.contrast**2).mean((1, 2)), tile_power, 1)
    by_image = np.mean(power * abs(tiles.spectra(terms.basis.images)) ** 2, (1, 2))
    by_function = np.square(terms.functions(tiles.cell_corners.reshape(-1, 2))).mean(0)
    return terms.sum_of_parts @ (by_image[terms.parts.image] * by_function[terms.parts.function])


def normal_equations(
    samples: ChartSamples, fit: ChartResidual, terms: FieldTerms
) -> tuple[np.ndarray, np.ndarray]:
    """The Gauss-Newton Hessian and the right-hand side, with the picture's levels left free."""
    needed, part_images = np.unique(terms.parts.image, return_inverse=True)
    products = _inner_products(samples, fit, terms.basis.images[needed])
    functions = _cell_means(samples.tiles.cell_corners, terms)[terms.parts.function]

    # The parts are sorted by their basis image, so each image fills a band of the upper triangle.
    hessian = np.zeros((len(part_images), len(part_images)))
    coupling = np.zeros((len(part_images), len(products.others)))
    bands = pairwise(np.searchsorted(part_images, range(len(needed) + 1)))
    for image, (start, end) in enumerate(bands):
        later_parts = products.responses[image].T[part_images[start:]] * functions[start:]
        hessian[start:end, start:] = functions[start:end] @ later_parts.T
        coupling[start:end] = functions[start:end] @ products.mixed[image]
    hessian = np.triu(hessian) + np.triu(hessian, 1).T
    hessian = terms.sum_of_parts @ (terms.sum_of_parts @ hessian).T
    coupling = terms.sum_of_parts @ coupling

    # The Schur complement eliminates the coefficients of the levels.
    level_factor = np.linalg.cholesky(with_level_prior(products.others[:-1, :-1]))
    eliminated = np.linalg.solve(level_factor, coupling[:, :-1].T)
    return hessian - eliminated.T @ eliminated, coupling[:, -1]


def _cell_means(corners: np.ndarray, terms: FieldTerms) -> np.ndarray:
    """The ``(functions, cells)`` mean of each function of the place over each cell's corners."""
    at_corners = terms.functions(corners.reshape(-1, 2)).reshape(*corners.shape[:3], -1)
    row_sums = at_corners[:, 1:] + at_corners[:, :-1]
    means = (row_sums[:, :, 1:] + row_sums[:, :, :-1]) / 4
    return means.reshape(-1, means.shape[-1]).T


def _inner_products(
    samples: ChartSamples, fit: ChartResidual, images: np.ndarray
) -> _InnerProducts:
    tiles, sharp = samples.tiles, samples.sharp
    cells = tiles.cells**2
    scenes = tiles.spectra(sharp.averages + fit.dealiased * sharp.dealiasing - 0.5)
    kernels = tiles.spectra(images)
    of_responses = np.empty((len(images), len(tiles) * cells, len(images)))
    mixed, of_others = [], []
    for tile, scene in enumerate(scenes):
        root_weights, contrast = np.sqrt(fit.weights[tile]), fit.contrast[tile]
        levels = samples.level_design(tile, fit.blurred[tile], contrast * fit.dealiasing[tile])
        others = tiles.by_cell(root_weights * np.concatenate([levels, fit.residual[tile][None]]))
        responses = tiles.by_cell(root_weights * contrast * tiles.convolved(scene, kernels))
        for cell, in_cell in enumerate(responses, tile * cells):
            of_responses[:, cell] = in_cell @ in_cell.T
        mixed += list(responses @ others.mT)
        of_others += list(others @ others.mT)
    return _InnerProducts(of_responses, np.stack(mixed, 1), np.sum(of_others, 0))
