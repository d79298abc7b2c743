"""The problem that a solver would pose of a simulated `Recording`.

`pnp_sv.sensor` estimates the noise and the range of one image at a time, too slowly for training.
This module gives a whole batch what that would find, with errors of about the same size.
"""

from typing import NamedTuple

import torch
from numpy.random import Generator
from torch import Tensor

from pnp_sv.sensor.operator_error import MIN_DETAIL_WIDTH
from pnp_sv.sensor.sample import LOCAL_MEAN_WIDTH
from pnp_sv.solvers.problems.covariance import NoiseMap
from pnp_sv.training.draws import Draws
from pnp_sv.training.patch_problems import (
    PatchModel,
    PatchMosaicProblem,
    PatchProblem,
    PatchVolumeProblem,
)
from pnp_sv.training.periodic import PeriodicGrid
from pnp_sv.training.simulator import Recording

# These follow the constants of `pnp_sv.sensor` and `pnp_sv.solvers.measurement`.
_HEADROOM = 0.05
_LARGEST_WEIGHT = 50
_UNBOUNDED = -100.0
_CORRELATED_SHARE = 0.5


class PosedProblem(NamedTuple):
    """A batch of problems, and their true scenes in the same units."""

    problem: PatchProblem
    truth: Tensor


def pose(rng: Generator, recording: Recording) -> PosedProblem:
    grid, measured, camera = recording.grid, recording.measured, recording.camera
    axes, y = len(grid.shape), recording.y
    draws, item_axes = Draws(rng, len(y), axes, y.device), tuple(range(1, y.ndim))
    model = PatchModel(grid, recording.transfer, recording.margin, measured, recording.aspect)

    added_variance = _uneven_variance(draws, grid)
    y = y + draws.for_each(y.shape[1]).normal(added_variance.sqrt(), grid.shape)

    brightest = model.crop(recording.blurred).amax(item_axes, keepdim=True)
    darkest = model.crop(recording.blurred).amin(item_axes, keepdim=True)
    saturation = torch.where(
        draws.chance(0.04), darkest.lerp(brightest, draws.uniform(0.5, 1)), 1e9
    )
    clipped, y = measured & (y > saturation), y.minimum(saturation)
    picture = _inpainted(grid, y, measured)

    # The correlation of the noise may go unnoticed. Its level then reads between peak and mean.
    modelled = draws.chance(0.8)
    mean_power = camera.spectrum(grid).mean(grid.axes[-2:], keepdim=True)
    log_error = draws.normal(0.05 + 0.07 * camera.untidy) + draws.chance(0.05) * draws.uniform(
        0, 0.6
    )
    level_error = (2 * log_error).exp() * torch.where(modelled, 1, mean_power.sqrt())
    level = grid.smooth(picture, LOCAL_MEAN_WIDTH).clamp_min(0)
    noise_variance = level_error * camera.variance(level) + added_variance
    width = grid.psf_radius(recording.transfer).clamp_min(MIN_DETAIL_WIDTH)
    detail_power = (picture - grid.smooth(picture, width)) ** 2 - mean_power * noise_variance
    variance = noise_variance + recording.psf_error**2 * grid.smooth(detail_power, width).clamp_min(
        0
    )
    variance, noise_variance = model.crop(variance), model.crop(noise_variance)

    # What is typical of a whole image is not quite what is typical of a patch with detail.
    values = variance.flatten(1)[:, ::7]
    typical = values.mean(1).minimum(2 * values.median(1).values).view(draws.shape)
    unevenness = (values.std(1) / values.mean(1)).clamp_max(1).view(draws.shape)
    typical = typical * draws.normal(0.4 * unevenness).exp() + 1e-10
    relative = (variance / typical).clamp_min(1 / _LARGEST_WEIGHT)

    frame = PeriodicGrid(variance.shape[2:], y.device)
    spectrum, share = (
        camera.spectrum(frame),
        modelled * _CORRELATED_SHARE * noise_variance / variance,
    )
    root = share.sqrt()

    def correlation(u: Tensor) -> Tensor:
        return (root * camera.correlated(root * u, frame, spectrum, 1)).addcmul(1 - share, u)

    low = (darkest - _HEADROOM).clamp_min(0)
    start = model.crop(picture if axes == 2 else grid.smooth(picture, 1)) - low
    lower_bound = _lower_bound(draws, recording) - low
    kind = PatchMosaicProblem if recording.is_mosaic else PatchProblem
    if axes == 3:
        kind, start = PatchVolumeProblem, start.maximum(lower_bound)
    problem = kind(
        model=model,
        y=model.crop(y) - low,
        start=model.to_scene(start),
        sigma=typical.sqrt(),  # type: ignore[arg-type]
        weights=model.crop(measured) / relative,
        lower_bound=lower_bound,
        noise_map=NoiseMap(relative.sqrt(), model),
        clipped=model.crop(clipped),
        correlation=correlation,
        psf_error=recording.psf_error,  # type: ignore[arg-type]
        prior_sees_holes=~recording.decimated | draws.chance(0.3),
    )
    return PosedProblem(problem, recording.truth - low)


def _uneven_variance(draws: Draws, grid: PeriodicGrid) -> Tensor:
    """Further noise in a part of some images, which their files' errors state.

    A mosaic of exposures has such noise where fewer of them overlap.
    """
    region = grid.random_field(draws, draws.uniform(0.1, 0.3) * grid.shape[-1])
    deviation = draws.chance(0.06) * draws.log_uniform(0.01, 0.08)
    return (deviation * torch.sigmoid(draws.log_uniform(2, 200) * region)) ** 2


def _inpainted(grid: PeriodicGrid, y: Tensor, measured: Tensor) -> Tensor:
    """Fill the missing pixels by normalised convolution, with a wider kernel in wider holes."""
    kernel = grid.gaussian(0.7) + 0.03 * grid.gaussian(2) + 1e-3 * grid.gaussian(8)
    total = grid.filter(y * measured, kernel) + 1e-5 * y.mean(grid.axes, keepdim=True)
    return y.where(measured, total / (grid.filter(measured.to(y), kernel).clamp_min(0) + 1e-5))


def _lower_bound(draws: Draws, recording: Recording) -> Tensor:
    """The level of no light, or a lower one where a camera's offset is not known.

    A volume's bound is estimated, and may lie anywhere up to its background.
    """
    truth = recording.truth
    if truth.ndim == 5:
        background = truth.amin((1, 2, 3, 4), keepdim=True)
        return background * draws.uniform(0, 2).clamp_max(1) - draws.chance(0.3) * draws.uniform(
            0, 0.03
        )
    offset = draws.chance(0.3) * draws.log_uniform(0.003, 1)
    unbounded = draws.chance(torch.where(recording.psf_error > 0, 0.05, 0.75))
    return torch.where(unbounded, _UNBOUNDED, -offset)
