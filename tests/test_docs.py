import re
from pathlib import Path

import pytest

from pnp_sv.evaluation.suite import parse_suite

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        "blind.md",
        "extending.md",
        "fusion.md",
        "gradients.md",
        "operators.md",
        "solvers.md",
        "calibration.md",
        "charts.md",
        "large-frames.md",
        "microscope.md",
        "mosaics.md",
        "shivanet.md",
        "volumes.md",
    ],
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = blocks(page, "python")
    assert examples
    exec(compile("\n".join(examples), page, "exec"), {})


def test_the_example_suites_are_valid():
    first, volumes, training = blocks("harness.md", "toml")
    assert parse_suite(volumes, Path("a.toml")).planes == 32
    assert len(parse_suite(first, Path("a.toml")).methods) == 3
    assert len(parse_suite(f"true = 'ring'\n{training}", Path("a.toml")).methods) == 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
