"""PSF files whose sampling, order or axes differ from those of the image."""

import warnings
from pathlib import Path

import numpy as np
import pytest
import tifffile
from astropy.io import fits
from photutils.psf import GriddedPSFModel
from scipy.special import erf

import pnp_sv as ps
from pnp_sv.io import Metadata
from pnp_sv.pipeline import BlurSettings, OperatorSource
from tests.helpers import gaussian

pytestmark = pytest.mark.filterwarnings("ignore::pnp_sv.physics.PSFWarning")

SPOT = gaussian(9, 1.2)
TAILED = np.multiply.outer([0.0, 0.1, 0.2, 0.4, 0.25, 0.05], SPOT)


def volume(axes="ZYX", **stated):
    shape = [3 if axis == "C" else 12 for axis in axes]
    return ps.Image(np.zeros(shape), axes, Metadata(pixel_size=(0.1, 0.1), **stated))


def operator(path, image, **options):
    return OperatorSource(BlurSettings(psf=Path(path), **options)).operator(image)


def write_stdpsf(path, rows, cols, packed):
    """Each PSF has a width of its own."""
    widths = 4 * np.linspace(0.7, 1.2, len(rows) * len(cols))
    psfs = np.float32([np.roll(gaussian(41, w, 4), 1, 1) for w in widths])
    cards = {"NYPSFS": len(rows), "NXPSFS": len(cols)}
    for card, knots in ("JPSFY", rows), ("IPSFX", cols):
        if packed:
            groups = zip("ABCD", np.reshape(knots, (-1, 5)), strict=False)
            cards |= {f"{card}{letter}5": " ".join(map(str, five)) for letter, five in groups}
        else:
            cards |= {f"{card}{i:02d}": int(knot) for i, knot in enumerate(knots, 1)}
    fits.writeto(path, psfs, fits.Header(cards))


def knots(count, side, detectors):
    one = np.linspace(0, side, count).astype(int)
    return np.concatenate([one + side * i for i in range(detectors)])


@pytest.mark.parametrize(
    ("rows", "cols", "side", "detector"),
    [
        (knots(3, 1014, 1), knots(3, 1014, 1), 1014, None),
        (knots(4, 2048, 2), knots(7, 2048, 1), 2048, 2),
        (knots(3, 800, 2), knots(3, 800, 2), 800, 1),
        (knots(3, 800, 2), knots(3, 800, 2), 800, 4),
        (knots(5, 2048, 2), knots(5, 2048, 4), 2048, 7),
    ],
)
def test_an_stdpsf_library_is_read_as_photutils_does(tmp_path, rows, cols, side, detector):
    write_stdpsf(path := tmp_path / "library.fits", rows, cols, packed=len(cols) == 20)
    with warnings.catch_warnings(action="ignore"):
        model = GriddedPSFModel.read(str(path), format="stdpsf", detector_id=detector)
    frame = ps.Image(np.broadcast_to(0, (side, side)), "YX")
    physics = operator(f"{path}::detector{detector}" if detector else path, frame, normalize=False)
    down, across = np.mgrid[-5:6, -5:6]
    for row, col in (100, 700), (650, 30):
        expected = model.evaluate(col + across, row + down, 16, col, row)
        np.testing.assert_allclose(physics.psf_at(row, col), expected, atol=1e-5)
    if detector:
        with pytest.raises(ValueError, match="::detector1"):
            operator(path, frame)


def test_one_oversampled_psf_is_summed_over_the_detectors_pixels(tmp_path):
    def integrated(edges):
        profile = np.diff(erf(edges / 2**0.5)) / 2
        return np.outer(profile, profile)

    fine, coarse = integrated(np.arange(-22, 23) / 4), integrated(np.arange(-5.5, 6))
    cards = fits.Header({"OVERSAMP": 4, "DET_SAMP": 4})
    hdus = fits.PrimaryHDU(fine, cards), fits.ImageHDU(coarse, cards, name="DET_SAMP")
    hdus[0].name = "OVERSAMP"
    fits.HDUList(list(hdus)).writeto(tmp_path / "a.fits")
    for name in "OVERSAMP", "DET_SAMP":
        physics = operator(f"{tmp_path}/a.fits::{name}", ps.Image(np.zeros((20, 20)), "YX"))
        np.testing.assert_allclose(physics.psf_at(0, 0), coarse, atol=1e-6)


