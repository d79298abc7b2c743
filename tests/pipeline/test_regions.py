import numpy as np
import pytest

import pnp_sv as ps
from pnp_sv.pipeline.regions import restore_region


@pytest.mark.parametrize("side", [2, 4, 6])
def test_a_region_begins_where_a_mosaics_tile_does(side):
    image = ps.Image(np.tile(np.arange(side**2).reshape(side, side), (72 // side,) * 2), "YX")
    physics, corners = ps.ShiftVaryingBlur(np.ones((1, 1)), image.shape), []

    def restore(part, physics, weights):
        corners.append(part.data[0, 0])
        return part

    for first in range(16, 40):
        restore_region(image, physics, (slice(first, first + 8),) * 2, restore)
    assert corners == [0] * 24
