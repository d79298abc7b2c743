"""What users bring, for every solver. A new solver joins SOLVERS and inherits all of this."""

import io
import logging

import numpy as np
import PIL.Image
import pytest
import torch
from scipy import ndimage

import pnp_sv as ps
from pnp_sv.evaluation import psnr
from pnp_sv.registry import SOLVERS
from tests.helpers import apply, gaussian, lens_blur, observe, photo

pytestmark = pytest.mark.filterwarnings("ignore::pnp_sv.physics.PSFWarning")
PHYSICS, SMALL = lens_blur(80), lens_blur(24)
SHARP, CLEAN = observe(PHYSICS, photo(96))
GRAIN = np.random.default_rng(0).standard_normal(CLEAN.shape)
Y = CLEAN + 0.01 * GRAIN


@pytest.fixture(params=SOLVERS.values(), scope="module")
def solver(request):
    return request.param


@pytest.fixture(scope="module")
def baseline(solver):
    return solver(PHYSICS).reconstruct(Y)


def test_a_crop_of_a_larger_scene_improves_right_to_the_border(baseline):
    border = np.pad(np.zeros((72, 72), bool), 4, constant_values=True)
    assert psnr(baseline, SHARP) > psnr(Y, SHARP) + 1.8
    assert psnr(baseline[border], SHARP[border]) > psnr(Y[border], SHARP[border])
    assert abs((baseline - SHARP)[border].mean()) < 0.005


@pytest.mark.parametrize("k", [6, 7])
def test_an_impulse_is_not_moved(solver, k):
    psf = np.zeros((k, k))
    psf[3, 1:5], psf[4:6, 4] = [0.5, 1, 2, 1], 1
    physics, impulse = ps.ShiftVaryingBlur(psf, (25, 26)), np.zeros((25, 26))
    impulse[11, 14] = 1
    y = apply(physics, impulse)
    restored = solver(physics).reconstruct(y)
    assert restored.argmax() == impulse.argmax()
    assert restored.max() > 1.5 * y.max()


@pytest.mark.parametrize(
    ("shape", "k"), [((45, 45), 9), ((101, 97), 8), ((17, 19), 19), ((7, 7), 15), ((1, 9), 3)]
)
def test_any_shape_comes_back(solver, shape, k):
    physics = ps.ShiftVaryingBlur(gaussian(k, 1.2), shape)
    y = apply(physics, photo(101)[: shape[0], : shape[1]])
    restored = solver(physics, iterations=3).reconstruct(y)
    assert restored.shape == shape
    assert restored.mean() == pytest.approx(y.mean(), rel=0.02)


@pytest.mark.parametrize("iterations", [None, 40])
@pytest.mark.parametrize("blurred", [False, True])
def test_a_constant_stays_constant(solver, iterations, blurred):
    y = np.full((24, 24), 700.0)
    restored = solver(SMALL, iterations=iterations).reconstruct(apply(SMALL, y) if blurred else y)
    np.testing.assert_allclose(restored, 700, rtol=1e-3)


def test_zeros_blocks_and_negative_pixels_give_finite_results(solver):
    block = np.pad(np.full((8, 8), 100.0), 8)
    assert abs(solver(SMALL).reconstruct(0 * block)).max() < 1e-6
    for y in (
        block,
        apply(SMALL, block),
        apply(SMALL, block) + GRAIN[:24, :24] - 3,
        -apply(SMALL, block),
    ):
        restored = solver(SMALL).reconstruct(y)
        assert np.isfinite(restored).all()
        assert restored.sum() == pytest.approx(y.sum(), rel=0.05)


def test_units_and_flux_are_kept(solver):
    counts = np.round(4000 * Y[:40, :40] + 60).astype(np.uint16)
    restore = solver(PHYSICS.cropped((0, 0), (40, 40))).reconstruct
    restored = restore(counts)
    assert restored.dtype == np.float32
    assert restored.sum() == pytest.approx(counts.sum(), rel=0.01)
    for scale in (100.0, 1e-6):
        np.testing.assert_allclose(restore(counts * scale) / scale, restored, atol=2)


def test_bright_stars_spare_the_faint_part(solver, baseline):
    scene, stars = photo(96), np.zeros((96, 96))
    stars[[30, 60, 75], [70, 25, 66]] = 1000
    points, light = observe(PHYSICS, stars)
    restored = solver(PHYSICS).reconstruct(Y + light)
    distance = ndimage.distance_transform_edt(points == 0)
    assert (
        psnr(restored[distance > 9], SHARP[distance > 9])
        > psnr(baseline[distance > 9], SHARP[distance > 9]) - 0.5
    )
    assert restored.min() > scene.min() - 0.15
    assert (restored - SHARP)[distance < 4].sum() == pytest.approx(3000, rel=0.02)


def test_bad_pixels_are_left_out_and_counted(solver, baseline, caplog):
    y = Y.copy()
    y[10, 12], y[50, 41], y[70, 9] = 500, 2, 3
    y[30:33, 60:63], y[5, 5] = np.nan, np.inf
    with caplog.at_level(logging.WARNING):
        result = solver(PHYSICS).solve(y)
    assert result.settings["left_out"] == {"NaN": 10, "hot": 3}
    assert "10 NaN, 3 hot" in caplog.text
    assert psnr(result.image, SHARP) > psnr(baseline, SHARP) - 0.3


def test_saturated_pixels_are_left_out_and_counted(solver):
    level = np.quantile(Y, 0.97)
    y = np.minimum(Y, level)
    result = solver(PHYSICS).solve(y)
    assert result.settings["left_out"] == {"saturated": (y == level).sum()}
    assert psnr(result.image, SHARP) > psnr(y, SHARP) + 1.5


