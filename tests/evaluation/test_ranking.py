import numpy as np
import pytest
from scipy import stats

from pnp_sv.evaluation.ranking import margins, rank_methods


def test_without_seeds_the_interval_is_that_of_a_paired_t_test():
    a, b = np.random.default_rng(0).normal(30, 1, (2, 1, 12))
    low, high = stats.ttest_rel(a[0], b[0]).confidence_interval(0.95)
    assert margins(a, [b]) == pytest.approx((high - low) / 2)


def test_with_seeds_the_interval_holds_the_truth_as_often_as_it_says():
    rng = np.random.default_rng(0)

    def covers():
        hardness = rng.normal(0, 3, 12)
        a, b = (hardness + rng.normal(0, 0.1, 12) + rng.normal(0, 0.1, (3, 1)) for _ in range(2))
        return abs(a.mean() - b.mean()) < margins(a, [b])[0]

    assert 0.93 < np.mean([covers() for _ in range(2000)]) < 0.98


def test_no_order_is_claimed_inside_an_interval():
    hardness, wobble = np.linspace(20, 35, 12)[None], np.resize([0.3, -0.3], 12)
    ranks = rank_methods([hardness + 0.05 + wobble, hardness + 1, hardness, hardness - 0.5])
    assert [rank[:2] for rank in ranks] == [(2, 3), (1, 1), (2, 3), (4, 4)]
    assert [rank.behind for rank in ranks] == pytest.approx([0.95, 0, 1, 1.5])
    from_one_image = rank_methods([np.array([[20.0]]), np.array([[30.0]])])
    assert [rank[:2] for rank in from_one_image] == [(1, 2)] * 2
