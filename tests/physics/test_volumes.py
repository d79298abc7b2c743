"""The values of 3-D operators, against SciPy and matrices that are built entry by entry."""

from functools import cache

import numpy as np
import pytest
import torch
from scipy import interpolate, optimize, signal

import pnp_sv as ps
from pnp_sv.physics.engines import strips
from tests.helpers import apply, dense_blur, matrix

pytestmark = pytest.mark.filterwarnings("ignore::pnp_sv.physics.PSFWarning")
BOUNDARIES = ["open", "zero", "reflect", "circular"]


def random(*shape):
    return np.random.default_rng(sum(shape)).random(shape)


def spot(taps, widths):
    offsets = np.indices(taps).T - np.array(taps) // 2
    psf = np.exp(-np.square(offsets / widths).sum(-1) / 2).T
    return psf / psf.sum()


@pytest.mark.parametrize("taps", [(3, 5, 4), (12, 3, 3), (1, 1, 1)])
def test_one_psf_is_a_convolution_even_if_deeper_than_the_stack(taps):
    psf, x = random(*taps), random(5, 9, 30)
    box = tuple(slice(k // 2, k // 2 + n) for k, n in zip(taps, x.shape, strict=True))
    blurred = apply(ps.ShiftVaryingBlur(psf, x.shape, boundary="zero"), x)
    np.testing.assert_allclose(blurred, signal.convolve(x, psf / psf.sum())[box], atol=1e-12)


@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_each_voxel_spreads_by_its_trilinear_mix_of_the_grid(boundary):
    shape, psfs = (4, 5, 4), random(2, 3, 2, 3, 2, 3)
    knots = [np.linspace(0, n - 1, count) for n, count in zip(shape, psfs.shape, strict=False)]
    mix = interpolate.RegularGridInterpolator(knots, psfs)
    at = cache(lambda *source: mix(np.clip(source, 0, np.array(shape) - 1))[0])
    expected = dense_blur(lambda source, _: at(*source), shape, psfs.shape[3:], boundary)
    physics = ps.ShiftVaryingBlur(psfs, shape, boundary=boundary, normalize=False)
    np.testing.assert_allclose(matrix(physics.A, shape), expected, atol=1e-12)


def test_the_pieces_in_which_a_large_volume_is_filtered_do_not_show(monkeypatch):
    psfs, x = random(3, 2, 1, 2, 5, 4, 3), torch.tensor(random(2, 2, 9, 14, 40))
    whole = ps.ShiftVaryingBlur(psfs, x.shape[2:])
    expected = whole.A(x), whole.A_adjoint(x)
    monkeypatch.setattr(strips, "batch_pixels", lambda device: 5000)
    cut = ps.ShiftVaryingBlur(psfs, x.shape[2:])
    torch.testing.assert_close((cut.A(x), cut.A_adjoint(x)), expected)


@pytest.mark.parametrize(
    "flatten", [np.eye(3), np.diag([0, 1, 1]), [[0, 0, 0], [0.3, 1, 0], [0, 0, 1]]]
)
def test_scattered_psfs_give_the_nearest_point_of_their_hull(flatten):
    """Each PSF holds its own position, so a mix of them holds the place that it stands for."""
    places = 10 * random(9, 3) @ flatten + 1
    physics = ps.ShiftVaryingBlur(
        places[:, None, None], (12,) * 3, positions=places, normalize=False
    )
    for point in 16 * random(20, 3) - 2:
        shares = optimize.nnls(np.vstack([places.T, np.full(9, 1e4)]), [*point, 1e4])[0]
        np.testing.assert_allclose(physics.psf_at(*point)[0, 0], shares @ places, atol=1e-4)


@pytest.mark.parametrize("boundary", ["open", "circular"])
def test_a_crop_sees_what_that_part_of_the_sensor_sees(boundary):
    physics = ps.ShiftVaryingBlur(random(2, 2, 3, 3, 5, 3), (8, 12, 10), boundary=boundary)
    scene, part = (
        torch.tensor(random(1, 1, *physics.margin.scene)),
        physics.cropped((5, 0, 3), (3, 6, 4)),
    )
    expected = physics.observe(scene)[..., 5:, :6, 3:7]
    torch.testing.assert_close(part.observe(scene[..., 5:, :10, 3:9]), expected)


@pytest.mark.parametrize(("factor", "factors"), [(2, (1, 2, 2)), ((3, 1, 2), (3, 1, 2))])
def test_a_binned_operator_gives_the_binned_measurement(factor, factors):
    def binned(x):
        return torch.nn.functional.avg_pool3d(torch.tensor(x)[None], factors)[0].numpy()

    shape = 6, 8, 10
    physics = ps.ShiftVaryingBlur(random(5, 5, 5), shape, boundary="zero", voxel_size=(3, 1, 1))
    coarse = random(*np.floor_divide(shape, factors))
    expected = binned(apply(physics, np.kron(coarse, np.ones(factors))))
    np.testing.assert_allclose(apply(physics.binned(factor), coarse), expected, atol=1e-12)
    assert physics.binned(factor).voxel_size == tuple(np.multiply((3, 1, 1), factors))


def test_a_psf_that_was_sampled_more_finely_in_z_is_brought_to_the_stack():
    fine = spot((61, 11, 11), (6, 1.5, 1.5))
    sizes = {"voxel_size": (0.3, 0.1, 0.1), "psf_voxel_size": (0.1, 0.1, 0.1)}
    expected = np.pad(fine, [(1, 1), (0, 0), (0, 0)]).reshape(21, 3, 11, 11).sum(1)
    psf = ps.ShiftVaryingBlur(fine, (8, 16, 16), **sizes).psf_at(plane=0, row=0, col=0)
    np.testing.assert_allclose(psf, expected, atol=1e-9)


@pytest.mark.parametrize("boundary", ["open", "circular"])
def test_the_preconditioner_is_the_diagonal_of_the_normal_matrix_in_its_basis(boundary):
    physics = ps.ShiftVaryingBlur(random(7, 3, 4), (4, 5, 6), boundary=boundary)
    back = physics.backproject if boundary == "open" else physics.A_adjoint
    model = physics.squared_mtf(torch.ones(1, 1, 4, 5, 6).double())
    basis = np.kron(np.kron(*model.bases[:2]), model.bases[2])
    np.testing.assert_allclose(basis @ basis.T, np.eye(120), atol=1e-12)
    expected = np.square(matrix(back, physics.shape) @ basis.T).sum(0)
    np.testing.assert_allclose(model.diagonal.ravel(), expected, atol=1e-7)


@pytest.mark.parametrize(
    ("psfs", "settings", "cause"),
    [
        (np.ones((3, 3)), {}, r"one \(d, h, w\) PSF"),
        (np.ones((2, 2, 3, 3, 3)), {}, "depths, rows, cols"),
        (np.ones((2, 3, 3, 3)), {"positions": [(0, 0), (1, 1)]}, "planes, rows and columns"),
        (np.ones((3, 3, 3)), {"voxel_size": (1, 1)}, r"\(z, y, x\)"),
        (np.ones((3, 3, 3)), {"voxel_size": (0, 1, 1)}, "positive"),
        (np.ones((3, 3, 3)), {"psf_voxel_size": (1, 1, 1)}, "voxel_size too"),
        (np.fft.ifftshift(spot((9, 9, 9), 1)), {}, "fftshift"),
    ],
)
def test_bad_volumes_are_refused(psfs, settings, cause):
    with pytest.raises(ValueError, match=cause):
        ps.ShiftVaryingBlur(psfs, (4, 8, 8), **settings)


def test_operators_for_images_refuse_a_volume():
    with pytest.raises(ValueError, match=r"\(height, width\)"):
        ps.RingConvolution([np.ones((5, 5))], (4, 8, 8), radii=[0])
    with pytest.raises(ValueError, match="3-D blur"):
        ps.Mosaic(ps.ShiftVaryingBlur(np.ones((3, 3, 3)), (4, 8, 8)), "RGGB")
