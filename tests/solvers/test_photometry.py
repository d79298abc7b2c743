"""Stars near the noise, summed in apertures. The ratios are those of a matched filter."""

import numpy as np
import pytest
from scipy import ndimage

import pnp_sv as ps
from tests.helpers import blurred, gaussian, star_field

SKY = 150


def kept(ratios, width, kind=ps.DPIR, radius=1.5, pitch=22):
    """The mean share of its light that a star of each ratio has within so many FWHM."""
    rng, psf = np.random.default_rng(5), gaussian(17, width)
    scene, places = star_field(256, (1, 1), rng, pitch)
    snrs = np.resize(ratios, len(places))
    scene[*places.T] = snrs * np.sqrt(SKY / np.sum(psf**2))
    light = blurred(scene + SKY, psf)
    y = rng.poisson(light)
    x = kind(ps.ShiftVaryingBlur(psf, y.shape)).reconstruct(y)
    # The noise that fell in an aperture has a mean of zero, and would only scatter the shares.
    disc = 1.0 * (np.hypot(*np.indices((25, 25)) - 12) <= max(radius * 2.355 * width, 4))
    shares = ndimage.correlate(x - SKY - (y - light), disc)[*places.T] / scene[*places.T]
    return [shares[snrs == ratio].mean() for ratio in ratios]


@pytest.mark.parametrize("width", [0.9, 1.5, 2.1])
@pytest.mark.parametrize("ratios", [[3], [5], [3, 5, 12, 60], [3, 100]], ids=str)
def test_stars_keep_their_light(ratios, width):
    for ratio, share in zip(ratios, kept(ratios, width), strict=True):
        assert share == pytest.approx(1, abs=0.05 if ratio >= 5 else 0.2)


@pytest.mark.parametrize("kind", [ps.HQSplitting, ps.FISTA, ps.Wiener])
def test_they_do_with_other_solvers(kind):
    assert kept([5, 10], 1.4, kind, radius=2) == pytest.approx([1, 1], abs=0.05)


def test_a_few_stars_keep_their_light_too():
    assert kept([8], 1.4, pitch=110) == pytest.approx([1], abs=0.1)


def test_the_bright_side_of_an_edge_is_no_source():
    rows, cols = np.indices((128, 128))
    psf, across = gaussian(15, 1.4), (cols - 0.4 * rows - 40) / np.hypot(1, 0.4)
    y = np.random.default_rng(0).poisson(blurred(np.where(across > 0, 50.0, 10), psf))
    x = ps.DPIR(ps.ShiftVaryingBlur(psf, y.shape)).reconstruct(y)
    assert x[(across > 5) & (across < 12)].std() < 0.15 * 50**0.5


def test_an_empty_sky_gets_no_noise_back():
    y = np.random.default_rng(0).poisson(SKY, (128, 128))
    assert (
        ps.DPIR(ps.ShiftVaryingBlur(gaussian(15, 1.4), y.shape)).reconstruct(y).std()
        < 0.1 * SKY**0.5
    )
