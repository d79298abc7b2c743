import skimage

from pnp_sv.base.storage import load_tensors
from pnp_sv.training import Schedule, judge, train_judge


def test_a_few_steps_teach_a_judge_something_of_the_blur(tmp_path, monkeypatch):
    monkeypatch.setattr(judge, "_VALIDATION_BATCHES", 4)
    file, pictures = tmp_path / "judge.safetensors", {"camera": skimage.data.camera()[None]}
    schedule = Schedule(steps=50, learning_rate=2e-3, warmup=3)
    train_judge(pictures, file, schedule, batch=24, blurs=400, scenes=1)
    assert load_tensors(file, "denoiser")[1]["training"]["score"] > 0.5  # Guessing scores 0 dB.
