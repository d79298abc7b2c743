"""What a photograph keeps in another format, and where its GPS position may go."""

from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import tifffile
from PIL.ExifTags import GPS, IFD, Base

import pnp_sv as ps
from tests.helpers import photo

PLACE = {GPS.GPSLatitudeRef: "N", GPS.GPSLatitude: (48.0, 51.0, 29.0)}
PLACE |= {GPS.GPSLongitudeRef: "E", GPS.GPSLongitude: (2.0, 17.0, 40.0)}


@pytest.fixture(autouse=True)
def jpeg(run):
    tags = PIL.Image.Exif()
    tags.update({Base.Make: "Maker", Base.Orientation: 6, IFD.GPSInfo: PLACE})
    tags[IFD.Exif] = {Base.FNumber: 2.8, Base.ColorSpace: 1}
    picture = PIL.Image.fromarray(np.uint8(255 * photo(32))).convert("RGB")
    picture.save("a.jpg", exif=tags, quality=98)


@pytest.mark.parametrize(("dtype", "top"), [("float32", 1), ("uint16", 65535), ("uint8", 255)])
def test_a_tiff_has_the_pictures_full_scale_and_its_exif(through, dtype, top):
    with tifffile.TiffFile(through("a.jpg", "b.tif", "--dtype", dtype)) as file:
        shown, tags = file.asarray() / top, file.pages[0].tags
        assert "FNumber" in tags["ExifTag"].value
        assert tags["GPSTag"].value["GPSLatitudeRef"] == "N"
        assert (tags["Make"].value, tags["Orientation"].value) == ("Maker", 6)
    np.testing.assert_allclose(shown, np.asarray(PIL.Image.open("a.jpg")) / 255, atol=1e-4)
    with PIL.Image.open(through("b.tif", "c.jpg")) as again:
        np.testing.assert_allclose(np.asarray(again), 255 * shown, atol=8)
        assert again.getexif().get_ifd(IFD.GPSInfo) == PLACE
        assert again.getexif().get_ifd(IFD.Exif)[Base.FNumber] == pytest.approx(2.8)


def test_so_has_that_of_a_jpeg_without_any_tags(through):
    PIL.Image.new("L", (8, 8), 203).save("plain.jpg")
    np.testing.assert_allclose(tifffile.imread(through("plain.jpg", "b.tif")), 203 / 255, rtol=1e-5)


def test_the_position_is_only_in_the_results_standard_exif(run):
    assert "48.85806° N, 2.29444° E" in run("info", "a.jpg").output
    options = "--fwhm", 2, "--solver", "wiener", "--uncertainty"
    run("deblur", "a.jpg", *options, "-o", "x.tif")
    assert "GPS position" in run("deblur", "a.jpg", *options, "-o", "x.npz").output
    seconds = [(29).to_bytes(4, order) + (1).to_bytes(4, order) for order in ("big", "little")]
    for name, copies in ("x.tif", 1), ("x.tif.uncertainty.tif", 0), ("x.npz", 0):
        content = Path(name).read_bytes()
        hidden = [b.hex().encode(code) for b in seconds for code in ("ascii", "utf-32-le")]
        assert sum(map(content.count, hidden)) == 0
        assert ("GPS" in run("info", name).output) == copies
    assert ps.io.exif.exif_tags(ps.read_image("x.tif.uncertainty.tif").metadata.exif) == {274: 6}


def test_the_uncertainty_is_in_the_units_of_the_results_file(run):
    command = "deblur", "a.jpg", "--fwhm", 2, "--solver", "wiener", "--uncertainty", "-o"
    run(*command, "x.npy"), run(*command, "x.tif", "--dtype", "uint16")
    plain, scaled = (tifffile.imread(f"{name}.uncertainty.tif") for name in ("x.npy", "x.tif"))
    np.testing.assert_allclose(scaled, 257 * plain, rtol=1e-5)
