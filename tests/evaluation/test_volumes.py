import base64
import csv
import io
import re
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import skimage
from scipy import ndimage

import pnp_sv as ps
from pnp_sv.evaluation import phantom, psnr, ssim
from pnp_sv.evaluation.problems import ReferenceProblem

SCOPE = "kind = 'microscope', na = 1.2, wavelength = 0.52, voxel_size = [0.2, 0.1, 0.1]"
SUITE = f"""
planes = 8
size = 24
photons = 2000
noise = 0.001
true = {{ {SCOPE}, sample = 1.45, pinhole = 1, psf_size = [9, 9, 9] }}
assumed = ["true", "centre", {{ {SCOPE}, psf_size = [7, 11, 11] }}]
methods = {{ solver = "rl", iterations = 5 }}
"""


def scores(folder):
    with Path(folder, "results.csv").open(encoding="utf-8", newline="") as file:
        return {(row["image"], row["assumed"]): float(row["psnr"]) for row in csv.DictReader(file)}


def test_the_phantom_is_seeded_and_keeps_its_proportions():
    cubic = phantom((48, 64, 64))
    assert cubic.dtype == np.float32
    assert 0 <= cubic.min() < 0.5 < cubic.max() <= 1
    assert np.array_equal(cubic, phantom((48, 64, 64), (2, 2, 2)))
    assert not np.allclose(cubic, phantom((48, 64, 64), seed=1), atol=0.1)
    deep = phantom((16, 64, 64), (3, 1, 1))
    assert np.corrcoef(deep.ravel(), cubic[::3].ravel())[0, 1] > 0.9


def test_a_volumes_ssim_is_the_mean_over_its_planes():
    a, b = np.random.default_rng(0).random((2, 3, 16, 16))
    options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 1}
    by_plane = [
        skimage.metrics.structural_similarity(x, x + y, **options)
        for x, y in zip(a, b, strict=True)
    ]
    assert ssim(a[None], (a + b)[None]) == pytest.approx(np.mean(by_plane))


def test_photons_set_the_noise():
    physics = ps.ShiftVaryingBlur(np.ones((1, 1, 1)), (16, 32, 32))
    _, y = ReferenceProblem(physics, 0.01, 400).measure(np.full((16, 32, 32), 0.25))
    assert y.var() == pytest.approx(0.25 / 400 + 0.01**2, rel=0.05)


def test_a_suite_of_volumes_restores_resumes_and_shows_both_views(run):
    Path("s.toml").write_text(SUITE)
    assert "8 cases, 0 of them" in run("bench", "s.toml", "-o", "out").output
    found = scores("out")
    assert found["cells 1", "true"] > max(found["cells 1", ""] + 1, found["cells 1", "microscope"])
    page = Path("out/report.html").read_text(encoding="utf-8")
    picture = re.search(r'alt="cells 1" src="data:image/webp;base64,(.*?)"', page)[1]
    # 24 rows, a line, and 8 planes that are two pixels deep each.
    assert PIL.Image.open(io.BytesIO(base64.b64decode(picture))).size == (24, 24 + 1 + 16)
    assert "8 cases, 8 of them" in run("bench", "s.toml", "-o", "out").output
    for old, new in ("planes = 8", "planes = 9"), ("photons = 2000", "photons = 90"):
        Path("s.toml").write_text(SUITE.replace(old, new))
        assert "8 cases, 0 of them" in run("bench", "s.toml", "-o", "out").output


def test_the_users_stack_is_measured_through_a_saved_operator(run):
    stack, psf = phantom((8, 24, 24)), np.ones((3, 3, 3)) / 27
    ps.write_image("mine.tif", ps.Image(stack, "ZYX"))
    ps.ShiftVaryingBlur(psf, stack.shape).save("blur")
    suite = "noise = 0\ntrue = { file = 'blur' }\nmethods = { solver = 'rl', iterations = 2 }\n"
    Path("s.toml").write_text(suite)
    run("bench", "s.toml", "--images", "mine.tif", refused="add planes = 8")
    Path("s.toml").write_text(suite + "planes = 8")
    run("bench", "s.toml", "--images", "mine.tif", "-o", "out")
    expected = psnr(ndimage.convolve(stack, psf, mode="mirror"), stack)
    assert scores("out")["mine.tif", ""] == pytest.approx(expected, abs=1e-3)
    ps.write_image("flat.tif", stack[0])
    run("bench", "s.toml", "--images", "flat.tif", refused="not a Z stack")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("planes = 8\ntrue = 'ring'", "'ring' is for 2-D"),
        (f"planes = 8\ntrue = {{ {SCOPE} }}\nassumed = 'learned'", "'learned' is for 2-D"),
        (f"planes = 8\ntrue = {{ {SCOPE} }}\nmethods = 'shivanet'", "'shivanet' is for 2-D"),
        (f"planes = 4096\nsize = 4096\ntrue = {{ {SCOPE} }}", "voxels"),
        (f"true = {{ {SCOPE}, pinhol = 1 }}", "pinhol"),
        (f"true = {{ {SCOPE}, sample = 0 }}", "refractive index"),
        (f"true = {{ {SCOPE}, psf_size = 'wide' }}", "wide"),
        ("true = 'microscope'", "voxel_size"),
    ],
)
def test_a_bad_suite_of_volumes_names_the_cause(run, text, cause):
    Path("s.toml").write_text(text)
    run("bench", "s.toml", refused=cause)
    assert not Path("results").exists()
