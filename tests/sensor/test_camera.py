"""Each estimator of the camera, against data whose answer is known."""

import dataclasses
import io

import numpy as np
import PIL.Image
import pytest
import torch
from scipy import integrate, ndimage

import pnp_sv as ps
from pnp_sv.sensor import estimate_conditions, estimate_noise, simulate
from pnp_sv.sensor.patterns import jpeg_sigma
from pnp_sv.sensor.whittle import robust_weights
from tests.helpers import blurred, gaussian, lens_blur, observe, photo, sampled

PSF, SCENE = gaussian(15, 1.4), photo(192)
LIGHT = blurred(SCENE, PSF)
NOISE = np.random.default_rng(0).standard_normal(LIGHT.shape)


def camera(y, psf=PSF, **settings):
    sample, given = sampled(y, psf, skip="downsampling", **settings)
    return estimate_conditions([sample], given).camera


def test_the_heavy_tailed_score_has_no_bias_on_pure_noise():
    mean, _ = integrate.quad(lambda z: z * robust_weights(z) * np.exp(-z), 0, np.inf)
    assert mean == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("given", [0.002, 0.01, ps.PoissonGaussian(1e-4, 0.001)])
def test_too_low_a_noise_is_raised_to_nearly_the_true_one(given, caplog):
    y = LIGHT + 0.02 * NOISE
    assert 0.85 * 0.02 < camera(y, noise=given).noise.variance(y.mean()) ** 0.5 < 0.02
    assert "more noise than was given" in caplog.text
    assert camera(y, noise=0.002, screen=False).noise.read_noise == 0.002


@pytest.mark.parametrize("width", [0.3, 0.7, 3])
@pytest.mark.parametrize("side", [16, 40, 192])
@pytest.mark.parametrize("scene", [SCENE, 1 + NOISE.T / 4, 5.0 * (NOISE.T > 2.3)])
def test_no_scene_is_taken_for_more_noise_than_is_given(scene, side, width):
    psf = gaussian(21, width)
    y = (blurred(scene, psf) + 0.002 * NOISE)[:side, :side]
    assert camera(y, psf, noise=0.002).noise.read_noise == 0.002


@pytest.mark.parametrize("width", [0.7, 1.4, 3])
@pytest.mark.parametrize("sigma", [0.002, 0.01, 0.05])
def test_white_noise_is_measured(sigma, width):
    psf = gaussian(21, width)
    found = camera(blurred(SCENE, psf) + sigma * NOISE, psf)
    assert np.sqrt(found.noise.variance(np.array([0.1, 0.8]))) == pytest.approx(sigma, rel=0.1)
    assert max(found.correlation.between_neighbours, default=0) < 0.15
    assert (found.correlation.stripes, found.offset, found.saturation) == ((0, 0), 0, np.inf)


@pytest.mark.parametrize("sensor", [ps.PoissonGaussian(2, 5, 100), ps.PoissonGaussian(20)])
def test_photon_noise_is_measured_and_bounds_the_offset(sensor):
    found = camera(sensor.sample(1000 * LIGHT, np.random.default_rng(0)))
    levels = sensor.offset + np.array([150, 400, 800])
    np.testing.assert_allclose(found.noise.variance(levels), sensor.variance(levels), rtol=0.15)
    assert found.dark_level <= sensor.offset


@pytest.mark.parametrize("widths", [(0.6, 0.6), (0.7, 0), (0, 0.7)])
def test_smoothed_noise_shows_its_correlation_along_each_axis(widths):
    noise = 0.02 * np.fft.ifft2(ndimage.fourier_gaussian(np.fft.fft2(NOISE), widths)).real
    found = camera(LIGHT + noise)
    neighbours = [np.mean(noise * np.roll(noise, 1, axis)) / noise.var() for axis in (0, 1)]
    assert found.correlation.between_neighbours == pytest.approx(neighbours, abs=0.12)
    assert found.noise.variance(np.array(0.5)) ** 0.5 == pytest.approx(noise.std(), rel=0.15)


@pytest.mark.parametrize("shared", [0, 0.6, 1])
def test_noise_that_the_colours_share_is_measured(shared):
    independent = np.random.default_rng(1).standard_normal((*NOISE.shape, 3))
    noise = shared**0.5 * NOISE[..., None] + (1 - shared) ** 0.5 * independent
    y = LIGHT[..., None] * [1, 0.9, 0.8] + 0.02 * noise
    solver = ps.DPIR(ps.ShiftVaryingBlur(PSF, LIGHT.shape))
    found = next(solver.inputs(y).measurements()).conditions.camera
    assert found.correlation.between_colours == pytest.approx(shared, abs=0.1)


