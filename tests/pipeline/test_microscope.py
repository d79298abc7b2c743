import numpy as np
import pytest
import tifffile
from scipy import signal

import pnp_sv as ps
from pnp_sv.io import Metadata
from pnp_sv.pipeline.microscope import microscope_of

STATED = {"na": 1.4, "immersion": 1.515, "pixel_size": (0.06, 0.07), "z_step": 0.2}
STATED |= {"emissions": (0.52, 0.61), "excitations": (0.488, 0.561), "magnification": 100}


def stack(mode=None, axes="ZCYX", **changes):
    changes = {"modes": mode and (mode, mode)} | changes
    shape = [{"C": 2}.get(axis, 8) for axis in axes]
    return ps.Image(np.zeros(shape), axes, Metadata(**STATED | changes))


def test_the_file_is_read_and_one_note_says_what_was_assumed(caplog):
    scope = microscope_of(stack())
    assert (scope.na, scope.immersion, scope.voxel_size) == (1.4, 1.515, (0.2, 0.06, 0.07))
    assert (scope.wavelength, scope.pinhole, scope.sample) == ((0.52, 0.61), None, None)
    (note,) = caplog.messages
    read, assumed = note.split("assumed:")
    assert "NA 1.4, emission 0.52/0.61 µm" in read
    assert "wide-field" in assumed
    assert "--sample" in assumed


def test_arguments_win(caplog):
    given = {"na": 1.2, "immersion": 1.33, "sample": 1.38, "depth": 5, "inward": False}
    given |= {"wavelength": (0.5, 0.6), "excitation": (0.45, 0.55), "pinhole": (1, 2)}
    given |= {"voxel_size": (0.3, 0.1, 0.1)}
    assert microscope_of(stack(airy_units=(3, 3)), **given) == ps.Microscope(**given)
    assert "from the file" not in caplog.text
    assert microscope_of(stack(), voxel_size=(0.1, 0.1)).voxel_size == (0.2, 0.1, 0.1)
    assert microscope_of(stack(airy_units=(1, 1)), pinhole=0).pinhole is None


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (stack(airy_units=(0.8, 1.1), pinholes=(90, 90)), (0.8, 1.1)),
        (stack("wide-field", airy_units=(5, 5), pinholes=(90, 90)), None),
        (stack("confocal"), (1, 1)),
        # At 100×, the Airy disc of 0.52 µm light is 45.3 µm wide.
        (stack("spinning-disc", pinholes=(50, 50)), (1.103, 0.941)),
        (stack(airy_units=(1, None)), (1, None)),
    ],
)
def test_pinholes(image, expected):
    assert microscope_of(image).pinhole == pytest.approx(expected, abs=1e-3)


def test_the_mode_in_an_ome_tiff_outweighs_its_pinhole(tmp_path):
    ps.write_image(tmp_path / "a.ome.tif", stack("wide-field", pinholes=(50, 50)))
    ps.write_image(tmp_path / "b.ome.tif", stack("spinning-disc", pinholes=(50, 50)))
    assert microscope_of(ps.read_image(tmp_path / "a.ome.tif")).pinhole is None
    assert microscope_of(ps.read_image(tmp_path / "b.ome.tif")).pinhole[0] > 1


def test_a_channel_without_emission_is_not_sharpened(caplog):
    image = stack(emissions=(None, 0.6), channel_names=("DIC", "RFP"), airy_units=(1, 1))
    psfs = microscope_of(image).psf((5, 9, 9))
    assert psfs[0].max() == 1 > 10 * psfs[1].max()
    assert caplog.messages[0].endswith("lack of fluorescence: DIC")


def test_a_plane_needs_no_z_step():
    assert microscope_of(stack(axes="CYX", z_step=None)).voxel_size == (0.06, 0.07)


@pytest.mark.parametrize(
    ("changes", "missing"),
    [
        ({"na": None}, "add --na "),
        ({"z_step": None}, "add --voxel-size "),
        ({"na": None, "emissions": None, "pixel_size": None}, "--na, --wavelength, --voxel-size"),
    ],
)
def test_what_is_missing_is_named_with_the_other_routes(changes, missing, caplog):
    with pytest.raises(ValueError, match=f"{missing}.*--psf FILE.*calibrate"):
        microscope_of(stack(**changes))
    assert not caplog.messages


def test_what_does_not_fit_the_image_is_refused():
    with pytest.raises(ValueError, match="3 values of --wavelength for 2 channels"):
        microscope_of(stack(), wavelength=(0.4, 0.5, 0.6))
    with pytest.raises(ValueError, match="multiphoton"):
        microscope_of(stack(excitations=(0.92, 0.92)))


@pytest.mark.parametrize(
    ("name", "reader", "na", "wavelength", "pinhole"),
    [
        ("example-multichannel.nd2", "nd2", 0.75, (None, 0.45, 0.512, 0.595), None),
        ("CD_s_1_t_3_c_2_z_5.czi", "pylibCZIrw", 1.2, (0.568, 0.517), None),
        # It states 0.805 Airy units at 580 nm.
        ("xz-example.lif::xzy", "liffile", 1.3, (0.517, 0.659), (466.8 / 517, 466.8 / 659.2)),
    ],
)
def test_vendors_files(shared, name, reader, na, wavelength, pinhole):
    pytest.importorskip(reader)
    scope = microscope_of(ps.read_image(shared / "formats" / name))
    assert scope.na == na
    assert scope.wavelength == pytest.approx(wavelength, abs=1e-3)
    assert scope.pinhole == pytest.approx(pinhole, abs=1e-3)


