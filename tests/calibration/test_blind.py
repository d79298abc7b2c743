"""`estimate_blur`, on images that SciPy blurred."""

import numpy as np
import pytest
import skimage
import torch
from scipy import fft, ndimage, signal

import pnp_sv as ps
from pnp_sv.calibration.blind.crops import select_crops
from pnp_sv.calibration.blind.lens_model import PRIOR_STDS, lens_psfs
from pnp_sv.calibration.blind.periodograms import Periodograms, sine_taper
from pnp_sv.calibration.blind.transfer import BlockMTF
from pnp_sv.calibration.pictures import nan_at_bad_pixels, screen
from pnp_sv.evaluation import psnr
from pnp_sv.physics.nodes import nodes_at
from pnp_sv.reports.blind import summary
from tests.helpers import blurred, gaussian, observe, star_field

pytestmark = pytest.mark.filterwarnings("ignore::pnp_sv.optics.SamplingWarning")

SIDE = 192
SCENE = skimage.data.astronaut()[::2, ::2].mean(2) / 255
SHARP = SCENE[:SIDE, :SIDE]


def noisy(image, noise=0.004):
    return np.random.default_rng(0).normal(image, noise)


def disc(radius):
    fine = (np.arange(105) - 52) / 5
    inside = (np.hypot(fine[:, None], fine) < radius).reshape(21, 5, 21, 5).mean((1, 3))
    return inside / inside.sum()


