"""Each operator against a definition written out by hand, SciPy or deepinv."""

from functools import cache

import deepinv
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, signal
from scipy.interpolate import LinearNDInterpolator, RegularGridInterpolator

import pnp_sv as ps
from pnp_sv.physics import PSFWarning
from pnp_sv.physics.resampling import resample_psfs
from tests.helpers import apply, dense_blur, gaussian, lens_blur, matrix, photo

pytestmark = pytest.mark.filterwarnings("ignore::pnp_sv.physics.PSFWarning")
problems = given(
    shape=st.tuples(st.integers(2, 8), st.integers(2, 8)),
    k=st.tuples(st.integers(1, 9), st.integers(1, 6)),
    boundary=st.sampled_from(["open", "zero", "reflect", "circular"]),
)


def unit(psfs):
    return psfs / psfs.sum((-2, -1), keepdims=True)


def held(maps, place):
    return maps[..., *np.clip(place, 0, np.array(maps.shape[-2:]) - 1)][..., None, None]


@problems
def test_an_uneven_grid_in_any_order_matches_the_dense_matrix(shape, k, boundary):
    rng = np.random.default_rng(0)
    rows, cols, psfs = [-1, 1.5, 5], [1, 3.2], rng.random((3, 2, *k))
    mix = RegularGridInterpolator((rows, cols), unit(psfs))
    at = cache(lambda *place: mix(np.clip(place, [-1, 1], [5, 3.2]))[0])
    positions, order = np.array([(r, c) for r in rows for c in cols]), rng.permutation(6)
    physics = ps.ShiftVaryingBlur(
        psfs.reshape(6, *k)[order], shape, positions=positions[order], boundary=boundary
    )
    expected = dense_blur(lambda source, _: at(*source), shape, k, boundary)
    np.testing.assert_allclose(matrix(physics.A, shape), expected, atol=1e-12)


@pytest.mark.parametrize("mode", ["scattering", "gathering"])
@problems
def test_product_convolution_matches_the_dense_matrix(mode, shape, k, boundary):
    rng = np.random.default_rng(0)
    kernels, weights = rng.normal(size=(2, *k)), rng.normal(size=(2, *shape))
    physics = ps.ProductConvolution(kernels, weights, mode=mode, boundary=boundary)

    def tap(source, sensor):
        return (kernels * held(weights, source if mode == "scattering" else sensor)).sum(0)

    np.testing.assert_allclose(
        matrix(physics.A, shape), dense_blur(tap, shape, k, boundary), atol=1e-12
    )


@problems
@pytest.mark.parametrize(("rank", "grid"), [(2, (3, 2)), (40, (1, 1))])
def test_a_neural_layer_matches_the_dense_matrix(shape, k, boundary, rank, grid):
    rng = np.random.default_rng(0)
    kernels, maps = rng.normal(size=(rank, *k)), rng.normal(size=(2, rank, 3, 2))
    maps[1] = maps[1, :, : grid[0], : grid[1]]
    before, after = ndimage.zoom(maps, (1, 1, shape[0] / 3, shape[1] / 2), order=1, mode="nearest")
    parts = (part[None, :, None] for part in (kernels, maps[0], maps[1, :, : grid[0], : grid[1]]))
    physics = ps.ShiftVaryingNeuralOperator(*parts, shape, boundary=boundary)
    expected = dense_blur(
        lambda a, b: (kernels * held(before, a) * held(after, b)).sum(0), shape, k, boundary
    )
    np.testing.assert_allclose(matrix(physics.A, shape), expected, atol=1e-5)


def test_neural_layers_compose_and_every_parameter_learns():
    physics = ps.ShiftVaryingNeuralOperator.untrained(
        (9, 8), psf_size=3, rank=2, layers=2, downsample=4, boundary="circular"
    )
    first, second = (
        ps.ShiftVaryingNeuralOperator(
            *(p[i : i + 1] for p in physics.parameters()), (9, 8), boundary="circular"
        )
        for i in range(2)
    )
    np.testing.assert_allclose(
        matrix(physics.A, (9, 8)), matrix(second.A, (9, 8)) @ matrix(first.A, (9, 8)), atol=1e-12
    )
    assert physics.parameter_count == 2 * 2 * (2 * 3 * 2 + 9)
    physics.requires_grad_().A(torch.rand(1, 1, 9, 8)).square().sum().backward()
    assert all(p.grad.abs().min() > 0 for p in physics.parameters())


def test_scattered_points_mix_linearly_and_the_rim_holds_outside():
    rng = np.random.default_rng(0)
    positions, psfs = (
        np.array([[3, 3], [4, 14], [15, 2], [13, 13], [8, 7.5]]),
        rng.random((5, 3, 4)),
    )
    physics = ps.ShiftVaryingBlur(psfs, (18, 17), positions=positions, boundary="zero")
    inside = LinearNDInterpolator(positions, unit(psfs))
    for point in ([5, 5], [12, 11], [8, 7.5]):
        np.testing.assert_allclose(physics.psf_at(*point), inside(point)[0], atol=1e-12)
    np.testing.assert_allclose(physics.psf_at(0, 0), unit(psfs)[0])
    at = cache(lambda *place: physics.psf_at(*place).numpy())
    expected = dense_blur(lambda source, _: at(*source), (18, 17), (3, 4), "zero")
    np.testing.assert_allclose(matrix(physics.A, (18, 17)), expected, atol=1e-12)


