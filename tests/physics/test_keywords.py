"""A keyword or an attribute has its effect, or is an error."""

import pytest
import torch

import pnp_sv as ps
from tests.helpers import gaussian, photo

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
