"""What a file's description means for PSFs, masks and mosaics."""

from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import tifffile
import torch
from astropy.io import fits
from PIL import ImageCms
from scipy import ndimage
from skimage import data, transform

import pnp_sv as ps
from pnp_sv.evaluation import psnr
from pnp_sv.io import Metadata
from pnp_sv.pipeline import BlurSettings, OperatorSource, deblur_image
from pnp_sv.pipeline.datasets import read_frames
from tests.helpers import blurred, gaussian, photo

FRAME = np.zeros((21, 31))
COMET = gaussian(9, 0.8) + 0.5 * np.roll(gaussian(9, 0.8), (1, 1), (0, 1))
COMET /= COMET.sum()
WIENER = "--solver", "wiener"


def psf_for(path, image=FRAME, at=(0, 0), **options):
    image = image if isinstance(image, ps.Image) else ps.Image(image, "YX")
    source = OperatorSource(BlurSettings(psf=Path(path), **options))
    return source.operator(image).psf_at(*at).numpy()


def save_fits(path, values, **cards):
    fits.writeto(path, values, fits.Header(cards), overwrite=True)
    return ps.read_image(path)


def test_a_psf_that_declares_depths_is_not_taken_for_a_grid(run):
    psfs = np.float32([gaussian(9, 0.5 + i / 40) for i in range(25)])
    tifffile.imwrite("psf.tif", psfs, imagej=True, metadata={"axes": "ZYX"})
    np.save("y.npy", FRAME)
    run("deblur", "y.npy", "--psf", "psf.tif", "-o", "x.npy", refused="--grid 5x5")
    np.testing.assert_allclose(psf_for("psf.tif", at=(0, 30), grid=(5, 5)), psfs[4], atol=1e-7)


@pytest.mark.parametrize("card", ["({}, {})", "(np.float64({}.0), np.float64({}.0))"])
def test_a_library_of_psfs_brings_its_positions(tmp_path, card):
    places, widths = [(20, 0), (0, 30), (0, 0)], [1.0, 1.3, 1.6]
    cards = {f"DET_YX{i}": card.format(*place) for i, place in enumerate(places)}
    fine = np.arange(52) - 25.5
    psfs = [np.exp(-(fine[:, None] ** 2 + fine**2) / (2 * (4 * w) ** 2)) for w in widths]
    save_fits(tmp_path / "a.fits", np.array(psfs), OVERSAMP=4, PIXELSCL=0.01, **cards)
    image = ps.Image(FRAME, "YX", Metadata(sky_scale=(0.04, 0.04)))
    for place, width in zip(places, widths, strict=True):
        np.testing.assert_allclose(
            psf_for(tmp_path / "a.fits", image, place), gaussian(13, width), atol=1e-4
        )


def test_a_psf_picture_is_read_in_linear_light(tmp_path):
    light = COMET / COMET.max()
    encoded = np.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    picture = PIL.Image.fromarray(np.uint8(np.round(255 * encoded))).convert("RGB")
    picture.save(tmp_path / "a.png", icc_profile=profile)
    np.testing.assert_allclose(psf_for(tmp_path / "a.png"), COMET, atol=1e-3)


def test_colour_in_fits_meets_its_own_psfs(tmp_path):
    psfs = np.array([gaussian(9, width) for width in (0.7, 1, 1.2)])
    save_fits(tmp_path / "psf.fits", psfs)
    image = save_fits(tmp_path / "y.fits", np.stack([FRAME] * 3))
    np.testing.assert_allclose(psf_for(tmp_path / "psf.fits", image), psfs)


def test_psfs_and_operators_are_turned_the_images_way_up(run):
    image = save_fits("y.fits", FRAME, ROWORDER="TOP-DOWN")
    save_fits("psf.fits", COMET[::-1], ROWORDER="BOTTOM-UP")
    np.testing.assert_allclose(psf_for("psf.fits", image), COMET)
    np.testing.assert_allclose(psf_for("psf.fits"), COMET[::-1])
    field = np.array([[COMET], [gaussian(9, 1)]])
    ps.ShiftVaryingBlur(field, FRAME.shape, report={"row_order": "bottom-up"}).save("a.safetensors")
    np.testing.assert_allclose(psf_for("a.safetensors", image, (20, 0)), COMET[::-1])
    assert "bottom-up" in run("info", "a.safetensors").output
    frames = read_frames([Path("psf.fits")], row_order="top-down")
    np.testing.assert_array_equal(frames.light[0, 0], COMET)


def test_a_sky_scale_is_compared_with_a_sky_scale(tmp_path):
    sky = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CDELT1": -1 / 3600, "CDELT2": 1 / 3600}
    image = save_fits(tmp_path / "y.fits", FRAME, XPIXSZ=9, YPIXSZ=9, **sky)
    for cards in (
        {"PIXSCALE": 0.5},
        {"PIXSCALE": 0.5, "XPIXSZ": 9, "YPIXSZ": 9},
        {"XPIXSZ": 4.5, "YPIXSZ": 4.5},
    ):
        save_fits(tmp_path / "psf.fits", gaussian(41, 4), **cards)
        np.testing.assert_allclose(
            psf_for(tmp_path / "psf.fits", image), gaussian(21, 2), atol=1e-3
        )


