"""Each estimator behind `estimate_blur`, alone, on data with a known answer."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import skimage
import torch
from scipy import fft, integrate, ndimage

import pnp_sv as ps
from pnp_sv.calibration.blind.coma_sign import orientation_probability
from pnp_sv.calibration.blind.crops import select_crops
from pnp_sv.calibration.blind.from_points import blob_score
from pnp_sv.calibration.blind.map_fit import MAPFit
from pnp_sv.calibration.blind.nearest_lens import fit_nearest_lens
from pnp_sv.calibration.blind.patch_likelihood import PatchLikelihood, _mixture_proportions
from pnp_sv.calibration.blind.periodograms import Periodograms
from pnp_sv.calibration.blind.psf_model import PSFModel
from pnp_sv.calibration.blind.raw_frames import chroma_carriers, mosaic_to_gray
from pnp_sv.calibration.blind.refinement import james_stein
from pnp_sv.calibration.blind.samples import ImageSamples
from pnp_sv.calibration.blind.uncertainty import psf_uncertainty
from pnp_sv.physics.nodes import nodes_at
from tests.helpers import blurred, gaussian

PHOTO = skimage.data.astronaut()[:384:2, :384:2].mean(2) / 255
ONE_NODE = nodes_at(np.zeros((1, 2)))


def noisy(image, sigma=0.004):
    return np.random.default_rng(0).normal(image, sigma)


def as_psfs(psf):
    return torch.tensor(np.array(psf), dtype=torch.float32)[None, None]


def disc(radius):
    distance = np.hypot(*np.indices((15, 15)) - 7)
    inside = (radius + 0.5 - distance).clip(0, 1)
    return inside / inside.sum()


def gaussian_scene(side):
    """A stationary Gaussian field whose power falls as 1/f³."""
    frequency = np.hypot.outer(fft.fftfreq(side), fft.fftfreq(side)).clip(0.01)
    white = np.random.default_rng(1).normal(size=(side, side))
    scene = fft.ifft2(fft.fft2(white) / frequency**1.5).real
    return 0.5 + 0.2 * scene / scene.std()


def test_spectra_alone_give_a_discs_radius_and_the_noise():
    y = noisy(blurred(gaussian_scene(192), disc(3.3)), 0.002)
    samples = replace(ImageSamples.from_images(y[None, None]), patches=None)
    model = PSFModel(ONE_NODE, 1, lambda z: as_psfs(disc(3 + 0.5 * float(z))))
    fit = MAPFit.start(samples, model, torch.zeros(1)).optimise(10)
    assert 3 + 0.5 * float(fit.parameters) == pytest.approx(3.3, abs=0.05)
    assert float(fit.covariance) < 0.1**2
    # Crops are scaled to an rms gradient of 1.
    unit = np.sqrt((np.mean(np.diff(y, axis=0) ** 2) + np.mean(np.diff(y, axis=1) ** 2)) / 2)
    assert unit * fit.spectra.noise_variance**0.5 == pytest.approx(0.002, rel=0.1)


@pytest.mark.parametrize("true", [0, 1, 2])
def test_the_patch_likelihood_prefers_the_true_psf(true):
    psfs = disc(2.5), gaussian(15, 0.6, 2), gaussian(15, 2, 0.6)
    samples = ImageSamples.from_images(noisy(blurred(PHOTO, psfs[true]))[None, None])
    likelihood = PatchLikelihood.for_nodes(samples, ONE_NODE, 1)
    softness = torch.zeros(len(likelihood.design))
    assert np.argmin([likelihood.cost(likelihood.otfs(as_psfs(p)), softness) for p in psfs]) == true


def test_expectation_maximisation_finds_the_proportions_of_a_mixture():
    rng, means = np.random.default_rng(0), np.array([0, 2, 4])
    draws = rng.normal(rng.choice(means, 20_000, p=[0.6, 0.1, 0.3]))
    log_likelihoods = torch.tensor(-((draws[:, None] - means) ** 2) / 2).float()
    proportions = _mixture_proportions(log_likelihoods, torch.zeros(3))
    np.testing.assert_allclose(proportions, [0.6, 0.1, 0.3], atol=0.02)


def test_sparsity_tells_coma_from_its_rotation():
    psf = ps.SeidelLens(coma=2, defocus=0.2).psf((0.6, 0.8), 21, centred=True).numpy()
    crops = select_crops(noisy(blurred(PHOTO, psf / psf.sum()))[None, None], (48, 48), 100)
    assert orientation_probability(as_psfs(psf), ONE_NODE, [crops], 0.02) > 0.99
    assert orientation_probability(as_psfs(psf[::-1, ::-1]), ONE_NODE, [crops], 0.02) < 0.01


def test_only_bright_spots_score_as_blobs():
    def score(scene):
        y = noisy(ndimage.gaussian_filter(scene.astype(float), 1.2), 1e-4)
        return blob_score(select_crops(y[None, None], (32, 32), 100))

    rows, cols = np.indices((128, 128))
    points = (rows % 19 == 5) & (cols % 17 == 5)
    # At t = r², the Hessian of a Gaussian spot has the eigenvalues (t − 1, −1) · exp(−t / 2).
    moment = integrate.quad(lambda t: (2 - t) * (1 - t) * np.exp(-1.5 * t), 0, 30)[0]
    cube = integrate.quad(lambda t: ((t - 1) ** 2 + 1) ** 1.5 * np.exp(-1.5 * t), 0, 30)[0]
    assert score(points) == pytest.approx(moment / cube, abs=0.02)
    assert score(~points) == pytest.approx(-moment / cube, abs=0.02)
    for scene in (rows + 2 * cols) % 40 < 20, rows % 19 == 5, 0 * rows:
        assert abs(score(scene)) < 0.05


def test_the_nearest_lens_predicts_the_change_that_an_error_in_coma_makes():
    def operator(coma):
        lens = ps.SeidelLens(defocus=0.7, coma=coma, astigmatism=0.6)
        return ps.ShiftVaryingBlur.from_lens(lens, (64, 64), grid=(3, 3), psf_size=21, centred=True)

    start = operator(1.0)
    lens = fit_nearest_lens(start)
    assert lens.residual < 0.05
    # One standard deviation is a little over a fifth of the aberration.
    predicted = lens.changes.psfs(torch.tensor([0.0, 0, 1, 0, 0]))
    true = operator(1.2).kernels - start.kernels
    assert (predicted - true).norm() < 0.2 * true.norm()


def test_no_lens_is_near_a_streak():
    streaks = np.broadcast_to(np.pad(np.eye(9), 3), (2, 2, 15, 15))
    assert fit_nearest_lens(ps.ShiftVaryingBlur(streaks, (64, 64))).changes is None


def test_the_uncertainty_of_a_blurs_strength_is_its_standard_error():
    """The PSF is δ + (0.5 + a + b)(disc − δ), so all its errors are multiples of its effect."""
    impulse = as_psfs(np.pad([[1]], 7))
    model = PSFModel(ONE_NODE, 2, lambda z: impulse.lerp(as_psfs(disc(3)), 0.5 + z.sum()))
    covariance = torch.tensor([[0.01, -0.004], [-0.004, 0.02]])
    zero = torch.zeros(2)
    fit = SimpleNamespace(
        model=model, parameters=zero, psfs=model.psfs(zero), covariance=covariance
    )
    relative_error = psf_uncertainty(fit, np.ones(2)).relative_error
    assert relative_error == pytest.approx(float(covariance.sum().sqrt()) / 0.5, rel=1e-3)


def test_james_stein_shrinkage_drops_a_correction_within_one_standard_error():
    covariance = torch.eye(2) / 101  # The data alone have a standard error of 0.1.
    assert james_stein(torch.tensor([0.06, 0.06]), covariance).tolist() == [0, 0]
    np.testing.assert_allclose(james_stein(torch.tensor([0.3, 0.4]), covariance), [0.288, 0.384])


def test_a_raw_frame_of_one_hue_becomes_its_gray_image():
    light = blurred(PHOTO, disc(2))[:96, :96] + 0.1
    raw = light * np.tile([[0.5, 1.0], [1.0, 0.3]], (48, 48))
    raw[0, 0] = 0  # The darkest pixel is taken for the black level.
    gray = mosaic_to_gray(raw[None, None], "RGGB")[0, 0]
    expected = 0.6 * light + 0.02 * raw.std()  # The mean of the three gains, and the pedestal.
    np.testing.assert_allclose(gray[8:-8, 8:-8], expected[8:-8, 8:-8], rtol=0.05)
    assert chroma_carriers("RGGB").tolist() == [[0, 0.5], [0.5, 0], [0.5, 0.5]]


def test_crops_come_from_the_textured_channel_and_avoid_bad_pixels():
    image = np.random.default_rng(0).normal(size=(3, 129, 129)) * [[[1]], [[1]], [[5]]]
    image[:, :, :60] = np.nan
    crops = select_crops(image[None], (32, 32), 16)
    assert set(crops.channels.tolist()) == {2}
    assert crops.centres[:, 1].min() >= 60 + 16
    assert np.ptp(crops.centres[:, 0].numpy()) >= 64


def test_white_noise_has_its_known_periodogram_and_outweighs_an_edge():
    noise = np.random.default_rng(0).normal(size=(1, 1, 513, 513))
    periodograms = Periodograms.from_crops(select_crops(noise, (32, 32), 1000))
    # An rms gradient of 1 means a variance of a half.
    expected = periodograms.white_noise_power / 2
    np.testing.assert_allclose(periodograms.power.mean(0), expected, rtol=0.15)
    # The two differences at a pixel have a correlation of a half, which leaves a weight of 8/9.
    assert periodograms.weights.mean() == pytest.approx(8 / 9, abs=0.02)
    edge = (np.indices((1, 1, 33, 33))[3] > 16).astype(float)
    assert Periodograms.from_crops(select_crops(edge, (32, 32), 1)).weights < 0.2
