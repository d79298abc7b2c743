"""Each estimator by itself, on data that are drawn from its model or have a closed form."""

import numpy as np
import pytest
import torch
from scipy import ndimage, stats

import pnp_sv as ps
from pnp_sv.physics.model import forward_model
from pnp_sv.sensor import Camera, Sample
from pnp_sv.sensor.clipping import level_near_white
from pnp_sv.sensor.correction import correct_image
from pnp_sv.sensor.correlation import NoiseCorrelation
from pnp_sv.sensor.defects import find_faults
from pnp_sv.sensor.downsampling import bin_sample, binned_model, supported_binning
from pnp_sv.sensor.likelihood import SharedParameters, fit_spectra, initial_parameters
from pnp_sv.sensor.noise_fit import excess_variance, fit_noise, limit_correlation
from pnp_sv.sensor.offset import fit_offset
from pnp_sv.sensor.operator_error import stated_error
from pnp_sv.sensor.patterns import stripe_sigma
from pnp_sv.sensor.peaks import PeakTests, reject_resolved
from pnp_sv.sensor.points import PointFit
from pnp_sv.sensor.resolution import supported_widths
from pnp_sv.sensor.roughness import local_roughness, noise_lower_bound, quantisation_step
from pnp_sv.sensor.scale import estimate_scale
from pnp_sv.sensor.spectra import LocalSpectra, frequencies, local_spectra
from pnp_sv.sensor.whittle import whittle_cost, whittle_score
from tests.helpers import blurred, gaussian, photo

PSF = gaussian(15, 1.4)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def model_for(physics):
    return forward_model(physics, torch.ones(1, 1, *physics.shape))


def unscreened(y, psf=PSF, **settings):
    """The sample of a gray image or volume, with every pixel taken as it is."""
    model = model_for(ps.ShiftVaryingBlur(psf, y.shape, **settings))
    return Sample.of(model, y[None], np.ones((1, *y.shape)), np.zeros((1, *y.shape)), screen=False)


def white_camera(sigma):
    return Camera(noise=ps.PoissonGaussian(0, sigma))


def power_law_scene(size, exponent):
    """A periodic Gaussian random field whose power spectrum is 1 / f to this exponent."""
    f = np.linalg.norm(frequencies((size, size)), axis=-1)
    f[0, 0] = np.inf
    return np.fft.irfft2(np.fft.rfft2(normal(size, size, seed=5)) * f ** (-exponent / 2))


def drawn_spectra(truth, side=16, blocks=600):
    """Independent Fourier coefficients with the power that the likelihood's model expects."""
    rng = np.random.default_rng(0)
    frequency = frequencies((side, side)).reshape(-1, 2)
    frequency = frequency[np.linalg.norm(frequency, axis=1) > 2.4 / side]
    f2 = np.square(frequency).sum(1)
    mtf_squared = np.exp(-4 * np.pi**2 * 1.2**2 * f2)
    levels = rng.uniform(1, 100, blocks)
    scene = rng.lognormal(3, 1, (blocks, 1)) / f2**1.25
    smoothing = np.sin(np.pi * frequency) ** 2 @ (truth.decays[::2] or (0, 0))
    noise = (truth.floor + truth.gain * levels[:, None]) * np.exp(-smoothing)
    power = scene * (mtf_squared + truth.error**2) + noise
    real, imaginary = rng.standard_normal((2, *power.shape))
    return LocalSpectra(
        frequency=frequency,
        coefficients=np.sqrt(power / 2) * (real + 1j * imaginary),
        flat_field=np.zeros(power.shape),
        psf_power=np.tile(mtf_squared / f2, (blocks, 1)),
        levels=levels,
        coverage=np.ones(blocks),
        locations=np.arange(blocks),
        stripe_power=np.zeros((2, len(f2))),
    )


def test_whittles_score_is_the_derivative_of_its_cost():
    periodogram = torch.tensor([0.1, 1.0, 30.0], dtype=torch.float64)
    log_expected = torch.full((3,), 0.7, dtype=torch.float64, requires_grad=True)
    cost = whittle_cost(periodogram, log_expected.exp()).sum()
    (gradient,) = torch.autograd.grad(cost, log_expected)
    torch.testing.assert_close(-gradient, whittle_score(periodogram / np.exp(0.7)))


