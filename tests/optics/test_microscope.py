import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import signal, special

import pnp_sv as ps
from pnp_sv.optics import SamplingWarning

pytestmark = pytest.mark.filterwarnings("ignore:undersampled", "ignore:.*cut off by the box")

OIL = ps.Microscope(na=1.4, wavelength=0.52, voxel_size=(0.2, 0.08, 0.08), immersion=1.518)
WET = replace(OIL, sample=1.38)
BOX = 11, 21, 21


def worst(psf, reference):
    """The largest difference as a share of the peak, when both have the same sum."""
    psf, reference = (np.asarray(p) / np.asarray(p).sum() for p in (psf, reference))
    return abs(psf - reference).max() / reference.max()


def binned(fine, factors):
    shape = [m for n, k in zip(fine.shape, factors, strict=True) for m in (n // k, k)]
    return fine.reshape(shape).sum(tuple(range(1, len(shape), 2)))


def steps(count, step, split):
    """The middles of ``split`` equal parts of each of ``count`` voxels."""
    return (np.arange(count * split) - count * split // 2) * step / split


def peer(scope, z, size, pixel, depth=0.0, wavelength=0.52):
    """The image by psfmodels of a point at a true ``depth``, for the focus drive at ``z``."""
    lens = scope.objective
    media = {"NA": lens.na, "ni": lens.immersion, "ni0": lens.immersion, "ns": lens.sample}
    media |= {"ng": scope.coverslip, "tg": scope.thickness}
    media |= {"ng0": scope.design_coverslip, "tg0": scope.design_thickness}
    # Its z equals the depth at the paraxial focus.
    z = z + depth - depth * lens.immersion / lens.sample
    psfmodels = pytest.importorskip("psfmodels")
    return psfmodels.vectorial_psf(z, size, pixel, depth, wavelength, media, normalize=False)


def test_a_low_aperture_gives_airys_pattern_integrated_over_oblong_pixels():
    scope = ps.Microscope(na=0.02, wavelength=0.5, voxel_size=(10, 6))
    v = 2 * np.pi * 0.02 / 0.5 * np.hypot.outer(steps(15, 10, 15), steps(21, 6, 15)).clip(1e-9)
    assert worst(scope.psf((15, 21))[0], binned((special.j1(v) / v) ** 2, (15, 15))) < 0.003


def test_the_axis_follows_a_squared_sinc_averaged_over_each_voxels_thickness():
    scope = ps.Microscope(na=0.1, wavelength=0.5, voxel_size=(60, 0.05, 0.05), immersion=1.33)
    axis = np.sinc(steps(15, 60, 41) * 0.1**2 / (2 * 1.33 * 0.5)) ** 2
    assert worst(scope.psf((15, 1, 1)).flatten(), binned(axis, [41])) < 0.003


def test_a_high_aperture_agrees_with_psfmodels():
    reference = peer(OIL, steps(11, 0.2, 5), 63, 0.08 / 3)
    assert worst(OIL.psf(BOX)[0], binned(reference, (5, 3, 3))) < 0.01


@pytest.mark.parametrize(
    ("changes", "depth"),
    [
        ({"sample": 1.38}, 6),
        ({"sample": 1.33, "na": 1.2}, 10),
        ({"sample": 1.33, "na": 0.9, "immersion": 1.0}, 10),
        ({"na": 1.2, "immersion": 1.333, "thickness": 180}, 0),
    ],
)
def test_layers_agree_with_psfmodels_about_the_plane_where_the_point_is_brightest(changes, depth):
    scope = replace(OIL, **changes)
    z = np.arange(-2, 16, 0.01)
    focus = z[peer(scope, z, 1, 0.01, depth).argmax()]
    reference = peer(scope, focus + steps(11, 0.2, 5), 63, 0.08 / 3, depth)
    psf = scope.psf(BOX, depth=focus if depth else 0)[0]
    assert psf.argmax() == psf.numel() // 2
    assert worst(psf, binned(reference, (5, 3, 3))) < 0.025
    assert worst(psf.flip(0), binned(reference, (5, 3, 3))) > 0.1


@pytest.mark.parametrize("pinhole", [0.3, 1, 2])
def test_a_confocal_is_its_excitation_times_the_emission_that_passes_the_pinhole(pinhole):
    scope = replace(OIL, pinhole=pinhole, excitation=0.47, voxel_size=(0.15, 0.06, 0.06))
    z, fine = steps(7, 0.15, 5), steps(47, 0.02, 9)
    disc = binned(np.hypot.outer(fine, fine) < 0.61 * pinhole * 0.52 / 1.4, (9, 9))
    passed = signal.fftconvolve(peer(scope, z, 33 + 46, 0.02), disc[None], "valid")
    reference = peer(scope, z, 33, 0.02, wavelength=0.47) * passed
    assert worst(scope.psf((7, 11, 11))[0], binned(reference, (5, 3, 3))) < 0.01


def test_only_points_at_the_coverslip_fill_the_aperture_beyond_the_samples_index():
    full, cut = (replace(OIL, na=na, sample=1.33) for na in (1.49, 1.33))
    assert worst(full.psf(BOX, depth=3), cut.psf(BOX, depth=3)) < 0.01
    z = np.arange(-1, 1, 0.005)
    focus = z[[peer(full, z, 1, 0.01).argmax()]]
    reference = binned(peer(full, focus, 63, 0.08 / 3)[0], (3, 3))
    assert worst(full.psf((21, 21))[0], reference) < 0.025 < worst(cut.psf((21, 21))[0], reference)


def test_each_channel_is_the_microscope_of_its_own_values():
    values = {"wavelength": (0.45, None, 0.6), "excitation": (0.405, None, 0.56)}
    psfs = replace(WET, **values, pinhole=(None, None, 1), depth=4).psf(BOX)
    assert torch.allclose(psfs[0], replace(WET, wavelength=0.45).psf(BOX, depth=4)[0])
    assert psfs[1, 5, 10, 10] == psfs[1].sum() == 1
    red = replace(WET, wavelength=0.6, excitation=0.56, pinhole=1, depth=4)
    assert torch.allclose(psfs[2], red.psf(BOX)[0])


def test_an_even_box_is_centred_on_index_size_over_two():
    for scope in WET, replace(WET, inward=False):
        assert (
            worst(scope.psf((10, 20, 20), depth=5), scope.psf(BOX, depth=5)[:, :10, :20, :20])
            < 1e-9
        )


def test_matched_indices_need_one_psf():
    physics = ps.ShiftVaryingBlur.from_lens(replace(OIL, depth=20), (40, 32, 32), psf_size=BOX)
    assert len(physics.positions) == 1
    assert worst(physics.kernels[0], OIL.psf(BOX)) < 1e-3


def test_the_depth_nodes_stand_for_every_plane():
    physics = ps.ShiftVaryingBlur.from_lens(WET, (40, 32, 32), psf_size=BOX)
    assert 2 < len(physics.positions) < 10
    for plane in range(0, 40, 3):
        true = WET.psf(BOX, depth=0.2 * plane)
        assert (physics.psf_at(plane, 3, 30) - true).norm() < 0.06 * true.norm()


def test_a_stack_that_runs_outward_is_the_mirror_image():
    x = torch.rand(1, 1, 16, 12, 12, generator=torch.Generator().manual_seed(0))
    inward, outward = (
        ps.ShiftVaryingBlur.from_lens(scope, (16, 12, 12), grid=(4, 1, 1), psf_size=BOX)
        for scope in (replace(WET, depth=2), replace(WET, depth=2, inward=False))
    )
    assert torch.allclose(outward.A(x.flip(2)).flip(2), inward.A(x), atol=1e-5)
    assert not torch.allclose(outward.A(x), inward.A(x), atol=1e-3)


@pytest.mark.parametrize("pinhole", [None, 1])
def test_the_default_box_leaves_out_only_faint_light(pinhole):
    scope = ps.Microscope(na=1.1, wavelength=0.52, voxel_size=(0.5, 0.11, 0.11), pinhole=pinhole)
    with warnings.catch_warnings(action="error", category=ps.physics.checks.PSFWarning):
        d, h, w = ps.ShiftVaryingBlur.from_lens(scope, (64, 512, 512)).psf_shape
    larger = scope.psf((d + 8, h + 80, w + 80))[0]
    assert 0.9 < larger[4:-4, 40:-40, 40:-40].sum() / larger[4:-4].sum() < 0.995
    peak = larger.max()
    larger[4:-4, 40:-40, 40:-40] = 0
    assert larger.max() < 0.002 * peak


def test_an_operator_keeps_its_microscope(tmp_path):
    scope = replace(WET, wavelength=np.float32([0.5, 0.625]), na=np.float32(1.25))
    ps.ShiftVaryingBlur.from_lens(scope, (4, 24, 24), psf_size=BOX).save(tmp_path / "a")
    physics = ps.load_physics(tmp_path / "a")
    assert (physics.channels, physics.voxel_size) == (2, (0.2, 0.08, 0.08))
    assert ps.Microscope(**physics.report["microscope"]) == scope
    assert "microscope" not in physics.binned(2).report


def test_a_plane_gets_the_psf_in_focus():
    physics = ps.ShiftVaryingBlur.from_lens(OIL, (64, 64))
    assert physics.voxel_size == (0.08, 0.08)
    reference = peer(OIL, np.zeros(1), 3 * physics.psf_shape[0], 0.08 / 3)[0]
    assert worst(physics.kernels[0, 0], binned(reference, (3, 3))) < 0.01


def test_coarse_voxels_are_warned_of():
    # λ / (4 NA) is 0.093 µm, and λ / (2 n (1 − cos α)) is 0.279 µm.
    def build(voxel, shape):
        ps.ShiftVaryingBlur.from_lens(replace(OIL, voxel_size=voxel), shape, psf_size=5)

    with pytest.warns(SamplingWarning, match="^undersampled: pixels of 0.1 µm .* 0.0929 µm;"):
        build((0.27, 0.1, 0.1), (8, 8, 8))
    with pytest.warns(SamplingWarning, match="^undersampled: Z steps of 0.3 µm .* 0.279 µm;"):
        build((0.3, 0.09, 0.09), (8, 8, 8))
    with warnings.catch_warnings(action="error"):
        build((0.27, 0.09, 0.09), (8, 8, 8))
        build((5, 0.09, 0.09), (8, 8))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"wavelength": 520}, "micrometres"),
        ({"wavelength": None}, "emission"),
        ({"wavelength": []}, "wavelength"),
        ({"voxel_size": (200, 65, 65)}, "micrometres"),
        ({"voxel_size": (2e-7, 6e-8, 6e-8)}, "micrometres"),
        ({"voxel_size": 0.1}, r"\(z, y, x\)"),
        ({"voxel_size": (np.nan, 0.1, 0.1)}, r"\(z, y, x\)"),
        ({"immersion": 1.33}, "must be larger"),
        ({"sample": "water"}, "refractive index"),
        ({"na": np.nan}, "numerical aperture"),
        ({"pinhole": 50}, "Airy units"),
        ({"depth": 1e4}, "depth"),
        ({"inward": "no"}, "True or False"),
        ({"wavelength": (0.5, 0.6), "pinhole": (1, 1, 1)}, "one for each channel"),
        ({"excitation": 0.92}, "multiphoton"),
    ],
)
def test_a_bad_microscope_names_the_cause(changes, cause):
    with pytest.raises(ValueError, match=cause):
        replace(OIL, **changes)


@pytest.mark.parametrize(
    ("lens", "settings", "cause"),
    [
        (replace(OIL, voxel_size=(0.1, 0.1)), {}, r"give \(z, y, x\)"),
        (OIL, {"grid": (3, 3, 3)}, "depth only"),
        (OIL, {"psf_size": (9, 9)}, "each axis"),
        (OIL, {"psf_size": 1001}, "at most"),
        (replace(OIL, sample=1, depth=2000), {}, "too many|too large"),
        (ps.SeidelLens(), {}, "Microscope"),
    ],
)
def test_a_bad_request_names_the_cause(lens, settings, cause):
    with pytest.raises(ValueError, match=cause):
        ps.ShiftVaryingBlur.from_lens(lens, (8, 16, 16), **settings)
