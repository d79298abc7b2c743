import pytest
import skimage

from pnp_sv.base.storage import load_tensors
from pnp_sv.training.measurements import MeasurementSimulator
from pnp_sv.training.uncertainty import example


def test_training_lessens_the_loss_on_cases_that_were_held_out(run):
    scores = []
    for steps in 1, 150:  # Two of the cases are held out. An untrained network may suit one alone.
        command = f"train uncertainty -o {steps}.safetensors --steps {steps} --cases 12 --scenes 1"
        run(*command.split())
        scores.append(load_tensors(f"{steps}.safetensors", "denoiser")[1]["training"]["score"])
    assert scores[1] > scores[0] + 1


@pytest.mark.parametrize("number", [0, 7])
def test_an_example_is_finite_and_errs_more_at_edges(number):
    found = example(
        MeasurementSimulator({"camera": skimage.data.camera()[None]}, {}, 1), number
    ).float()
    assert found.isfinite().all()
    _, flat, _, edges, _ = found[..., -1].mean(1)
    assert edges > flat