@pytest.mark.parametrize("shape", [(1, 96, 96), (3, 48, 48), (1, 24, 48, 48)])
def test_noise_is_measured_without_a_psf_in_any_number_of_axes(shape):
    y = ndimage.gaussian_filter(
        np.random.default_rng(0).normal(0, 30, shape), 3, axes=range(1, len(shape))
    )
    noise = estimate_noise(y + np.random.default_rng(1).normal(0, 0.5, shape))
    assert np.sqrt(noise.variance(y).mean()) == pytest.approx(0.5, rel=0.1)


@pytest.mark.parametrize("axis", [0, 1])
def test_stripes_are_measured_along_their_own_axis(axis):
    found = camera(LIGHT + 0.01 * NOISE + np.expand_dims(0.02 * NOISE[0], 1 - axis))
    found = found.correlation.stripes
    assert (found[axis], found[1 - axis]) == (pytest.approx(0.02, rel=0.25), 0)


def test_jpeg_error_is_measured_and_bright_points_are_not_taken_for_it():
    file, y = io.BytesIO(), np.round(255 * LIGHT + NOISE).clip(0, 255)
    PIL.Image.fromarray(y.astype(np.uint8)).save(file, "JPEG", quality=60)
    decoded = np.asarray(PIL.Image.open(file), float)
    assert 1 < jpeg_sigma(decoded[None]) / np.std(decoded - y) < 3
    y[::24, ::24] = 1e4
    assert jpeg_sigma(y[None]) == 0


@pytest.mark.parametrize("offset", [0, 40, 2000])
def test_an_offset_shows_where_the_flat_field_is_uneven(offset):
    physics = lens_blur(128)
    solver, y = ps.DPIR(physics), observe(physics, photo(144), noise=0.005)[1] + offset
    found = next(solver.inputs(y).measurements()).conditions.camera.offset
    assert found == pytest.approx(offset, abs=1)


def test_what_is_given_is_used_as_given():
    noise = ps.PoissonGaussian(3, 2, 50)
    sample, given = sampled(
        900 * LIGHT + 50 + NOISE, PSF, noise=noise, saturation=700, data_range=(1, 2)
    )
    found = estimate_conditions([sample], given)
    assert (found.camera.noise, found.camera.offset, found.camera.saturation) == (noise, 50, 700)
    assert (found.scale.low, found.scale.high) == (1, 2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.camera.offset = 0


def test_the_operators_error_that_is_found_is_none_for_the_right_psf_and_grows(monkeypatch):
    monkeypatch.setattr(ps.ShiftVaryingBlur, "least_error", 0.0)

    def streak(length):
        return ndimage.gaussian_filter(np.pad(ps.motion_kernel(length, 30), 12), 0.5)

    y = blurred(SCENE, streak(13)) + 0.001 * NOISE
    right, near, far = (camera(y, streak(length)).operator_error for length in (13, 12, 10))
    assert right == 0 < near < far


def test_the_scale_ignores_points_and_the_floor_follows_negative_data():
    star = blurred(np.pad([[500.0]], ((90, 101), (60, 131))), PSF)
    plain, starry, sunk = (
        estimate_conditions([sample], given).scale
        for sample, given in (sampled(LIGHT + 0.01 * NOISE + more, PSF) for more in (0, star, -0.4))
    )
    assert plain.high == pytest.approx(LIGHT.max(), rel=0.1)
    assert starry.high == pytest.approx(plain.high, rel=0.05)
    assert plain.floor == 0
    assert sunk.floor < SCENE.min() - 0.4


def test_simulation_has_the_stated_mean_and_variance():
    physics = ps.ShiftVaryingBlur(PSF, (300, 300), offset=7)
    scene, sensor = torch.full((1, 1, 314, 314), 50.0), ps.PoissonGaussian(2, 3, 100)
    sharp, y = simulate(physics, scene, sensor, np.random.default_rng(0))
    assert sharp.shape == y.shape == (1, 1, 300, 300)
    assert (float(y.mean()), float(y.var())) == pytest.approx((157, 123), rel=0.02)
