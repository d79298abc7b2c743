"""A block's part of an operator, against the operator of the whole frame."""

import tracemalloc

import numpy as np
import pytest
import torch

import pnp_sv as ps
from pnp_sv.pipeline.blocks.block import Block
from tests.helpers import apply, gaussian
from tests.physics.test_operators import IMAGES, assert_adjoint, deep, make, noise


def ring(rng, shape, k, **settings):
    psfs = [gaussian(13, 1.2), gaussian(13, 1.2, 2)]
    return ps.RingConvolution(psfs, shape, centre=(0.3 * shape[0], 0.6 * shape[1]), **settings)


def deeper(rng, shape, k, **settings):
    return ps.ShiftVaryingNeuralOperator.untrained(
        shape, psf_size=3, rank=2, layers=3, downsample=7, **settings
    )


def smooth_layers(rng, shape, k, **settings):
    kernels = np.array([[gaussian(5, 0.7), gaussian(5, 1, 0.6)]] * 2)[:, :, None]
    share = rng.random((2, 1, 1, 2, 5))
    maps = np.concatenate([share, 1 - share], 1), np.ones((2, 2, 1, 1, 1))
    return ps.ShiftVaryingNeuralOperator(kernels, *maps, shape, **settings)


CUTTABLE = [*(build for build in IMAGES if build.__name__ != "ring"), deeper, ring]
# A crop's rings have other radii than the whole frame's. Both are within 0.006 of the truth.
TOLERANCES = dict.fromkeys(CUTTABLE, 1e-12) | {ring: 0.006}


@pytest.mark.parametrize("mode", ["scattering", "gathering"])
@pytest.mark.parametrize("covers_scene", [False, True])
def test_a_cropped_product_convolution_is_that_part_of_the_whole(mode, covers_scene):
    rng = np.random.default_rng(0)
    maps = rng.random((2, 24, 23) if covers_scene and mode == "scattering" else (2, 20, 20))
    physics = ps.ProductConvolution(rng.random((2, 5, 4)), maps, (20, 20), mode=mode)
    scene = torch.from_numpy(rng.random((1, 1, 24, 23)))
    part = physics.cropped((1, 9), (8, 11)).observe(scene[..., 1:13, 9:])
    torch.testing.assert_close(part, physics.observe(scene)[..., 1:9, 9:])


@pytest.mark.filterwarnings("ignore::pnp_sv.physics.PSFWarning")
@pytest.mark.parametrize("build", CUTTABLE)
@pytest.mark.parametrize("boundary", ["open", "circular"])
def test_a_crop_is_that_part_of_the_whole(build, boundary, tmp_path):
    physics, tolerance = make(build, (70, 90), boundary=boundary), TOLERANCES[build]
    scene = torch.from_numpy(np.random.default_rng(0).random((1, 1, *physics.margin.scene)))
    for (top, left), shape in [((0, 0), (20, 25)), ((10, 40), (30, 30)), ((55, 1), (15, 89))]:
        physics.cropped((0, left), (70, 90 - left)).cropped((top, 0), shape).save(tmp_path / "a")
        part = ps.load_physics(tmp_path / "a")
        seen = part.observe(scene[..., top:, left:][..., *map(slice, part.margin.scene)])
        expected = physics.observe(scene)[..., top:, left:][..., *map(slice, shape)]
        np.testing.assert_allclose(seen, expected, rtol=0, atol=tolerance)
        psfs = (
            part.psfs_at(np.array([[7.0, 9]])),
            physics.psfs_at(np.array([[top + 7.0, left + 9]])),
        )
        np.testing.assert_allclose(*psfs, atol=1e-7)
        assert_adjoint(part)


@pytest.mark.filterwarnings("ignore::pnp_sv.physics.PSFWarning")
@pytest.mark.parametrize("build", CUTTABLE)
@pytest.mark.parametrize("solved", [np.s_[-9:12, 20:47], np.s_[-40:35, -5:10]])
def test_a_block_that_wraps_round_sees_what_the_circular_frame_sees(build, solved):
    physics = make(build, (30, 40), boundary="circular")
    block, x = Block((30, 40), solved, np.s_[0:5, 0:5]), np.random.default_rng(0).random((30, 40))
    part, _ = block.operator(physics)
    rows, cols = (
        axis + span.start for axis, span in zip(part.margin.coordinates, solved, strict=True)
    )
    seen = part.observe(torch.from_numpy(x[rows[:, None] % 30, cols % 40])[None, None])
    y = apply(physics, x)
    expected = block.gather(lambda box: y[box])
    np.testing.assert_array_equal(
        expected, y[np.r_[solved[0]][:, None] % 30, np.r_[solved[1]] % 40]
    )
    np.testing.assert_allclose(seen[0, 0], expected, rtol=0, atol=TOLERANCES[build])
    np.testing.assert_allclose(
        part.psf_at(-solved[0].start - 3, -solved[1].start + 25 * (solved[1].start > 0) + 5),
        physics.psfs_at(np.array([[27.0, 25 * (solved[1].start > 0) + 5]]))[0, 0],
        atol=1e-7,
    )
    assert_adjoint(part)


@pytest.mark.filterwarnings("ignore::pnp_sv.physics.PSFWarning")
@pytest.mark.parametrize("build", [ring, smooth_layers, deep])
@pytest.mark.parametrize("corner", [(0, 0), (29_990, 60_000), (99_000, 45_000)])
def test_the_memory_of_a_block_does_not_follow_the_frame(build, corner):
    physics = make(build, (100_000, 100_000))
    tracemalloc.start()  # It sees NumPy's memory, and the profiler sees torch's.
    with torch.profiler.profile(profile_memory=True) as profile:
        part = physics.cropped(corner, (48, 48))
        part.A(noise(1, 1, 48, 48, dtype=torch.float32))
        part.psf_grid((2, 2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    held = sum(event.self_cpu_memory_usage for event in profile.events())
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < max(held, largest, peak) < physics.footprint((48, 48)) + 400 * 64**2


def test_a_ring_too_large_for_one_piece_says_so():
    with pytest.raises(ValueError, match="solve in blocks"):
        make(ring, (20_000, 20_000)).observe(torch.zeros(()).expand(1, 1, 20_016, 20_016))
