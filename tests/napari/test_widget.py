"""The plugin as a user works it. Its results are held to those of the command that it shows."""

import os
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import pnp_sv as ps
from pnp_sv.evaluation import psnr
from pnp_sv.io import Metadata
from pnp_sv.napari.layers import file_of
from pnp_sv.pipeline.batch import Tally
from tests.helpers import blurred, gaussian, photo, star_field
from tests.io.vendors import write_lif

RNG = np.random.default_rng(0)
SHARP, PSF = 1000 * photo(96), gaussian(13, 1.3)
Y = np.float32(blurred(SHARP, PSF) + RNG.normal(0, 4, SHARP.shape))


def shown_command(widget, run):
    for line in widget.command.toPlainText().splitlines():
        program, *words = shlex.split(line)
        assert program == "pnp-sv"
        run(*words)
    return ps.read_image(words[-1])


def test_the_result_is_that_of_the_command_and_keeps_the_layers_place_and_look(
    viewer, widget, press, run
):
    name = "it's $(a) <b>name"
    viewer.add_image(Y, name=name, scale=(0.5, 0.5), translate=(3, 7), colormap="green", rotate=20)
    assert press("restore", "A Gaussian", fwhm="3.06", strength="1.2") == "Done."
    before, after = viewer.layers
    assert (after.name, after.colormap.name) == (f"{name} restored", "green")
    np.testing.assert_allclose(after.data_to_world((5, 9)), before.data_to_world((5, 9)))
    assert psnr(after.data / 1000, SHARP / 1000) > psnr(Y / 1000, SHARP / 1000) + 2
    ps.write_image(f"{name}.tif", Y)
    written = shown_command(widget, run)
    np.testing.assert_allclose(after.data, written.data, atol=0.01)
    assert written.metadata.pixel_size == (0.5, 0.5)


COMMON_FIELDS = {
    "refine": True, "planes": True, "axes": "ZYX", "voxel_size": "0.3,0.1,0.2", "solver": "rl",
    "strength": "0", "resolution": "2,3", "uncertainty": True,
}  # fmt: skip
STACK_FIELDS = {"positions": "xy.csv", "grid": "2x3", "psf_axes": "QYX", "centre_psf": True}


@pytest.mark.parametrize(("route", "fields"), [
    ("The microscope", {"na": "1.2", "wavelength": "0.5,0.6", "immersion": "1.5", "sample": "1.4",
                        "pinhole": "1,0", "depth": "7"}),
    ("PSFs or an operator in a file",
     {"psf": "./auto", "offset": "4,6", "binning": "2", **STACK_FIELDS}),
    ("PSFs in a layer", STACK_FIELDS),
    ("Beads or stars in a layer", {}),
    ("A lens", {"f_number": "4", "seidel": "coma=1,field-curvature=-2", "wavelength": "0.7"}),
    ("A Gaussian", {"fwhm": "2,3"}),
    ("From the image itself", {"refine": False}),
])  # fmt: skip
def test_every_field_gives_the_job_of_the_command_that_is_shown(
    viewer, widget, run, monkeypatch, route, fields
):
    def deblur(job, observer):
        jobs["deblur"] = job
        return Tally(written=1)

    def calibrate(job, observer):
        jobs["calibrate"] = job
        return [], [job.output]

    jobs = {"calibrate": None}
    monkeypatch.setattr("pnp_sv.pipeline.runners.deblur.run_deblur", deblur)
    monkeypatch.setattr("pnp_sv.pipeline.runners.calibrate.run_calibrate", calibrate)
    viewer.add_image(np.zeros((5, 8, 8)), scale=(2, 0.5, 0.5), axis_labels=tuple("zyx"))
    widget.form.route.setCurrentText(route)
    fields = COMMON_FIELDS | fields
    assert fields.keys() == {name for name, f in widget.form.fields.items() if not f.isHidden()}
    for name, entry in fields.items():
        field = widget.form.fields[name]
        (field.setChecked if isinstance(entry, bool) else field.setText)(entry)
    for line in widget.command.toPlainText().splitlines():
        run(*shlex.split(line)[1:])
    from_form = widget.request().job()
    assert jobs == {"deblur": from_form.job, "calibrate": from_form.calibration}


