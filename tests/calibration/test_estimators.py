"""Each estimator of a calibration by itself, against data that were drawn in closed form."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import fft, ndimage, optimize

import pnp_sv as ps
from pnp_sv.calibration.chart.field import ChartField, FieldTerms, PSFBasis
from pnp_sv.calibration.chart.picture import TracedChart
from pnp_sv.calibration.chart.psfs import without_negative_lobes
from pnp_sv.calibration.lens_fit import FITTED_COEFFICIENTS, fit_lens
from pnp_sv.calibration.model_error import natural_variance
from pnp_sv.calibration.pictures import repair_hot_pixels, screen
from pnp_sv.calibration.points.bead import deconvolve_bead
from pnp_sv.calibration.points.channel_shifts import ChannelShifts
from pnp_sv.calibration.points.clumps import badly_fitted, likely_clumps
from pnp_sv.calibration.points.measurements import SourceStamps
from pnp_sv.calibration.points.plane_background import fit_plane_background
from pnp_sv.calibration.points.planes import search_plane
from pnp_sv.calibration.points.source_model import PlaneModel
from pnp_sv.calibration.points.sources import Source
from pnp_sv.calibration.points.stack_background import fit_stack_background
from pnp_sv.calibration.points.volume_field import VolumeField
from pnp_sv.calibration.smooth_field import SmoothField
from tests.calibration.charts import binned, pattern
from tests.calibration.stacks import blob, centred, distance, scattered
from tests.helpers import gaussian

SHAPE = 128, 128
PLACES = scattered((1, *SHAPE), (6, 6), (0, 0))[:, 1:]


def noise(std, shape):
    return np.random.default_rng(0).normal(0, std, shape)


def spot(place, width, shape=SHAPE):
    image = blob(shape, place, (width, width))
    return image / image.sum()


def noisy_stamps(places, images, std):
    variances = np.full(len(places), std**2)
    noisy = images + noise(std, np.shape(images))
    return SourceStamps(places, noisy, variances, variances, np.zeros(len(places)))


def test_the_background_of_a_plane_has_the_cloud_and_not_the_halos():
    rows, cols = np.indices(SHAPE)
    cloud = 100 + 0.2 * cols + 60 * np.exp(-((rows - 50) ** 2 + (cols - 70) ** 2) / 2 / 25**2)
    cores = sum(2e4 * spot(place, 1.3) for place in PLACES[::2])
    halos = 0.2 * ndimage.gaussian_filter(cores, 4)
    pixels = cloud + cores + halos + noise(2, SHAPE)
    background, clutter = fit_plane_background(
        pixels, cores[None], np.ones(SHAPE, bool), np.full(SHAPE, 2.0), 2.0, psf_radius=5
    )
    at_sources = tuple(PLACES[::2].round().astype(int).T)
    assert np.median(abs(background - cloud)[at_sources]) < 0.2 * np.median(halos[at_sources])
    assert np.median(abs(background - cloud)) < 2
    assert clutter.min() >= 2


def test_the_background_of_a_stack_is_found_under_a_model_of_the_beads():
    shape = 15, 96, 96
    true = 100 + 2 * np.arange(15)[:, None, None] + np.linspace(0, 20, 96) * np.ones(shape)
    beads = sum(5e4 * blob(shape, place) for place in scattered(shape, (2, 2), (6, 8)))
    voxels = np.float32(true + beads + noise(3, shape))
    valid = np.ones(shape, bool)
    assert abs(fit_stack_background(voxels, np.float32(beads), valid, 3.0) - true).max() < 0.5
    # Without a model, it takes up some of the beads' light, but less than a mean would.
    first = fit_stack_background(voxels, np.zeros_like(voxels), valid, 3.0)
    assert abs(first - true).max() < beads.mean((1, 2)).max()


def test_overlapping_sources_get_their_own_fluxes_and_places():
    shape, places, fluxes = (48, 48), np.array([(22.3, 20.6), (24.8, 25.1)]), (4e4, 1.5e4)
    light = sum(flux * spot(place, 1.5, shape) for place, flux in zip(places, fluxes, strict=True))
    (channel,) = repair_hot_pixels(screen((100 + light + noise(2, shape))[None]))
    plane, _ = search_plane(channel, 0)
    sources = [Source(0, place + 0.5, 1e4) for place in places]
    model = PlaneModel(plane, sources, (15, 15))
    for _ in range(4):
        model.fit(np.stack([gaussian(15, 1.5)] * 2), (15, 15))
    np.testing.assert_allclose(model.places, places, atol=0.02)
    np.testing.assert_allclose([source.flux for source in sources], fluxes, rtol=0.02)
    assert max(distance(stamp, gaussian(15, 1.5)) for stamp in model.stamps()) < 0.03


def test_a_wide_bright_source_is_a_likely_clump_but_a_widening_field_is_not():
    sources = [Source(0, place, 1e4, radius=3 + place[1] / 64) for place in PLACES]
    sources[14] = Source(0, PLACES[14], 2e4, radius=5)
    sources[27].flux *= 5
    assert np.flatnonzero(likely_clumps(sources, SHAPE)).tolist() == [14]


def test_two_touching_beads_fit_badly_and_single_ones_do_not():
    expected = np.stack([gaussian(15, 1.3)] * len(PLACES))
    images, fluxes = expected.copy(), np.ones(len(PLACES))
    images[20], fluxes[20] = (spot((7, 6), 1.3, (15, 15)) + spot((7, 8), 1.3, (15, 15))) / 2, 2
    stamps = noisy_stamps(PLACES, images, 5e-4)
    rejected = badly_fitted(stamps, expected, fluxes, np.ones(len(PLACES), bool))
    assert np.flatnonzero(rejected).tolist() == [20]


def test_the_shift_between_channels_is_found_despite_strangers():
    def channel(places):
        return SimpleNamespace(
            picture=np.zeros(SHAPE),
            sources=[Source(0, place, 1.0) for place in places],
            centres=places,
            modelled=gaussian(15, 1.3)[None],
        )

    def half_shift(places):
        return 0.008 * (places - 64) + (1.5, -0.5)

    second = PLACES + half_shift(PLACES) + noise(0.03, PLACES.shape)
    second[::9] += (3, 2)
    shifts = ChannelShifts([channel(PLACES - half_shift(PLACES)), channel(second)])
    probes = np.array([(20.0, 100.0), (90.0, 40.0)])
    np.testing.assert_allclose(shifts(probes), [-half_shift(probes), half_shift(probes)], atol=0.03)
    assert shifts.measured == [True, True]


@pytest.mark.parametrize("radial", [True, False])
def test_a_smooth_field_predicts_psfs_better_than_its_noisy_stamps_show_them(radial):
    def width(place):
        return 1.2 + (np.square(place - 63.5).sum() / 12000 if radial else place[1] / 200)

    true = np.stack([gaussian(15, width(place)) for place in PLACES])
    stamps = true + noise(1e-3, true.shape)
    field = SmoothField(PLACES, stamps, np.ones(len(PLACES)), SHAPE)
    probes = np.array([(64.0, 64.0), (25.0, 100.0), (100.0, 30.0)])
    wanted = np.stack([gaussian(15, width(place)) for place in probes])
    assert distance(field(probes), wanted) < distance(stamps, true) / 2
    assert distance(field.held_out, true) < distance(stamps, true) / 2
    if radial:
        assert field.symmetric


def test_a_volume_field_follows_a_psf_that_lengthens_with_depth():
    shape, box = (40, 96, 96), (15, 9, 9)

    def psf(place):
        return centred(blob, box, widths=(1.2 + place[0] / 40, 1.2, 1.2))

    places = scattered(shape, (5, 5), (4, 36))
    stamps = noisy_stamps(places, np.stack([psf(place) for place in places]), 5e-5)
    field = VolumeField(stamps, stamps.images, shape)
    assert field.axes == [0]
    probes = np.array([(10.0, 30, 60), (30, 70, 20)])
    for place, fitted in zip(probes, field.psfs(probes, np.zeros(3)), strict=True):
        assert distance(fitted, psf(place)) < 0.03


def test_a_bead_is_deconvolved_from_its_image():
    # The projection of a ball that is 5 pixels wide is drawn on a grid five times as fine.
    squared_radius = np.square((np.indices((125, 125)) - 62) / 5).sum(0)
    ball = np.sqrt((2.5**2 - squared_radius).clip(0))
    image = ndimage.gaussian_filter(ball, 5 * 1.5, mode="constant")[2::5, 2::5]
    psf = deconvolve_bead(image[None] / image.sum(), 5, iterations=10)[0]
    assert distance(psf, gaussian(25, 1.5)) < 0.02


def test_the_lens_fit_ranks_its_minima_and_finds_the_true_aberrations():
    def psfs(waves):
        lens = ps.SeidelLens(pixel_size=2.75, **dict(zip(FITTED_COEFFICIENTS, waves, strict=True)))
        return np.stack([lens.psf(point, 13).numpy() for point in [(0, 0), (0.3, 0.5), (-0.9, 0)]])

    true = np.array([0.2, 0.3, -0.25, 0.3, -0.2])
    wanted = psfs(true)
    starts = [np.array([-1.5, 0.1, 1, -1, 1.0]), np.array([0.3, 0.2, 0, 0.2, -0.1])]
    fits = fit_lens(
        lambda waves: (psfs(waves) - wanted).ravel(), starts, max_evaluations=10, tolerance=1e-3
    )
    assert fits[0].cost <= fits[1].cost
    np.testing.assert_allclose(fits[0].parameters, true, atol=0.01)


def test_the_lens_fit_keeps_to_its_limits_and_its_most_promising_starts():
    starts = [np.array([x]) for x in (-1.5, 0.2, 1.5)]
    (fit,) = fit_lens(
        lambda x: (x - 3) * (x + 4),
        starts,
        max_evaluations=30,
        tolerance=1e-9,
        limits=2,
        best_starts=1,
    )
    assert fit.parameters == pytest.approx([2], abs=1e-4)


def test_a_volume_of_natural_statistics_has_the_stated_variance_in_an_octave():
    frequency = np.linalg.norm(np.meshgrid(*[fft.fftfreq(48)] * 3), axis=0)
    band_pass = fft.ifftn((frequency > 0.2) & (frequency <= 0.4)).real
    assert natural_variance(band_pass[None], np.ones(3)).item() == pytest.approx(0.005, rel=0.02)


def test_the_levels_and_the_noise_of_a_chart_are_found_under_the_true_psf():
    basis, shape = PSFBasis(radius=8, width=2.5), (64, 64)
    sharp = (binned(pattern((80, 80), square=20)) - 0.05) / 0.95
    blurred = ndimage.convolve(sharp, basis.base_psf)[8:-8, 8:-8]
    contrast = 1000 + 5 * np.indices(shape)[1]
    picture = screen((200 + contrast * blurred + noise(20, shape))[None])
    samples = TracedChart.of(picture, "the chart").sample(basis.radius, 1)
    terms = FieldTerms.complete(basis, shape)
    field = ChartField(terms, np.zeros(len(terms)))
    for _ in range(2):
        samples = samples.realigned([samples.compare(0, field)], [field])
    fit = samples.compare(0, field)
    # Sampling rescales the pixels to about 0 to 1, so only ratios can be compared.
    inner = np.s_[12:-12, 12:-12]
    unit = np.mean(contrast[inner] / fit.contrast[0][inner])
    np.testing.assert_allclose(unit * fit.contrast[0][inner], contrast[inner], rtol=0.04)
    assert unit * np.median(fit.weights[0][inner]) ** -0.5 == pytest.approx(20, rel=0.2)


def test_negative_lobes_are_removed_as_by_non_negative_least_squares():
    psf = 1.3 * gaussian(7, 0.8) - 0.3 * gaussian(7, 1.6)
    # The weight of each frequency is a photograph's amplitude, and the largest keeps the sum.
    frequency = np.hypot(fft.fftfreq(15)[:, None], fft.fftfreq(15)).clip(1e-4)
    spectra = (fft.fft2(np.eye(49).reshape(49, 7, 7), (15, 15)) / frequency).reshape(49, -1).T
    design = np.vstack([spectra.real, spectra.imag])
    best = optimize.nnls(design, design @ psf.ravel())[0].reshape(7, 7)
    clipped = psf.clip(0) / psf.clip(0).sum()
    assert distance(without_negative_lobes(psf[None])[0], best) < distance(clipped, best) / 3