def test_points_on_one_line_mix_along_it():
    psfs = unit(np.random.default_rng(0).random((3, 3, 3)))
    physics = ps.ShiftVaryingBlur(psfs, (9, 9), positions=[[8, 8], [0, 0], [4, 4]])
    np.testing.assert_allclose(physics.psf_at(0, 4), (psfs[1] + psfs[2]) / 2)


@pytest.mark.parametrize("k", [(4, 6), (5, 3), (1, 5)])
def test_every_operator_agrees_on_centre_and_orientation(k):
    psf, image = (
        unit(np.random.default_rng(0).random(k) ** 3),
        np.random.default_rng(1).random((15, 14)),
    )
    expected = signal.convolve2d(image, psf)[k[0] // 2 :, k[1] // 2 :][:15, :14]
    one, ones = np.ones((1,) * 5), np.ones((1, 15, 14))
    for physics in (
        ps.ShiftVaryingBlur(psf, (15, 14), boundary="zero"),
        ps.ShiftVaryingBlur(np.tile(psf, (3, 4, 1, 1)), (15, 14), boundary="zero"),
        ps.ProductConvolution(psf[None], ones, boundary="zero"),
        ps.ProductConvolution(psf[None], ones, boundary="zero", mode="gathering"),
        ps.MaskedMotionBlur(psf, ones[0], boundary="zero"),
        ps.ShiftVaryingNeuralOperator(psf[None, None, None], one, one, (15, 14), boundary="zero"),
    ):
        np.testing.assert_allclose(apply(physics, image), expected, atol=1e-6)


def test_a_comb_at_the_nodes_shows_each_nodes_own_psf():
    psfs = unit(np.random.default_rng(0).random((3, 4, 5, 6)))
    comb = np.zeros((21, 31))
    comb[::10, ::10] = 1
    blurred = np.pad(
        apply(ps.ShiftVaryingBlur(psfs, comb.shape, boundary="zero"), comb),
        3,
        constant_values=np.nan,
    )
    for i, j in np.ndindex(3, 4):
        assert np.nanmax(abs(blurred[10 * i + 1 :, 10 * j :][:5, :6] - psfs[i, j])) < 1e-12


def test_channels_have_their_own_psfs_and_vignetting_can_be_kept():
    rng = np.random.default_rng(0)
    psfs, x = rng.random((2, 2, 3, 3, 3)), torch.from_numpy(rng.random((2, 3, 8, 9)))
    physics = ps.ShiftVaryingBlur(psfs, (8, 9), normalize=False)
    np.testing.assert_allclose(physics.psf_at(7, 0), psfs[1, 0])
    for c in range(3):
        alone = ps.ShiftVaryingBlur(psfs[:, :, c], (8, 9), normalize=False)
        torch.testing.assert_close(physics.A(x)[:, [c]], alone.A(x[:, [c]]))
        torch.testing.assert_close(physics.channel(c).A(x), alone.A(x))


def test_values_equal_deepinvs():
    kernels, weights, x = torch.rand(3, 5, 5), torch.rand(3, 16, 16), torch.rand(1, 1, 16, 16)
    theirs = deepinv.physics.SpaceVaryingBlur(kernels[None, None], weights[None, None], "circular")
    torch.testing.assert_close(
        ps.ProductConvolution(kernels, weights, boundary="circular").A(x), theirs.A(x)
    )


@pytest.mark.parametrize("boundary", ["open", "zero", "circular"])
def test_compression_at_full_rank_is_exact(boundary):
    blur = ps.ShiftVaryingBlur(
        np.random.default_rng(0).random((2, 3, 4, 5)), (9, 10), boundary=boundary
    )
    full = ps.ProductConvolution.from_blur(blur, rank=6)
    np.testing.assert_allclose(matrix(full.A, (9, 10)), matrix(blur.A, (9, 10)), atol=1e-9)


def test_compression_meets_the_error_that_it_is_given_and_keeps_the_flux():
    blur = ps.ShiftVaryingBlur.from_lens(
        ps.SeidelLens.zemax_f5().scaled(0.15), (128, 128), psf_size=25
    )
    ranks = []
    for error in (0.01, 0.003, 0.001):
        short = ps.ProductConvolution.from_blur(blur, error=error)
        assert short.error <= error
        assert np.std(apply(short, photo(128)) - apply(blur, photo(128))) < 1.5 * error
        assert short.psf_at(20, 90).sum() == pytest.approx(1)
        ranks.append(short.rank)
    assert ranks[0] < ranks[1] < ranks[2] < 60


def test_masked_motion_leaves_the_rest_alone():
    mask, image = np.zeros((32, 32)), photo(32)
    mask[:, :12] = 1
    blurred = apply(ps.MaskedMotionBlur(ps.motion_kernel(6), mask), image)
    np.testing.assert_allclose(blurred[:, 16:], image[:, 16:], atol=1e-12)
    streak = ndimage.convolve1d(image, [0.5, 1, 1, 1, 1, 1, 0.5], mode="mirror") / 6
    np.testing.assert_allclose(blurred[:, :8], streak[:, :8], atol=0.01)
    assert ps.motion_kernel(6, 45)[1, 5] > ps.motion_kernel(6, 45)[1, 1]


@pytest.mark.parametrize("centre", [None, (10.3, 30.0), (-6.0, 12.0)])
def test_ring_convolution_matches_psfs_placed_pixel_by_pixel(centre):
    shape, k = (30, 40), 19
    rows, cols = np.indices((k, k)) - k // 2

    def comet(radius, angle):
        turned = (cols + 1j * rows) * np.exp(-1j * angle)
        tail = np.exp(-((turned.real - 2) ** 2) / 8 - turned.imag**2 / 3)
        return (1 - radius / 60) * gaussian(k, 1.3) + radius / 60 * tail / tail.sum()

    physics = ps.RingConvolution(
        [comet(0, 0), comet(60, 0)], shape, radii=[0, 60], centre=centre, boundary="zero"
    )
    image, expected = np.random.default_rng(0).random(shape), np.zeros(np.add(shape, k - 1))
    for (row, col), value in np.ndenumerate(image):
        offset = col - physics.centre[1] + 1j * (row - physics.centre[0])
        expected[row : row + k, col : col + k] += value * comet(abs(offset), np.angle(offset))
    assert abs(apply(physics, image) - expected[9:-9, 9:-9]).max() < 0.006


def test_a_crop_and_a_binned_frame_see_what_the_whole_sensor_sees():
    physics, image = lens_blur(64), ndimage.gaussian_filter(photo(64), 1)
    whole = apply(physics, image)
    part = apply(physics.cropped((5, 20), (50, 40)), image[5:55, 20:60])
    np.testing.assert_allclose(part[8:-8, 8:-8], whole[13:47, 28:52], atol=1e-12)
    small = image.reshape(32, 2, 32, 2).mean((1, 3))
    binned = apply(physics, np.kron(small, np.ones((2, 2)))).reshape(32, 2, 32, 2).mean((1, 3))
    np.testing.assert_allclose(
        apply(physics.binned(2), small)[4:-4, 4:-4], binned[4:-4, 4:-4], atol=0.002
    )
    with pytest.raises(ValueError, match=r"50×50 crop .* 64×64"):
        physics.cropped((20, 0), (50, 50))


@pytest.mark.parametrize("ratio", [0.5, 1.5])
def test_resampling_keeps_sum_centre_and_width(ratio):
    psf = resample_psfs(gaussian(32, 3), (ratio, ratio))
    assert psf.sum() == pytest.approx(1)
    assert abs(psf - gaussian(len(psf), 3 / ratio)).max() < 0.03 * psf.max()


@pytest.mark.parametrize(
    ("psfs", "settings", "cause"),
    [
        (np.full((3, 3), np.nan), {}, "NaN"),
        (np.zeros((3, 3)), {}, "sum of 0"),
        (np.array([[1.0, -1]]), {}, "sum of 0"),
        (np.ones((4, 3, 3)), {}, "no positions"),
        (np.ones((4, 3, 3)), {"positions": [[0, 0], [1, 1]]}, "2 positions"),
        (np.ones((2, 3, 3)), {"positions": [[1, 1], [1, 1]]}, "2 times"),
        (np.ones((3, 3)), {"boundary": "mirror"}, "circular"),
        (np.ones((3, 3), complex), {}, "real numbers"),
    ],
)
def test_bad_psfs_are_refused_with_the_cause(psfs, settings, cause):
    with pytest.raises(ValueError, match=cause):
        ps.ShiftVaryingBlur(psfs, (8, 8), **settings)


@pytest.mark.parametrize(
    ("psf", "finding"),
    [
        (np.roll(gaussian(31, 1.5), 9, 1), "off centre"),
        (gaussian(9, 3), "cut off"),
    ],
)
def test_a_suspicious_psf_is_used_as_given_with_a_warning(psf, finding):
    with pytest.warns(PSFWarning, match=finding) as caught:
        physics = ps.ShiftVaryingBlur(psf, (40, 40))
    assert len(caught) == 1
    np.testing.assert_allclose(physics.psf_at(3, 3), unit(psf))


@pytest.mark.parametrize("shape", [(64, 48), (37, 50)])
def test_the_preconditioner_of_one_circular_psf_is_the_exact_inverse(shape):
    rng = np.random.default_rng(0)
    physics = ps.ShiftVaryingBlur(unit(rng.random((5, 7))), shape, boundary="circular")
    u = torch.tensor(rng.standard_normal((1, 1, *shape))).float()
    inverse = physics.squared_mtf(u).inverse(torch.tensor(0.01))
    found = inverse(physics.A(physics.A_adjoint(u)) + 0.01 * u)
    torch.testing.assert_close(found, u, atol=1e-4, rtol=0)