@pytest.mark.parametrize(
    ("axes", "shape", "options"),
    [
        ("TCYX", (3, 2), {"imagej": True, "metadata": {"axes": "TCYX"}}),
        (
            "TCYX",
            (3, 2),
            {"imagej": True, "metadata": {"axes": "TCYX"}, "photometric": "miniswhite"},
        ),
        ("TCYX", (6,), {"photometric": "minisblack"}),
        ("TCYX", (3, 1), {"imagej": True, "metadata": {"axes": "ZCYX"}}),
        ("TCYX", (1, 2), {"imagej": True, "metadata": {"axes": "TCYX"}}),
    ],
)
def test_each_plane_has_its_own_mask(run, axes, shape, options):
    rng = np.random.default_rng(0)
    mask = np.uint8(rng.random((*shape, 24, 24)) > 0.1)
    used = np.broadcast_to(mask.reshape(3, 2, 24, 24) if len(shape) == 1 else mask, (3, 2, 24, 24))
    y = np.broadcast_to(blurred(photo(24), COMET), used.shape)
    ps.write_image("y.tif", ps.Image(np.where(used, y, 9), axes))
    tifffile.imwrite("mask.tif", 255 * mask, **options)
    np.save("psf.npy", COMET)
    command = "deblur", "y.tif", "--psf", "psf.npy", *WIENER, "--noise", 0.01, "--mask", "mask.tif"
    run(*command, "-o", "x.npy")
    solver = ps.Wiener(ps.ShiftVaryingBlur(COMET, (24, 24)), noise=0.01)
    np.testing.assert_allclose(np.load("x.npy"), solver.reconstruct(y, weights=used), atol=1e-3)
    tifffile.imwrite("mask.tif", np.ones((5, 24, 24), np.uint8))
    run(*command, "-o", "other.npy", refused="one for each")


def test_transparent_pixels_are_neither_blurred_nor_calibrated_on(run):
    rgba = np.full((12, 12, 4), 100, np.uint8)
    rgba[5, 5] = 255, 255, 255, 0
    PIL.Image.fromarray(rgba).save("a.png")
    np.save("psf.npy", COMET)
    run("simulate", "a.png", "--psf", "psf.npy", "-o", "b.png")
    np.testing.assert_array_equal(PIL.Image.open("b.png"), rgba)
    assert np.argwhere(np.isnan(read_frames([Path("a.png")]).light[0, 0])).tolist() == [[5, 5]]


def test_a_vertical_section_is_restored_in_its_own_plane():
    y, solver = blurred(photo(24), COMET), ps.Wiener(ps.ShiftVaryingBlur(COMET, (24, 24)))
    for image in ps.Image(y, "ZX"), ps.Image(y[:, None], "ZYX"):
        np.testing.assert_allclose(
            deblur_image(image, solver).data.squeeze(), solver.reconstruct(y)
        )


def test_a_raw_frame_comes_back_in_colour_whole_or_in_blocks(run):
    scene = 1000 * transform.resize(data.astronaut()[100:160], (41, 420))
    light = ndimage.convolve(scene, COMET[..., None], mode="mirror")
    colour = np.array([[1, 2], [0, 1]])[np.ix_(np.arange(41) % 2, np.arange(420) % 2)]
    y = np.take_along_axis(light, colour[..., None], 2)[..., 0]
    y += np.random.default_rng(0).normal(0, 3, y.shape)
    save_fits("y.fits", y, BAYERPAT="GBRG", OBJECT="her")
    np.save("y.npy", y), np.save("psf.npy", COMET)
    command = "deblur", "--psf", "psf.npy", "-o"
    run(*command, "whole.fits", "y.fits", "--preview")
    run(*command, "blocks.tif", "y.npy", "--mosaic", "gbrg", "--memory", "12MB")
    whole, header = fits.getdata("whole.fits", header=True)
    assert ("BAYERPAT" in header, header["OBJECT"]) == (False, "her")
    assert '"blocks": 1,' not in ps.read_image("blocks.tif").metadata.history[0]
    for x in np.moveaxis(whole, 0, -1), tifffile.imread("blocks.tif"):
        assert psnr(x / 1000, scene / 1000) > psnr(light / 1000, scene / 1000) + 1
    run(*command, "gray.npy", "y.fits", "--mosaic", "none", *WIENER)
    assert np.load("gray.npy").shape == y.shape
    run(*command, "bad.npy", "y.fits", "--mosaic", "RGB", refused="RGGB")


def test_a_gpu_that_runs_out_of_memory_gets_smaller_blocks(run, monkeypatch):
    def prior(x, sigma):
        if max(x.shape) > room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return torch.nn.functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False)

    monkeypatch.setitem(ps.denoisers.registry.TRAINING_FREE, "limited", prior)
    np.save("y.npy", blurred(photo(400), COMET)[:24]), np.save("psf.npy", COMET)
    command = "deblur", "y.npy", "--psf", "psf.npy", "--denoiser", "limited", "--noise", 0.01, "-o"
    room = 999
    run(*command, "whole.npy")
    room = 300
    assert "going on in" in run(*command, "blocks.npy").output
    np.testing.assert_allclose(np.load("blocks.npy"), np.load("whole.npy"), atol=0.02)
    room = 9
    run(*command, "none.npy", refused="--device cpu")
