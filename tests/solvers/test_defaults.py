"""Realistic measurements, restored with nothing set. Blur and noise come from SciPy and NumPy."""

import json

import numpy as np
import pytest
import skimage
from scipy import io, ndimage
from skimage.registration import phase_cross_correlation

import pnp_sv as ps
from pnp_sv.evaluation import psnr
from pnp_sv.pipeline import deblur_image
from tests.helpers import blurred, gaussian, photo, star_field

PSF, SHARP = gaussian(15, 1.4), photo(112)
GRAIN = np.random.default_rng(0).standard_normal(SHARP.shape)
Y = blurred(SHARP, PSF) + 0.005 * GRAIN
RADIUS = np.hypot(*np.indices(Y.shape) - 56)


def solve(y, psf=PSF, weights=None, kind=ps.DPIR, **settings):
    return kind(ps.ShiftVaryingBlur(psf, y.shape), **settings).solve(y, weights=weights)


def restore(*arguments, **settings):
    return solve(*arguments, **settings).image


def counted(scene, psf=PSF):
    return np.random.default_rng(1).poisson(blurred(scene, psf)) * 1.0


@pytest.fixture(scope="module")
def clean():
    return restore(Y)


@pytest.mark.parametrize(
    ("scene", "width", "sigma"),
    [
        (skimage.data.grass()[:112, :112] / 255, 0.7, 0.002),
        (skimage.data.cell()[280:504:2, 300:524:2] / 255, 0.6, 0.01),
        (
            ndimage.grey_dilation(1.0 * (GRAIN > 2.7), footprint=skimage.morphology.disk(3)),
            1.4,
            0.003,
        ),
    ],
    ids=["texture", "cell", "nuclei"],
)
def test_nothing_set_is_as_good_as_the_bare_algorithm_told_the_noise(scene, width, sigma):
    psf = gaussian(15, width)
    y = blurred(scene, psf) + sigma * GRAIN
    told = restore(y, psf, noise=sigma, screen=False)
    assert psnr(restore(y, psf), scene) > max(psnr(told, scene) - 0.7, psnr(y, scene))


def test_vignetting_is_as_good_as_a_flat_fielded_image():
    falloff = 1 - 0.2 * np.add.outer(*[np.linspace(-1, 1, 5) ** 2] * 2)
    flat = ndimage.zoom(falloff, 112 / 5, order=1)
    y = blurred((3 + SHARP) * flat, PSF) + 0.005 * GRAIN
    physics = ps.ShiftVaryingBlur(falloff[..., None, None] * PSF, y.shape, normalize=False)
    assert (
        psnr(ps.DPIR(physics).reconstruct(y) - 3, SHARP) > psnr(restore(y / flat) - 3, SHARP) - 0.7
    )


def test_the_scale_of_a_mask_means_nothing():
    mask = RADIUS > 5
    np.testing.assert_allclose(
        restore(Y, PSF, np.uint8(255 * mask)), restore(Y, PSF, mask), atol=1e-6
    )


@pytest.mark.parametrize("where", [np.tri(112, k=-60, dtype=bool), np.indices(Y.shape)[1] == 45])
def test_pixels_that_read_zero_are_as_good_as_missing(where):
    zero, missing = (solve(np.where(where, value, Y + 0.5)) for value in (0, np.nan))
    np.testing.assert_array_equal(zero.left_out, where)
    np.testing.assert_allclose(zero.image[~where], missing.image[~where], atol=1e-3)
    # A wedge stays empty, and a column is bridged.
    assert (zero.image[where] == 0).all() == (where.sum() > 112)


@pytest.mark.parametrize("height", [0.1, 1])
def test_a_cosmic_ray_and_a_warm_column_leave_little_trace(clean, height):
    y = Y.copy()
    y[np.arange(20, 32), np.arange(60, 72)] += height
    y[:, 90] += height
    assert psnr(restore(y), SHARP) > psnr(clean, SHARP) - 1


@pytest.mark.parametrize("height", [0.1, -0.1])
@pytest.mark.parametrize("corner", [(12, 30), (47, 52), (80, 21)])
def test_a_weak_streak_across_the_scenes_detail_is_not_sharpened(clean, height, corner):
    y = Y.copy()
    y[corner[0] + np.arange(12), corner[1] + np.arange(12)] += height
    assert psnr(restore(y), SHARP) > psnr(clean, SHARP) - 0.3