def test_a_wide_field_psf_spans_the_stack_as_far_as_the_memory_allows():
    optics, shape = {"na": 1.2, "wavelength": 0.52, "voxel_size": (0.3, 0.1, 0.1)}, (40, 128, 128)
    wide, confocal = ps.Microscope(**optics), ps.Microscope(**optics, pinhole=1)
    depth, *across = wide.psf_size(shape)
    assert (depth, min(across) >= 128) == (2 * 40 - 1, True)
    assert confocal.psf_size(shape)[0] < 40
    assert np.prod(wide.psf_size(shape, memory=5e8)) < np.prod(wide.psf_size(shape))


def test_the_command_takes_the_psfs_box(run):
    np.save("y.npy", np.random.default_rng(0).poisson(50, (6, 24, 24)))
    optics = "--na", 1.2, "--wavelength", 0.52, "--voxel-size", "0.2,0.1,0.1", "--axes", "ZYX"
    words = "deblur", "y.npy", *optics, "--solver", "wiener", "-o", "x.tif", "--psf-size"
    run(*words, "7,1.5", refused="give whole numbers")
    run(*words, "7,15,13", "--save-psf", "scope.safetensors")
    assert ps.load_physics("scope.safetensors").psf_shape == (7, 15, 13)


OPTICS = "--na", 1.0, "--voxel-size", "0.3,0.1,0.1", "--psf-size", "5,9,9", "--solver", "wiener"
COUNTS = np.float32(np.random.default_rng(0).poisson(50, (6, 2, 24, 24)))


def write_ome(name, **channels):
    metadata = {"axes": "ZCYX", "Channel": {"EmissionWavelength": [520.0] * 2} | channels}
    tifffile.imwrite(name, COUNTS, metadata=metadata)


@pytest.mark.parametrize(
    ("word", "mode"),
    [
        ("MultiPhotonMicroscopy", "two-photon"),
        ("STED", "STED"),
        ("StructuredIllumination", "SIM"),
        ("SPIM", "light-sheet"),
    ],
)
def test_a_mode_that_is_not_modelled_is_refused_with_the_routes_that_work(run, word, mode):
    write_ome("a.ome.tif", AcquisitionMode=["WideField", word])
    said = run("deblur", "a.ome.tif", *OPTICS, "-o", "x.ome.tif", refused=f"mode is {mode},").output
    assert all(route in said for route in ("--psf FILE", "--fwhm", "--pinhole"))
    run("deblur", "a.ome.tif", "--fwhm", "2,2,2", "--solver", "wiener", "-o", "x.ome.tif")
    assert f'AcquisitionMode="{word}"' in tifffile.tiffcomment("x.ome.tif")


@pytest.mark.parametrize("route", [OPTICS, ("--fwhm", "2,2,2", "--solver", "wiener")])
@pytest.mark.parametrize(
    "words",
    [
        {"ContrastMethod": ["DIC", "Fluorescence"]},
        {"AcquisitionMode": ["BrightField", "WideField"]},
    ],
)
def test_transmitted_light_passes_through_though_it_states_an_emission(run, route, words):
    write_ome("a.ome.tif", **words)
    run("deblur", "a.ome.tif", *route, "-o", "x.ome.tif")
    result = tifffile.imread("x.ome.tif")
    np.testing.assert_array_equal(result[:, 0], COUNTS[:, 0])
    assert result[:, 1].std() < COUNTS[:, 1].std() / 2


def test_a_stack_from_the_top_down_has_its_psfs_the_other_way_round():
    def psfs(direction, **given):
        image = stack(z_direction=direction)
        scope = microscope_of(image, sample=1.33, depth=10, **given)
        return ps.ShiftVaryingBlur.from_lens(scope, (8, 8, 8), grid=(2, 1, 1), psf_size=9).kernels

    inward, outward = psfs("inward"), psfs("outward")
    np.testing.assert_allclose(outward, inward.flip(0, 2), atol=1e-6)
    assert abs(outward - inward).max() > 0.1 * inward.max()
    np.testing.assert_array_equal(psfs("outward", inward=True), inward)


def test_a_vertical_section_has_the_blur_of_a_specimen_that_is_even_along_y():
    stated = {"emissions": (0.52,), "excitations": None, "airy_units": (1,)}
    section = stack(axes="ZX", **stated)
    source = ps.pipeline.OperatorSource(ps.pipeline.BlurSettings(psf_size=(5, 7, 7)))
    physics = source.operator(section)
    scene = np.random.default_rng(0).random((12, 14))
    psf = microscope_of(section).psf((5, 7, 7)).numpy().reshape(5, 7, 7)
    expected = signal.convolve(np.repeat(scene[:, None], 7, 1), psf / psf.sum(), "valid")[:, 0]
    found = signal.convolve(scene, physics.psf_at(4, 4), "valid")
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_real_vertical_section_is_restored_from_its_own_optics(run, shared):
    path = shared / "formats/xz-example.lif::xz"
    run("deblur", path, "-o", "x.ome.tif")
    before, after = (
        ps.read_image(name).with_axis("Y").with_axis_order("CZYX").data
        for name in (path, "x.ome.tif")
    )
    np.testing.assert_allclose(after.sum((1, 2, 3)), before.sum((1, 2, 3)), rtol=0.02)
    # In the channel of small beads, the peaks are higher and the background is quieter.
    assert np.quantile(after[1], 0.999) > 1.2 * np.quantile(before[1], 0.999)
    assert np.median(abs(np.diff(after[1]))) < np.median(abs(np.diff(1.0 * before[1]))) / 2
