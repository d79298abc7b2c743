import numpy as np
import pytest
import torch
from scipy import ndimage

from pnp_sv.base.filters import (
    maximum_filter,
    median_of_nine,
    nan_quantile,
    neighbour_along,
    sample_stride,
)
from pnp_sv.base.inpainting import inpaint
from pnp_sv.kernels.smoothing import smooth

SHAPES = [(2, 9), (1, 1, 7), (3, 12, 17), (1, 4, 6, 5)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("reach", [0, 1, 2, 5, 20])
def test_the_largest_within_reach_is_scipys(shape, reach):
    image, size = np.random.default_rng(0).standard_normal(shape), 2 * reach + 1
    expected = ndimage.maximum_filter(image, size, mode="nearest")
    np.testing.assert_array_equal(maximum_filter(image, reach), expected)
    expected = ndimage.maximum_filter1d(image > 1, size, 1, mode="nearest")
    np.testing.assert_array_equal(maximum_filter(image > 1, reach, [1]), expected)


@pytest.mark.parametrize("shape", [(2, 31, 9), (1, 5, 40)])
@pytest.mark.parametrize("axis", [1, 2])
def test_the_median_of_nine_is_scipys(shape, axis):
    image = np.random.default_rng(0).integers(12, size=shape).astype(float)
    expected = ndimage.median_filter(image, 9, axes=axis, mode="mirror")
    np.testing.assert_array_equal(median_of_nine(image, axis), expected)


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("quantile", [0, 0.3, 0.5, 1])
def test_a_quantile_without_the_nans_is_numpys(quantile):
    rng = np.random.default_rng(0)
    values = np.where(rng.random((3, 40, 6)) < 0.6, np.nan, rng.standard_normal((3, 40, 6)))
    assert np.isnan(values).all(-1).any()
    np.testing.assert_allclose(nan_quantile(values, quantile), np.nanquantile(values, quantile, -1))


@pytest.mark.parametrize("steps", [-30, -2, 0, 1, 7])
@pytest.mark.parametrize("axis", [1, 2])
def test_a_neighbour_beyond_the_border_is_the_border(steps, axis):
    image = np.random.default_rng(0).standard_normal((2, 9, 7))
    expected = image.take(np.arange(image.shape[axis]) + steps, axis, mode="clip")
    np.testing.assert_array_equal(neighbour_along(image, steps, axis), expected)


@pytest.mark.parametrize("shape", [*SHAPES, (1, 70, 33), (3, 64, 5), (2, 35, 3, 40), (1, 730, 730)])
@pytest.mark.parametrize("width", [0, 1.2, 3.4, 20])
def test_smoothing_is_scipys_gaussian_filter(shape, width):
    image = np.random.default_rng(0).standard_normal(shape)[..., ::-1]
    expected = ndimage.gaussian_filter(image, (0,) + (width,) * (len(shape) - 1), truncate=3)
    np.testing.assert_allclose(smooth(image, width), expected, atol=1e-12)
    single = smooth(torch.tensor(image.astype(np.float32)), width)
    assert single.dtype == torch.float32
    np.testing.assert_allclose(single, expected, atol=1e-5)


@pytest.mark.parametrize("shape", SHAPES)
def test_smoothing_and_inpainting_have_the_gradients_of_finite_differences(shape):
    rng = np.random.default_rng(0)
    image = torch.tensor(rng.standard_normal(shape), requires_grad=True)
    known = rng.random(shape) < 0.6
    assert torch.autograd.gradcheck(lambda x: smooth(inpaint(x, known), 1.5), image, fast_mode=True)


def test_inpainting_carries_a_slope_across_a_hole_and_keeps_the_known_pixels():
    slope = np.add.outer(0.3 * np.arange(20), -0.7 * np.arange(24))[None]
    known = np.ones(slope.shape, bool)
    known[0, 5, 6] = known[0, 12, 4:20] = False
    filled = inpaint(np.where(known, slope, np.nan), known)
    np.testing.assert_array_equal(filled[known], slope[known])
    np.testing.assert_allclose(filled, slope, atol=0.05)  # The nearest known value is off by 0.3.


@pytest.mark.parametrize("shape", [(512, 512), (768, 1020), (700, 875)])
def test_a_sample_has_about_its_size_and_reaches_every_column(shape):
    columns = np.indices(shape)[1].ravel()
    sample = columns[:: sample_stride(columns.size, 2**14)]
    assert 0.7 < len(sample) / 2**14 < 1.1
    assert np.ptp(np.bincount(sample, minlength=shape[1])) <= 1
