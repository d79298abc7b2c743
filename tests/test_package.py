import ast
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pnp_sv as ps
from tests.helpers import blurred, gaussian, photo

PACKAGE = Path(ps.__file__).parent
LAYERS = [
    *("base", "digest", "kernels"),
    *("optics", "physics", "sensor", "denoisers", "solvers", "networks", "registry", "calibration"),
    *("training", "evaluation", "reports", "io", "pipeline", "cli", "napari"),
]


def test_every_module_is_in_a_layer():
    assert {path.stem for path in PACKAGE.iterdir() if path.stem[0] != "_"} == {*LAYERS, "py"}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_from_those_above_it(layer):
    files = [*(PACKAGE / layer).rglob("*.py"), *PACKAGE.glob(f"{layer}.py")]
    assert files
    for file in files:
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("pnp_sv"):
                assert node.module.split(".")[1] in LAYERS[: LAYERS.index(layer) + 1], file


def test_every_public_name_resolves():
    assert all(getattr(ps, name) is not None for name in ps.__all__)


@pytest.mark.parametrize("command", [[], ["deblur"], ["train", "denoiser"]])
def test_help_does_not_import_torch(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "pnp_sv", *command, "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "Usage" in done.stdout
    assert not {"torch", "numpy"} & set(done.stderr.split())


def test_info_does_not_import_torch(tmp_path):
    ps.write_image(tmp_path / "a.tif", [[1, 2], [3, 4]])
    arguments = [sys.executable, "-X", "importtime", "-m", "pnp_sv", "info", tmp_path / "a.tif"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "Y 2, X 2" in done.stdout
    assert "torch" not in done.stderr.split()


def test_deblur_imports_only_what_it_needs_and_gives_the_same_result(tmp_path):
    psf = gaussian(9, 1.2)
    y = blurred(photo(48), psf) + 0.01 * np.random.default_rng(0).standard_normal((48, 48))
    ps.write_image(tmp_path / "y.tif", y), ps.write_image(tmp_path / "psf.tif", psf)
    arguments = [sys.executable, "-X", "importtime", "-m", "pnp_sv", "deblur", "y.tif"]
    arguments += ["--psf", "psf.tif", "-o", "x.tif", "--device", "cpu"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True, cwd=tmp_path)
    heavy = {"deepinv", "torchvision", "matplotlib", "astropy", "dask", "zarr", "scipy.signal"}
    assert not heavy & set(done.stderr.split())
    expected = ps.DPIR(ps.ShiftVaryingBlur(psf, y.shape)).reconstruct(y)
    np.testing.assert_allclose(ps.read_image(tmp_path / "x.tif").data, expected, atol=1e-3)
