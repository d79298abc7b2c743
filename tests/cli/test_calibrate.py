"""The command `calibrate` with its tables, masks and charts, against the same calls in Python."""

import csv
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch

import pnp_sv as ps
from pnp_sv.io import Metadata
from pnp_sv.pipeline.datasets import Frames
from pnp_sv.pipeline.targets import read_excluded, read_sources
from tests.calibration.stacks import blob, recorded

pytestmark = pytest.mark.filterwarnings("ignore::pnp_sv.calibration.CoverageWarning")

SHAPE = 64, 84
PLACES = np.array([(row + 0.3, col - 0.2) for row in (12, 32, 52) for col in (12, 32, 52, 72)])


def slide(places, seed=0):
    return recorded(sum(1e5 * blob((1, *SHAPE), (0, *place)) for place in places)[0], seed)


def lines(name):
    with Path(name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def places_of(table, verdict, picture="0"):
    chosen = [line for line in table if (line["verdict"], line["picture"]) == (verdict, picture)]
    return sorted([round(float(line["row"])), round(float(line["col"]))] for line in chosen)


def frames(*shape, **metadata):
    return Frames(np.zeros(shape), Metadata(**metadata), None, [])


def test_sources_and_a_mask_are_those_of_python_and_the_table_gives_the_reasons(run):
    ps.write_image("in/beads.npy", beads := np.float32(slide(PLACES)))
    mask = np.zeros(SHAPE, bool)
    mask[42:, 62:] = True
    ps.write_image("in/mask.png", np.uint8(255 * mask))
    np.savetxt("xy.txt", PLACES[2:, ::-1])
    run("calibrate", "in", "--sources", "xy.txt", "--exclude", "in/mask.png", "-o", "a.safetensors")
    expected = ps.calibrate(beads, sources=PLACES[2:], exclude=mask)
    assert torch.equal(ps.load_physics("a.safetensors").psfs, expected.psfs)
    table = lines("a.sources.csv")
    assert places_of(table, "used") == PLACES[2:-1].round().tolist()
    assert places_of(table, "not given") == PLACES[:2].round().tolist()
    assert places_of(table, "excluded") == PLACES[-1:].round().tolist()


def test_the_table_is_read_back_for_each_picture_and_names_stay_text(run):
    names = "=1+1, é.npy", "b\n.npy"
    np.save(names[0], slide(PLACES)), np.save(names[1], slide(PLACES[:6] + 5, 1))
    run("calibrate", *names, "-o", "a.safetensors")
    assert {line["file"] for line in lines("a.sources.csv")} == {"'=1+1, é.npy", "b .npy"}
    text = Path("a.sources.csv").read_text(encoding="utf-8").replace("used", "dust", 1)
    Path("a.sources.csv").write_text(text, encoding="utf-8")
    again = "calibrate", *names, "--sources", "a.sources.csv", "--overwrite", "-o"
    run(*again, "a.safetensors", refused="a.sources.csv is an input")
    assert "1 'dust'" in run(*again, "b.safetensors").stderr
    edited, table = lines("a.sources.csv"), lines("b.sources.csv")
    assert len(table) == 18
    assert places_of(table, "not given") == places_of(edited, "dust")
    assert places_of(table, "used", "1") == (PLACES[:6] + 5).round().tolist()


def test_the_lines_of_a_sources_channels_are_one_source(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "picture;channel;plane;row;col;verdict\n1,0;0;3;10;10;USED\n1;1;3;10;12;used\n"
        "1;2;3;10;14;used\n1;0;4;30;30;clump\n1;2;4;31;30;\n",
        encoding="utf-8",
    )
    none, both = read_sources(path, frames(2, 3, 8, 40, 40))
    assert (none.shape, both.tolist()) == ((0, 3), [[3, 10, 10], [4, 31, 30]])


def test_a_mask_is_turned_the_pictures_way_up_and_may_be_a_volume(tmp_path):
    mask = np.random.default_rng(0).random((2, 4, 5)) > 0.5
    stack = ps.Image(np.where(mask, 7, np.nan), "ZYX", Metadata(row_order="bottom-up"))
    ps.write_image(path := tmp_path / "a.fits", stack)
    each = read_excluded(path, frames(2, 1, 4, 5, row_order="top-down"))
    np.testing.assert_array_equal(each, mask[:, ::-1])
    np.testing.assert_array_equal(read_excluded(path, frames(3, 1, 2, 4, 5)), [mask] * 3)


def test_a_chart_is_calibrated_as_in_python(run):
    lens = ps.SeidelLens(defocus=0.5)
    np.save("chart.npy", chart := ps.calibration.simulate_chart(lens, (128, 128), square=32))
    output = run("calibrate", "chart.npy", "--target", "edges", "-o", "a.safetensors").output
    expected = ps.calibrate(chart, target="edges")
    assert torch.equal(ps.load_physics("a.safetensors").psfs, expected.psfs)
    assert "wrote a.safetensors and a.report.png" in output
    assert PIL.Image.open("a.report.png").width > 500


@pytest.mark.parametrize(
    ("options", "table", "cause"),
    [
        ("beads.npy --target stars", "", "points or edges"),
        ("beads.npy --target edges --bead-diameter 2", "", "--bead-diameter is for points"),
        ("beads.npy --target edges --sources t.csv", "x,y\n1,2", "--sources is for points"),
        ("stack.tif --target edges", "", "plane in focus"),
        ("beads.npy --sources absent.csv", "", "absent.csv"),
        ("beads.npy --sources t.csv", "x,y\n500,2", "outside the picture"),
        ("beads.npy --sources t.csv", "x,y,verdict\n1,2,clump", "no line whose verdict"),
        ("beads.npy --sources t.csv", "x,y,picture\n1,2,1", "the picture '1'"),
        ("stack.tif --sources t.csv", "x,y\n1,2", "add a column z"),
        ("beads.npy --exclude stack.tif", "", "6 mask(s) of 20×20"),
        ("beads.npy --exclude beads.npy", "", "everywhere"),
    ],
)
def test_bad_input_gives_one_line_and_no_file(run, options, table, cause):
    np.save("beads.npy", slide(PLACES))
    ps.write_image("stack.tif", ps.Image(np.ones((6, 20, 20)), "ZYX"))
    Path("t.csv").write_text(table, encoding="utf-8")
    before = set(Path().iterdir())
    run("calibrate", *options.split(), "-o", "a.safetensors", refused=cause)
    assert set(Path().iterdir()) == before
