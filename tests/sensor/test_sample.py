"""Which pixels count and which light is points, against data whose answer is known."""

import numpy as np
import pytest
import skimage
from scipy import ndimage

from pnp_sv.sensor.clipping import clipping_level
from pnp_sv.sensor.defects import blank_pixels, fault_scores
from tests.helpers import blurred, gaussian, photo, sampled, star_field

PSF = gaussian(15, 1.4)
DISC = np.pad(skimage.morphology.disk(2), 3) / 13
NOISE = np.random.default_rng(0).standard_normal((96, 96))
Y = blurred(photo(96), PSF) + 0.005 * NOISE
RADIUS = np.hypot(*np.indices(Y.shape) - 48)


@pytest.mark.parametrize(
    "where",
    [
        np.s_[40, 17],
        np.s_[0, 50],
        np.s_[20:22, 70:72],
        np.s_[:, 33],
        (range(60, 70), range(10, 20)),
    ],
    ids=["pixel", "border", "clump", "column", "ray"],
)
@pytest.mark.parametrize("height", [2, -2])
def test_faults_of_each_shape_are_found_exactly(where, height):
    wrong = np.zeros(Y.shape, bool)
    wrong[where] = True
    sample, _ = sampled(Y + height * wrong, PSF)
    np.testing.assert_array_equal(sample.left_out["hot"][0], wrong)
    assert abs(sample.y[0] - Y).max() < 0.05


def test_a_hot_pixel_is_found_under_a_psf_with_a_flat_top():
    y = blurred(photo(96), DISC) + 0.005 * NOISE
    y[30, 40] = 3
    assert np.argwhere(sampled(y, DISC)[0].left_out["hot"][0]).tolist() == [[30, 40]]


@pytest.mark.parametrize("psf", [gaussian(9, 0.4), gaussian(9, 0.6), PSF, DISC])
def test_real_detail_is_never_a_fault(psf):
    rng = np.random.default_rng(0)
    scene = star_field(96, (1e2, 1e6), rng)[0] + 50
    scene[:, 30] += 2000
    scene[60:, 70:] += 5000
    scene[:40, 50:] += 3000 * rng.random((40, 46))
    assert not sampled(rng.poisson(blurred(scene, psf)) * 1.0, psf)[0].left_out


def test_single_photons_are_not_faults_and_darkness_is_not_blank():
    y = np.random.default_rng(0).poisson(blurred(30 * (RADIUS < 15) + 0.01, PSF)) * 1.0
    assert not sampled(y, PSF)[0].left_out.keys() & {"hot", "blank"}


def test_a_filled_region_is_blank_up_to_its_outline():
    wedge = np.tri(96, k=-30, dtype=bool)
    found = blank_pixels(np.where(wedge, 0, Y + 1)[None], np.ones((1, 96, 96), bool))[0]
    np.testing.assert_array_equal(found, wedge)


def test_a_hot_voxel_is_found_in_a_volume():
    psf = ndimage.gaussian_filter(np.pad(np.ones((1, 1, 1)), 5), 1.3)
    y = ndimage.gaussian_filter(np.random.default_rng(0).random((20, 24, 24)), 1.3)
    y[7, 8, 9] += 1
    assert np.argwhere(fault_scores(y[None], psf[None])[0]).tolist() == [[7, 8, 9]]


def test_a_pile_at_the_top_is_the_clipping_level():
    counts = np.round(1000 * Y).ravel()
    assert clipping_level(counts) == np.inf
    assert clipping_level(counts.clip(max=700)) == 700
    assert clipping_level(counts, suspected=counts.max()) == counts.max()
    assert clipping_level(counts, suspected=700) == np.inf


def points_of(y, psf):
    sample, _ = sampled(y, psf)
    return 0 * y if sample.points is None else sample.model.crop(sample.points)[0, 0].numpy()


def test_points_on_a_nebula_get_their_places_and_their_light():
    rng = np.random.default_rng(0)
    scene, places = star_field(96, (2e4, 2e5), rng)
    found = points_of(
        rng.poisson(blurred(scene + 2000 * np.exp(-((RADIUS / 30) ** 2)), PSF)) * 1.0, PSF
    )
    near = 9 * ndimage.uniform_filter(found, 3)
    np.testing.assert_allclose(near[*places.T], scene[*places.T], rtol=0.1)
    assert found.sum() == pytest.approx(near[*places.T].sum(), rel=1e-3)


def test_a_point_between_pixels_keeps_its_centroid():
    rows, cols = np.indices(Y.shape)
    star = (
        1e5 * np.exp(-((rows - 40.3) ** 2 + (cols - 50.5) ** 2) / 2 / 1.4**2) / 2 / np.pi / 1.4**2
    )
    found = points_of(np.random.default_rng(0).poisson(star + 100) * 1.0, PSF)
    assert ndimage.center_of_mass(found) == pytest.approx((40.3, 50.5), abs=0.05)


@pytest.mark.parametrize(
    "scene",
    [
        skimage.data.brick()[:96, :96] / 255,
        1.0 * (RADIUS < 3.5),
        np.eye(96),
        1.0 * (abs(RADIUS - 30) < 1),
        np.zeros((96, 96)),
    ],
    ids=["photograph", "nucleus", "line", "membrane", "noise"],
)
def test_extended_things_have_no_points(scene):
    assert not points_of(blurred(scene, PSF) + 0.1 + 0.003 * NOISE, PSF).any()


def test_a_lone_recorded_plane_is_neither_blank_nor_faulty():
    y = np.zeros((1, 9, 24, 24))
    y[:, 4] = np.random.default_rng(0).poisson(200, (24, 24))
    sample, _ = sampled(y[0], np.multiply.outer([0.25, 0.5, 0.25], gaussian(7, 1)))
    np.testing.assert_array_equal(sample.measured, y > 0)