@pytest.mark.parametrize("ground", [50.0, 5 + np.linspace(0, 1, 80)], ids=["offset", "sky"])
def test_an_offset_or_a_gradient_does_no_harm(solver, baseline, ground):
    restored = solver(PHYSICS).reconstruct(Y + ground) - ground
    assert psnr(restored, SHARP) > psnr(baseline, SHARP) - 0.5


def test_an_offset_survives_a_flat_field_that_is_not_quite_one():
    physics = ps.ShiftVaryingBlur.from_lens(ps.SeidelLens(coma=0.4), (64, 64), psf_size=15)
    _, y = observe(physics, photo(78), noise=0.01)
    plain, raised = (ps.DPIR(physics).reconstruct(y + offset) - offset for offset in (0, 100))
    assert psnr(raised, plain) > 45


def jpeg(y, quality):
    file = io.BytesIO()
    PIL.Image.fromarray(np.round(255 * y.clip(0, 1)).astype(np.uint8)).save(
        file, "JPEG", quality=quality
    )
    return np.asarray(PIL.Image.open(file)) / 255


HARD = {
    "smoothed": (PHYSICS, CLEAN + ndimage.gaussian_filter(0.02 * GRAIN, 0.8)),
    "demosaiced": (PHYSICS, CLEAN + ndimage.zoom(0.01 * GRAIN[::2, ::2], 2, order=1)),
    "jpeg-75": (PHYSICS, jpeg(Y, 75)),
    "jpeg-90": (PHYSICS, jpeg(CLEAN + 0.003 * GRAIN, 90)),
    "wide-psf": (lens_blur(80, widen=1.1), Y),
}


@pytest.mark.parametrize("case", HARD)
def test_real_noise_and_a_wrong_psf_still_gain(solver, case):
    physics, y = HARD[case]
    gain = psnr(solver(physics).reconstruct(y), SHARP) - psnr(y, SHARP)
    assert gain > (1.5 if solver is ps.DPIR else 0.8)


def test_a_mask_hides_what_is_under_it(solver):
    y, mask = Y[:24, :24].copy(), np.ones((24, 24), bool)
    mask[5:9, 7:12] = False
    expected = solver(SMALL).reconstruct(y, weights=mask)
    y[~mask] = 9
    np.testing.assert_array_equal(solver(SMALL).reconstruct(y, weights=mask), expected)
    np.testing.assert_array_equal(solver(SMALL).reconstruct(np.ma.array(y, mask=~mask)), expected)


def test_layouts_agree_and_calls_are_pure(solver):
    restore = solver(SMALL, iterations=2).reconstruct
    y = np.stack([Y[:24, :24], Y[30:54, :24], Y[:24, 30:54]])
    kept, state = y.copy(), torch.get_rng_state()
    expected = restore(y)
    np.testing.assert_allclose(
        restore(np.moveaxis(y, 0, -1)), np.moveaxis(expected, 0, -1), atol=1e-5
    )
    batch = restore(torch.from_numpy(np.stack([5 * y[::-1], y])))
    assert batch.dtype == torch.float64
    np.testing.assert_array_equal(restore(y), expected)
    # Images that are solved together are rounded differently.
    np.testing.assert_allclose(batch[1], expected, atol=1e-5)
    np.testing.assert_allclose(restore(y[:2])[1], restore(y[1]), atol=1e-5)
    np.testing.assert_array_equal(y, kept)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("y", "cause"),
    [
        (np.ones((24, 25)), r"\(24, 25\).*24×24"),
        (np.ones(24), "shape"),
        (np.ones((24, 24), complex), "real numbers"),
        (np.full((24, 24), np.nan), "no usable pixel"),
    ],
)
def test_bad_measurements_are_refused_with_the_cause(y, cause):
    with pytest.raises(ValueError, match=cause):
        ps.DPIR(SMALL).reconstruct(y)


def test_bad_settings_are_refused(solver):
    for name, value in [("noise", -1), ("strength", 0), ("iterations", 2.5), ("device", "abacus")]:
        with pytest.raises(ValueError, match=name):
            solver(SMALL, **{name: value})
    with pytest.raises(TypeError, match="strenght"):
        solver(SMALL, strenght=2)


def test_more_strength_is_smoother(solver):
    y = Y[20:68, 10:58]
    physics = PHYSICS.cropped((20, 10), y.shape)
    rough = [abs(np.diff(solver(physics, strength=s).reconstruct(y))).mean() for s in (0.5, 1, 3)]
    assert rough[0] > rough[1] > rough[2]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_cuda_agrees_with_the_cpu(solver, baseline):
    restored = solver(PHYSICS).reconstruct(torch.from_numpy(Y).cuda())
    assert restored.is_cuda
    assert psnr(restored.cpu(), baseline) > 45


def test_gray_saved_as_rgb_stays_gray():
    physics = lens_blur(96)
    sharp, y = map(np.float32, observe(physics, photo(112), 0.02))
    solver, rgb = ps.DPIR(physics), np.dstack([y] * 3)
    restored = solver.reconstruct(rgb)
    assert np.ptp(restored, 2).max() < 1e-5
    assert psnr(restored[..., 0], sharp) > psnr(y, sharp) + 2
    from_file = ps.pipeline.deblur_image(ps.Image(rgb, "YXS"), solver, linearize=False)
    np.testing.assert_allclose(from_file.data, restored, atol=1e-3)


def test_gray_saved_as_rgb_gains_as_much_as_gray():
    physics = lens_blur(96)
    sharp, y = observe(physics, photo(112), 0.02)
    gray, colour = map(ps.DPIR(physics).reconstruct, (y, np.dstack([y] * 3)))
    assert psnr(colour[..., 0], sharp) > psnr(gray, sharp) - 0.5
