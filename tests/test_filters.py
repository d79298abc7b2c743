import numpy as np
import pytest
from scipy import ndimage

from pnp_sv.base.filters import PlaneSmoother, largest_neighbour, maximum_filter

SHAPES = [(2, 9), (1, 1, 7), (3, 12, 17), (1, 4, 6, 5)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("reach", [0, 1, 2, 5, 20])
def test_the_largest_within_reach_is_scipys(shape, reach):
    image, size = np.random.default_rng(0).standard_normal(shape), 2 * reach + 1
    expected = ndimage.maximum_filter(image, size, mode="nearest")
    np.testing.assert_array_equal(maximum_filter(image, reach), expected)
    expected = ndimage.maximum_filter1d(image > 1, size, 1, mode="nearest")
    np.testing.assert_array_equal(maximum_filter(image > 1, reach, [1]), expected)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_largest_neighbour_is_scipys(shape):
    image = np.random.default_rng(0).standard_normal(shape)
    ring = np.ones((1,) + (3,) * (len(shape) - 1), bool)
    ring.flat[ring.size // 2] = False
    expected = ndimage.maximum_filter(image, footprint=ring, mode="mirror")
    np.testing.assert_array_equal(largest_neighbour(image), expected)


@pytest.mark.parametrize("shape", [(1, 70, 33), (3, 64, 5), (1, 1, 40)])
@pytest.mark.parametrize("width", [1.2, 3.4, 20])
def test_a_plane_smoother_is_scipys_gaussian_filter(shape, width):
    image = np.random.default_rng(0).standard_normal(shape)
    expected = ndimage.gaussian_filter(image, width, axes=(1, 2), truncate=3)
    np.testing.assert_allclose(PlaneSmoother(shape[1:], width)(image), expected, atol=1e-12)
