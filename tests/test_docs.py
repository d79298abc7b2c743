import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from types import ModuleType

import pytest

import pnp_sv as ps
from pnp_sv.cli import command
from pnp_sv.evaluation.suite_file import parse_suite

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, *languages):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"```({'|'.join(languages)})\n(.*?)```", text, re.DOTALL)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each([page for page in PAGES if blocks(page, "python")])
def test_the_examples_run(page, run):
    """A tutorial makes its own files, so its commands run too."""
    names = {}
    for language, text in blocks(page, "python", *["sh"] * (page.parent.name == "tutorials")):
        if language == "python":
            exec(compile(text, page.name, "exec"), names)
        for line in text.splitlines() if language == "sh" else ():
            run(*shlex.split(line, comments=True)[1:])
    assert "ps" in names


@each(PAGES)
def test_the_commands_have_the_options_that_are_shown(page):
    text = page.read_text(encoding="utf-8")
    lines = [line for _, block in blocks(page, "sh") for line in block.splitlines()]
    # A command within a sentence may be cut short, unless it has options.
    for line in lines + re.findall(r"`(pnp-sv [^`]* -o [^`]*)`", text):
        if line.startswith("pnp-sv "):
            _, name, *words = shlex.split(line, comments=True)
            parser = command(name).commands[words.pop(0)] if name == "train" else command(name)
            assert parser.make_context(name, words).params


def test_the_example_suites_are_valid():
    first, volumes, training = (text for _, text in blocks("harness.md", "toml"))
    assert parse_suite(volumes, Path("a.toml")).planes == 32
    assert len(parse_suite(first, Path("a.toml")).methods) == 3
    assert len(parse_suite(f"true = 'ring'\n{training}", Path("a.toml")).methods) == 3


@each([*PAGES, ROOT / "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_site_builds_with_every_public_name(tmp_path):
    arguments = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    subprocess.run(arguments, check=True, cwd=ROOT)
    reference = (tmp_path / "api.html").read_text(encoding="utf-8")
    names = [name for name in ps.__all__ if not isinstance(getattr(ps, name), ModuleType)]
    assert [name for name in names if f'id="pnp_sv.{name}"' not in reference] == []
    assert "Return a standard deviation for each pixel" in reference


def test_the_citation_is_of_this_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert f"\nversion: {project['version']}\n" in (ROOT / "CITATION.cff").read_text("utf-8")


def test_the_architecture_page_names_real_files_and_the_true_length_of_dpir():
    package = Path(ps.__file__).parent
    page = (package.parent / "docs" / "architecture.md").read_text(encoding="utf-8")
    paths = set(re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", page)) - {"pnp_sv/"}
    assert len(paths) > 50
    assert not [p for p in paths if not ((package / p).exists() or (package.parent / p).exists())]
    files = re.findall(r"^\| \d\. `(.*?)`", page, re.MULTILINE)
    lines = sum((package / file).read_text(encoding="utf-8").count("\n") for file in files)
    assert len(files) == 6
    assert lines == pytest.approx(int(re.search(r"about (\d+) lines", page)[1]), rel=0.1)
