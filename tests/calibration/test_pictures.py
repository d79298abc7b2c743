"""The front end that finds bad pixels, on pictures whose flaws are known."""

import numpy as np
import pytest

from pnp_sv.calibration.pictures import nan_at_bad_pixels, repair_hot_pixels, screen
from tests.calibration.stacks import blob

SHAPE = 48, 48


def sky(shape=SHAPE):
    return np.random.default_rng(0).normal(100, 3, shape)


def test_missing_excluded_and_saturated_pixels_are_told_apart():
    image, exclude = sky((2, *SHAPE)), np.zeros(SHAPE, bool)
    image[0, 5, 5], image[1, 6, 6], exclude[40:] = np.nan, np.inf, True
    image[0, 20:23, 20:23] = 255
    image[1, 44:47, 20:23] = 255
    picture = screen(image, exclude=exclude)
    np.testing.assert_array_equal(picture.measured, np.isfinite(image) & ~exclude)
    np.testing.assert_array_equal(picture.saturation, [255, np.inf])
    np.testing.assert_array_equal(picture.saturated, (image == 255) & ~exclude)
    stated = screen(image, saturation=105).saturated
    np.testing.assert_array_equal(stated, np.isfinite(image) & (image >= 105))


def test_a_raw_frame_has_one_level_of_saturation_or_one_for_each_colour():
    raw = sky((1, *SHAPE))
    raw[0, 0:4:2, 0:4:2], raw[0, 1:8:2, 1:8:2] = 200, 255
    np.testing.assert_array_equal(screen(raw, mosaic="RGGB").saturation, [255] * 3)
    picture = screen(raw, mosaic="RGGB", saturation_per_colour=True)
    np.testing.assert_array_equal(picture.saturation, [200, np.inf, 255])
    np.testing.assert_array_equal(picture.saturated.sum((1, 2)), [4, 0, 16])


def test_a_region_filled_with_black_is_hidden():
    image = sky((1, *SHAPE))
    image[0, :16, :20] = 0
    np.testing.assert_array_equal(np.isnan(nan_at_bad_pixels(screen(image))), image == 0)


@pytest.mark.parametrize(("depth", "mosaic"), [((), None), ((), "RGGB"), ((9,), None)])
def test_a_hot_pixel_is_repaired_and_a_source_is_not(depth, mosaic):
    image = sky((*depth, *SHAPE)) + 5e4 * blob(SHAPE, (30, 30), (1.2, 1.2))
    image[..., 10, 12] += 2000
    channels = repair_hot_pixels(screen(image[None], mosaic=mosaic))
    assert np.argwhere(sum(channel.hot for channel in channels)).tolist() == [[10, 12]]
    first = channels[0]
    assert first.values[..., 10, 12] == pytest.approx(100, abs=10)
    np.testing.assert_array_equal(first.values[..., 30, 30], image[..., 30, 30])
    assert not first.valid[..., 10, 12].any()
    assert first.noise.variance(100) ** 0.5 == pytest.approx(3, rel=0.2)