def test_white_noise_has_the_power_of_its_variance():
    spectra = local_spectra([unscreened(3 * normal(128, 128))], 16, darkest=0)
    assert spectra.power.mean() == pytest.approx(9, rel=0.03)


def test_the_psfs_predict_the_periodogram_of_a_blurred_power_law():
    y = ndimage.convolve(power_law_scene(256, 2), gaussian(9, 0.8), mode="wrap")
    spectra = local_spectra([unscreened(y, gaussian(9, 0.8))], 16, y.min())
    np.testing.assert_allclose(spectra.power.mean(0), spectra.psf_power.mean(0), rtol=0.25)


@pytest.mark.parametrize("smoothing", [0, 1.5])
def test_the_likelihood_recovers_the_noise_of_its_model(smoothing, monkeypatch):
    def variances(parameters):
        return np.divide(parameters[:2], NoiseCorrelation(parameters.decays).spatial_peak_factor)

    def correlations(parameters):
        return NoiseCorrelation(parameters.decays).between_neighbours

    def estimate():
        start = initial_parameters(spectra)
        return fit_spectra(spectra, start, "noise").parameters

    truth = SharedParameters(4, 0.2, decays=(smoothing, 0, 0, 0))
    spectra = drawn_spectra(truth)
    penalised = estimate()
    assert variances(penalised) == pytest.approx(variances(truth), rel=0.1)
    # The penalty on the decays is meant to bias them towards white noise.
    monkeypatch.setattr("pnp_sv.sensor.likelihood._DECAY_PENALTY", 0)
    unpenalised = estimate()
    assert correlations(unpenalised) == pytest.approx(correlations(truth), abs=0.05)
    assert correlations(penalised)[0] <= correlations(unpenalised)[0]


def test_the_likelihood_recovers_the_error_of_the_transfer_function():
    spectra = drawn_spectra(SharedParameters(0.01, 1e-4, error=0.08), side=32, blocks=100)
    fitted = fit_spectra(spectra, SharedParameters(0.01, 1e-4, error=0.03), "error")
    assert fitted.parameters[:3] == pytest.approx((0.01, 1e-4, 0.08), rel=0.1)


def test_excess_noise_is_a_close_lower_bound():
    spectra = local_spectra([unscreened(blurred(photo(128), PSF) + 0.02 * normal(128, 128))], 16, 0)
    ones = np.ones(len(spectra.levels))
    assert 0.7 * 3e-4 < excess_variance(spectra, 1e-4 * ones) <= 3e-4
    assert excess_variance(spectra, 4e-4 * ones) == 0


def test_the_dark_level_is_a_lower_bound_near_the_offset():
    y = ps.PoissonGaussian(2, 0, 500).sample(
        blurred(2000 * photo(192) ** 2, PSF), np.random.default_rng(0)
    )
    sample = unscreened(y + 0.01 * normal(192, 192))
    darkest = sample.level.min()
    fitted = fit_noise([sample], local_spectra([sample], 16, darkest), darkest, with_stripes=False)
    assert 400 < fitted.dark_level <= 500


def test_a_correlation_has_the_closed_form_of_a_von_mises_spectrum():
    # exp(−a sin²(π f)) is the von Mises density with κ = a / 2.
    correlation = NoiseCorrelation((2.0, 0.0))
    mean_cosine = stats.vonmises(1.0).expect(np.cos)
    assert correlation.between_neighbours == pytest.approx((mean_cosine,), rel=1e-3)
    assert correlation.spatial_peak_factor == pytest.approx(
        2 * np.pi * stats.vonmises(1.0).pdf(0), rel=1e-3
    )
    assert limit_correlation(correlation, 1.5).spatial_peak_factor == pytest.approx(1.5, rel=0.1)


def test_stripes_are_told_from_blurred_lines_of_the_scene():
    noise, lines = 0.01 * normal(256, 256), 0.05 * normal(256, 1, seed=1) * np.ones(256)
    assert stripe_sigma([(noise + lines)[None]], PSF[None], 1) == pytest.approx(0.05, rel=0.2)
    assert stripe_sigma([(noise + lines)[None]], PSF[None], 2) == 0
    assert stripe_sigma([(noise + blurred(lines + 1, PSF))[None]], PSF[None], 1) < 0.002


