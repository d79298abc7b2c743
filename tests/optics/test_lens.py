import numpy as np
import pytest
from scipy.special import j1

import pnp_sv as ps


def airy(size, resolution, oversampling):
    axis = (np.arange(size * oversampling) + 0.5) / oversampling - 0.5 - size // 2
    v = np.pi * np.hypot(axis[:, None], axis) / resolution
    fine = np.pi / (4 * resolution**2) * (2 * j1(v) / v) ** 2
    return fine.reshape(size, oversampling, size, oversampling).mean((1, 3))


def moments(psf):
    psf, axis = psf.numpy() / float(psf.sum()), np.arange(len(psf)) - len(psf) // 2
    profiles = psf.sum(1), psf.sum(0)
    centre = np.array([p @ axis for p in profiles])
    return centre, np.sqrt([p @ (axis - c) ** 2 for p, c in zip(profiles, centre, strict=True)])


@pytest.mark.parametrize("pixel_size", [0.5, 2.0, 3.906, 9.0])
@pytest.mark.parametrize("size", [20, 21])
def test_a_perfect_lens_gives_the_airy_pattern_integrated_over_pixels(pixel_size, size):
    lens = ps.SeidelLens(pixel_size=pixel_size)
    expected = airy(size, lens.resolution, 40)
    assert abs(lens.psf(size=size).numpy() - expected).max() < 0.006 * expected.max()


@pytest.mark.parametrize(
    ("term", "rms"),
    [
        ({"defocus": 10}, (10, 10)),  # Rays at 2 W ρ.
        ({"field_curvature": 10}, (10, 10)),
        ({"spherical": 8}, (32 / 8**0.5,) * 2),  # Rays at 4 W ρ³.
    ],
)
def test_large_aberrations_give_the_geometric_spot(term, rms):
    lens = ps.SeidelLens(**term)
    _, width = moments(lens.psf((0, 1), 129))
    np.testing.assert_allclose(width, 2 * lens.resolution * np.array(rms), rtol=0.03)


def test_astigmatism_draws_a_line_towards_the_axis_and_turns_with_the_field():
    lens = ps.SeidelLens(astigmatism=10)
    _, (across, along) = moments(lens.psf((0, 1), 81))
    assert along == pytest.approx(2 * lens.resolution * 10, rel=0.03)
    assert across < 0.2 * along
    np.testing.assert_allclose(lens.psf((1, 0), 81), lens.psf((0, 1), 81).T, atol=1e-7)


@pytest.mark.parametrize("term", ["coma", "distortion"])
def test_odd_terms_move_the_centroid_by_the_mean_ray(term):
    lens = ps.SeidelLens(**{term: 2}, pixel_size=2)
    centre, _ = moments(lens.psf((0.6, -0.8), 81))
    np.testing.assert_allclose(centre, -4 * lens.resolution * np.array([0.6, -0.8]), rtol=0.03)


def test_shift_moves_the_point():
    centre, _ = moments(ps.SeidelLens(pixel_size=1).psf(size=61, shift=(0.3, -1.5)))
    np.testing.assert_allclose(centre, [0.3, -1.5], atol=0.04)


def test_the_thesis_sampling_is_a_plain_fft_and_too_compact():
    lens = ps.SeidelLens.zemax_f5(sampling="thesis")
    axis = np.fft.fftfreq(256) * 2 * lens.resolution
    rho2 = axis[:, None] ** 2 + axis**2
    plain = abs(np.fft.ifft2((rho2 <= 1) * np.exp(2j * np.pi * 4.963 * rho2**2))) ** 2
    np.testing.assert_allclose(lens.psf(size=256), np.fft.fftshift(plain / plain.sum()), atol=1e-6)
    assert lens.psf(size=33).sum() == pytest.approx(0.98, abs=0.005)
    assert ps.SeidelLens.zemax_f5().psf(size=33).sum() == pytest.approx(0.77, abs=0.005)


def test_the_default_box_is_the_smallest_with_the_energy():
    lens = ps.SeidelLens.zemax_f5().scaled(0.25)
    size = lens.psf_size((0, 1))
    assert lens.psf((0, 1), size - 2).sum() < 0.98 <= lens.psf((0, 1)).sum()


def test_zernike_terms_equal_the_seidel_ones_that_they_amount_to():
    defocus = 1 / (2 * 3**0.5)  # Z₂⁰ = √3 (2ρ² − 1), and Z₁¹ = 2x.
    terms = {(2, 0): [[defocus, 0, defocus], [0, 0, 0], [defocus, 0, 0]], (1, 1): [[0, 0, 0, 0.5]]}
    seidel = ps.SeidelLens(defocus=1, field_curvature=1, distortion=1)
    np.testing.assert_allclose(
        ps.ZernikeLens(terms=terms).psf((0, 0.7), 21), seidel.psf((0, 0.7), 21), atol=1e-6
    )


@pytest.mark.parametrize(
    "bad", [{"f_number": 0}, {"wavelength": 550}, {"coma": np.nan}, {"sampling": "x"}]
)
def test_bad_lenses_are_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        ps.SeidelLens(**bad)


@pytest.mark.parametrize("waves", [1e9, float("nan")])
def test_aberrations_too_large_to_sample_are_refused(waves):
    with pytest.raises(ValueError, match=r"waves|finite"):
        ps.SeidelLens(defocus=waves).psf(size=9)
