"""Several frames of one scene, simulated with SciPy."""

import numpy as np
import pytest
import skimage
import torch
from scipy import ndimage, signal

import pnp_sv as ps
from pnp_sv.physics.composite import Moved, Stacked
from pnp_sv.registry import SOLVERS
from pnp_sv.solvers.fusion.alignment import Alignment, Match
from pnp_sv.solvers.fusion.measurement import FusedMeasurement
from tests.helpers import gaussian, matrix, photo, star_field

SIDE, MARGIN = 80, 32
WIDE, TALL = gaussian(19, 0.9, 2.8), gaussian(19, 2.8, 0.9)
SCENE = photo(SIDE + 2 * MARGIN)
FRAME = (slice(MARGIN, -MARGIN),) * 2
SHARP = SCENE[FRAME]


def shot(psf, shift=(0, 0), noise=0.005, seed=0, scene=SCENE):
    moved = np.fft.ifftn(ndimage.fourier_shift(np.fft.fftn(scene), shift)).real
    y = signal.fftconvolve(moved, psf, "same")[FRAME]
    return y + np.random.default_rng(seed).normal(0, noise, y.shape)


def blurs(*psfs, **settings):
    return [ps.ShiftVaryingBlur(psf, (SIDE, SIDE), **settings) for psf in psfs]


def gain(x, other, sharp=SHARP):
    """By how many dB ``x`` is better than the ``other``."""
    return 10 * np.log10(np.mean((other - sharp) ** 2) / np.mean((x - sharp) ** 2))


CROSSED, FIRST = blurs(WIDE, TALL), shot(WIDE)


@pytest.fixture(scope="module")
def alone():
    return ps.DPIR(CROSSED[0]).reconstruct(FIRST)


@pytest.mark.parametrize("taps", [(3, 5), (4, 2)])
def test_a_moved_blur_shows_the_scene_at_its_shift(taps):
    psf, shift = np.random.default_rng(0).random(taps), np.array([2.3, -0.6])
    moved = Moved(ps.ShiftVaryingBlur(psf, (14, 11)), shift, (12, 12))

    def wave(rows, cols):
        return np.sin(0.5 * rows[:, None] + 0.3 * cols)

    y = moved.observe(torch.tensor(wave(*moved.margin.coordinates))[None, None])[0, 0].numpy()
    shifted = wave(*(c - s for c, s in zip(moved.part.margin.coordinates, shift, strict=True)))
    expected = signal.convolve(shifted, psf / psf.sum(), "valid")
    np.testing.assert_allclose(y[:, 1:], expected[2:], atol=1e-4)
    assert not y[:, 0].any()


@pytest.mark.parametrize("boundary", ["open", "circular"])
def test_a_stack_has_its_exact_transpose(boundary):
    rng = np.random.default_rng(0)
    parts = [
        Moved(ps.ShiftVaryingBlur(rng.random((2, 2, *taps)), shape), shift, (6, 7), 2.0)
        for taps, shape, shift in [((3, 3), (6, 7), (0, 0)), ((4, 5), (8, 5), (1.4, -2.0))]
    ]
    stack = Stacked(parts, boundary)
    y = torch.tensor(rng.random((1, 2, 6, 7)))
    expected = matrix(stack.A, (6, 7)).T @ y.numpy().ravel()
    np.testing.assert_allclose(stack.A_adjoint(y).numpy().ravel(), expected, atol=1e-12)


def test_the_data_step_weighs_each_frame_by_its_noise():
    small, noises = photo(32), [0.01, 0.02]
    psfs = gaussian(5, 0.6, 1.2), gaussian(5, 1.2, 0.6)
    physics = [ps.ShiftVaryingBlur(psf, (32, 32), boundary="circular") for psf in psfs]
    ys = [ndimage.convolve(small, psf, mode="wrap") for psf in psfs]
    bare = {"screen": False, "nonnegative": False, "data_range": (0, 1), "dtype": torch.float64}
    solver = ps.Wiener(physics, noise=noises, **bare)
    singles = [solver.for_frames([frame]) for frame in solver.frames]
    each = [next(one.inputs(y).measurements()) for one, y in zip(singles, ys, strict=True)]
    same = Match(Alignment((0, 0), (1,)), np.zeros((1, 32, 32)), np.zeros((1, 32, 32)), 0)
    problem, rho = FusedMeasurement(each, [same], keep_range=True).problem, 0.01
    x = problem.data_step(0 * problem.start, rho, accuracy=1e-5).x[0, 0].numpy()

    spectra = [np.fft.fft2(np.roll(np.pad(psf, (0, 27)), -2, (0, 1))) for psf in psfs]
    weights = (problem.sigma / np.array(noises)) ** 2
    terms = zip(weights, spectra, ys, strict=True)
    above = sum(w * h.conj() * np.fft.fft2(y) for w, h, y in terms)
    below = np.tensordot(weights, np.abs(spectra) ** 2, 1) + rho
    np.testing.assert_allclose(x, np.fft.ifft2(above / below).real, atol=1e-4)