def test_a_files_channels_optics_and_scale_are_kept(viewer, widget, press, run):
    meta = Metadata(
        pixel_size=(0.1, 0.1), z_step=0.4, na=1.0, immersion=1.33, emissions=(0.46, 0.6),
        airy_units=(1, 1), channel_names=("DAPI", "actin"), colours=("0000FF", "FF0000"),
    )  # fmt: skip
    stack = RNG.poisson(np.broadcast_to([Y[:32, :40], Y[50:82, :40]], (6, 2, 32, 40)).clip(0))
    ps.write_image("cell.ome.tif", ps.Image(np.float32(stack), "ZCYX", meta))
    viewer.open("cell.ome.tif", plugin="pnp-sv")
    viewer.layers[1].colormap = "magenta"
    press("restore", "The microscope", solver="rl")
    assert [layer.name for layer in viewer.layers[2:]] == [
        f"cell.ome.tif {name} restored" for name in ("DAPI", "actin")
    ]
    written = shown_command(widget, run)
    assert '"volumes": true' in written.metadata.history[-1]
    for channel, layer in enumerate(viewer.layers[2:]):
        np.testing.assert_allclose(layer.scale, (0.4, 0.1, 0.1))
        assert layer.colormap == viewer.layers[channel].colormap
        np.testing.assert_allclose(
            layer.data, written.with_axis_order("CZYX").data[channel], rtol=1e-3, atol=0.1
        )

    # A volume is previewed through its whole depth.
    press("preview")
    assert [layer.data.shape for layer in viewer.layers[4:]] == [(6, 32, 40)] * 2


@pytest.mark.parametrize(("units", "scale", "option"), [
    ("pixel", (3, 1, 1), None),
    ("pixel", (0.3, 0.1, 0.1), "--voxel-size=0.3,0.1,0.1"),
    ("nm", (300, 100, 100), "--voxel-size=0.3,0.1,0.1"),
    ("um", (2, 1, 1), "--voxel-size=2,1,1"),
])  # fmt: skip
def test_a_scale_is_told_to_the_command_if_it_is_a_length(viewer, widget, units, scale, option):
    viewer.add_image(np.zeros((5, 8, 8)), scale=scale, units=(units,) * 3)
    sizes = [word for word in widget.command.toPlainText().split() if "-size" in word]
    assert sizes == [option] * bool(option)


def test_a_preview_shows_the_shapes_region_with_its_own_part_of_the_field(viewer, widget, press):
    psfs = np.array([[gaussian(13, 0.7), gaussian(13, 2.0)]])
    physics = ps.ShiftVaryingBlur(psfs, Y.shape)
    physics.save("field.safetensors")
    y = ps.pipeline.blur_image(ps.Image(np.float32([SHARP.T, SHARP]), "TYX"), physics).data
    y = y + RNG.normal(0, 3, y.shape)
    viewer.add_image(y, name="film", scale=(1, 2, 2), axis_labels=tuple("tyx"))
    viewer.dims.set_point(0, 1)
    viewer.add_shapes([[[40, 120], [100, 180]]], name="box")
    widget.form.region.setCurrentText("box")
    for _ in range(2):
        press("preview", "PSFs or an operator in a file", psf="field.safetensors")
    assert [layer.name for layer in viewer.layers] == ["film", "box", "film preview"]
    preview, box = viewer.layers[-1], np.s_[20:51, 60:91]
    np.testing.assert_allclose(preview.data_to_world((0, 0, 0)), (1, 40, 120))
    whole = ps.DPIR(physics).reconstruct(y[1])[box]
    assert np.std(preview.data[0] - whole) < 0.25 * np.std(y[1][box] - whole)


def test_beads_give_the_blur_and_a_layer_of_their_places(viewer, widget, press, run):
    beads, places = star_field(96, (2e4, 3e4), np.random.default_rng(1))
    beads = np.float32(RNG.poisson(blurred(beads + 20, PSF)))
    for name, values in {"cells": Y, "beads": beads}.items():
        viewer.add_image(values, name=name, scale=(0.2, 0.2))
        ps.write_image(f"{name}.tif", values)
    widget.form.source.setCurrentText("beads")
    press("preview", "Beads or stars in a layer")
    press("restore")
    assert [layer.name for layer in viewer.layers[2:]] == ["beads sources", "cells restored"]
    found = viewer.layers["beads sources"]
    used = found.data[found.features["verdict"] == "used"]
    assert len(used) > 0.8 * len(places)
    assert np.linalg.norm(used[:, None] - places, axis=2).min(1).max() < 0.2
    np.testing.assert_allclose(found.scale, (0.2, 0.2))
    np.testing.assert_allclose(viewer.layers[-1].data, shown_command(widget, run).data, atol=0.1)


def test_a_psf_layer_and_the_uncertainty_of_a_colour_picture(viewer, widget, press):
    y = np.dstack([Y, Y.T, Y[::-1]])[:48, :48]
    viewer.add_image(y, name="picture", rgb=True), viewer.add_image(PSF, name="spot")
    widget.form.source.setCurrentText("spot")
    press("restore", "PSFs in a layer", uncertainty=True)
    deviations, result = viewer.layers[2:]
    expected = ps.DPIR(ps.ShiftVaryingBlur(PSF, (48, 48))).solve(y, uncertainty=True)
    assert result.rgb
    assert not deviations.visible
    np.testing.assert_allclose(result.data, expected.image, atol=0.1)
    np.testing.assert_allclose(deviations.data, expected.uncertainty, rtol=0.02)


