"""Z stacks through files: which operator they get, and that volumes stay volumes."""

import json
from itertools import product
from pathlib import Path

import dask.array as da
import numpy as np
import PIL.Image
import pytest
import tifffile
import torch
from scipy import ndimage

import pnp_sv as ps
from pnp_sv.io import Metadata
from pnp_sv.io.lazy import shape_of
from pnp_sv.pipeline import BlurSettings, OperatorSource, deblur_image
from pnp_sv.pipeline.blocks.block import Block
from pnp_sv.pipeline.blocks.cut import cut_frame
from pnp_sv.pipeline.blocks.memory import in_bytes, needed_bytes
from pnp_sv.reports.previews import views_figure
from pnp_sv.reports.psfs import field_figure
from tests.helpers import gaussian

pytestmark = pytest.mark.filterwarnings("ignore::pnp_sv.optics.SamplingWarning")


def spot(*widths, shape=(7, 9, 9)):
    z, y, x = (np.arange(n) - n // 2 for n in shape)
    grids = zip(np.ix_(z, y, x), widths, strict=True)
    psf = np.exp(-sum((axis / width) ** 2 for axis, width in grids) / 2)
    return psf / psf.sum()


# It leans, so that an axis which is turned over or exchanged shows.
PSF = 0.8 * spot(1, 0.8, 1) + 0.2 * np.roll(spot(0.7, 0.7, 0.7), (1, 1, -1), (0, 1, 2))
SHAPE = 6, 12, 14
VOXELS = Metadata(z_step=0.3, pixel_size=(0.1, 0.1))
STACK = ps.Image(np.zeros(SHAPE), "ZYX", VOXELS)
FAST = "--solver", "rl", "--iterations", 2, "--noise", 1


def scenes(*shape, seed=0):
    noise = np.random.default_rng(seed).random(shape)
    return np.float32(100 * ndimage.gaussian_filter(noise, 1, axes=(-3, -2, -1)))


def solver(psf, shape=SHAPE, **settings):
    return ps.RichardsonLucy(ps.ShiftVaryingBlur(psf, shape), iterations=2, noise=1, **settings)


def saved(values, axes=None, metadata=None, name="psf.tif"):
    """Without ``axes``, a file that names none."""
    if axes is None:
        np.save(name := "psf.npy", values)
    else:
        ps.write_image(name, ps.Image(values, axes, metadata or Metadata()), overwrite=True)
    return Path(name)


def record(image):
    return json.loads(image.metadata.history[-1].split(" ", 3)[3])


@pytest.mark.parametrize("axes", ["TCZYX", "ZYXCT"])
def test_each_channel_meets_its_psf_in_any_order_of_axes(run, axes):
    sharp, psfs = scenes(2, 2, *SHAPE), np.stack([PSF, PSF[::-1]])
    meta = Metadata(z_step=0.3, pixel_size=(0.1, 0.1), channel_names=("a", "b"), history=("made",))
    ps.write_image("x.npz", ps.Image(sharp, "TCZYX", meta).with_axis_order(axes))
    psf = saved(psfs, "CZYX")
    run("simulate", "x.npz", "--psf", psf, "-o", "y.npz")
    run("deblur", "y.npz", "--psf", psf, *FAST, "--preview", "-o", "z.npz")
    y, result = (ps.read_image(name) for name in ("y.npz", "z.npz"))
    assert (result.axes, result.voxel_size) == (axes, (0.3, 0.1, 0.1))
    assert (result.metadata.channel_names, len(result.metadata.history)) == (("a", "b"), 3)
    assert PIL.Image.open("z.npz.preview.png").width > 500
    y, result = y.with_axis_order("TCZYX").data, result.with_axis_order("TCZYX").data
    for t, c in np.ndindex(2, 2):
        expected = ndimage.convolve(sharp[t, c], psfs[c], mode="mirror")
        np.testing.assert_allclose(y[t, c], expected, atol=1e-3)
        np.testing.assert_allclose(result[t, c], solver(psfs[c]).reconstruct(y[t, c]), atol=0.05)


def test_the_colours_of_a_volume_are_solved_apart_with_its_mask_and_background():
    y, psfs = scenes(3, *SHAPE), np.stack([PSF, PSF[::-1], spot(1, 1, 1)])
    rng = np.random.default_rng(0)
    used, alpha = rng.random((2, *SHAPE)) > 0.05
    background = rng.random(SHAPE)
    image = ps.Image(np.stack([*np.where(used & alpha, y, 999), alpha], -1), "ZYXS")
    restorer = solver(psfs[None, None, None], background=background)
    result = deblur_image(image, restorer, weights=ps.Image(used, "QYX")).data
    np.testing.assert_array_equal(result[..., 3], alpha)
    for c in range(3):
        expected = solver(psfs[c], background=background).reconstruct(y[c], weights=used & alpha)
        np.testing.assert_allclose(result[..., c], expected, atol=1e-3)
    flat = deblur_image(ps.Image(y[0], "ZYX"), solver(PSF), weights=ps.Image(used[0], "YX")).data
    np.testing.assert_allclose(flat, solver(PSF).reconstruct(y[0], weights=used[0]), atol=1e-3)


def test_planes_are_restored_with_one_note_of_each_kind(run):
    y = scenes(3, 12, 14)
    y[:, 5, 5] = np.nan
    ps.write_image("y.tif", ps.Image(y, "ZYX"))
    flat = run("deblur", "y.tif", "--psf", saved(PSF[3]), *FAST, "-o", "flat.npy").stderr
    assert (
        flat.count("plane by plane") == flat.count("y.tif: pixels left out of the fit: 3 NaN") == 1
    )
    assert flat.count("left out") == 1
    deeper = saved(np.pad(PSF, [(4, 0), (0, 0), (0, 0)]), "ZYX")
    notes = run("deblur", "y.tif", "--psf", deeper, "--planes", *FAST, "-o", "focus.npy").stderr
    assert "plane by plane" not in notes
    np.testing.assert_allclose(np.load("focus.npy"), np.load("flat.npy"), atol=1e-3)


def test_files_without_axes_are_understood_or_refused(run):
    np.save("y.npy", y := scenes(*SHAPE))
    command = "deblur", "y.npy", *FAST, "-o", "x.npy", "--overwrite", "--psf"
    assert "as 3-D" in run(*command, saved(PSF)).stderr
    np.testing.assert_allclose(np.load("x.npy"), solver(PSF).reconstruct(y), atol=1e-3)

    nine = spot(1, 1, 1, shape=(9, 9, 9))
    run(*command, saved(nine), refused="--psf-axes ZYX for a 3-D PSF, or --grid 3x3")
    as_volume = OperatorSource(BlurSettings(psf=saved(nine), psf_axes="zyx"))
    assert as_volume.operator(STACK).shape == SHAPE
    as_grid = OperatorSource(BlurSettings(psf=saved(nine), grid=(3, 3)))
    assert as_grid.operator(STACK).shape == SHAPE[1:]
    run(*command, saved(np.stack([gaussian(9, 1 + i / 9) for i in range(6)])), refused="--grid RxC")
    two = ps.Image(np.zeros((2, *SHAPE)), "CZYX")
    with pytest.raises(ValueError, match="--psf-axes CZYX"):
        OperatorSource(BlurSettings(psf=saved(np.stack([PSF, PSF])))).operator(two)
    np.save("y.npy", scenes(2, *SHAPE))
    run(*command, saved(PSF), refused="--axes")


@pytest.mark.parametrize("side", [2, 3, 5])
def test_a_grid_without_axes_stays_a_grid_however_sharp_its_middle(run, side, caplog):
    radii = np.hypot(*np.mgrid[:side, :side] - side // 2).ravel()
    psfs = np.array([gaussian(21, 0.7 + 0.8 * radius) for radius in radii])
    physics = OperatorSource(BlurSettings(psf=saved(psfs))).operator(ps.Image(STACK.data, "QYX"))
    assert "--psf-axes" in caplog.text
    np.testing.assert_allclose(physics.psf_at(11, 13), psfs[-1])


def test_every_way_to_give_a_field_of_volumes_gives_the_same_operator(run):
    field = np.array([spot(0.7 + i / 30, 1, 1.2 - i / 30) for i in range(12)])
    corners = np.array(list(product((0, 5), (0, 11), (0, 6.5, 13))))
    order = np.random.default_rng(0).permutation(12)
    np.savetxt("xyz.txt", corners[order, ::-1])
    np.savetxt("named.csv", corners[:, [1, 0, 2]], delimiter=",", header="y,z,x", comments="")
    for values, axes, options in [
        (field.reshape(2, 2, 3, 7, 9, 9), None, {}),
        (field, None, {"grid": (2, 2, 3)}),
        (field, "TZYX", {"grid": (2, 2, 3)}),
        (field[order], None, {"positions": Path("xyz.txt")}),
        (field, "TZYX", {"positions": Path("named.csv")}),
    ]:
        physics = OperatorSource(BlurSettings(psf=saved(values, axes), **options)).operator(STACK)
        np.testing.assert_allclose(physics.psfs_at(corners)[:, 0], field, atol=1e-7)
        assert physics.voxel_size == (0.3, 0.1, 0.1)
    across = OperatorSource(BlurSettings(psf=saved(field, "TZYX"), grid=(3, 4))).operator(STACK)
    np.testing.assert_allclose(across.psf_at(4, 0, 13), field[3], atol=1e-7)
    with pytest.raises(ValueError, match="--grid DxRxC"):
        OperatorSource(BlurSettings(psf=Path("psf.tif"))).operator(STACK)
    # Positions for each plane of a Z stack make them 2-D PSFs, whatever else the table holds.
    Path("flat.csv").write_text("x,y,z (µm)\n0,0,a\n13,0,b\n", encoding="utf-8")
    settings = BlurSettings(psf=saved(PSF[2:4], "ZYX"), positions=Path("flat.csv"))
    flat = OperatorSource(settings).operator(STACK)
    np.testing.assert_allclose(flat.psf_at(0, 13), PSF[3] / PSF[3].sum(), atol=1e-7)


def test_a_psf_of_other_voxels_is_resampled_to_those_that_are_given(run):
    fine = Metadata(z_step=0.1, pixel_size=(0.05, 0.05))
    psf, point = saved(spot(6, 4, 4, shape=(45, 29, 29)), "ZYX", fine), np.zeros((31,) * 3)
    point[15, 15, 15] = 1
    ps.write_image("x.tif", ps.Image(point, "ZYX", Metadata(z_step=9, pixel_size=(9, 9))))
    run("simulate", "x.tif", "--psf", psf, "--voxel-size", "0.3,0.1,0.1", "-o", "y.tif")
    y = ps.read_image("y.tif")
    np.testing.assert_allclose(y.data, spot(2, 2, 2, shape=(31,) * 3), atol=2e-4)
    assert y.voxel_size == pytest.approx((0.3, 0.1, 0.1))
    tiny = "--voxel-size", "0.003,0.001,0.001"
    run("simulate", "x.tif", "--psf", psf, *tiny, "-o", "z.tif", refused="compare them")


@pytest.mark.filterwarnings("ignore::pnp_sv.physics.PSFWarning")
def test_a_psf_off_its_centre_is_moved_only_when_asked(run, caplog):
    psf = saved(np.pad(spot(1, 1, 1), [(6, 0), (0, 4), (0, 0)]), "ZYX")
    OperatorSource(BlurSettings(psf=psf)).operator(STACK)
    assert "3 planes, -2 rows and 0 columns off" in caplog.text
    moved = OperatorSource(BlurSettings(psf=psf, centre_psf=True)).operator(STACK).psf_at(0, 0, 0)
    np.testing.assert_allclose(moved, np.pad(spot(1, 1, 1), [(6, 6), (4, 4), (0, 0)]), atol=1e-7)


def test_a_saved_operator_serves_other_depths_steps_and_fields(run):
    def source(field, shape, **options):
        ps.ShiftVaryingBlur(field, shape, voxel_size=(0.15, 0.1, 0.1)).save("a.safetensors")
        return OperatorSource(BlurSettings(psf=Path("a.safetensors"), **options))

    deep = np.array([spot(4, w, w, shape=(33, 15, 15)) for w in (1, 2)])[:, None, None]
    physics = source(deep, (9, 40, 50)).operator(STACK)
    assert (physics.shape, physics.voxel_size) == (SHAPE, (0.3, 0.1, 0.1))
    near, far = (spot(2, w, w, shape=(17, 15, 15)) for w in (1, 2))
    for plane, expected in {0: near, 2: (near + far) / 2, 4: far}.items():
        np.testing.assert_allclose(physics.psf_at(plane, 3, 3), expected, atol=4e-4)
    flat = source(deep, (9, 40, 50), planes=True).operator(ps.Image(np.zeros((5, 6)), "YX"))
    np.testing.assert_allclose(flat.psf_at(0, 0), gaussian(15, 1), atol=1e-7)

    wide = np.array([[[spot(1, w, w) for w in (0.8, 1.2)]]])
    whole, same_step = ps.ShiftVaryingBlur(wide, (9, 40, 50)), ps.Image(STACK.data, "ZYX")
    crop = source(wide, whole.shape, offset=(10, 20)).operator(same_step)
    np.testing.assert_allclose(crop.psf_at(1, 3, 4), whole.psf_at(1, 13, 24))
    both = source(wide, whole.shape, offset=(10, 20), binning=2).operator(same_step)
    np.testing.assert_allclose(both.psf_at(1, 3, 4), whole.binned(2).psf_at(1, 8, 14))
    assert both.voxel_size == pytest.approx((0.15, 0.2, 0.2))
    with pytest.raises(ValueError, match=r"12×14.*40×50.*--offset"):
        source(wide, whole.shape).operator(STACK)
    with pytest.raises(ValueError, match="does not fit"):
        source(wide, whole.shape, offset=(30, 0)).operator(STACK)
    with pytest.raises(ValueError, match="--planes"):
        source(wide, whole.shape).operator(ps.Image(np.zeros((40, 50)), "YX"))
    assert "0.15, 0.1, 0.1 µm" in run("info", "a.safetensors").output


@pytest.mark.parametrize(
    ("options", "changes", "shape"),
    [
        ([], {}, SHAPE),
        (["--planes", "--na", 0.7], {"na": 0.7}, SHAPE[1:]),
        (["--pinhole", 1, "--excitation", 0.4], {"pinhole": 1, "excitation": 0.4}, SHAPE),
        (
            ["--sample", 1.33, "--depth", 5, "--outward", "--voxel-size", "0.5,0.2,0.2"],
            {"sample": 1.33, "depth": 5, "inward": False, "voxel_size": (0.5, 0.2, 0.2)},
            SHAPE,
        ),
    ],
)
def test_without_a_psf_the_files_microscope_is_used(run, options, changes, shape):
    meta = Metadata(z_step=0.3, pixel_size=(0.1, 0.1), na=0.8, emissions=(0.5,))
    ps.write_image("x.ome.tif", ps.Image(x := scenes(*SHAPE), "ZYX", meta))
    assert "from the file" in run("simulate", "x.ome.tif", *options, "-o", "y.tif").stderr
    scope = ps.Microscope(**{"na": 0.8, "wavelength": 0.5, "voxel_size": (0.3, 0.1, 0.1)} | changes)
    expected = ps.ShiftVaryingBlur.from_lens(scope, shape).A(torch.tensor(x).view(-1, 1, *shape))
    y = ps.read_image("y.tif")
    np.testing.assert_allclose(y.data, expected.view(SHAPE), atol=1e-3)
    assert record(y)["microscope"]["na"] == scope.na


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "--na, --wavelength, --voxel-size"),
        (["--na", 0.8, "--wavelength", 0.5, "--voxel-size", 0.1], "Z,Y,X, or --planes"),
        (["--na", 0.8, "--wavelength", "green"], "--wavelength green"),
        (["--voxel-size", "0.3,0.1"], "Z,Y,X"),
        (["--grid", "2x2"], "--psf"),
        (["--psf", "psf.tif", "--na", 1], "one or the other"),
        (["--psf", "psf.tif", "--grid", "1x2x2"], "1×2×2 grid"),
        (["--psf", "psf.tif", "--axes", "TYX"], "--axes"),
        (["--psf", "psf.tif", "--mosaic", "RGGB"], "--planes"),
    ],
)
def test_a_blur_that_is_not_clear_is_refused(run, options, cause):
    ps.write_image("y.tif", ps.Image(scenes(*SHAPE), "ZYX")), saved(PSF, "ZYX")
    run("deblur", "y.tif", *options, "-o", "x.tif", refused=cause)
    assert not Path("x.tif").exists()