def otf(psf, frequency):
    """The transfer function along the rows."""
    profile = np.asarray(psf).sum(0)
    return profile @ np.cos(2 * np.pi * frequency * (np.arange(len(profile)) - len(profile) // 2))


def lens_operator(lens):
    return ps.ShiftVaryingBlur.from_lens(lens, (SIDE, SIDE), grid=(3, 3), psf_size=25, centred=True)


def scene_and_image(physics):
    return observe(physics, SCENE[: physics.margin.scene[0], : physics.margin.scene[1]], 0.003)


def restored(physics, y):
    return ps.DPIR(physics).reconstruct(y)


def distance(physics, true):
    return float((physics.kernels - true.kernels).norm() / true.kernels.norm())


@pytest.mark.parametrize("binning", [1, 2])
def test_the_fast_psfs_are_those_of_the_exact_lens(binning):
    waves = {"defocus": 0.2, "spherical": 0.3, "coma": 0.5, "astigmatism": 0.4}
    resolution, size = 0.75, 32 * binning - 1
    parameters = torch.tensor(
        [waves.get(name, 0) * resolution / PRIOR_STDS[name] for name in PRIOR_STDS]
    )
    fast = lens_psfs(np.array([[20.0, 90.0]]), (101, 101), size, binning)(parameters)[0, 0]
    lens = ps.SeidelLens(**waves, wavelength=0.5, f_number=3 * binning, pixel_size=2)
    exact = lens.psf((-30 / 5000**0.5, 40 / 5000**0.5), size, centred=True)
    assert (fast - exact / exact.sum()).norm() < 0.03 * exact.norm()


def test_a_blocks_squared_mtf_is_the_mean_periodogram_of_blurred_white_noise():
    rng = np.random.default_rng(0)
    psfs = np.stack([disc(3), gaussian(21, 0.7, 2)])
    blocks = Periodograms.from_crops(select_crops(rng.random((1, 1, 33, 33)), (32, 32), 1))
    nodes = nodes_at(np.array([[0.0, 0.0], [0.0, 64.0]]))
    expected = BlockMTF.for_nodes(blocks, nodes, 1).squared(torch.tensor(psfs)[:, None])[0]

    mixed = 0.75 * psfs[0] + 0.25 * psfs[1]
    shots = signal.fftconvolve(rng.normal(size=(3000, 52, 52)), mixed[None], "valid", (1, 2))
    mean = (abs(fft.rfft2(shots * sine_taper((32, 32)).numpy())) ** 2).mean(0)
    rows, columns = (32 * blocks.frequency).round().int().T
    np.testing.assert_allclose(expected, mean[rows, columns], rtol=0.12)


def test_a_lopsided_lens_is_found_the_right_way_round():
    true = lens_operator(ps.SeidelLens(defocus=0.3, coma=-1.2, field_curvature=0.6))
    x, y = scene_and_image(true)
    estimate = ps.estimate_blur(y)
    assert (
        psnr(restored(estimate, y), x) - psnr(y, x) > (psnr(restored(true, y), x) - psnr(y, x)) / 2
    )
    assert 0 < estimate.error < 0.02
    assert "edges and texture" in summary(estimate)[0]


def test_a_subject_out_of_focus_is_not_the_lens():
    """Over half of the frame is far out of focus, and the rest is sharp."""
    y = np.where(np.arange(SIDE) < 80, SHARP, blurred(SHARP, disc(4)))
    estimate = ps.estimate_blur(noisy(y))
    assert min(otf(estimate.psf_at(96, col), 0.15) for col in (0, 96, 191)) > 0.85


def test_a_blur_of_many_pixels_is_found_on_binned_pixels_and_errs_narrow():
    y = noisy(ndimage.gaussian_filter(skimage.data.astronaut().mean(2) / 255, 4))
    estimated, true = otf(ps.estimate_blur(y).psf_at(256, 256), 0.04), otf(gaussian(41, 4), 0.04)
    assert true - 0.05 < estimated < true**0.5


def test_stars_give_the_blur():
    rng = np.random.default_rng(0)
    psf = gaussian(15, 1.1, 1.7)
    y = rng.poisson(blurred(star_field(128, (5e3, 5e4), rng)[0] + 50, psf))
    estimate = ps.estimate_blur(y)
    assert "stars or beads" in summary(estimate)[0]
    assert otf(estimate.psf_at(64, 64), 0.12) == pytest.approx(otf(psf, 0.12), abs=0.02)


@pytest.mark.parametrize("recorded", [True, False])
def test_a_lens_is_mended_whether_or_not_the_operator_records_it(recorded):
    lens = ps.SeidelLens(defocus=0.7, coma=0.6, astigmatism=0.8)
    true, wrong = lens_operator(lens), lens_operator(lens.scaled(1.2))
    estimate = ps.estimate_blur(
        scene_and_image(true)[1], wrong if recorded else wrong.changed(report={})
    )
    assert distance(estimate, true) < distance(wrong, true) / 2
    assert ("lens" in estimate.report) == recorded


def test_a_gaussian_that_is_too_wide_is_narrowed():
    true, start = (ps.ShiftVaryingBlur(gaussian(21, sigma), SHARP.shape) for sigma in (1.5, 1.9))
    estimate = ps.estimate_blur(noisy(blurred(SHARP, gaussian(21, 1.5))), start)
    assert distance(estimate, true) < 0.7 * distance(start, true)


def test_a_binned_lens_is_mended_as_bare_psfs():
    start = lens_operator(ps.SeidelLens(defocus=0.7)).binned(2)
    estimate = ps.estimate_blur(
        observe(start, SCENE[: start.margin.scene[0], : start.margin.scene[1]], 0.003)[1], start
    )
    assert distance(estimate, start) < 0.1
    assert "lens" not in estimate.report


def test_psfs_that_replaced_a_lenss_are_not_mended_as_that_lens():
    psfs = torch.tensor(np.pad(disc(3), 2)).expand(9, 1, 25, 25)
    start = lens_operator(ps.SeidelLens(coma=1)).changed(psfs=psfs)
    estimate = ps.estimate_blur(noisy(blurred(SHARP, disc(3))), start)
    assert distance(estimate, start) < 0.1
    assert "lens" not in estimate.report


def test_mending_keeps_vignetting_and_the_boundary_and_ignores_scale_and_gaps(tmp_path):
    start = ps.ShiftVaryingBlur(0.5 * disc(3.5), SHARP.shape, normalize=False, boundary="reflect")
    y = noisy(blurred(SHARP, disc(3)))
    y[20:60, 100:140], y[150, 7] = np.nan, np.inf
    given = y.copy()
    estimate, scaled = ps.estimate_blur(y, start), ps.estimate_blur([1e4 * y + 100], start)
    np.testing.assert_array_equal(y, given)
    assert distance(scaled, estimate) < 0.01
    estimate.save(tmp_path / "a.safetensors")
    psf = ps.load_physics(tmp_path / "a.safetensors").psf_at(0, 0).numpy()
    assert (estimate.boundary, psf.sum()) == ("reflect", pytest.approx(0.5, rel=1e-4))
    assert np.linalg.norm(2 * psf - disc(3)) < np.linalg.norm(disc(3.5) - disc(3)) / 2


def test_a_raw_frame_mends_the_blur_of_its_colours():
    colour = skimage.data.astronaut()[:384:2, :384:2].transpose(2, 0, 1) / 255
    light = np.stack([blurred(plane, disc(3)) for plane in colour])
    y = noisy(np.choose((np.indices(SHARP.shape) % 2).sum(0), light))
    start = ps.ShiftVaryingBlur(np.array([[[disc(3.5)] * 3]]), SHARP.shape)
    psf = ps.estimate_blur(y, ps.Mosaic(start, "RGGB")).psf_at(0, 0)[1].numpy()
    assert np.linalg.norm(psf - disc(3)) < 0.7 * np.linalg.norm(disc(3.5) - disc(3))


def test_any_operator_can_be_mended():
    true = ps.ShiftVaryingBlur(disc(3), SHARP.shape)
    start = ps.ProductConvolution.from_blur(ps.ShiftVaryingBlur(disc(3.5), SHARP.shape))
    psf = ps.estimate_blur(noisy(blurred(SHARP, disc(3))), start).psf_at(96, 96)
    assert (psf - true.psf_at(0, 0)).norm() < (start.psf_at(96, 96) - true.psf_at(0, 0)).norm() / 2


def test_a_microscopes_index_and_depth_are_mended_in_3d():
    def operator(**sample):
        scope = ps.Microscope(na=1.3, wavelength=0.52, voxel_size=(0.2, 0.08, 0.08), **sample)
        return ps.ShiftVaryingBlur.from_lens(scope, (24, 96, 96), psf_size=25, grid=(1, 1, 1))

    true, wrong = operator(sample=1.38, depth=6), operator()
    scene = ps.evaluation.phantom(true.margin.scene, (0.2, 0.08, 0.08), seed=1)
    light = signal.fftconvolve(scene, true.kernels[0, 0], "valid")
    estimate = ps.estimate_blur(np.random.default_rng(0).poisson(2000 * light / light.max()), wrong)
    assert distance(estimate, true) < 0.7 * distance(wrong, true)
    assert estimate.report["microscope"]["sample"] < 1.5


def test_clipped_and_filled_in_regions_are_no_evidence():
    y = noisy(blurred(SHARP, disc(3))).clip(0.01, 0.8)
    y[:50, :70] = 0
    unknown = np.isnan(nan_at_bad_pixels(screen(y[None].astype(np.float32)))[0])
    np.testing.assert_array_equal(unknown, (y == 0) | (y == 0.8))


@pytest.mark.parametrize("value", [0, 7, np.nan])
def test_a_blank_image_changes_nothing(value, caplog):
    y, start = np.full((64, 64), value), ps.ShiftVaryingBlur(disc(2), (64, 64))
    assert ps.estimate_blur(y).psf_at(0, 0).tolist() == [[1]]
    assert distance(ps.estimate_blur(y, start), start) == 0
    assert "no part of the image" in caplog.text


@pytest.mark.parametrize("shape", [(12, 12), (17, 60), (45, 45, 3)])
def test_a_small_image_of_noise_gives_next_to_no_blur(shape):
    estimate = ps.estimate_blur(np.random.default_rng(0).random(shape))
    assert estimate.shape == shape[:2]
    assert otf(estimate.psf_at(5, 5), 0.15) > 0.9


@pytest.mark.parametrize(
    ("y", "settings", "message"),
    [
        (np.ones((8, 64)), {}, "at least 12"),
        (np.ones(64), {}, "give \\(H, W\\)"),
        ([np.ones((64, 64)), np.ones((64, 65))], {}, "one size"),
        (np.ones((1, 1, 20, 20, 20)), {}, "give a start"),
        (np.ones((64, 64), complex), {}, "real numbers"),
        (np.ones((64, 64)), {"start": np.ones((3, 3))}, "give an operator"),
        (np.ones((64, 64)), {"start": ps.ShiftVaryingBlur(disc(2), (60, 64))}, "60×64"),
        (np.ones((3, 64, 64)), {"mosaic": "RGGB"}, "give mosaics"),
        (np.ones((64, 64)), {"mosaic": "RGB"}, "square tile"),
    ],
)
def test_bad_input_is_refused(y, settings, message):
    with pytest.raises(ValueError, match=message):
        ps.estimate_blur(y, **settings)


def test_stars_in_one_corner_alone_give_a_warning():
    rng = np.random.default_rng(0)
    stars = np.pad(star_field(128, (1e4, 1e5), rng)[0], (0, 128))
    y = rng.poisson(50 + blurred(stars, gaussian(13, 1.4)))
    with pytest.warns(ps.calibration.CoverageWarning):
        assert ps.estimate_blur(y).report["estimate"]["evidence"] == "points"
