"""Raw frames, restored with nothing set. Blur, mask and noise come from SciPy and NumPy."""

from dataclasses import replace

import numpy as np
import pytest
import skimage
import torch
from scipy import ndimage

import pnp_sv as ps
from pnp_sv.evaluation import psnr
from pnp_sv.registry import SOLVERS
from pnp_sv.solvers.frames import Frame
from tests.helpers import blurred, gaussian, star_field
from tests.physics.test_mosaic import X_TRANS, masks

PSF = gaussian(13, 1.1)
SCENE = skimage.data.astronaut()[40:230:2, 130:324:2].transpose(2, 0, 1) / 255
SHAPE = SCENE.shape[1:]
GRAIN = np.random.default_rng(0).standard_normal(SHAPE)
GAINS = np.array([0.5, 1, 0.65])[:, None, None]
every_pattern = pytest.mark.parametrize("pattern", ["GRBG", X_TRANS], ids=["Bayer", "X-Trans"])


def light(scene, pattern="RGGB", psf=PSF):
    return (np.stack([blurred(x, psf) for x in scene]) * masks(pattern, scene.shape[1:])).sum(0)


def counts(scene, pattern):
    return np.random.default_rng(1).poisson(light(scene, pattern)) * 1.0


def mosaic(pattern="RGGB", shape=SHAPE, psf=PSF, **settings):
    return ps.Mosaic(ps.ShiftVaryingBlur(psf, shape, **settings), pattern)


Y = light(SCENE) + 0.01 * GRAIN


def malvar(y):
    """Malvar, He and Cutler's linear demosaicing of an RGGB frame."""

    def filtered(quarter):
        return ndimage.convolve(y, np.pad(quarter, (0, 2), "reflect") / 8, mode="mirror")

    beside = np.array([[0, 0, 0.5], [0, -1, 0], [-1, 4, 5]])
    green = filtered([[0, 0, -1], [0, 0, 2], [-1, 2, 4]])
    opposite = filtered([[0, 0, -1.5], [0, 2, 0], [-1.5, 0, 6]])
    across, down = filtered(beside), filtered(beside.T)
    rows, cols = np.indices(y.shape) % 2
    planes = [y, across, down, opposite], [green, y, y, green], [opposite, down, across, y]
    return np.stack([np.choose(2 * rows + cols, plane) for plane in planes])


def test_the_reference_demosaicing_is_exact_on_colour_ramps():
    ramps = np.stack([*np.indices((12, 12)), np.ones((12, 12))])
    found = malvar((ramps * masks("RGGB", (12, 12))).sum(0))
    np.testing.assert_allclose(found[:, 2:-2, 2:-2], ramps[:, 2:-2, 2:-2])


@pytest.mark.parametrize(("width", "noise"), [(0.6, 0.01), (1.0, 0.003)])
def test_the_joint_solve_beats_demosaicing_and_then_deblurring(width, noise):
    psf, gains = gaussian(13, width), {"unet": [], "unrolled": []}
    physics = mosaic(psf=psf)
    for photo in skimage.data.astronaut(), skimage.data.chelsea(), skimage.data.coffee():
        top, left = np.subtract(photo.shape[:2], SHAPE) // 2
        scene = photo[top:, left:][: SHAPE[0], : SHAPE[1]].transpose(2, 0, 1) / 255
        y = light(scene, psf=psf) + noise * GRAIN
        joint = psnr(ps.DPIR(physics).reconstruct(y), scene)
        for prior in gains:
            strengths = 1.4 ** np.arange(-4, 8)
            solvers = (ps.DPIR(physics.blur, prior, noise=noise, strength=s) for s in strengths)
            staged = [psnr(solver.reconstruct(malvar(y)), scene) for solver in solvers]
            assert 0 < np.argmax(staged) < 11
            gains[prior].append(joint - max(staged))
    # The second has learned to undo much of a demosaicing's error.
    assert np.mean(gains["unet"]) > 1
    assert np.mean(gains["unrolled"]) > 0


@every_pattern
def test_under_a_wide_blur_the_mosaic_costs_only_the_light_that_it_stops(pattern):
    psf = gaussian(13, 1.6)
    physics, full = mosaic(pattern, psf=psf), np.stack([blurred(x, psf) for x in SCENE])
    full += np.random.default_rng(1).normal(0, 0.003 * 3**0.5, full.shape)
    x = ps.DPIR(physics).reconstruct(light(SCENE, pattern, psf) + 0.003 * GRAIN)
    assert psnr(x, SCENE) > psnr(ps.DPIR(physics.blur).reconstruct(full), SCENE) - 0.3


@pytest.mark.parametrize("solver", SOLVERS.values())
@every_pattern
def test_every_solver_beats_the_blurred_colour_image(solver, pattern):
    x = solver(mosaic(pattern)).reconstruct(light(SCENE, pattern) + 0.005 * GRAIN)
    assert psnr(x, SCENE) > psnr(np.stack([blurred(x, PSF) for x in SCENE]), SCENE) + 1


@pytest.mark.parametrize("solver", SOLVERS.values())
@pytest.mark.parametrize("shape", [(2, 3), (17, 24)])
def test_an_even_colour_stays_even_without_any_blur(solver, shape):
    scene, point = GAINS * np.ones(shape), np.ones((1, 1))
    x = solver(mosaic("RGGB", shape, point)).reconstruct(light(scene, psf=point))
    np.testing.assert_allclose(x, scene, atol=0.01)


