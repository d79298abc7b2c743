from pathlib import Path

import numpy as np
import pytest
import tifffile
from scipy import ndimage
from scipy.spatial import KDTree

import pnp_sv as ps
from pnp_sv.calibration import CoverageWarning, fit_beads, simulate_beads
from pnp_sv.calibration.lens_fit import FITTED_COEFFICIENTS
from pnp_sv.evaluation import psnr
from pnp_sv.evaluation.metrics import spot_shapes
from pnp_sv.physics.nodes import grid_positions
from tests.helpers import gaussian, observe, photo

SHAPE = 256, 256
LENS = ps.SeidelLens.zemax_f5(pixel_size=2.75).scaled(0.1)
TRUE = ps.ShiftVaryingBlur.from_lens(LENS, SHAPE, psf_size=25, centred=True)
PLACES = grid_positions(*[np.linspace(18, 238, 8)] * 2) + np.random.default_rng(0).uniform(
    -6, 6, (64, 2)
)
SHARP, Y = observe(TRUE, photo(280), noise=0.01)


def slide(places=PLACES, lens=LENS, **settings):
    return simulate_beads(lens, SHAPE, places=places, psf_size=25, **settings)


def loss(physics):
    return psnr(ps.DPIR(TRUE).reconstruct(Y), SHARP) - psnr(ps.DPIR(physics).reconstruct(Y), SHARP)


def spots(psf, step=32):
    comb = np.zeros((160, 160))
    comb[step // 2 :: step, step // 2 :: step] = 1e5
    return np.random.default_rng(0).poisson(ndimage.convolve(comb, psf) + 50)


def test_flawed_beads_restore_almost_as_well_as_the_truth():
    clump, neighbour, cut = PLACES[10] + (1, 2), PLACES[45] + (7, -6), (0.5, 100)
    places = np.vstack([PLACES, clump, neighbour, cut])
    calibration = fit_beads(slide(places))
    sources = [s for s in calibration.channels[0].sources if s.verdict != "hot pixel"]
    distance, nearest = KDTree([s.place for s in sources]).query(places)
    verdicts = [sources[i].verdict for i in nearest]
    assert verdicts[33:36] == ["saturated"] * 3
    assert (verdicts[10], verdicts[45], verdicts[66]) == ("clump", "used", "cut by the edge")
    assert np.median(distance) < 0.1
    assert calibration.channels[0].summary["sources"]["hot pixel"] >= 5
    assert 0 < calibration.physics.error < 0.01
    assert loss(calibration.physics) < 0.5


def test_an_empty_quadrant_is_reported_and_bridged():
    with pytest.warns(CoverageWarning, match="extrapolated"):
        physics = ps.calibrate(slide(PLACES[(PLACES > 128).sum(1) < 2]))
    assert loss(physics) < 1


def test_a_field_without_symmetry_from_two_images_of_two_channels():
    lenses = [
        ps.ZernikeLens.irregular(0.15, degree=1, seed=seed, pixel_size=1.8) for seed in (0, 1)
    ]
    images = [np.stack([slide(PLACES[i::2], lens, seed=i) for lens in lenses]) for i in range(2)]
    physics = ps.calibrate(images, psf_size=21)
    for channel, lens in enumerate(lenses):
        true = ps.ShiftVaryingBlur.from_lens(lens, SHAPE, psf_size=21, centred=True)
        for place in [(50, 200), (190, 70)]:
            assert (
                physics.psf_at(*place)[channel] - true.psf_at(*place)
            ).norm() < 0.12 * true.psf_at(*place).norm()


def test_seidel_coefficients_and_centre_are_recovered_from_a_few_beads():
    lens = ps.SeidelLens(
        defocus=-0.3,
        spherical=0.7,
        coma=0.4,
        astigmatism=-0.6,
        field_curvature=0.8,
        pixel_size=2.75,
    )
    found = ps.calibrate(
        slide(PLACES[::5], lens), lens=ps.SeidelLens(pixel_size=2.75), psf_size=21
    ).report["channels"][0]
    np.testing.assert_allclose(
        [found[name] for name in FITTED_COEFFICIENTS],
        [getattr(lens, name) for name in FITTED_COEFFICIENTS],
        atol=0.1,
    )
    np.testing.assert_allclose(found["centre"], 127.5, atol=5)


def test_the_beads_own_size_is_allowed_for():
    radius2 = np.square((np.indices((45, 45)) - 22) / 5).sum(0)
    ball = np.sqrt((9 - radius2).clip(0)).reshape(9, 5, 9, 5).sum((1, 3))
    image = spots(ndimage.convolve(gaussian(21, 1.5), ball / ball.sum()))
    plain, allowed = (
        spot_shapes(ps.calibrate(image, bead_diameter=d).psf_at(80, 80).numpy()[None])[0]
        for d in (0, 6)
    )
    assert plain > 4.5
    assert allowed == pytest.approx(2.355 * 1.5, rel=0.1)


def test_the_warning_of_extrapolation_points_at_the_caller():
    with pytest.warns(CoverageWarning) as caught:
        fit_beads(spots(gaussian(21, 1.5), step=160))
    assert caught[0].filename == __file__


def test_one_source_gives_one_psf():
    with pytest.warns(CoverageWarning):
        psf = ps.calibrate(spots(gaussian(21, 1.5, 2), step=160), psf_size=21).psf_at(3, 3)
    np.testing.assert_allclose(psf, gaussian(21, 1.5, 2), atol=0.002)


@pytest.mark.parametrize(
    ("image", "found"),
    [
        (np.zeros((64, 64)), "blank"),
        (np.random.default_rng(0).normal(size=(64, 64)), "only noise"),
        (np.minimum(spots(gaussian(21, 1.5)), 2000), "25 saturated"),
    ],
)
def test_an_image_without_usable_sources_says_what_it_has(image, found):
    with pytest.raises(ValueError, match=found):
        ps.calibrate(image)


def test_the_two_commands(run):
    tifffile.imwrite("beads.tif", slide())
    tifffile.imwrite("cells.tif", Y[100:164, 20:120])
    assert "held-out residual" in run("calibrate", "beads.tif", "-o", "scope.safetensors").output
    assert Path("scope.report.png").exists()
    deblur = "deblur", "cells.tif", "--psf", "scope.safetensors", "-o", "sharp.tif"
    run(*deblur, refused="64×100, but scope.safetensors is for 256×256")
    run(*deblur, "--offset", "100,20")
    part = np.s_[100:164, 20:120]
    assert psnr(tifffile.imread("sharp.tif"), SHARP[part]) > psnr(Y[part], SHARP[part]) + 3
