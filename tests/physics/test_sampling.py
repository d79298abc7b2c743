"""Interpolating the colours of a mosaic."""

import numpy as np
import pytest
import torch

from pnp_sv.physics.mosaic import pattern_masks
from pnp_sv.physics.sampling import ColourFilter

X_TRANS = "GGRGGBGGBGGRBRGRBGGGBGGRGGRGGBRBGBRG"
PATTERNS = ["RGGB", "GBRG", "RRGGRRGGGGBBGGBB", X_TRANS]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_smooth_scene_comes_back_between_its_pixels_and_across_a_dead_one(pattern):
    rows, columns = np.indices((41, 46))
    scene = np.array([np.sin(0.15 * rows + 0.1 * columns + phase) for phase in range(3)])
    sampling = ColourFilter(pattern_masks(pattern), scene.shape[1:])
    known = sampling.sites.copy()
    filled = sampling.interpolated(np.where(known, scene, np.nan))
    np.testing.assert_array_equal(filled[known], scene[known])
    # The nearest pixel of a colour is off by up to 0.25, or by more in the sparser patterns.
    assert abs(filled - scene)[:, 6:-6, 6:-6].max() < 0.02

    known[:, 20, 20] = False
    filled = sampling.inpainted(np.where(known, scene, np.nan), known)
    np.testing.assert_array_equal(filled[known], scene[known])
    assert abs(filled - scene)[:, 6:-6, 6:-6].max() < 0.25


@pytest.mark.parametrize("shape", [(3, 4), (6, 6), (7, 11)])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_uniform_colour_stays_uniform_up_to_the_border(pattern, shape):
    sampling = ColourFilter(pattern_masks(pattern), shape)
    colour = np.broadcast_to(np.reshape([1.0, 5, 2], (3, 1, 1)), sampling.sites.shape)
    np.testing.assert_array_equal(sampling.interpolated(colour * sampling.sites), colour)


def test_inpainting_a_mosaic_has_the_gradient_of_finite_differences():
    sampling, rng = ColourFilter(pattern_masks("RGGB"), (13, 16)), np.random.default_rng(0)
    known = rng.random((3, 13, 16)) > 0.02
    planes = torch.tensor(rng.random(known.shape), requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: sampling.inpainted(x, known), planes, fast_mode=True)