def test_roughness_is_the_sigma_of_white_noise_despite_outliers():
    y = 2 * normal(1, 128, 128) + np.linspace(0, 100, 128)
    y[0, 20::40, 20::40] = 500
    assert np.median(local_roughness(y)) == pytest.approx(2, rel=0.05)
    assert 1.6 < noise_lower_bound(y) < 2


def test_the_quantisation_step_is_found():
    y = normal(1, 64, 64)
    assert quantisation_step(0.25 * np.round(4 * y)) == 0.25
    assert quantisation_step(y) < 1e-5


@pytest.mark.parametrize("offset", [0, 300])
def test_an_offset_is_the_level_that_lacks_the_flat_fields_pattern(offset):
    rng = np.random.default_rng(0)
    flat_field, noise = rng.standard_normal((2, 50, 40)) + 1j * rng.standard_normal((2, 50, 40))
    light = rng.uniform(100, 110, 50)
    spectra = LocalSpectra(
        frequency=None,
        coefficients=light[:, None] * 0.1 * flat_field + noise,
        flat_field=0.1 * flat_field,
        psf_power=None,
        levels=light - 100,
        coverage=None,
        locations=None,
        stripe_power=None,
    )
    estimate = fit_offset(spectra, np.full((50, 40), 2.0), offset + 100, np.ones(9))
    # The posterior of the darkest light, here 100, lies on a grid with steps of 4%.
    assert estimate == pytest.approx(offset, abs=2)


def test_a_stated_error_is_relative_to_the_detail_of_a_photograph_at_least():
    ramp = np.linspace(0, 1, 64) * np.ones((64, 1))
    assert stated_error([unscreened(ramp, error=0.01)]) == pytest.approx(0.01 / 0.05)
    assert stated_error([unscreened(normal(64, 64), error=0.01)]) < 0.1


def test_clipping_that_scatters_between_pixels_is_bounded_from_below():
    rng = np.random.default_rng(0)
    light, full_wells = rng.uniform(256, 5000, 100_000), rng.normal(3800, 10, 100_000)
    histogram = np.bincount(np.minimum(light, full_wells).astype(int))
    assert level_near_white(histogram, 4095, 256) == pytest.approx(3800 - 4 * 10, abs=8)
    assert level_near_white(np.bincount((0.78 * light).astype(int)), 4095, 256) is None


def test_a_faint_bad_column_shows_in_its_mean():
    y = 0.01 * normal(1, 2048, 40)
    y[..., 20] += 0.05  # One pixel would need over six times the noise to count as a fault.
    model = model_for(ps.ShiftVaryingBlur(PSF, (2048, 40)))
    scores = find_faults(y, np.ones(y.shape, bool), model)
    assert (scores[..., 20] == 1).all()
    assert not np.delete(scores, 20, axis=2).any()


@pytest.mark.parametrize("sigmas", [(1.4, 1.4), (2.6, 2.6), (5, 5), (6, 1.2)])
def test_bins_leave_a_gaussian_psf_at_least_2_7_of_them_wide(sigmas):
    physics = ps.ShiftVaryingBlur(gaussian(61, *sigmas), (200, 200))
    sides, largest = np.array(supported_binning(physics)), 2.355 * np.array(sigmas) / 2.7
    assert (sides <= largest).all()
    # The cut-off is rounded up to a frequency of the FFT, by up to 15% here, and the side down.
    assert (sides >= np.floor(0.85 * largest)).all()


def test_a_binned_sample_holds_the_means_of_its_pixels():
    y = normal(50, 48)
    sample = unscreened(y)
    model = binned_model(sample.model.physics, sample.model.like, (3, 2))
    binned = bin_sample(sample, model, (3, 2))
    np.testing.assert_allclose(binned.y[0], y[:48].reshape(16, 3, 24, 2).mean((1, 3)), atol=1e-12)


