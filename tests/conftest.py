from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from typer.testing import CliRunner

from pnp_sv.cli import app

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """Public data that is kept beside the repository, not in it."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("../shared/data is absent")
    return folder


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command in an empty folder. With ``refused``, it must fail with one such line.

    ``refused=...`` accepts either outcome, though never a traceback.
    """
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments, refused=None):
        result = CliRunner().invoke(app, [str(a) for a in arguments], catch_exceptions=False)
        if refused is None:
            assert result.exit_code == 0, result.output
        elif refused is not ...:
            errors = [line for line in result.stderr.splitlines() if line.startswith("error:")]
            assert result.exit_code == 1
            assert len(errors) == 1
            assert refused in errors[0]
        return result

    return invoke


@pytest.fixture
def through(run):
    """Sends a file through the command with a one-pixel PSF, which must change nothing."""
    np.save("point.npy", np.ones((1, 1)))

    def send(source, target, *options):
        run("simulate", source, "--psf", "point.npy", "-o", target, *options)
        return target

    return send
