"""Calibration from Z stacks, against the PSFs that drew them."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from scipy import signal
from scipy.spatial import KDTree

import pnp_sv as ps
from pnp_sv.calibration import fit_beads
from tests.calibration.stacks import VOXEL, blob, centred, distance, recorded, scattered, wide_field

pytestmark = pytest.mark.filterwarnings("ignore::pnp_sv.calibration.CoverageWarning")

SHAPE = 19, 96, 96
PLACES = scattered(SHAPE, (3, 3), (8, 10))
BEADS = recorded(sum(5e4 * blob(SHAPE, place) for place in PLACES))


def miss(physics, place=(9, 48, 48), draw=blob, **settings):
    psf = physics.psf_at(*place).numpy()
    return distance(psf, centred(draw, psf.shape, **settings))


@pytest.mark.parametrize(
    ("shape", "depths"), [((21, 128, 128), (9, 11)), ((29, 128, 128), (0, 28))]
)
def test_overlapping_cones_are_kept_whole_and_apart_from_the_background(shape, depths):
    places, lens = scattered(shape, (4, 4), depths), {"spherical": 0.4}
    light = sum(3e4 * wide_field(shape, place, **lens) for place in places)
    physics = ps.calibrate(recorded(light), volume=True, voxel_size=VOXEL)
    assert (physics.shape, physics.voxel_size, len(physics.positions)) == (shape, VOXEL, 1)
    assert miss(physics, draw=wide_field, **lens) < 0.1
    # The cone has as much light in every plane, however faint it becomes.
    planes = physics.psf_at(0, 0, 0).sum((1, 2)).numpy()
    focus = len(planes) // 2
    np.testing.assert_allclose(planes[focus - 8 : focus + 9], planes[focus], rtol=0.2)


def test_flawed_beads_are_named_and_do_no_harm():
    shape = 21, 128, 128
    places = scattered(shape, (4, 4), (8, 12))
    places[[2, 7], 0] = -0.5, 20
    places = np.vstack([places, places[5] + (1, 2, 1), places[12] + (0, 6, -5)])
    fluxes = np.where(np.arange(18) == 9, 1e6, 5e4)
    medium = 30 / (1 + np.exp(10 - np.arange(21)))[:, None, None]  # It glows beyond the coverslip.
    stack = recorded(medium + sum(f * blob(shape, p) for f, p in zip(fluxes, places, strict=True)))
    stack[:, 32, 64] += 900
    stack[3, 96, 31] += 2000
    stack[:, :5, :40] = np.nan
    calibration = fit_beads(stack.clip(max=4095), volume=True)
    sources = calibration.channels[0].sources
    gaps, nearest = KDTree([s.place for s in sources]).query(places)
    verdicts = [sources[i].verdict for i in nearest]
    assert [verdicts[i] for i in (2, 7, 5, 9)] == [*["cut by the edge"] * 2, "clump", "saturated"]
    assert (verdicts[12], verdicts[17], verdicts.count("used")) == ("used", "used", 13)
    assert np.median(gaps) < 0.1
    assert {tuple(s.place[1:]) for s in sources if s.verdict == "hot pixel"} == {(32, 64), (96, 31)}
    assert miss(calibration.physics) < 0.05
    assert 0 < calibration.physics.error < 0.01


@pytest.mark.parametrize(("axis", "varies"), [(0, "depth"), (2, "field")])
def test_the_psf_changes_only_along_the_axes_where_the_beads_do(axis, varies):
    shape = 33, 112, 112

    def widths(place):
        return 1.3 + place[axis] / shape[axis], 1.3, 1.3

    places = scattered(shape, (6, 6), (4, 28))
    if varies == "field":  # On a tilted coverslip, which must not pass for a change with depth.
        places[:, 0] = 12 + places[:, 2] / 20
    light = sum(5e4 * blob(shape, place, widths(place)) for place in places)
    physics = ps.calibrate(recorded(light), volume=True, psf_size=15, psf_depth=17)
    assert physics.report["channels"][0]["varies"] == [varies]
    counts = [len(np.unique(along)) for along in physics.positions.T]
    assert [count > 1 for count in counts] == [axis == 0, axis == 2, axis == 2]
    for place in [(7, 30, 15), (26, 80, 95)]:
        assert miss(physics, place, widths=widths(place)) < 0.05
        assert miss(physics, place, widths=widths(np.divide(shape, 2))) > 0.08


def test_a_ball_is_taken_out_in_voxels_that_are_not_cubes():
    # A ball 7 pixels across is 3.5 planes deep. It is drawn on a grid five times as fine.
    steps = (np.indices((25, 45, 45)).T - (12, 22, 22)) * (2, 1, 1) / 5
    ball = (np.linalg.norm(steps, axis=-1).T < 3.5).reshape(5, 5, 9, 5, 9, 5).mean((1, 3, 5))
    light = sum(1e6 * blob(SHAPE, place, (1.3, 1.6, 1.6)) for place in PLACES)
    stack = recorded(signal.fftconvolve(light, ball / ball.sum(), "same").clip(0))
    plain, allowed = (
        ps.calibrate(stack, volume=True, voxel_size=(0.2, 0.1, 0.1), bead_diameter=d, psf_size=21)
        for d in (0, 7)
    )
    widths = np.sqrt(np.square([1.3, 1.6, 1.6]) + 1 / 12)  # The ball was averaged over voxels.
    assert miss(allowed, widths=widths) < 0.05
    assert miss(plain, widths=widths) > 0.3


def test_one_faint_bead_gives_a_psf_far_cleaner_than_its_picture():
    shape, widths = (25, 64, 64), (3, 3, 3)
    light = 2e4 * blob(shape, (12, 32, 32), widths)
    stack = recorded(light)
    picture = stack - 105 - 10 * np.linspace(0, 1, 64)
    near = np.s_[2:23, 22:43, 22:43]
    physics = ps.calibrate(stack, volume=True)
    assert miss(physics, widths=widths) < distance(picture[near], light[near]) / 3
    assert physics.psfs.min() >= 0


def test_two_stacks_of_two_channels():
    widths = (1.6, 1.3, 1.3), (2.0, 1.7, 1.5)
    stacks = [
        np.stack([recorded(sum(5e4 * blob(SHAPE, p, w) for p in PLACES[i::2]), i) for w in widths])
        for i in range(2)
    ]
    physics = ps.calibrate(stacks, volume=True, psf_size=17)
    assert physics.report["channels"][1]["sources"] == {"used": 9}
    for psf, true_widths in zip(physics.psf_at(9, 48, 48).numpy(), widths, strict=True):
        assert distance(psf, centred(blob, psf.shape, widths=true_widths)) < 0.05


@pytest.mark.parametrize(
    ("beads", "settings", "message"),
    [
        (BEADS[0], {}, r"give real \(D, H, W\) or \(C, D, H, W\)"),
        ([BEADS, BEADS[1:]], {}, "of one size"),
        (BEADS[8:11], {}, "needs 5 planes"),
        (0 * BEADS, {}, "blank"),
        (recorded(0 * BEADS), {}, "only noise"),
        (BEADS.clip(max=300), {}, "9 saturated"),
        (BEADS[9:], {}, "9 cut by the edge"),
        (BEADS, {"bead_diameter": 2}, "give voxel_size"),
        (BEADS, {"voxel_size": (0.1, 0.1)}, r"give \(z, y, x\)"),
        (BEADS, {"psf_depth": 8}, "odd size"),
        ([BEADS] * 6, {"psf_depth": 129, "psf_size": 129}, "give a smaller psf_size"),
        (BEADS, {"lens": ps.SeidelLens()}, "planes only"),
        (BEADS, {"voxel_size": VOXEL, "volume": False}, "give volume=True"),
    ],
)
def test_bad_input_is_refused(beads, settings, message):
    with pytest.raises(ValueError, match=message):
        ps.calibrate(beads, **{"volume": True} | settings)


def write(name, stack, step=0.3):
    metadata = {"axes": "ZYX", "spacing": step, "unit": "um"}
    tifffile.imwrite(name, stack.astype("f4"), imagej=True, resolution=(10, 10), metadata=metadata)


def test_the_command_calibrates_a_z_stack_for_samples_of_another_depth(run):
    write("beads.tif", BEADS)
    output = run("calibrate", "beads.tif", "-o", "scope.safetensors").output
    axial = float(output.split(" along Z, in µm")[0].split()[-1])
    assert axial == pytest.approx(2.355 * 1.6 * 0.3, rel=0.05)
    assert Path("scope.report.png").exists()
    assert ps.load_physics("scope.safetensors").voxel_size == pytest.approx(VOXEL)

    write("cells.tif", recorded(1e5 * blob((24, 32, 32), (12, 16, 16))))
    sharpest = "--solver", "rl", "--resolution", 0
    run("deblur", "cells.tif", "--psf", "scope.safetensors", *sharpest, "-o", "sharp.tif")
    before, after = (tifffile.imread(f)[:, 16, 16] - 110 for f in ("cells.tif", "sharp.tif"))
    assert after.sum() / after.max() < 2 / 3 * before.sum() / before.max()


def test_the_command_is_told_what_a_file_does_not_say(run):
    np.save("bare.npy", BEADS[:, :48, :48])
    np.save("plane.npy", BEADS[9])
    write("a.tif", BEADS)
    write("b.tif", BEADS, step=0.5)
    out = "-o", "scope.safetensors"
    run("calibrate", "a.tif", "b.tif", *out, refused="voxels of 0.5×0.1×0.1")
    run("calibrate", "plane.npy", "--voxel-size", "3,1,1", *out, refused="is not one")
    run("calibrate", "bare.npy", "--voxel-size", "1", *out, refused="give Z,Y,X")
    run(
        "calibrate", "bare.npy", "--axes", "ZYX", "--bead-diameter", 2, *out, refused="--voxel-size"
    )
    run("calibrate", "bare.npy", "--voxel-size", "0.4,0.2,0.2", *out)
    physics = ps.load_physics("scope.safetensors")
    assert (physics.shape, physics.voxel_size) == ((19, 48, 48), (0.4, 0.2, 0.2))
