"""Several frames of one scene through the command."""

from pathlib import Path

import numpy as np
import pytest

import pnp_sv as ps
from tests.helpers import blurred, gaussian, photo

PSFS = {"a": gaussian(11, 0.7, 1.6), "b": gaussian(11, 1.6, 0.7)}
FAST = "--solver", "wiener", "--noise", 0.01


@pytest.fixture(autouse=True)
def frames(run):
    rng = np.random.default_rng(0)
    for name, psf in PSFS.items():
        ps.write_image(f"in/{name}.npy", rng.normal(blurred(photo(64), psf), 0.01))
        np.save(f"p{name}.npy", psf)


@pytest.mark.parametrize(
    ("options", "psfs"),
    [("in/a.npy in/b.npy --psf pa.npy --psf pb.npy", "ab"), ("in --psf pb.npy --preview", "bb")],
)
def test_frames_are_fused_as_in_python(run, options, psfs):
    run("deblur", *options.split(), "--fuse", *FAST, "-o", "x.npz")
    solver = ps.Wiener([ps.ShiftVaryingBlur(PSFS[name], (64, 64)) for name in psfs], noise=0.01)
    result = ps.read_image("x.npz")
    expected = solver.reconstruct([np.load(f"in/{name}.npy") for name in "ab"])
    np.testing.assert_allclose(result.data, expected, atol=1e-5)
    assert '{"image": "b.npy", "psf": "pb.npy"}' in result.metadata.history[-1]
    assert Path("x.npz.preview.png").exists() == ("--preview" in options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("in --psf pa.npy --psf pb.npy -o out", "or --fuse"),
        ("in/a.npy --psf pa.npy --fuse -o x.npy", "several frames"),
        ("in --psf pa.npy --psf pb.npy --psf auto --fuse -o x.npy", "2 images and --psf 3 times"),
        ("in --psf pa.npy --fuse --save-psf a.safetensors -o x.npy", "one for each image"),
        ("in --psf pa.npy --fuse -o out", "extension"),
        ("in --psf pa.npy --fuse -o in", "is a folder"),
        ("in --psf pa.npy --psf pb.npy --fuse --overwrite -o pb.npy", "is an input"),
        ("in --psf pa.npy --fuse --overwrite -o in/b.npy", "is an input"),
    ],
)
def test_bad_input_gives_one_line_and_no_file(run, options, cause):
    before = set(Path().rglob("*"))
    run("deblur", *options.split(), refused=cause)
    assert set(Path().rglob("*")) == before
