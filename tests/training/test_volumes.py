import numpy as np
import pytest
import skimage
import torch

import pnp_sv as ps
from pnp_sv.training import Schedule, train_volume_prior, volume_prior, volumes


@pytest.fixture(autouse=True)
def _short_validation(monkeypatch):
    monkeypatch.setattr(volume_prior, "_VALIDATION_PATCHES", 2)


@pytest.mark.parametrize("kind", volumes.SYNTHETIC_VOLUMES)
def test_generated_volumes_are_light_and_flatter_in_tall_voxels(kind):
    def steps_along_z_over_across(aspect):
        made = [kind(np.random.default_rng(seed), (24, 40, 40), aspect) for seed in range(6)]
        assert all(np.isfinite(v).all() and v.min() >= 0 < v.max() for v in made)
        return np.mean([np.diff(v, axis=0).std() / np.diff(v, axis=2).std() for v in made])

    assert steps_along_z_over_across(4) > 1.2 * steps_along_z_over_across(1)


def test_training_lowers_the_noise_and_the_file_serves_a_solver(tmp_path):
    file, pictures = tmp_path / "mine.safetensors", {"camera": skimage.data.camera()[None]}
    schedule = Schedule(steps=40, learning_rate=3e-3, warmup=3)
    train_volume_prior(pictures, file, schedule, scenes=1)
    noise = torch.randn(1, 1, 16, 24, 24, generator=torch.Generator().manual_seed(0))
    assert ps.get_denoiser(file, aspect=3)(noise, 1).std() < 0.9
    physics = ps.ShiftVaryingBlur(np.ones((3, 3, 3)), (16, 24, 24))
    assert ps.HQSplitting(physics, file).solve(noise + 9).settings["denoiser"] == file.name
    with pytest.raises(ValueError, match=r"\(B, C, D, H, W\)"):
        ps.DPIR(ps.ShiftVaryingBlur(np.ones((3, 3)), (24, 24)), file).reconstruct(noise[0, 0, 0])