def cone(depth, side):
    """A sharp focus in a cone of light, as a wide-field microscope has."""
    widths = np.hypot(0.9, (np.arange(depth) - depth // 2) * side / depth / 3)
    return np.array([gaussian(side, width) for width in widths])


@pytest.mark.parametrize(
    ("frame", "psf", "cut"),
    [((64, 1024, 1024), cone(63, 97), (0, 1, 1)), ((2000, 90, 90), PSF, (1, 0, 0))],
)
def test_a_volume_is_cut_where_that_is_cheapest(frame, psf, cut):
    restorer = solver(psf, frame)
    blocks = cut_frame(restorer, frame, 1, "1.5GiB")
    sides = np.array([shape_of(block.solved) for block in blocks])
    assert tuple(sides[0] < frame) == cut
    assert needed_bytes(restorer.frames, sides.max(0), 1) <= in_bytes("1.5GiB")
    assert sides.prod(1).sum() < 1.6 * np.prod(frame)


@pytest.mark.parametrize("boundary", ["open", "zero", "circular"])
def test_a_volume_in_blocks_equals_one_piece(boundary):
    shape = (6, 16, 300) if boundary == "circular" else (6, 16, 200)
    physics = ps.ShiftVaryingBlur(cone(5, 21)[:, 5:-5], shape, boundary=boundary)
    y = physics.A(torch.tensor(scenes(*shape))[None, None])[0, 0].numpy()
    restorer = ps.Wiener(physics, noise=0.3, rho=0.05, screen=False)
    if boundary == "circular":
        # Circular blocks wrap round on every axis, so no budget would cut a frame this small.
        block = Block(shape, np.s_[-4:10, -8:24, -16:48], np.s_[0:6, 0:16, 0:32])
        part = restorer.through(block.operator(physics)[0]).reconstruct(block.gather(y.__getitem__))
        blocks, whole = block.trim(part[None])[0], restorer.reconstruct(y)[..., :32]
    else:
        memory = int(0.8 * needed_bytes(restorer.frames, shape, 1))
        lazy = ps.reconstruct_blocks(restorer, da.from_array(y, 50), memory=memory)
        assert lazy.numblocks[2] > 1
        blocks, whole = lazy.compute(), restorer.reconstruct(y)
    gained = (whole - y[..., : whole.shape[2]]).std()
    assert (blocks - whole).std((0, 1)).max() < 0.15 * gained


def test_a_block_that_wraps_round_a_volume_sees_what_the_whole_sees():
    field = np.array([PSF, PSF[::-1], PSF[:, ::-1], PSF[..., ::-1]]).reshape(2, 1, 2, 7, 9, 9)
    physics = ps.ShiftVaryingBlur(field, SHAPE, boundary="circular", voxel_size=(3, 1, 1))
    solved, x = np.s_[-2:9, -3:5, 9:17], np.float64(scenes(*SHAPE))
    part, _ = Block(SHAPE, solved, solved).operator(physics)
    axes = zip(part.margin.coordinates, solved, SHAPE, strict=True)
    scene = torch.tensor(x[np.ix_(*((at + span.start) % n for at, span, n in axes))])[None, None]
    y = physics.A(torch.tensor(x)[None, None])[0, 0].numpy()
    expected = y[np.ix_(*(np.r_[span] % n for span, n in zip(solved, SHAPE, strict=True)))]
    np.testing.assert_allclose(seen := part.observe(scene)[0, 0], expected)
    assert (part.backproject(seen[None, None]) * scene).sum() == pytest.approx((expected**2).sum())
    np.testing.assert_allclose(part.psf_at(1, 4, 6), physics.psf_at(5, 1, 1))
    assert part.voxel_size == (3, 1, 1)


def test_blocks_along_z_are_kept_and_serve_a_second_run(tmp_path, monkeypatch):
    shape = 150, 8, 8
    y = np.moveaxis(scenes(2, *shape), 0, -1)
    restorer = solver(spot(1, 0.6, 0.6)[:, 3:6, 3:6], shape)
    settings = {
        "memory": int(0.8 * needed_bytes(restorer.frames, shape, 1)),
        "checkpoint": tmp_path,
    }
    lazy = ps.reconstruct_blocks(restorer, y, memory=settings["memory"], weights=np.ones(shape))
    first = deblur_image(ps.Image(y, "ZYXC"), restorer, **settings)
    assert record(first)["blocks"] == lazy.numblocks[0] > 1
    np.testing.assert_allclose(first.data, lazy, atol=1e-3)
    np.testing.assert_allclose(first.data, restorer.reconstruct(y), atol=1)
    monkeypatch.setattr("pnp_sv.pipeline.blocks.executors.solve_task", None)
    again = deblur_image(ps.Image(y, "ZYXC"), restorer, **settings)
    np.testing.assert_array_equal(again.data, first.data)


def test_views_pass_through_the_object_in_its_true_proportions():
    volume = np.zeros((10, 20, 40))
    volume[7, 4, 30:] = 1
    top, side = (axes.images[0] for axes in views_figure({"a": volume}, (0.4, 0.1, 0.1)).axes)
    np.testing.assert_array_equal(top.get_array(), volume[7])
    np.testing.assert_array_equal(side.get_array(), volume[:, 4])
    assert [view.get_extent()[2] for view in (top, side)] == pytest.approx([0.5, 1])


def test_show_draws_each_depth_from_above_and_from_the_side(run):
    field = np.array([spot(0.6, 1, 1), PSF])
    figure = field_figure(ps.ShiftVaryingBlur(field[:, None, None], SHAPE), 2)
    for axes, axis in zip(figure.axes, (0, 1), strict=True):
        last = axes.images[0].get_array()[:, -9:]
        np.testing.assert_allclose(last**2, PSF.max(axis) / PSF.max(), atol=1e-6)
    run("show", saved(np.stack([field] * 2), "TCZYX"), "--grid", "1x1x2")
    assert PIL.Image.open("psfs.png").width > 1000


def test_the_public_bars_are_blurred_as_published_though_their_files_name_no_axes(run, shared):
    bars = shared / "volumes" / "bars"
    options = "--psf", bars / "kernel.tif", "--boundary", "circular"
    run("simulate", bars / "actual.tif", *options, "-o", "y.tif")
    ours, published = map(tifffile.imread, ("y.tif", bars / "data.tif"))
    assert np.corrcoef(ours.ravel(), published.ravel())[0, 1] > 0.98