@pytest.mark.parametrize("solver", SOLVERS.values())
def test_two_blurs_beat_the_better_one_by_a_decibel(solver):
    second = 300 * shot(TALL, (2.4, -1.7), seed=1) + 50
    result = solver(CROSSED).solve([FIRST, second])
    singles = map(solver, CROSSED)
    for single, y in zip(singles, (FIRST, shot(TALL, seed=1)), strict=True):
        assert gain(result.image, single.reconstruct(y)) > 1
    assert result.converged
    np.testing.assert_allclose(result.settings["shifts"], [(0, 0), (2.4, -1.7)], atol=0.05)
    np.testing.assert_allclose(result.settings["gains"], [1, 300], rtol=0.01)
    np.testing.assert_allclose(result.settings["offsets"], [0, 50], atol=2)
    assert [np.nanstd(frame) for frame in result.residual] == pytest.approx([1, 1], abs=0.4)
    beyond = np.ones((SIDE, SIDE), bool)
    beyond[2:, :-2] = False
    assert result.left_out[1][beyond].all()
    assert result.left_out[1][~beyond].mean() < 0.01


def test_a_lopsided_psf_is_not_taken_for_a_shift(alone):
    comet = 0.5 * gaussian(19, 1) + 0.5 * np.roll(gaussian(19, 1.5), (3, -2), (0, 1))
    second = shot(comet, (-21.3, 12.5), seed=1)
    result = ps.DPIR(blurs(WIDE, comet)).solve([FIRST, second])
    np.testing.assert_allclose(result.settings["shifts"][1], (-21.3, 12.5), atol=0.05)
    # The strip that only the first frame sees is as good as it is alone.
    assert gain(result.image[:16], alone[:16], SHARP[:16]) > -0.5


@pytest.mark.parametrize(("psf", "noise"), [(TALL, 0.2), (gaussian(41, 6), 0.02)])
def test_a_much_worse_frame_does_no_harm_in_either_place(alone, psf, noise):
    worse, physics = shot(psf, noise=noise, seed=1), blurs(WIDE, psf)
    assert gain(ps.DPIR(physics).reconstruct([FIRST, worse]), alone) > -0.2
    assert gain(ps.DPIR(physics[::-1]).reconstruct([worse, FIRST]), alone) > -0.5


def test_a_short_exposure_fills_in_what_a_long_one_lacks():
    long = np.minimum(FIRST, 0.7)
    long[50:60, 10:20] = np.nan
    short = 0.25 * shot(TALL, (0.5, 1.0), 0.02, seed=1)
    short[20, 30] = 5
    result = ps.DPIR(CROSSED).solve([long, short])
    lost = ~(long < 0.7)
    assert lost.mean() > 0.1
    assert gain(result.image[lost], ps.DPIR(CROSSED[0]).reconstruct(long)[lost], SHARP[lost]) > 3
    assert result.left_out[0][lost].all()
    assert result.left_out[1][20, 30]


def test_what_only_another_frame_shows_stays_out(alone):
    changed = SCENE.copy()
    changed[60:72, 60:72] += 0.5
    glow = np.linspace(0, 0.1, SIDE)
    x = ps.DPIR(CROSSED).reconstruct([FIRST, shot(TALL, seed=1, scene=changed) + glow])
    assert abs((x - SHARP)[28:40, 28:40].mean()) < 0.01
    assert gain(x, alone) > 0


def test_stars_keep_their_light_and_leave_no_rings():
    stars, places = star_field(SIDE, (20, 200), np.random.default_rng(0))
    sky = np.pad(stars, MARGIN) + 0.1
    psfs = gaussian(19, 1.3, 1.7), gaussian(19, 1.7, 1.3)
    ys = shot(psfs[0], scene=sky), 2 * shot(psfs[1], (1.5, -0.3), seed=1, scene=sky)
    result = ps.DPIR(blurs(*psfs)).solve(ys)
    assert result.settings["light_in_points"] > 0.9 * stars.sum()
    fluxes = 49 * ndimage.uniform_filter(result.image - 0.1, 7)[*places.T]
    np.testing.assert_allclose(fluxes, stars[*places.T], rtol=0.02)
    assert result.image.min() > 0.05


