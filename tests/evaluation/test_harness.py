import csv
import tracemalloc
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import skimage
import torch
import torchvision

import pnp_sv as ps
from pnp_sv.denoisers.trainable import new_network
from pnp_sv.evaluation import problem, psnr
from pnp_sv.evaluation.metrics import lpips_metric, spot_shapes
from pnp_sv.evaluation.suite_file import built_in_suites, read_suite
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
        same_truth = [row for row in table if row["true"] == true]
        assert same_truth[0]["method"] == "input"
        assert max(float(row["psnr"]) for row in same_truth) > float(same_truth[0]["psnr"]) + 1
    assert "data:image/webp" in Path("out/report.html").read_text(encoding="utf-8")


def test_the_tables_say_whether_a_method_ran_with_its_defaults_or_as_published(run):
    methods = '["wiener", { solver = "wiener", name = "bare", textbook = true }]'
    Path("suite.toml").write_text(SUITE.replace('["wiener"]', methods), encoding="utf-8")
    run("bench", "suite.toml", "-o", "out")
    modes = {row["method"]: row["mode"] for row in rows("out")}
    assert modes == {"input": "", "wiener": "defaults", "bare": "textbook"}
    assert "| textbook |" in Path("out/results.md").read_text(encoding="utf-8")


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


@pytest.mark.parametrize("changed", ["operator", "denoiser", "weights"])
def test_a_changed_file_gives_new_scores(run, changed):
    def write(name, seed):
        if name == "operator":
            return ps.ShiftVaryingBlur(gaussian(9, 1 + seed / 2), (24, 24)).save(name)
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return new_network(1, "conv").save(name)

    def scores(folder):
        run("bench", "s.toml", "-o", folder)
        table = Path(folder, "results.md").read_text(encoding="utf-8")
        ranking = [line.split("|")[2:5] for line in table.splitlines() if "| by " in line]
        return [row["psnr"] for row in rows(folder)], sorted(ranking[-2:])

    Path("s.toml").write_text(
        "limit = 1\ndenoising = 0.1\ntrue = {file = 'operator'}\nmethods = [\n"
        "{solver = 'hqs', name = 'by name', iterations = 2, denoiser = 'denoiser'},\n"
        "{solver = 'hqs', name = 'by path', iterations = 2, weights = 'weights'}]"
    )
    for name in ("operator", "denoiser", "weights"):
        write(name, 0)
    before = scores("out")
    write(changed, 1)
    assert before != scores("out") == scores("fresh")


def test_a_suite_is_utf_8(tmp_path):
    path = tmp_path / "a.toml"
    path.write_text("name = '🔭'\ntrue = 'ring'", encoding="utf-8")
    assert read_suite(path).name == "🔭"
    for encoding in ("utf-16", "cp1252"):
        path.write_text("name = 'été'\ntrue = 'ring'", encoding=encoding)
        with pytest.raises(ValueError, match="save it as UTF-8"):
            read_suite(path)


@pytest.mark.parametrize("part", ["a.", '"a\\"" . ', "'.'\t."])
@pytest.mark.parametrize("form", ["{}a = 1", "[{}a]", "x = {{{}a = 1}}"])
def test_a_key_of_very_many_parts_is_refused_before_it_takes_memory(tmp_path, part, form):
    (tmp_path / "a.toml").write_text("size = 16\n" + form.format(part * 5000))
    tracemalloc.start()
    with pytest.raises(ValueError, match="line 2 has a key of over 16"):
        read_suite(tmp_path / "a.toml")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6


def test_a_suite_saved_on_windows_reads_the_same(tmp_path):
    text = SUITE + "notes = 'été, µm'\nimages = 'data\\test'\n"
    (tmp_path / "a.toml").write_text(text, encoding="utf-8")
    (tmp_path / "b.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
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
        ("true = {kind = 'seidel', scale = 1e30}", "scale"),
        ("true = {kind = 'ring', psf_size = '9'}", "psf_size"),
        ("true = {kind = 'motion', feather = inf}", "feather"),
        ("true = {kind = 'wide-field', shrink = 0}", "shrink"),
        ("true = 'motion'\nassumed = {kind = 'learned', downsample = 0}", "downsample"),
        ("true = 'motion'\nassumed = {kind = 'learned', seconds = nan}", "seconds"),
        ("true = 'motion'\nmethods = {solver = 'dpir', train = {steps = -1}}", "steps"),
        ("true = 'motion'\nsize = 32.0", "got 32.0 for size; give a whole number"),
        ("true = 'motion'\npairs = true", "got True for pairs"),
        ("true = 'motion'\nmethods = []", "methods is empty"),
        ("true = {length = 3}", "one of [[true]] has no kind"),
        ("true = 'motion'\nmethods = {solver = 'dpir', train = {step = 1}}", "'step' in train"),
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
    assert (width[0], ellipticity[0]) == pytest.approx((2.355 * 18**0.5, 0.5), rel=0.003)


@pytest.mark.parametrize(
    ("name", "scenes", "expected"),
    [("quarter-f5", slice(7, 12), 23.9), ("thesis-f5", slice(7), 15.3)],
)
def test_the_reference_problems_blur_as_much_as_they_should(shared, name, scenes, expected):
    case, files = problem(name), sorted((shared / "test" / "set12").iterdir())[scenes]
    scores = [psnr(*case.measure(skimage.io.imread(file) / 255)) for file in files]
    assert np.mean(scores) == pytest.approx(expected, abs=0.1)