def test_in_a_field_of_stars_those_at_the_rim_are_points_too():
    scene = np.full((112, 112), 20.0)
    scene[20:100:24, 14:100:20] = scene[7, 50] = scene[60, 104] = 20_000
    y = counted(scene)[7:-7, 7:-7]
    x = restore(y, resolution=0)
    assert min(x[0, 43], x[53, 97]) > 0.6 * 20_000


def test_stripes_cost_no_more_than_white_noise_of_their_size():
    other = np.random.default_rng(2).normal(0, 0.01, Y.shape)
    assert psnr(restore(Y + other[0]), SHARP) > psnr(restore(Y + other), SHARP) - 0.5


def test_a_flash_between_the_surveyed_frames_of_a_series_is_restored_as_if_alone():
    scenes = np.stack(
        [5 + height * (RADIUS[24:88, 24:88] < 15) for height in (20, 20, 3000, 20, 20, 20, 20)]
    )
    frames = np.random.default_rng(0).poisson([blurred(scene, PSF) for scene in scenes]) * 1.0
    series = deblur_image(ps.Image(frames, "TYX"), ps.DPIR(ps.ShiftVaryingBlur(PSF, (64, 64))))
    assert psnr(series.data[2], scenes[2]) > psnr(restore(frames[2]), scenes[2]) - 1
    record = json.loads(series.metadata.history[-1].split(" ", 3)[3])["channels"][0]
    assert (record["denoiser"], record["noise"]["gain"]) == ("unrolled", pytest.approx(1, rel=0.2))


@pytest.mark.parametrize("kind", [ps.DPIR, ps.FISTA, ps.RED])
def test_stars_on_a_nebula_have_no_rings_and_keep_their_light(kind):
    stars, _ = star_field(112, (1e4, 2e5), np.random.default_rng(0))
    nebula = 150 + 2500 * np.exp(-((RADIUS / 30) ** 2))
    x = restore(counted(stars + nebula), kind=kind)
    # Each solver leaves some noise, with or without stars.
    alone = restore(counted(nebula), kind=kind)
    dip, usual = (((image - nebula) / nebula**0.5).min() for image in (x, alone))
    assert dip > min(usual - 1, -4)
    assert (x - nebula).sum() == pytest.approx(stars.sum(), rel=0.01)


def test_a_faint_cloud_survives_among_bright_stars_and_the_sky_stays_empty():
    stars, _ = star_field(112, (1e4, 1e5), np.random.default_rng(0), pitch=29)
    sky = 400 - 80 * np.exp(-((RADIUS / 9) ** 2))
    x, away = restore(counted(stars + sky)), ndimage.distance_transform_edt(stars == 0) > 4
    assert 400 - x[RADIUS < 4].mean() == pytest.approx(400 - sky[RADIUS < 4].mean(), rel=0.25)
    assert abs(x - sky)[away].max() < 400**0.5


def test_a_clipped_star_gets_its_light_from_its_wings():
    scene = np.full(Y.shape, 100.0)
    scene[50, 60] += 2e5
    result = solve(counted(scene).clip(0, 4095).astype(np.uint16))
    assert result.settings["saturation"] == 4095
    assert (result.image - 100)[43:58, 53:68].sum() == pytest.approx(2e5, rel=0.1)


def test_a_clipped_pixel_is_a_lower_bound():
    # With no blur, a data step raises a darker guess to the bound and leaves a brighter one alone.
    settings = {"denoiser": lambda x, sigma: x, "noise": 0.01, "saturation": 0.6, "screen": False}

    class Dimmed(ps.HQSplitting):
        def iterate(self, problem):
            yield ps.solvers.Step(
                problem.data_step(self.level + 0 * problem.start, 1e-4, accuracy=1e-6).x, True
            )

    y = SHARP.clip(max=0.6)
    for Dimmed.level, expected in (0.1, 0.6), (0.9, 0.9):
        x = restore(y, np.ones((1, 1)), kind=Dimmed, data_range=(0, 1), **settings)
        np.testing.assert_allclose(x[y == 0.6], expected, atol=1e-3)


@pytest.mark.parametrize(("true", "assumed"), [(0.5, 0.6), (1.4, 1.6), (1.5, 1.4)])
def test_stars_keep_their_light_under_a_wrong_psf(true, assumed):
    stars, places = star_field(112, (1e4, 1e5), np.random.default_rng(0))
    x = restore(counted(stars + 80, gaussian(15, true)), gaussian(15, assumed))
    found = 81 * ndimage.uniform_filter(x - 80, 9)[*places.T]
    np.testing.assert_allclose(found, stars[*places.T], rtol=0.1)
    assert x.min() > 80 - 3 * 80**0.5


