"""What instruments' files state about the acquisition, and what becomes of it."""

import dataclasses
from xml.etree.ElementTree import fromstring, tostring

import nd2
import numpy as np
import pytest
import tifffile
import xisf
from astropy.io import fits
from astropy.wcs import WCS
from pylibCZIrw import czi
from scipy import ndimage

import pnp_sv as ps
from pnp_sv.sensor.clipping import level_near_white
from tests.io.vendors import write_czi, write_dng, write_lif

RNG = np.random.default_rng(0)
STACK = RNG.integers(1, 4096, (3, 2, 24, 30)).astype(np.uint16)
X_TRANS = "GGRGGBGGBGGRBRGRBGGGBGGRGGRGGBRBGBRG"


def test_a_czi_need_not_count_from_zero_nor_have_scenes_of_one_depth(tmp_path):
    write_czi(tmp_path / "a.czi", [STACK, STACK[:2]], first=3)
    for scene, expected in enumerate([STACK, STACK[:2]]):
        np.testing.assert_array_equal(ps.read_image(f"{tmp_path}/a.czi::{scene}").data, expected)


@pytest.mark.parametrize(
    ("words", "mode"),
    [
        ({"AcquisitionMode": "MultiPhotonMicroscopy"}, "two-photon"),
        (
            {"AcquisitionMode": "LaserScanningConfocalMicroscopy", "ChannelType": "AiryScanRawSr"},
            "Airyscan",
        ),
        ({"AcquisitionMode": "WideField", "ContrastMethod": "DIC"}, "transmitted light"),
    ],
)
def test_a_czis_mode_and_immersion(tmp_path, monkeypatch, words, mode):
    """ZEISS's library writes neither, so they are added to the description that it reads."""
    write_czi(tmp_path / "a.czi", [STACK])
    with czi.open_czi(str(tmp_path / "a.czi")) as file:
        root = fromstring(file.raw_metadata)
    for channel in root.iterfind(".//Dimensions/Channels/Channel"):
        channel.extend(fromstring(f"<{tag}>{word}</{tag}>") for tag, word in words.items())
    lens = "<Objectives><Objective><Immersion>Water</Immersion></Objective></Objectives>"
    root.find("Metadata/Information").append(fromstring(f"<Instrument>{lens}</Instrument>"))
    monkeypatch.setattr(czi.CziReader, "raw_metadata", tostring(root, "unicode"))
    stated = ps.read_image(tmp_path / "a.czi").metadata
    assert (stated.modes, stated.immersion) == ((mode, mode), 1.333)


def lif(folder, *edits):
    write_lif(folder / "a.lif", edits, one=STACK)
    return ps.read_image(folder / "a.lif").metadata


def test_a_lifs_modes_and_direction(tmp_path):
    assert (lif(tmp_path).modes, lif(tmp_path).z_direction) == (("confocal",) * 2, "inward")
    assert lif(tmp_path, ("NumericalA", 'IsSTEDActive="1" NumericalA')).modes == ("STED",) * 2
    assert lif(tmp_path, ('"488"', '"920"')).modes == ("confocal", "two-photon")
    assert lif(tmp_path, ("PMT 2", "PMT Trans")).modes == ("transmitted light", "confocal")
    downward = lif(tmp_path, ('Length="6e-7"', 'Length="-6e-7"'))
    assert (downward.z_direction, downward.z_step) == ("outward", pytest.approx(0.3))


def test_a_lifs_wavelength_scan_has_its_present_band(tmp_path):
    band = '<MultiBand Channel="1" LeftWorld="500" RightWorld="540"/>'
    stale = band.replace("500", "400").replace("540", "420")
    scan = f"<Spectro>{band}</Spectro><PreLambdaSpectro>{stale}</PreLambdaSpectro>"
    assert lif(tmp_path, (band, scan)).emissions == (0.65, 0.52)


def test_a_lifs_airy_units_are_scaled_to_each_channel(tmp_path):
    stated = 'PinholeAiry="1" EmissionWavelengthForPinholeAiryCalculation="580" NumericalA'
    units = lif(tmp_path, ("NumericalA", stated)).airy_units
    assert units == pytest.approx((580 / 650, 580 / 520))


@pytest.mark.parametrize(
    ("flags", "mode"),
    [
        (["fluorescence", "laserScanConfocal", "multiphoton"], "two-photon"),
        (["fluorescence", "camera", "iSIM"], "iSIM"),
        (["brightfield", "camera"], "transmitted light"),
    ],
)
def test_an_nd2s_mode_and_direction(shared, monkeypatch, flags, mode):
    """No public sample has these modes, so this one's description is changed."""
    path = shared / "formats/example-zstack.nd2"
    with nd2.ND2File(path) as file:
        described, (loop,) = file.metadata, file.experiment
    before = ps.read_image(path).metadata.z_direction
    assert before == ("inward" if loop.parameters.bottomToTop else "outward")
    described.channels[0].microscope.modalityFlags[:] = flags
    turned = dataclasses.replace(loop.parameters, bottomToTop=not loop.parameters.bottomToTop)
    monkeypatch.setattr(nd2.ND2File, "metadata", described)
    monkeypatch.setattr(nd2.ND2File, "experiment", [dataclasses.replace(loop, parameters=turned)])
    stated = ps.read_image(path).metadata
    assert (stated.modes, {before, stated.z_direction}) == ((mode,), {"inward", "outward"})


