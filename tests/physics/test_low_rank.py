import numpy as np
import pytest
import torch

import pnp_sv as ps
from pnp_sv.evaluation import psnr
from pnp_sv.physics.model import blur
from tests.helpers import gaussian, observe, photo

PLACES = np.random.default_rng(0).uniform(0, 95, (60, 2))


def scattered(widths):
    psfs = np.stack([gaussian(21, *pair) for pair in widths])
    return ps.ShiftVaryingBlur(psfs, (96, 96), positions=PLACES)


def applied(physics, y, noise):
    return next(
        ps.DPIR(physics, noise=noise).inputs(y).measurements()
    ).problem.model.applied_operator


def test_scattered_psfs_are_applied_at_low_rank_where_the_noise_hides_that(monkeypatch):
    physics = scattered(1 + PLACES / 95)
    x, y = observe(physics, photo(116), 0.01)
    fast, scene = applied(physics, y, 0.01), torch.tensor(photo(116)).float()[None, None]
    assert fast.rank < 16
    assert (fast.observe(scene) - physics.observe(scene.double())).std() < 0.001
    result = ps.DPIR(physics).reconstruct(y)
    monkeypatch.setattr(blur, "low_rank_if_faster", lambda physics, *_: physics)
    assert psnr(result, x) == pytest.approx(psnr(ps.DPIR(physics).reconstruct(y), x), abs=0.03)


@pytest.mark.filterwarnings("ignore::pnp_sv.physics.PSFWarning")
def test_psfs_that_have_no_low_rank_stay_exact():
    psfs = np.random.default_rng(1).random((60, 21, 21)) ** 30
    physics = ps.ShiftVaryingBlur(psfs, (96, 96), positions=PLACES)
    assert applied(physics, observe(physics, photo(116), 0.002)[1], 0.002) is physics