def test_the_image_has_three_channels_and_the_maps_have_the_layout_of_y():
    y, weights = Y[:33, :41], np.ones((33, 41))
    weights[5, 6] = weights[9, 9] = 0
    solver = ps.DPIR(mosaic(shape=y.shape, boundary="reflect"), noise=0.01, resolution=0)
    result = solver.solve(y, weights=weights)
    np.testing.assert_array_equal(result.left_out, weights == 0)
    expected = np.where(weights, (y - light(result.image)) / 0.01, np.nan)
    np.testing.assert_allclose(result.residual, expected, atol=0.01)

    batch = solver.solve(torch.tensor(np.stack([y, y]))[:, None], weights=weights)
    assert (batch.image.shape, batch.residual.shape) == ((2, 3, 33, 41), (2, 1, 33, 41))
    np.testing.assert_allclose(batch.image[1], result.image, atol=1e-5)
    with pytest.raises(ValueError, match=r"give a mosaic as \(H, W\)"):
        solver.solve(result.image)


def test_a_background_and_offsets_are_taken_off_each_colour():
    glow = 0.3 * light(GAINS * np.ones(SHAPE))
    offsets = (masks("RGGB", SHAPE) * np.reshape([1, 2, 3], (3, 1, 1))).sum(0)
    physics = mosaic(psf=np.stack([PSF] * 3)[None, None], offset=[1, 2, 3])
    x = ps.DPIR(physics, background=glow, noise=0.01, screen=False).reconstruct(Y + glow + offsets)
    assert psnr(x, ps.DPIR(mosaic(), noise=0.01, screen=False).reconstruct(Y)) > 50


@every_pattern
def test_the_checkerboard_is_not_noise_stripes_or_faults(pattern):
    y = 2 * counts(1500 * GAINS * SCENE, pattern) + 5 * GRAIN + 256
    result = ps.DPIR(mosaic(pattern)).solve(y)
    levels = np.quantile(y, [0.3, 0.8])
    true = ps.PoissonGaussian(2, 5, 256).variance(levels)
    np.testing.assert_allclose(result.noise.variance(levels) ** 0.5, true**0.5, rtol=0.2)
    assert (result.settings["stripes"], result.settings["left_out"]) == ((0, 0), {})


@every_pattern
def test_hot_pixels_and_stripes_leave_little_trace(pattern):
    y, solver = counts(3000 * GAINS * SCENE, pattern), ps.DPIR(mosaic(pattern))
    hot = np.zeros(SHAPE, bool)
    hot[8::19, 7::23] = True
    flawed = solver.solve(y + 8000 * hot + 15 * GRAIN[:, :1])
    np.testing.assert_array_equal(flawed.left_out, hot)
    clean, found = (psnr(x / GAINS / 3000, SCENE) for x in (solver.reconstruct(y), flawed.image))
    assert found > clean - 0.5


@every_pattern
def test_stripes_are_measured_across_the_colours(pattern):
    y = counts(GAINS * np.full(SHAPE, 400), pattern) + 15 * GRAIN[:, :1]
    assert ps.Wiener(mosaic(pattern)).solve(y).settings["stripes"] == pytest.approx(
        (15, 0), rel=0.3
    )


def test_blank_and_clipped_regions_are_found_at_their_own_pixels():
    blank = np.tri(*SHAPE, k=-60, dtype=bool)
    y = np.where(blank, 0, (Y + 0.5).clip(max=1.3))
    result = ps.DPIR(mosaic()).solve(y)
    found = result.settings["left_out"]
    assert (found["blank"], found["saturated"]) == (blank.sum(), (y == 1.3).sum())
    assert result.left_out[blank | (y == 1.3)].all()
    assert (result.image[:, blank] == 0).all()


@every_pattern
def test_stars_keep_their_light_and_their_colour(pattern):
    rng = np.random.default_rng(0)
    stars, places = star_field(96, (2e4, 2e5), rng)
    colours = rng.uniform(0.3, 1, (3, 96, 96))
    colours[:, *places[:3].T] = np.eye(3)
    sky = 300 * GAINS
    result = ps.DPIR(mosaic(pattern, (96, 96))).solve(counts(stars * colours + sky, pattern))
    found = 81 * ndimage.uniform_filter(result.image - sky, (1, 9, 9))[:, *places.T]
    np.testing.assert_allclose(found / stars[*places.T], colours[:, *places.T], atol=0.06)
    assert not result.left_out.any()
    assert ((result.image - sky) / sky**0.5).min() > -4


@every_pattern
def test_a_block_with_shared_conditions_matches_the_whole_frame(pattern):
    y, whole = light(SCENE, pattern) + 0.01 * GRAIN, ps.DPIR(mosaic(pattern))
    found = next(whole.inputs(y[None, None]).measurements()).conditions
    given = replace(whole.frames[0].assumptions, camera=found.camera, scale=found.scale)
    part = whole.for_frames([Frame(whole.physics.cropped((15, 17), (80, 80)), given)])
    x = part.reconstruct(y[15:, 17:])
    assert psnr(x[:, 16:, 16:], whole.reconstruct(y)[:, 31:, 33:]) > 40


def test_a_network_refuses_a_mosaic():
    with pytest.raises(ValueError, match=r"(?i)mosaic"):
        ps.ShiVaNet(mosaic(), network=torch.nn.Identity())


@pytest.mark.parametrize("corner", [(20, 20), (20, 21), (21, 21)])
def test_a_small_spot_under_a_narrow_psf_gets_no_colour_far_brighter_than_itself(corner):
    psf = ndimage.gaussian_filter(np.pad([[1.0]], 4), 0.5)
    scene = np.full((3, 48, 48), 0.05)
    scene[:, *(slice(start, start + 3) for start in corner)] = 1
    y = light(scene, psf=psf) + 0.003 * np.random.default_rng(0).standard_normal((48, 48))
    assert ps.Wiener(mosaic("RGGB", y.shape, psf)).reconstruct(y).max() < 3
