"""The stated resolution of a result, and the grid on which it is solved."""

import numpy as np
import pytest
import torch
from scipy import ndimage, signal

import pnp_sv as ps
from pnp_sv.evaluation import psnr
from pnp_sv.solvers.canvas import Canvas
from tests.helpers import at_resolution, blurred, gaussian, photo

SHARP = photo(128)
GRAIN = np.random.default_rng(0).standard_normal(SHARP.shape)


def solve(y, psf, kind=ps.DPIR, **settings):
    return kind(ps.ShiftVaryingBlur(psf, y.shape), **settings).solve(y)


def chosen(psf, noise):
    return solve(blurred(SHARP, psf) + noise * GRAIN, psf, ps.Wiener).settings["resolution"]


def test_a_slope_that_is_drawn_from_bins_has_no_ripple_and_a_bin_has_the_stated_width():
    canvas = Canvas([(np.arange(80) + 0.5) / 4 - 0.5], binning=[4])
    slope = canvas.draw(torch.arange(20.0).double()[None], [1.2])[0, 16:-16]
    np.testing.assert_allclose(slope.diff(), 1 / 4, atol=1e-4)  # A Gaussian's is off by 0.03.
    spot = canvas.draw(torch.eye(20).double()[[9]], [1.2])[0].numpy()
    variance = np.average((canvas.positions[0] - 9) ** 2, weights=spot)
    assert (spot.min() >= 0, variance**0.5) == (True, pytest.approx(1.2 / 2.355, rel=0.01))


def test_it_follows_the_noise_and_the_psf_along_each_axis():
    quiet, noisy, wide = (
        chosen(gaussian(21, width), noise)[0]
        for width, noise in [(1.4, 0.002), (1.4, 0.1), (2, 0.1)]
    )
    assert 0 < quiet < noisy < wide < 2.355 * 2
    rows, cols = chosen(gaussian(21, 2.2, 0.8), 0.01)
    assert rows > 1.5 * cols


@pytest.mark.parametrize("resolution", [3, (1.5, 4)])
def test_a_given_one_is_a_gaussian_on_the_sharpest_result(resolution):
    psf = gaussian(15, 1.4)
    y, plain = blurred(SHARP, psf) + 0.01 * GRAIN, {"screen": False}
    sharpest, result = (solve(y, psf, resolution=fwhm, **plain) for fwhm in (0, resolution))
    assert result.settings["resolution"] == tuple(np.broadcast_to(resolution, 2))
    expected = at_resolution(sharpest.image, resolution)
    np.testing.assert_allclose(result.image[8:-8, 8:-8], expected[8:-8, 8:-8], atol=1e-3)


@pytest.mark.parametrize("resolution", [-1, np.nan, (1, 2, 3), "fine"])
def test_a_wrong_one_is_refused(resolution):
    with pytest.raises(ValueError, match="resolution"):
        solve(SHARP, gaussian(7, 1), resolution=resolution)


def test_stars_become_round_spots_of_that_width_at_their_own_places():
    rng = np.random.default_rng(1)
    pixels = np.mgrid[16:112:20, 16:112:20].reshape(2, -1).T
    places, grid = pixels + rng.uniform(-0.5, 0.5, pixels.shape), np.indices((128, 128))
    squares = [np.square(grid - place[:, None, None]).sum(0) for place in places]
    light = sum(3e4 * np.exp(-r2 / 2 / 1.5**2) / (2 * np.pi * 1.5**2) for r2 in squares)
    result = solve(rng.poisson(light + 100), gaussian(15, 1.5))
    width = result.settings["resolution"][0]
    assert 1.7 < width < 0.8 * 2.355 * 1.5

    offsets, misses = np.indices((9, 9)).reshape(2, -1) - 4, []
    for pixel, place in zip(pixels, places, strict=True):
        stamp = result.image[*(pixel[:, None] + offsets)] - 100
        assert stamp.sum() == pytest.approx(3e4, rel=0.04)
        centroid = np.average(offsets, 1, stamp)
        misses.append(pixel + centroid - place)
        moments = (offsets - centroid[:, None]) * stamp @ (offsets.T - centroid) / stamp.sum()
        np.testing.assert_allclose(moments, np.eye(2) * (width / 2.355) ** 2, atol=0.15)
    assert np.sqrt(np.mean(np.square(misses))) < 0.05
    assert result.image.min() > 100 - 2 * 10  # No dark ring is two deviations of the noise deep.


def test_small_galaxies_and_the_holes_of_a_lattice_are_not_points():
    psf, scene = gaussian(15, 1.5), np.zeros((128, 128))
    scene[20:120:24, 20:120:24] = 3e4
    galaxies = np.random.default_rng(0).poisson(
        blurred(ndimage.gaussian_filter(scene, 1.2), psf) + 99
    )
    assert solve(galaxies, psf).settings["light_in_points"] < 0.05 * scene.sum()
    holed = np.full(SHARP.shape, np.nan)
    holed[::2, ::2] = (blurred(SHARP, psf) + 0.005 * GRAIN)[::2, ::2]
    assert solve(holed, psf).settings["light_in_points"] == 0


@pytest.mark.parametrize("shape", [(128, 128), (125, 127)])
def test_oversampled_data_are_solved_on_bins_and_come_back_in_place(shape):
    psf, frame = gaussian(41, 4), tuple(map(slice, shape))
    y = (blurred(SHARP, psf) + 0.01 * GRAIN)[frame]
    result, unbinned = solve(y, psf), solve(y, psf, skip="downsampling")
    assert result.settings["downsampling"] == (3, 3)
    assert unbinned.settings["downsampling"] == (1, 1)
    assert result.image.shape == result.residual.shape == shape
    noise = (
        result.noise.variance(y).mean() ** 0.5 if hasattr(result.noise, "gain") else result.noise
    )
    assert noise == pytest.approx(0.01, rel=0.2)
    assert result.residual.std() == pytest.approx(1, abs=0.15)

    truth = at_resolution(SHARP, result.settings["resolution"])[frame]
    assert psnr(result.image, truth) > psnr(y, truth) + 2
    assert psnr(result.image, SHARP[frame]) > psnr(unbinned.image, SHARP[frame]) - 0.4
    for axis in 0, 1:
        for step in -1, 1:
            moved = np.roll(result.image, step, axis)
            assert psnr(moved[4:-4, 4:-4], truth[4:-4, 4:-4]) < psnr(result.image, truth)


def test_no_bins_are_coarser_than_a_given_resolution():
    psf = gaussian(41, 4)
    y = blurred(SHARP, psf) + 0.01 * GRAIN
    found = [solve(y, psf, ps.Wiener, resolution=r).settings["downsampling"] for r in (0, 2.5, 9)]
    assert found == [(1, 1), (2, 2), (3, 3)]


def test_lines_in_a_finely_sampled_stack_stay_even():
    psf = ndimage.gaussian_filter(np.pad([[[1.0]]], [(5, 5), (14, 14), (14, 14)]), (1.3, 4, 4))
    scene = np.full((24, 128, 128), 1.0)
    scene[12, :, [45, 57, 85]] = 400
    y = np.random.default_rng(0).poisson(signal.fftconvolve(scene, psf, "valid"))
    result = solve(y, psf)
    assert result.settings["downsampling"] == (1, 3, 3)
    plane = result.image[6:9].sum(0)
    profile = plane.mean(0)
    assert plane[:, 71].std() < 0.15 * profile[71]
    assert profile[37] < 0.3 * profile[31]  # In the measurement this gap has over half.