def test_three_colour_frames_keep_the_layout_and_units_of_the_first():
    scene = skimage.data.astronaut()[40:184, 150:294].transpose(2, 0, 1) / 255
    psfs, shifts = (WIDE, TALL, gaussian(19, 2)), [(0, 0), (1.5, 0.2), (-3, 4.4)]
    ys = [
        np.array([shot(psf, shift, seed=3 * k + c, scene=scene[c]) for c in range(3)])
        for k, (psf, shift) in enumerate(zip(psfs, shifts, strict=True))
    ]
    balance = np.array([2, 1, 0.5])
    first = 255 * ys[0].transpose(1, 2, 0).astype(np.float32)
    frames = first, torch.tensor(balance[:, None, None] * ys[1]), ys[2][:, :70]
    physics = [*CROSSED, ps.ShiftVaryingBlur(psfs[2], (70, SIDE))]
    result = ps.DPIR(physics).solve(frames)
    assert (result.image.shape, result.image.dtype) == (first.shape, first.dtype)
    assert [frame.shape for frame in result.residual] == [frame.shape for frame in frames]
    np.testing.assert_allclose(result.settings["gains"][1], balance / 255, rtol=0.01)
    sharp = 255 * scene.transpose(1, 2, 0)[FRAME]
    assert gain(result.image, ps.DPIR(physics[0]).reconstruct(first), sharp) > 1


def test_two_views_of_a_volume_beat_one():
    rng = np.random.default_rng(0)
    scene = 100 * ndimage.gaussian_filter((rng.random((36, 44, 44)) < 0.004) * 1.0, 1)
    point, box = np.pad(np.ones((1, 1, 1)), 6), (slice(8, -8),) * 3
    psfs = [ndimage.gaussian_filter(point, widths) for widths in [(2.2, 1, 1), (1, 1, 2.2)]]
    scenes = scene, ndimage.shift(scene, (0.4, -1.5, 1))
    ys = [signal.fftconvolve(x, psf, "same")[box] for x, psf in zip(scenes, psfs, strict=True)]
    ys = [y + rng.normal(0, 0.03, y.shape) for y in ys]
    physics = [ps.ShiftVaryingBlur(psf, ys[0].shape, voxel_size=(1, 1, 1)) for psf in psfs]
    result = ps.DPIR(physics).solve(ys)
    np.testing.assert_allclose(result.settings["shifts"][1], (0.4, -1.5, 1), atol=0.1)
    assert gain(result.image, ps.DPIR(physics[0]).reconstruct(ys[0]), scene[box]) > 1


def test_a_list_of_one_is_the_plain_call(alone):
    np.testing.assert_array_equal(ps.DPIR(CROSSED[:1]).reconstruct([FIRST]), alone)


def test_a_frame_is_left_out_of_an_empty_channel(caplog):
    empty = np.random.default_rng(0).normal(0, 0.01, (2, SIDE, SIDE))
    ys = np.array([empty[0], FIRST]), np.array([empty[1], shot(TALL, seed=1)])
    result = ps.Wiener(CROSSED).solve(ys)
    assert [part["shifts"][1] is None for part in result.parts] == [True, False]
    assert "too faint" in caplog.text


@pytest.mark.parametrize(
    "other",
    [SCENE[::-1], ndimage.rotate(SCENE, 20, reshape=False), 1 - SCENE, 0 * SCENE],
    ids=["flipped", "turned", "negative", "empty"],
)
def test_another_scene_is_refused(other):
    with pytest.raises(
        ValueError, match=r"frame 2 (does not show the scene|and the first show too little)"
    ):
        ps.Wiener(CROSSED).solve([FIRST, shot(TALL, seed=1, scene=other)])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ps.DPIR(CROSSED).solve([FIRST] * 3), "list of 3 as y for 2"),
        (lambda: ps.DPIR(CROSSED).solve(np.array([FIRST] * 2)), "give a list of 2"),
        (lambda: ps.DPIR(CROSSED).solve([FIRST, [FIRST] * 3]), "same numbers"),
        (lambda: ps.DPIR(CROSSED).solve([FIRST] * 2, weights=[1]), "list of 1 as weights"),
        (lambda: ps.DPIR(CROSSED, noise=[1, 2, 3]), "list of 3 as noise"),
        (lambda: ps.DPIR(CROSSED, noise=[1, -2]), "non-negative"),
        (lambda: ps.DPIR([]), "empty list"),
        (lambda: ps.DPIR([ps.Mosaic(blur, "RGGB") for blur in CROSSED]), "no raw mosaic"),
        (lambda: ps.ShiVaNet(CROSSED, network=torch.nn.Identity()), "restores one frame"),
    ],
)
def test_bad_lists_are_refused_with_the_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
