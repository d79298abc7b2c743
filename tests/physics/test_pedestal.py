"""PSFs as they are cut out of an image, or as FFT code leaves them."""

import numpy as np
import pytest
import torch

import pnp_sv as ps
from tests.helpers import gaussian

pytestmark = pytest.mark.filterwarnings("ignore::pnp_sv.physics.PSFWarning")

SPOT = gaussian(25, 1.5)
SPOT_3D = np.multiply.outer(gaussian(15, 2)[7], SPOT)
RADIUS = np.hypot(*np.ogrid[-15:16, -15:16])
CONE = np.stack([gaussian(15, 0.8 + 2 * abs(z)) for z in range(-8, 9)])


def applied(psf, **settings):
    return ps.ShiftVaryingBlur(psf, (40,) * psf.ndim, **settings).kernels[0, 0].detach().numpy()


def distance(found, psf):
    """The share of the light that is in the wrong place, times two."""
    return abs(found - psf / psf.sum()).sum()


@pytest.mark.parametrize("psf", [SPOT, SPOT_3D])
@pytest.mark.parametrize("offset", [100, 5000])
def test_a_bead_loses_its_offset_and_the_noise_on_it(psf, offset, caplog):
    rng = np.random.default_rng(0)
    bead = rng.poisson(3000 * psf / psf.max()) + rng.normal(offset, 6, psf.shape)
    assert distance(applied(bead), psf) < 0.06
    assert "took a pedestal of" in caplog.text
    # That is better than with the true offset and a plain clip at zero.
    assert distance(applied(bead), psf) < distance(applied(bead, pedestal=offset), psf)


@pytest.mark.parametrize(
    "psf",
    [
        (1 + RADIUS**2 / 4) ** -1.0,  # Wings far wider than those of any star.
        np.sinc(RADIUS / 2.5) ** 2,
        1.0 * (RADIUS < 15),
        1.0 * (abs(RADIUS - 14) < 1.5),
        np.ones((9, 9)),
        gaussian(9, 6),
        np.random.default_rng(0).random((11, 11)) ** 4,
        CONE,
    ],
)
def test_light_of_the_psfs_own_stays(psf, caplog):
    assert distance(applied(psf), psf) < 1e-12
    assert not caplog.messages


def test_a_pedestal_shows_under_a_cone_that_fills_the_box():
    assert distance(applied(CONE + 0.002), CONE) < 1e-6


def test_each_psf_has_its_own_pedestal():
    physics = ps.ShiftVaryingBlur(np.array([[SPOT + 0.001, SPOT, SPOT + 0.004]]), (40, 40))
    np.testing.assert_allclose(physics.kernels[:, 0], [SPOT] * 3, atol=1e-9)


def test_psfs_that_are_kept_learned_or_saved_are_used_as_given(tmp_path):
    raised = SPOT + 0.001
    ps.ShiftVaryingBlur(raised, (40, 40), pedestal=0).save(tmp_path / "a.safetensors")
    saved = ps.load_physics(tmp_path / "a.safetensors").cropped((0, 0), (30, 30))
    assert distance(saved.psf_at(0, 0).numpy(), raised) < 1e-12
    assert distance(applied(torch.tensor(raised, requires_grad=True)), raised) < 1e-12


@pytest.mark.parametrize(
    ("psf", "axes"),
    [(SPOT, [-2]), (SPOT, [-1]), (SPOT + 0.001, [-2, -1]), (SPOT_3D, [-3]), (CONE, [-2, -1])],
)
def test_a_psf_that_is_wrapped_on_any_axis_is_refused(psf, axes):
    with pytest.raises(ValueError, match="fftshift") as caught:
        applied(np.fft.ifftshift(psf, axes))
    assert str(caught.value).endswith(f"axes={axes}")
