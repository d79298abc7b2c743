import csv
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import skimage
import torch
import torchvision

import pnp_sv as ps
from pnp_sv.evaluation import problem, psnr
from pnp_sv.evaluation.metrics import lpips_metric, spot_shapes
from pnp_sv.evaluation.suite import built_in_suites
from pnp_sv.pipeline.bench import read_suite
from tests.helpers import gaussian, photo

SUITE = """
name = "<script>alert(1)</script>"
size = 32
noise = [0.01, 0.03]
true = { kind = "seidel", name = "=cmd|' /C calc'!A0", scale = 0.1, psf_size = 11, nodes = 3 }
assumed = ["true", { kind = "centre", name = "<img src=x onerror=alert(1)> $\\\\frac$" }]
methods = ["wiener"]
"""


def rows(folder):
    with Path(folder, "results.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("name", built_in_suites())
def test_a_quick_version_of_each_suite_runs_and_restores(run, name):
    run("bench", name, "--quick", "-o", "out")
    table = rows("out")
    for true in {row["true"] for row in table}:
        own = [row for row in table if row["true"] == true]
        assert own[0]["method"] == "input"
        assert max(float(row["psnr"]) for row in own) > float(own[0]["psnr"]) + 1
    assert "data:image/webp" in Path("out/report.html").read_text(encoding="utf-8")


def test_runs_are_seeded_and_resume_case_by_case(run):
    Path("s.toml").write_text(SUITE)
    for i in range(2):
        ps.write_image(f"mine/{i}.png", photo(60 + 9 * i))
    command = "bench", "s.toml", "--images", "mine", "-o"
    assert "12 cases, 0 of them" in run(*command, "a").output
    run(*command, "b")
    assert [row["psnr"] for row in rows("a")] == [row["psnr"] for row in rows("b")]
    next(Path("a/cases").iterdir()).unlink()
    assert "12 cases, 11 of them" in run(*command, "a").output
    ps.write_image("mine/0.png", photo(50), overwrite=True)
    assert "12 cases, 6 of them" in run(*command, "a").output
    assert all(int(row["applications"]) > 0 for row in rows("a") if row["method"] == "wiener")


def test_names_stay_text(run):
    Path("s.toml").write_text(SUITE)
    run("bench", "s.toml", "--quick", "-o", "out")
    assert {row["true"] for row in rows("out")} == {"'=cmd|' /C calc'!A0"}
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(Path("out/report.html").read_text(encoding="utf-8"))
    assert "script" not in {tag for tag, _ in tags}
    assert all(
        a["src"].startswith("data:") and "onerror" not in a for tag, a in tags if tag == "img"
    )
    assert "\\<script\\>" in Path("out/results.md").read_text(encoding="utf-8")


def test_a_report_of_the_users_own_is_not_replaced(run):
    Path("report.html").write_text("mine")
    run("bench", "solvers", "-o", ".", refused="--overwrite")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_suite_saved_on_windows_reads_the_same(tmp_path, encoding):
    text = SUITE + "notes = 'été, µm'\nimages = 'data\\test'\n"
    (tmp_path / "a.toml").write_text(text, encoding="utf-8")
    (tmp_path / "b.toml").write_text(text, encoding=encoding, newline="\r\n")
    assert read_suite(tmp_path / "a.toml") == read_suite(tmp_path / "b.toml")
    assert read_suite(tmp_path / "b.toml").images == [tmp_path / "data" / "test"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("true = 'motion'\nnois = 0.1", "unknown key 'nois'"),
        ("noise = 0.1", "no [[true]]"),
        ("true = 'motion'\nnoise = [0,1]", "decimal point"),
        ("true = 'motion'\nsize = 1000000", "16 to 8192"),
        ("true = 'motion'\nmethods = ['magic']", "dpir"),
        ("true = 'motion'\nmethods = ['rl', 'rl']", "same name"),
        ("true = 'motion'\nmethods = [{solver = 'rl', strenght = 2}]", "strenght"),
        ("true = {kind = 'motion', lenght = 3}", "lenght"),
        ('true = "motion"\nimages = "C:\\data"', "single quotes"),
    ],
)
def test_a_bad_suite_names_the_cause(run, text, cause):
    Path("s.toml").write_text(text)
    run("bench", "s.toml", refused=cause)
    assert not Path("results").exists()


def test_lpips_is_used_only_where_its_weights_are(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    assert lpips_metric() is None
    # Random weights stand in for AlexNet's.
    (tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    weights = torchvision.models.AlexNet_Weights.IMAGENET1K_V1
    (tmp_path / "hub" / "checkpoints" / Path(weights.url).name).touch()
    monkeypatch.setattr(
        type(weights), "get_state_dict", lambda *a, **k: torchvision.models.alexnet().state_dict()
    )
    with torch.random.fork_rng():
        distance = lpips_metric()
    image = photo(64)[None]
    assert distance(image, image) == 0 < distance(image, image.swapaxes(1, 2))


def test_spot_shapes_are_right_for_a_gaussian():
    width, ellipticity = spot_shapes(gaussian(61, 3, 6)[None])
    assert (width[0], ellipticity[0]) == pytest.approx((2.355 * 18**0.5, 0.5), rel=0.02)


@pytest.mark.parametrize(
    ("name", "scenes", "expected"),
    [("quarter-f5", slice(7, 12), 23.9), ("thesis-f5", slice(7), 15.3)],
)
def test_the_reference_problems_blur_as_much_as_they_should(shared, name, scenes, expected):
    case, files = problem(name), sorted((shared / "test" / "set12").iterdir())[scenes]
    scores = [psnr(*case.measure(skimage.io.imread(file) / 255)) for file in files]
    assert np.mean(scores) == pytest.approx(expected, abs=0.1)