@pytest.mark.parametrize("noise", [0.03, 0.3])
def test_the_resolution_is_a_fixed_fraction_of_the_wiener_filters_spot(noise):
    psf = gaussian(31, 2.5)
    y = ndimage.convolve(power_law_scene(256, 2), psf, mode="wrap") + noise * normal(256, 256)
    sample = unscreened(y, psf)
    widths = supported_widths(sample, correct_image(sample, white_camera(noise)))

    fy, fx = np.meshgrid(np.fft.fftfreq(256), np.fft.fftfreq(256), indexing="ij")
    f2 = fy**2 + fx**2 + 1e-12
    signal = np.exp(-4 * np.pi**2 * 2.5**2 * f2) / f2
    transfer = signal / (signal + noise**2)
    sigma = np.sqrt(1 / np.average(fx**2, weights=transfer) - 12) / (2 * np.pi)
    assert widths == pytest.approx([0.55 * 2.355 * sigma] * 2, rel=0.05)


def spots(variances):
    """A 40×40 image for each Gaussian source of these variances, side by side, with its scene."""
    images = [np.pad(gaussian(31, (1.4**2 + v) ** 0.5), ((5, 4), (5, 4))) for v in variances]
    y = np.hstack(images)[None]
    model = model_for(ps.ShiftVaryingBlur(PSF, y.shape[1:]))
    points = np.zeros((1, *model.physics.sharp_shape))
    points[0, 27, 27::40][: len(variances)] = 1
    return y, model, points


def test_a_peak_is_detected_if_it_is_isolated_and_high():
    model = model_for(ps.ShiftVaryingBlur(PSF, (100, 100)))
    tests = PeakTests.for_model(model, np.ones((1, 100, 100), bool), min_noise=1)
    scene = np.zeros(model.physics.sharp_shape)
    scene[30, 30], scene[30, 80], scene[80] = 1000, 10, 300
    response = blurred(scene, PSF) + normal(*scene.shape)
    scores = tests.detect(response, points_so_far=0)
    assert np.argwhere(scores > 0.5).tolist() == [[30, 30]]


def test_a_source_is_a_point_only_if_its_variance_is_small():
    y, model, points = spots([0, 0.2, 1.5])
    residual = y - model.A(torch.tensor(points[None]).float())[0].numpy()
    scores = reject_resolved(model, points[0], points, residual, np.ones(y.shape[1:]))
    assert scores[points[0] > 0].tolist() == [1, 1, 0]


def test_the_fit_of_points_recovers_their_flux_over_any_constant_background():
    y, model, points = spots([0, 0])
    start = torch.tensor(points[None]).float()
    fit = PointFit(model, model.to_tensor(7 * y + 3), torch.ones(1, *y.shape))
    torch.testing.assert_close(fit.refine(start, start, 60), 7 * start, atol=0.05, rtol=0)


def test_a_corrected_image_has_the_variance_of_its_photons():
    noise = ps.PoissonGaussian(2, 3, 100)
    camera = Camera(noise=noise, offset=100, correlation=NoiseCorrelation((), 0.5, channels=3))
    corrected = correct_image(unscreened(np.full((32, 32), 150.0)), camera)
    np.testing.assert_allclose(corrected.flat_fielded, 50, rtol=1e-5)
    np.testing.assert_allclose(corrected.noise_variance, 2 * 50 + 3**2)
    np.testing.assert_allclose(corrected.variance, 2 * corrected.noise_variance)


def scale_for(y, psf, sigma):
    sample, camera = unscreened(y, psf), white_camera(sigma)
    corrected = correct_image(sample, camera)
    view = sample, corrected, sample.model, torch.from_numpy(corrected.flat_fielded)
    return estimate_scale([view], camera, None)


def test_the_range_has_five_percent_of_headroom_and_a_slope_is_no_contrast():
    step = np.where(np.arange(64) % 32 < 16, 10.0, 30.0) * np.ones((64, 1))
    scale = scale_for(step, PSF, 0.1)
    assert (scale.low, scale.high, scale.floor) == pytest.approx((9, 31, 0), abs=1e-3)
    assert (scale.typical_noise, scale.contrast) == pytest.approx((0.1, 1))
    assert scale_for(np.linspace(10, 30, 64) * np.ones((64, 1)), PSF, 0.1).contrast < 0.15


def test_the_floor_of_a_volume_is_its_uniform_glow():
    psf = np.multiply.outer([0.25, 0.5, 0.25], gaussian(7, 1))
    scene = np.full((16, 32, 32), 50.0)
    scene[6:10, 4:12, 4:12] += 500
    y = ndimage.convolve(scene, psf) + normal(*scene.shape)
    assert scale_for(y, psf, 1).floor == pytest.approx(50, abs=0.5)