def test_work_runs_in_another_thread_tells_its_progress_and_can_be_cancelled(
    viewer, widget, press, monkeypatch
):
    viewer.add_image(Y)
    iterate, seen, asked = ps.DPIR.iterate, [], threading.Event()

    def patient(self, problem):
        for step in iterate(self, problem):
            seen.append(threading.current_thread())
            yield step
            assert asked.wait(60)

    def cancel(stage, share):
        assert (widget.bar.value(), widget.restore.isEnabled()) == (round(100 * share), False)
        widget.cancel.click()
        asked.set()

    monkeypatch.setattr(ps.DPIR, "iterate", patient)
    widget.advanced.connect(cancel, type=sys.modules["qtpy.QtCore"].Qt.QueuedConnection)
    assert press("restore", "A Gaussian", fwhm="3") == "Cancelled."
    assert (len(seen), len(viewer.layers), widget.restore.isEnabled()) == (2, 1, True)
    assert threading.main_thread() not in seen


@pytest.mark.parametrize(("route", "fields", "cause"), [
    ("A Gaussian", {"fwhm": "<b>wide"}, "got --fwhm <b>wide"),
    ("A Gaussian", {"fwhm": "2", "strength": "much"}, "Invalid value for '--strength'"),
    ("The microscope", {}, "--na"),
    ("A lens", {"seidel": "coma=1"}, "Fill in f-number"),
    ("PSFs or an operator in a file", {"psf": "absent.tif"}, "does not exist"),
])  # fmt: skip
def test_bad_input_gets_the_commands_message(viewer, widget, press, route, fields, cause):
    viewer.add_image(Y)
    assert cause in press("restore", route, **fields)
    assert (widget.message.textFormat().name, len(viewer.layers)) == ("PlainText", 1)


def test_a_psf_file_that_has_changed_is_read_again(viewer, press):
    viewer.add_image(Y[:48, :48])
    for psf in gaussian(13, 0.8), PSF:
        np.save("psf.npy", psf)
        press("restore", "PSFs or an operator in a file", psf="psf.npy")
        expected = ps.DPIR(ps.ShiftVaryingBlur(psf, (48, 48))).reconstruct(Y[:48, :48])
        np.testing.assert_allclose(viewer.layers[-1].data, expected, atol=0.1)


def test_an_estimate_says_what_it_found(viewer, press):
    viewer.add_image(Y)
    assert "blur: from the edges and texture" in press("preview", "From the image itself")


def test_the_form_follows_the_layers(viewer, widget):
    assert not widget.restore.isEnabled()
    first, second = (viewer.add_image(Y, name=name) for name in "ab")
    widget.form.image.setCurrentText("b")
    second.name = "c"
    assert "./c.tif" in widget.command.toPlainText()
    viewer.layers.remove(second)
    assert widget.form.image.currentText() == first.name
    viewer.layers.clear()
    assert not widget.restore.isEnabled()


def test_it_docks_and_works_in_a_real_window(application, tmp_path):
    if not (shutil.which("xvfb-run") or os.environ.get("PNP_SV_TEST_WINDOWS")):
        pytest.skip("xvfb-run is not installed")
    ps.write_image(tmp_path / "a.tif", Y)
    script = Path(__file__).with_name("window.py")
    homes = {f"XDG_{kind}_HOME": str(tmp_path) for kind in ("CONFIG", "CACHE")}
    command = [
        "xvfb-run",
        "--auto-servernum",
        "-s",
        "-screen 0 1280x900x24",
        sys.executable,
        script,
    ]
    settings = os.environ | homes | {"QT_QPA_PLATFORM": "xcb"}
    subprocess.run(command, check=True, cwd=tmp_path, env=settings, timeout=600)
    shown = ps.read_image(tmp_path / "shown.png").data[..., 0]
    missed = [1 - np.corrcoef(image.ravel(), SHARP.ravel())[0, 1] for image in (shown, Y)]
    assert missed[0] < 0.6 * missed[1]


def test_each_scene_of_a_file_gets_its_layers(viewer):
    stack = np.arange(2 * 2 * 8 * 9, dtype=np.uint16).reshape(2, 2, 8, 9)
    write_lif("a.lif", one=stack, two=stack // 2)
    layers = viewer.open("a.lif", plugin="pnp-sv")
    assert [layer.name.split()[1] for layer in layers] == ["one", "one", "two", "two"]
    np.testing.assert_array_equal(layers[3].data, stack[:, 1] // 2)
    assert file_of(layers[3]).endswith("a.lif::two")


def test_the_reader_is_offered_for_every_format_that_napari_lacks(viewer):
    from npe2 import PluginManager

    for ending, kind in ps.io.formats.FORMATS.items():
        readers = PluginManager.instance().iter_compatible_readers([f"a{ending}"])
        if kind.output or kind is ps.io.formats.FITS:
            assert "pnp-sv.read" in [reader.command for reader in readers], ending