def test_a_point_fades_in_smoothly():
    point = np.zeros(Y.shape)
    point[85, 90] = 1
    step, physics = 0.1, ps.ShiftVaryingBlur(PSF, (48, 48))
    results = [
        ps.DPIR(physics).solve((Y + flux * blurred(point, PSF))[64:, 64:])
        for flux in np.arange(0, 2.5, step)
    ]
    shares = [result.settings["light_in_points"] for result in results]
    assert shares[0] == 0
    assert shares[-1] == pytest.approx(2.4, rel=0.1)
    changes = np.linalg.norm(np.diff([result.image for result in results], axis=0), axis=(1, 2))
    assert changes.max() < 4 * step


def test_dark_and_bright_parts_are_each_denoised_at_their_own_level():
    scene = np.where(np.indices(Y.shape)[1] < 56, 40, 4000) * (0.2 + SHARP)
    together = restore(counted(scene))
    for half in np.s_[:, :44], np.s_[:, 68:]:
        alone = restore(counted(scene)[half])
        assert psnr(together[half], scene[half]) > psnr(alone, scene[half]) - 1


@pytest.mark.parametrize("stated", [{"rho": 0.1}, {"data_range": (0, 1)}])
def test_wiener_with_a_given_noise_is_linear(stated):
    other = blurred(star_field(112, (1, 50), np.random.default_rng(0))[0], PSF) - 0.3
    other[40, 40] = 9
    a, b, both = (
        restore(y, kind=ps.Wiener, noise=0.01, **stated) for y in (Y, other, 2 * Y - other)
    )
    np.testing.assert_allclose(both, 2 * a - b, atol=2e-3)


def test_a_psf_with_its_peak_in_the_corner_is_refused():
    with pytest.raises(ValueError, match="fftshift"):
        ps.ShiftVaryingBlur(np.fft.ifftshift(gaussian(32, 2)), Y.shape)


def test_the_residual_is_in_units_of_the_noise_and_marks_what_was_left_out():
    physics, y = ps.ShiftVaryingBlur(PSF, Y.shape, boundary="reflect"), np.dstack([Y, Y.T])
    y[5, 6, 0], y[50, 60, 1] = np.nan, 5
    result = ps.DPIR(physics, noise=0.005, resolution=0).solve(y)
    assert np.argwhere(result.left_out).tolist() == [[5, 6, 0], [50, 60, 1]]
    expected = (y - np.dstack([blurred(x, PSF) for x in np.moveaxis(result.image, 2, 0)])) / 0.005
    np.testing.assert_allclose(
        result.residual, np.where(result.left_out, np.nan, expected), atol=0.01
    )
    assert np.nanstd(result.residual) == pytest.approx(1, abs=0.15)


def test_the_number_of_iterations_does_not_change_the_prior():
    assert {solve(Y[:32, :32], iterations=n).settings["denoiser"] for n in (4, 13)} == {"unrolled"}


@pytest.mark.filterwarnings("ignore::pnp_sv.physics.PSFWarning")
def test_real_camera_shake_needs_no_chosen_noise(shared):
    scores = []
    for path in sorted((shared / "real/shake").glob("*.mat"))[::5]:
        file, inner = io.loadmat(path), np.s_[20:-20, 20:-20]
        for settings in {}, {"noise": 0.005}:
            x = restore(file["y"], file["f"][::-1, ::-1], **settings)
            shift, *_ = phase_cross_correlation(
                file["x"][inner], x[inner], upsample_factor=8, normalization=None
            )
            scores.append(psnr(ndimage.shift(x, shift)[inner], file["x"][inner]))
    assert np.mean(scores[::2]) > np.mean(scores[1::2]) - 0.5


@pytest.mark.parametrize("name", ["noise", "strength", "resolution"])
def test_a_setting_too_large_to_compute_with_is_refused(name):
    with pytest.raises(ValueError, match=f"got {name}=1e.300; give a number of at most"):
        solve(Y, **{name: 1e300})


@pytest.mark.parametrize("terms", [(0, 1e300), (1e300, 0), (1, 1, -1e300), (1e60, 0)])
def test_a_sensor_too_noisy_to_compute_with_is_refused(terms):
    with pytest.raises(ValueError, match=r"got .*PoissonGaussian"):
        solve(Y, noise=ps.PoissonGaussian(*terms))
