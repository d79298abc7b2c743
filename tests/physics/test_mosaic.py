"""The operator of a raw frame, against SciPy's blur and a mask that is built pixel by pixel."""

import pickle

import numpy as np
import pytest
import torch
from deepinv.physics import Denoising

import pnp_sv as ps
from pnp_sv.digest import digest
from pnp_sv.physics.engines.strips import StripEngine
from tests.helpers import blurred, gaussian

X_TRANS = "GGRGGBGGBGGRBRGRBGGGBGGRGGRGGBRBGBRG"
PATTERNS = ["RGGB", "GBRG", "RRGGRRGGGGBBGGBB", X_TRANS]
PSFS = np.stack([gaussian(7, width) for width in (1.2, 0.7, 1.0)])


def masks(pattern, shape):
    side = round(len(pattern) ** 0.5)
    letters = [pattern[row % side * side + col % side] for row, col in np.ndindex(shape)]
    return np.stack([np.reshape(letters, shape) == colour for colour in "RGB"])


def mosaic(pattern, shape=(21, 19), **settings):
    return ps.Mosaic(ps.ShiftVaryingBlur(PSFS[None, None], shape, **settings), pattern)


def noise(*shape):
    return torch.tensor(np.random.default_rng(0).random(shape))


@pytest.mark.parametrize("pattern", PATTERNS)
def test_each_pixel_records_its_own_colour_of_the_blurred_scene(pattern):
    x = noise(1, 3, 21, 19)
    planes = np.stack([blurred(*pair) for pair in zip(x[0].numpy(), PSFS, strict=True)])
    expected = (planes * masks(pattern, (21, 19))).sum(0)
    np.testing.assert_allclose(mosaic(pattern).A(x), expected[None, None], atol=1e-12)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("boundary", ["open", "zero", "circular"])
def test_the_adjoint_is_exact(pattern, boundary):
    physics, x, y = mosaic(pattern, boundary=boundary), noise(2, 3, 21, 19), noise(2, 1, 21, 19)
    sides = (physics.A(x) * y).sum(), (x * physics.A_adjoint(y)).sum()
    np.testing.assert_allclose(*sides, rtol=1e-12)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_part_of_the_frame_keeps_its_filters(pattern):
    whole, x = mosaic(pattern), noise(1, 3, 21, 19)
    part = whole.cropped((1, 4), (17, 13))
    torch.testing.assert_close(
        part.A(x[..., 1:18, 4:17])[..., 3:-3, 3:-3], whole.A(x)[..., 4:15, 7:14]
    )
    assert part.over(whole.blur, (-1, -4)).pattern == pattern


def test_a_copy_is_the_same_operator_and_another_pattern_is_not():
    physics, x = mosaic("rggb"), noise(1, 3, 21, 19)
    copy = pickle.loads(pickle.dumps(physics))
    assert copy.A(x).equal(physics.A(x))
    assert digest(copy) == digest(physics)
    assert digest(mosaic("BGGR")) != digest(physics)


def test_the_aliased_squared_mtf_is_a_times_its_transpose_on_a_bayer_frame():
    physics, y = mosaic("GRBG", (32, 32)), noise(1, 1, 32, 32)
    mask = torch.tensor(masks("GRBG", (32, 32)))
    aliased = StripEngine(physics.blur.squared_mtf(y).aliased(physics.tile).tiles)
    inner = np.s_[..., 7:-7, 7:-7]
    expected = mask * physics.A(physics.A_adjoint(y))
    torch.testing.assert_close(aliased.forward(mask * y)[inner], expected[inner])


@pytest.mark.parametrize("pattern", ["RGB", "RGGG", "RGBW", "", None])
def test_a_bad_pattern_is_refused(pattern):
    with pytest.raises(ValueError, match="square tile of R, G and B"):
        mosaic(pattern)


def test_a_bad_blur_or_image_is_refused():
    with pytest.raises(ValueError, match="one of our operators"):
        ps.Mosaic(Denoising(), "RGGB")
    with pytest.raises(ValueError, match="needs 1 or 3"):
        ps.Mosaic(ps.ShiftVaryingBlur(PSFS[None, None, :2], (16, 16)), "RGGB")
    with pytest.raises(ValueError, match="lacks a colour"):
        mosaic("RGGB", (1, 16))
    with pytest.raises(ValueError, match=r"\(B, 3, 21, 19\)"):
        mosaic("RGGB").A(noise(1, 1, 21, 19))


def test_new_psfs_reach_the_blur():
    x, new = torch.rand(1, 3, 8, 8), torch.tensor(gaussian(5, 1.0))
    camera, expected = (
        ps.Mosaic(ps.ShiftVaryingBlur(psf, (8, 8)), "RGGB") for psf in (gaussian(3, 0.4), new)
    )
    torch.testing.assert_close(camera.A(x, psfs=new), expected.A(x))
    camera.update(psfs=new)
    torch.testing.assert_close(camera.A(x), expected.A(x))
    assert camera.psf_shape == (5, 5)
