"""The batched problems on which a prior is trained inside DPIR, and that training."""

from pathlib import Path

import numpy as np
import pytest
import torch
from astropy.io import fits
from scipy import ndimage

import pnp_sv as ps
from pnp_sv.denoisers.trainable import load_network
from pnp_sv.io.reading import read_planes, read_stacks
from pnp_sv.training import Schedule, patch_problems, train_denoiser, train_volume_prior
from pnp_sv.training.demosaicing import simulate_demosaicing
from pnp_sv.training.patch_problems import PatchModel, PatchProblem
from pnp_sv.training.periodic import PeriodicGrid
from tests.helpers import photo

WEIGHTS = Path(ps.denoisers.__file__).with_name("weights")


@pytest.mark.parametrize("margin", [0, 2])
def test_the_data_step_and_its_gradients_are_those_of_least_squares(margin, monkeypatch):
    monkeypatch.setattr(patch_problems, "_MOST_STEPS", 60)
    rng, shape = np.random.default_rng(0), (11, 10)
    frame = tuple(slice(margin, side - margin) for side in shape)
    points = np.eye(110).reshape(-1, *shape)
    psfs = rng.dirichlet(np.ones(25), 2).reshape(2, 5, 5)
    images = np.array([[ndimage.convolve(p, psf, mode="wrap") for p in points] for psf in psfs])
    blurs = torch.tensor(images[:, :, *frame]).flatten(2).mT
    z, probe = torch.tensor(rng.random((2, 2, 1, *shape)))
    y, weights = torch.tensor(rng.random((2, 2, 1, *shape))[..., *frame])
    weights = (weights + 0.5) * (weights > 0.1)
    rho = torch.tensor([0.003, 0.2], dtype=z.dtype).view(2, 1, 1, 1)
    inputs = z.requires_grad_(), rho.requires_grad_()

    weighted = blurs.mT * weights.flatten(1)[:, None]
    normal = weighted @ blurs + rho[:, 0] * torch.eye(110)
    right_side = weighted @ y.flatten(1)[..., None] + (rho * z).flatten(1)[..., None]
    expected = torch.linalg.solve(normal, right_side).view(z.shape)

    grid = PeriodicGrid(shape, z.device)
    model = PatchModel(grid, grid.spectrum(torch.tensor(images[:, :1])), (margin, margin))
    problem = PatchProblem(
        model=model, y=y, start=z, sigma=0.01, weights=weights, lower_bound=torch.tensor(0)
    )
    found = problem.data_step(z, rho, accuracy=1e-9).x
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    gradients = (torch.autograd.grad((x * probe).sum(), inputs) for x in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("axes", [2, 3])
def test_training_inside_dpir_moves_every_weight_and_dpir_then_takes_few_passes(axes, tmp_path):
    common = {"unrolled": True, "specimens": {"cell": photo(40)[None]}, "batch": 1, "scenes": 1}
    train, start, settings = train_volume_prior, WEIGHTS / "volume.safetensors", common
    if axes == 2:
        train, start, settings = (
            train_denoiser,
            WEIGHTS / "gray.safetensors",
            common | {"patch": 48},
        )
    files = tmp_path / "first", tmp_path / "later"
    for file, steps, rate in zip(files, (1, 3), (1e-12, 1e-3), strict=True):
        schedule = Schedule(steps=steps, warmup=1, learning_rate=rate)
        train({}, file, schedule, start=start, **settings)
    first, later = (load_network(file).parameters() for file in files)
    assert not any(map(torch.equal, first, later))

    y = photo(32) if axes == 2 else np.stack([photo(32)] * 6)
    physics = ps.ShiftVaryingBlur(
        ndimage.gaussian_filter(np.pad(np.ones((1,) * axes), 2), 1), y.shape
    )
    result = ps.DPIR(physics, denoiser=files[1], noise=0.01).solve(y)
    assert result.settings["iterations"] == {2: 3, 3: 4}[axes]


def test_specimens_are_refused_where_they_would_be_ignored(tmp_path):
    for train in train_denoiser, train_volume_prior:
        with pytest.raises(ValueError, match="only unrolled training"):
            train(
                {}, tmp_path / "w", Schedule(steps=1), specimens={"a": np.ones((1, 9, 9))}, scenes=1
            )


@pytest.mark.parametrize("read", [read_planes, read_stacks])
def test_a_mosaic_is_refused_as_a_scene_to_learn_from(read, tmp_path):
    fits.writeto(tmp_path / "raw.fits", np.ones((8, 8)), fits.Header({"BAYERPAT": "RGGB"}))
    with pytest.raises(ValueError, match="is a colour mosaic"):
        read([tmp_path])


@pytest.mark.parametrize("edge_sensitivity", [0.0, 30.0])
def test_demosaicing_keeps_the_measured_pixels_and_a_sensitive_one_follows_edges(edge_sensitivity):
    sensitivity, coupling = torch.tensor([edge_sensitivity, 1])
    image = torch.rand(1, 3, 8, 10, generator=torch.Generator().manual_seed(0))
    filled = simulate_demosaicing(image, sensitivity, coupling)
    for colour, row, col in [(0, 0, 0), (1, 0, 1), (1, 1, 0), (2, 1, 1)]:
        sites = 0, colour, slice(row, None, 2), slice(col, None, 2)
        torch.testing.assert_close(filled[sites], image[sites])
    bars = image[:, :1, :1].expand_as(image)
    error = (simulate_demosaicing(bars, sensitivity, coupling) - bars).abs().max()
    assert (error < 1e-5) == (edge_sensitivity > 0)
