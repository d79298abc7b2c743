"""The stated errors against the true ones, on scenes that the network was not trained on."""

import numpy as np
import pytest
import skimage
import torch
from scipy import ndimage, signal

import pnp_sv as ps
from pnp_sv.evaluation.phantoms import phantom
from tests.helpers import at_resolution, blurred, gaussian, photo, star_field

PSF = gaussian(15, 1.4)
SCENES = {
    "photograph": 3000 * photo(128),
    "cells": 2000
    * (1 - skimage.color.rgb2gray(skimage.data.immunohistochemistry())[:256:2, :256:2]),
    "stars": 100 + star_field(128, (300, 5e4), np.random.default_rng(0), pitch=11)[0],
}
CROWDED = "in this crowded field 99.9% are covered at the stars, and 89% on the sky"
WRONG_PSF = "with this PSF, which is an eighth too wide, 83% are covered"


def counted(light, seed=0):
    return np.random.default_rng(seed).poisson(light) * 1.0


def coverage(result, truth):
    """The shares of the errors within two standard deviations, in flat parts and at edges."""
    slope = ndimage.gaussian_gradient_magnitude(truth, 1).round(6)
    truth = at_resolution(truth, result.settings["resolution"])
    within = abs(result.image - truth) < 2 * result.uncertainty
    return within[slope <= np.median(slope)].mean(), within[slope > np.quantile(slope, 0.9)].mean()


def solver(shape, kind=ps.DPIR, **settings):
    return kind(ps.ShiftVaryingBlur(PSF, shape), **settings)


@pytest.mark.parametrize(
    ("scene", "kind"),
    [
        ("photograph", ps.DPIR),
        ("cells", ps.DPIR),
        pytest.param("stars", ps.DPIR, marks=pytest.mark.xfail(reason=CROWDED)),
        ("photograph", ps.RichardsonLucy),
        ("cells", ps.Wiener),
    ],
)
def test_two_standard_deviations_cover_the_errors(scene, kind):
    truth = SCENES[scene]
    ys = (counted(blurred(truth, PSF), seed) for seed in range(3))
    shares = [coverage(solver(y.shape, kind).solve(y, uncertainty=True), truth) for y in ys]
    assert all(0.9 <= share <= 0.99 for share in np.mean(shares, 0))


@pytest.mark.parametrize(
    "exponent", [1, pytest.param(0.8, marks=pytest.mark.xfail(reason=WRONG_PSF))]
)
def test_they_do_in_a_volume(exponent):
    scope = ps.Microscope(na=1.2, wavelength=0.52, voxel_size=(0.25, 0.1, 0.1), pinhole=1)
    psf, scene = scope.psf((9, 13, 13))[0].numpy(), 800.0 * phantom((28, 68, 68), (2.5, 1, 1), 3)
    y = counted(signal.fftconvolve(scene, psf, "valid"))
    told = psf**exponent / np.sum(psf**exponent)  # An exponent below 1 makes it too wide.
    result = ps.DPIR(ps.ShiftVaryingBlur(told, y.shape)).solve(y, uncertainty=True)
    assert all(0.9 <= share <= 0.99 for share in coverage(result, scene[4:-4, 6:-6, 6:-6]))


def test_they_are_larger_where_the_errors_are():
    truth = SCENES["photograph"]
    result = solver(truth.shape).solve(counted(blurred(truth, PSF)), uncertainty=True)
    truth = at_resolution(truth, result.settings["resolution"])
    order = np.argsort(result.uncertainty, None)
    for errors, stated in zip(
        *(np.split(v.ravel()[order], 4) for v in (result.image - truth, result.uncertainty)),
        strict=True,
    ):
        assert 0.6 < np.sqrt(np.mean(errors**2) / np.mean(stated**2)) < 1.4


Y = counted(blurred(SCENES["photograph"], PSF))[30:78, 40:96]


def test_they_have_the_layout_the_kind_and_the_units_of_y():
    y, dpir = np.dstack([Y, Y[::-1], Y[:, ::-1]]), solver(Y.shape)
    spread = dpir.uncertainty(y)
    assert (spread.shape, spread.dtype) == (y.shape, y.dtype)
    tensor = dpir.uncertainty(torch.tensor(y / 1e6).float().permute(2, 0, 1)[None].requires_grad_())
    assert (tensor.shape, tensor.dtype, tensor.requires_grad) == (
        (1, 3, *Y.shape),
        torch.float32,
        False,
    )
    np.testing.assert_allclose(1e6 * tensor[0].permute(1, 2, 0), spread, rtol=0.05)


def test_asking_changes_neither_the_result_nor_a_second_answer_and_takes_six_solves():
    dpir, fractions, steps = solver(Y.shape), [], []
    plain = dpir.solve(Y, callback=steps.append)
    result = dpir.solve(Y, uncertainty=True, callback=lambda step: fractions.append(step.fraction))
    assert plain.uncertainty is None
    np.testing.assert_array_equal(result.image, plain.image)
    np.testing.assert_array_equal(result.uncertainty, dpir.uncertainty(Y))
    assert (len(result.history), len(fractions)) == (len(steps), 6 * len(steps))
    assert (fractions == sorted(set(fractions)), fractions[-1]) == (True, 1)


def test_they_come_with_an_image_that_carries_gradients():
    dpir = solver(Y.shape, noise=40)
    result = dpir.solve(torch.tensor(Y, requires_grad=True), uncertainty=True)
    assert result.image.requires_grad
    np.testing.assert_allclose(result.uncertainty, dpir.uncertainty(Y), rtol=0.01)


def test_a_hole_is_more_doubtful_and_a_region_that_was_not_restored_has_no_figure():
    y, hole = Y.copy(), np.s_[20:28, 30:38]
    y[hole], y[:, :10] = np.nan, 0
    spread = solver(Y.shape).uncertainty(y)
    assert np.isnan(spread[:, :10]).all()
    assert (spread[:, 10:] > 0).all()
    assert spread[hole].mean() > 1.5 * solver(Y.shape).uncertainty(Y)[hole].mean()


def test_a_second_frame_lessens_them_and_a_mosaic_has_them_for_each_colour():
    truth = SCENES["photograph"][20:100, 20:100]
    physics = [ps.ShiftVaryingBlur(psf, truth.shape) for psf in (PSF, gaussian(15, 0.7))]
    ys = [counted(blurred(truth, psf), k) for k, psf in enumerate((PSF, gaussian(15, 0.7)))]
    # By default the sharper frame would also make the result finer, and so less certain.
    fused, single = (ps.DPIR(operators, resolution=0) for operators in (physics, physics[0]))
    assert fused.uncertainty(ys).mean() < 0.9 * single.uncertainty(ys[0]).mean()
    result = ps.DPIR(ps.Mosaic(physics[0], "RGGB")).solve(ys[0], uncertainty=True)
    assert result.uncertainty.shape == (3, *truth.shape)
    seen = at_resolution(truth, result.settings["resolution"])
    assert (abs(result.image - seen) < 2 * result.uncertainty).mean() > 0.9


def test_an_operator_that_does_not_move_light_is_refused():
    from deepinv.physics import LinearPhysics

    turned = LinearPhysics(torch.neg, torch.neg)
    with pytest.raises(ValueError, match="only moves light"):
        ps.FISTA(turned).uncertainty(Y)
