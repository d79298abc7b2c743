"""Each estimator behind `learn_operator`, alone, against a dense solution or a known PSF."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from pnp_sv.calibration.pairs.image_pairs import ImagePairs
from pnp_sv.calibration.pairs.learn import _white_variance, best_single_psf
from pnp_sv.calibration.pairs.least_squares import PSFRegression
from pnp_sv.calibration.pairs.low_rank import LowRankTerms, refine_terms
from pnp_sv.calibration.pairs.shrinkage import shrink_psfs
from pnp_sv.calibration.pairs.whitening import Whitening
from pnp_sv.physics.boundary import Margin
from tests.helpers import gaussian

SIDE = 32
SCENES = ndimage.gaussian_filter(
    np.random.default_rng(0).normal(size=(8, SIDE, SIDE)), (0, 0.7, 0.7)
)
PSF = np.roll(gaussian(5, 0.6, 0.9), 1, 1)


def convolved(images, psf):
    return ndimage.convolve(images, psf[None], mode="constant")


def as_tensor(array):
    return torch.tensor(np.array(array), dtype=torch.float32)


def image_pairs(blurred, psf_size=5):
    sharp, blurred = as_tensor(SCENES)[:, None], as_tensor(blurred)[:, None]
    margin = Margin((SIDE, SIDE), (psf_size, psf_size))
    return ImagePairs(sharp, blurred, list(range(8)), torch.ones(SIDE, SIDE), margin, "zero")


def test_conjugate_gradients_reach_the_dense_weighted_least_squares_solution():
    rng = np.random.default_rng(1)
    blurred = rng.normal(convolved(SCENES, PSF) + 0.3, 0.2)
    weights = rng.random((SIDE, SIDE))
    hats = np.linspace([1, 0], [0, 1], SIDE).T
    columns = [np.ones(SCENES.size)]
    for window in np.einsum("ar,bc->abrc", hats, hats).reshape(4, SIDE, SIDE):
        padded = np.pad(SCENES * window, [(0, 0), (2, 2), (2, 2)])
        taps = sliding_window_view(padded, (5, 5), (1, 2))[..., ::-1, ::-1]
        columns += list(taps.reshape(-1, 25).T)
    roots = np.resize(np.sqrt(weights), SCENES.size)
    dense = np.linalg.lstsq((columns * roots).T, blurred.ravel() * roots)[0]

    pairs = replace(image_pairs(blurred), weights=as_tensor(weights))
    psfs = PSFRegression(pairs, (2, 2)).solve(torch.zeros(4, 5, 5), steps=40)
    np.testing.assert_allclose(psfs.flatten(), dense[1:], atol=1e-3)


def test_a_whitened_kernels_norm_is_the_rms_of_its_images():
    whitening = Whitening(image_pairs(SCENES))
    kernels = np.stack([PSF, PSF - PSF.T, np.pad([[1, -2, 1]], [(2, 2), (1, 1)])])
    vectors = whitening.whiten(as_tensor(kernels))
    rms = [np.sqrt(np.mean(convolved(SCENES, kernel) ** 2)) for kernel in kernels]
    np.testing.assert_allclose(vectors.norm(dim=1), rms, rtol=0.15)
    np.testing.assert_allclose(whitening.unwhiten(vectors), kernels, atol=1e-5)


def test_shrinkage_removes_most_of_the_error_of_a_compact_psf_in_a_large_box():
    true = as_tensor(np.pad(PSF, 5))
    pairs = image_pairs(np.random.default_rng(1).normal(convolved(SCENES, PSF), 0.02), 15)
    fitted = PSFRegression(pairs, (2, 2)).solve(torch.zeros(4, 15, 15), steps=40)
    shrunk = shrink_psfs(fitted, pairs, (2, 2), noise_variance=0.02**2)
    assert (shrunk - true).norm() < (fitted - true).norm() / 2


def test_the_svd_of_a_mixture_of_two_psfs_has_two_terms():
    fractions = np.random.default_rng(1).random((9, 1, 1))
    terms = LowRankTerms.from_node_psfs(
        as_tensor(fractions * PSF + (1 - fractions) * PSF.T), (3, 3)
    )
    pairs = image_pairs(SCENES)
    for side in terms, terms.swap_sides():
        leading = side.svd(Whitening(pairs))[:2]
        np.testing.assert_allclose(leading.predict(pairs), side.predict(pairs), atol=1e-5)


def test_refinement_finds_a_kernel_and_its_vignetting():
    vignetting = np.outer(np.linspace(1, 0.5, SIDE), np.linspace(0.7, 1, SIDE))
    pairs = image_pairs(convolved(SCENES * vignetting, PSF))
    start = LowRankTerms(as_tensor(gaussian(5, 1))[None], torch.ones(1, 2, 2), torch.ones(1, 1, 1))
    terms = refine_terms(start, pairs, Whitening(pairs), evaluations=60)
    gain = terms.kernels.sum()
    np.testing.assert_allclose(terms.kernels[0] / gain, PSF, atol=1e-3)
    np.testing.assert_allclose(terms.before[0] * gain, [[0.7, 1], [0.35, 0.5]], atol=1e-3)


def test_white_noise_is_told_from_a_smooth_error_ten_times_as_large():
    rng = np.random.default_rng(1)
    smooth = ndimage.gaussian_filter(rng.normal(size=SCENES.shape), (0, 3, 3))
    residual = as_tensor(rng.normal(smooth / smooth.std(), 0.1))
    assert _white_variance(residual, torch.ones(SIDE, SIDE)) == pytest.approx(0.01, rel=0.1)


def test_the_best_single_psf_is_the_true_one_with_its_gain():
    sharp = np.pad(SCENES, [(0, 0), (3, 3), (3, 3)])
    physics = best_single_psf(sharp, 40 * convolved(sharp, PSF) + 7, psf_size=5)
    np.testing.assert_allclose(physics.psf_at(0, 0) / 40, PSF, atol=1e-4)
