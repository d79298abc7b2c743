"""A keyword or an attribute has its effect, or is an error."""

import numpy as np
import pytest
import torch

import pnp_sv as ps
from tests.helpers import blurred, gaussian, photo

PSF, X = gaussian(9, 1.2), torch.tensor(photo(32))[None, None]


@pytest.fixture
def physics():
    return ps.ShiftVaryingBlur(3 * PSF, (32, 32))


def test_a_misspelt_keyword_is_an_error_that_gives_the_right_one(physics):
    with pytest.raises(ValueError, match="give psfs="):
        physics.changed(psf=PSF)
    with pytest.raises(ValueError, match="give psfs="):
        physics.A(X, psf=PSF)
    with pytest.raises(ValueError, match="give boundary="):
        physics.update(boundry="zero")
    with pytest.raises(ValueError, match="got sigma="):
        physics.changed(sigma=0.1)


def test_deepinv_may_still_pass_the_keywords_of_the_noise(physics):
    torch.testing.assert_close(physics.A(X, sigma=0.1, gain=2), physics.A(X))


def test_an_operators_attribute_has_its_effect_after_a_first_use(physics):
    before = physics.A(X)
    physics.normalize = False
    torch.testing.assert_close(physics.A(X), 3 * before)


@pytest.mark.parametrize(
    ("name", "value"), [("noise", 0.1), ("saturation", 1), ("screen", False), ("textbook", True)]
)
def test_a_solvers_fixed_settings_cannot_be_set_late(physics, name, value):
    solver = ps.DPIR(physics)
    with pytest.raises(AttributeError, match=f"build another with {name}="):
        setattr(solver, name, value)
    with pytest.raises(AttributeError, match=name):
        solver.changed(**{name: value})
    with pytest.raises(TypeError, match="strenght"):
        solver.changed(strenght=2)


def test_a_solvers_other_settings_have_their_effect_after_a_first_use(physics):
    y, solver = blurred(photo(32), PSF), ps.HQSplitting(physics, "tv", noise=0.01)
    solver.reconstruct(y)
    solver.denoiser, solver.strength = "wavelet", 2.0
    expected = ps.HQSplitting(physics, "wavelet", noise=0.01, strength=2).reconstruct(y)
    np.testing.assert_array_equal(solver.reconstruct(y), expected)
