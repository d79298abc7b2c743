import pytest
import skimage

from pnp_sv.base.storage import load_tensors
from pnp_sv.training.measurements import MeasurementSimulator
from pnp_sv.training.uncertainty import example


def test_training_lessens_the_loss_on_cases_that_were_held_out(run):
    def score(name, options):
        # Two of the cases are held out. An untrained network may suit one alone.
        run(*f"train uncertainty -o {name} --cases 12 --scenes 1 {options}".split())
        return load_tensors(name, "denoiser")[1]["training"]["score"]

    trained = score("trained.safetensors", "--steps 150")
    assert trained > score("untrained.safetensors", "--steps 1") + 1
    started = score("started.safetensors", "--steps 1 --start trained.safetensors")
    assert started == pytest.approx(trained, abs=0.1)


@pytest.mark.parametrize("number", [0, 7])
def test_an_example_is_finite_and_errs_more_at_edges(number):
    found = example(
        MeasurementSimulator({"camera": skimage.data.camera()[None]}, {}, 1), number
    ).float()
    assert found.isfinite().all()
    _, flat, _, edges, _ = found[..., -1].mean(1)
    assert edges > flat
