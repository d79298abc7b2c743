"""The views of a mosaic, on frames of one colour whose answer is plain."""

import numpy as np
import pytest
import torch

import pnp_sv as ps
from pnp_sv.physics.model import forward_model
from tests.helpers import gaussian

COLOUR = np.array([1.0, 5.0, 3.0])[:, None, None] * np.ones((24, 24))


@pytest.fixture(scope="module")
def bayer():
    mosaic = ps.Mosaic(ps.ShiftVaryingBlur(gaussian(7, 1), (24, 24)), "RGGB")
    return forward_model(mosaic, torch.ones(1, 1, 24, 24)).sampling


def test_only_a_hot_pixel_remains_without_the_colour_pattern(bayer):
    planes, expected = COLOUR.copy(), np.full((1, 24, 24), 3.0)
    planes[0, 10, 10] += 7
    expected[0, 10, 10] += 7
    np.testing.assert_allclose(bayer.without_colour_pattern(planes), expected)


@pytest.mark.parametrize("axis", [1, 2])
def test_each_line_keeps_its_offset_in_the_view_for_stripes(bayer, axis):
    offsets = np.expand_dims(np.random.default_rng(0).normal(size=(1, 24)), 3 - axis)
    view = bayer.for_stripes((COLOUR + offsets) * bayer.sites, axis)
    inside = np.s_[:, 1:, 1:]
    np.testing.assert_allclose(view[inside], (COLOUR[1:2] + offsets)[inside])


def test_the_checkerboard_of_green_aliases_the_corners_of_the_spectrum(bayer):
    frequency = np.array([[0.1, 0.2], [0.45, 0.4]])
    np.testing.assert_allclose(bayer.scene_frequency(frequency), [[0.1, 0.2], [-0.05, -0.1]])