@pytest.mark.parametrize("share", [0.02, 0.3, 0.9])
def test_a_truncated_lif_or_nd2_is_said_to_be_that(tmp_path, share):
    write_lif(tmp_path / "a.lif", one=STACK, two=STACK)
    content = (tmp_path / "a.lif").read_bytes()
    (tmp_path / "a.lif").write_bytes(content[: int(share * len(content))])
    (tmp_path / "a.nd2").write_bytes(bytes.fromhex("dacebe0a") + bytes(int(share * 1000)))
    for name in "a.lif::two", "a.nd2":
        with pytest.raises(ValueError, match="it is truncated"):
            ps.read_image(f"{tmp_path}/{name}")


@pytest.mark.parametrize(
    ("pattern", "margin"),
    [
        (X_TRANS, 0),
        (X_TRANS, 8),
        (X_TRANS, 14),
        ("RRGGRRGGGGBBGGBB", 0),
        ("RRGGRRGGGGBBGGBB", 6),
        ("GRBG", 3),
    ],
)
def test_each_pixel_of_a_raw_file_has_the_filter_that_the_pattern_says(tmp_path, pattern, margin):
    def counts(tile, shape):
        levels = np.array([1000 * (1 + "RGB".index(colour)) for colour in tile], np.uint16)
        return np.tile(levels.reshape(int(len(tile) ** 0.5), -1), (48, 48))[: shape[0], : shape[1]]

    write_dng(
        tmp_path / "a.dng", np.pad(counts(pattern, (72, 72)), (margin, 0)), pattern, 1, margin
    )
    image = ps.read_image(tmp_path / "a.dng")
    np.testing.assert_array_equal(image.data, counts(image.metadata.mosaic, image.shape))


@pytest.mark.parametrize("full", [3400, 4095, 4130])
def test_pixels_that_fill_up_around_the_white_level_are_clipped(run, full):
    lamp = np.hypot(*np.ogrid[-24:24, -24:24]) < 7
    light = ndimage.gaussian_filter(600 + 6000.0 * lamp, 1.3)
    counts = np.minimum(RNG.poisson(light), RNG.normal(full, 10, light.shape))
    write_dng("a.dng", np.uint16(counts), "RGGB")
    run("deblur", "a.dng", "--fwhm", 3.06, "-o", "x.tif")
    assert tifffile.imread("x.tif")[ndimage.binary_erosion(lamp)].min() > 0.9 * full


def test_an_even_bright_surface_is_not_taken_for_clipping():
    rows, cols = np.ogrid[-1:1:300j, -1:1:300j]
    counts = RNG.poisson(14000 * (1 - 0.15 * (rows**2 + cols**2)))
    assert level_near_white(np.bincount(counts.ravel(), minlength=2**16), 16383, 0) is None


def test_a_stated_black_level_is_the_solvers_offset(run):
    write_dng("a.dng", np.uint16(64 + RNG.poisson(300, (32, 32))), "RGGB")
    run("deblur", "a.dng", "--fwhm", 2, "--solver", "wiener", "-o", "x.tif")
    assert '"offset": 64' in ps.read_image("x.tif").metadata.history[-1]


def test_an_xisfs_solution_row_order_and_keywords_reach_fits(through):
    def entry(name, kind, value):
        return name, {"id": name, "type": kind, "value": value, "length": np.size(value)}

    matrix, prefix = np.array([[-2e-4, 1e-5], [-1e-5, -2e-4]]), "PCL:AstrometricSolution:"
    properties = dict(
        [
            entry(prefix + "ReferenceCelestialCoordinates", "F64Vector", np.array([10.0, 41.0])),
            entry(prefix + "ReferenceImageCoordinates", "F64Vector", np.array([15.5, 12.5])),
            entry(prefix + "LinearTransformationMatrix", "F64Matrix", matrix),
        ]
    )
    properties[prefix + "LinearTransformationMatrix"] |= {"rows": 2, "columns": 2}
    keywords = {"ENDTIME": [{"value": "12.5", "comment": ""}]}
    described = {"XISFProperties": properties, "FITSKeywords": keywords}
    xisf.XISF.write("a.xisf", STACK[0, 0, ..., None], image_metadata=described)
    header = fits.getheader(through("a.xisf", "b.fits"))
    assert (header["ENDTIME"], header["ROWORDER"]) == (12.5, "TOP-DOWN")
    np.testing.assert_allclose(WCS(header).pixel_to_world_values(15, 12), (10, 41))
    np.testing.assert_allclose(WCS(header).pixel_scale_matrix, matrix)