def test_three_planes_that_were_saved_as_rgb_are_depths(tmp_path, caplog):
    psf, path = TAILED[2:5], tmp_path / "psf.tif"
    tifffile.imwrite(path, np.float32(psf), photometric="rgb", planarconfig="separate")
    np.testing.assert_allclose(operator(path, volume()).psf_at(0, 0, 0), psf / psf.sum(), atol=1e-7)
    assert operator(path, volume("ZCYX")).psf_shape == (9, 9)  # One for each of three channels.
    assert "--psf-axes" in caplog.text
    tifffile.imwrite(path, np.float32([SPOT] * 3), photometric="rgb", planarconfig="separate")
    assert operator(path, volume()).psf_shape == (9, 9)


def test_a_pedestal_comes_off_before_the_psf_is_resampled(tmp_path):
    stated = Metadata(pixel_size=(0.07, 0.07))
    for name, level in ("clean.tif", 0), ("raised.tif", 0.002):
        ps.write_image(tmp_path / name, ps.Image(gaussian(21, 1.5) + level, "YX", stated))
    clean, raised = (
        operator(tmp_path / name, volume("YX")) for name in ("clean.tif", "raised.tif")
    )
    np.testing.assert_allclose(raised.kernels, clean.kernels, atol=1e-6)
    assert operator(tmp_path / "raised.tif", volume("YX"), psf_background=0).kernels.min() > 1e-5


@pytest.mark.parametrize(
    ("psf_step", "step", "who"), [(0.2, None, "psf.ome.tif"), (None, 0.3, "image")]
)
def test_a_z_step_that_only_one_of_them_states_is_said(tmp_path, caplog, psf_step, step, who):
    ps.write_image(tmp_path / "psf.ome.tif", ps.Image(TAILED, "ZYX", Metadata(z_step=psf_step)))
    operator(tmp_path / "psf.ome.tif", volume(z_step=step))
    assert f"{who} states a Z step, of {psf_step or step} µm" in caplog.text


def test_a_psf_from_a_stack_that_ran_the_other_way_is_turned_over(run):
    ps.write_image("psf.ome.tif", ps.Image(TAILED, "ZYX", Metadata(z_direction="inward")))
    ps.write_image("x.ome.tif", volume(z_direction="inward"))
    run(
        "simulate",
        "x.ome.tif",
        "--psf",
        "psf.ome.tif",
        "-o",
        "y.tif",
        "--save-psf",
        "a.safetensors",
    )
    for path in "psf.ome.tif", "a.safetensors":
        for direction, profile in [
            ("inward", [0, 0.1, 0.2, 0.4, 0.25, 0.05]),
            ("outward", [0, 0.05, 0.25, 0.4, 0.2, 0.1, 0]),
        ]:
            psf = operator(path, volume(z_direction=direction)).psf_at(0, 0, 0)
            np.testing.assert_allclose(psf.sum((1, 2)), profile, atol=1e-7)


@pytest.mark.parametrize("target", ["x.tif", "x.ome.tif"])
def test_what_was_solved_as_z_is_written_as_z(run, target):
    counts = np.float32(np.random.default_rng(0).poisson(50, (16, 12, 12)))
    tifffile.imwrite("plain.tif", counts, metadata=None, photometric="minisblack")
    ps.write_image("psf.tif", ps.Image(TAILED, "ZYX", Metadata(pixel_size=(0.1, 0.1), z_step=0.3)))
    options = "--psf", "psf.tif", "--pixel-size", 0.1, "--solver", "wiener"
    run("deblur", "plain.tif", *options, "-o", target)
    with tifffile.TiffFile(target) as file:
        assert file.series[0].axes == "ZYX"
        assert ('PhysicalSizeZ="0.3"' if file.is_ome else "spacing=0.3") in file.pages[
            0
        ].description
