import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

from pnp_sv.io import lazy

VALUES = np.arange(3 * 7 * 10).reshape(3, 7, 10)


def watched(boxes):
    return lazy.LazyArray(VALUES.shape, VALUES.dtype, lambda box: boxes.append(box) or VALUES[box])


@settings(max_examples=200)
@given(st.permutations(range(3)), st.data())
def test_it_is_indexed_as_numpy_is(order, data):
    expected = VALUES.transpose(order)[:, ::-1]
    ours = lazy.lazy_flip(watched([]).transpose(order), 1)
    key = data.draw(basic_indices(expected.shape, allow_newaxis=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lazy, "_VALUES_PER_BOX", 12)
        np.testing.assert_array_equal(ours[key], expected[key], strict=True)


def test_it_reads_only_what_is_asked_for_and_otherwise_acts_as_an_array():
    boxes = []
    array = watched(boxes)
    assert lazy.lazy_index(array, [1])[2:4, 5].tolist() == VALUES[1, 2:4, 5].tolist()
    assert boxes == [(slice(1, 2), slice(2, 4), slice(5, 6))]
    assert ((array / 2).sum(), array.max()) == (VALUES.sum() / 2, VALUES.max())
