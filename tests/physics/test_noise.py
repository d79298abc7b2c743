import numpy as np
import pytest

import pnp_sv as ps
from pnp_sv.physics.noise import estimate_noise
from tests.helpers import lens_blur, observe, photo


def estimate(sensor):
    physics = lens_blur(240)
    _, light = observe(physics, 1000 * photo(256))
    y = sensor.sample(light, np.random.default_rng(0))[None]
    return estimate_noise(y, np.ones(y.shape, bool), physics.kernels[:, 0].numpy())


@pytest.mark.parametrize("sigma", [2, 10, 50])
def test_white_noise_is_measured(sigma):
    found = estimate(ps.PoissonGaussian(0, sigma))
    assert (found.gain, found.read_noise) == (0, pytest.approx(sigma, rel=0.05))


@pytest.mark.parametrize("sensor", [ps.PoissonGaussian(2, 5, 100), ps.PoissonGaussian(20)])
def test_photon_noise_is_measured(sensor):
    levels = sensor.offset + np.array([150, 400, 800])
    np.testing.assert_allclose(
        estimate(sensor).variance(levels), sensor.variance(levels), rtol=0.15
    )


def test_samples_have_the_stated_mean_and_variance():
    y = ps.PoissonGaussian(2, 3, 100).sample(np.full(10**5, 50.0), np.random.default_rng(0))
    assert (y.mean(), y.var()) == pytest.approx((150, 109), rel=0.02)
