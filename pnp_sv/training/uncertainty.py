"""The recipe for the network behind `Solver.uncertainty`."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from scipy import ndimage
from torch import Tensor

from pnp_sv.base.filters import FWHM_PER_SIGMA, spatial_axes
from pnp_sv.base.notes import collected_notes
from pnp_sv.denoisers.trainable import load_network
from pnp_sv.kernels.smoothing import smooth
from pnp_sv.sensor.sample import NoDataError
from pnp_sv.solvers.error_features import ErrorFeatures
from pnp_sv.solvers.fusion.alignment import MismatchError
from pnp_sv.solvers.loop import run_algorithm
from pnp_sv.solvers.rendering import result_image
from pnp_sv.solvers.stages.misfit import solve_with_misfit
from pnp_sv.solvers.uncertainty import UncertaintyNet
from pnp_sv.training.measurements import MeasurementSimulator, SimulatedCase
from pnp_sv.training.processes import Processes
from pnp_sv.training.schedule import Schedule
from pnp_sv.training.trainer import TrainingProgress, build_seeded, train_and_save

# Two standard deviations cover this share of a normal distribution.
_COVERAGE = 0.955
# The remaining constants are heuristics. In a sample, the mean of the values between these two
# quantiles stands for the quantile of that coverage.
_QUANTILE_WINDOW = 0.93, 0.995
# The loss for each kind of region has this weight, and grows linearly beyond this error.
_REGION_LOSS_WEIGHT, _HUBER_LIMIT = 0.25, 0.2
# A case gives so many pixels from each kind of region, and a step uses so many of them.
_PIXELS_PER_REGION, _PIXELS_PER_STEP = 400, 200
_VOLUME_EVERY, _HOLD_OUT_EVERY = 8, 11


def train_uncertainty(
    images: Mapping[str, np.ndarray],
    output: Path,
    schedule: Schedule,
    *,
    specimens: Mapping[str, np.ndarray] | None = None,
    start: Path | None = None,
    cases: int = 3200,
    batch: int = 16,
    scenes: int = 60,
    checkpoint: Path | None = None,
    callback: Callable[[TrainingProgress], None] | None = None,
) -> UncertaintyNet:
    """Restore so many simulated ``cases``, learn their errors, and save the weights.

    ``specimens`` and ``start`` are as in `train_denoiser`. The score is the negative of the
    held-out loss, in dB. Under ``torchrun``, each process restores a share of the cases and learns
    from those.
    """
    network = build_seeded(UncertaintyNet, schedule.seed)
    if start is not None:
        network.start_from(load_network(start, UncertaintyNet))
    source = MeasurementSimulator(images, specimens or {}, scenes)
    processes = Processes.from_launcher()
    numbers = np.array_split(range(cases), processes.count)[processes.rank]
    drawn = (example(source, number) for number in numbers.tolist())
    examples = [pixels for pixels in drawn if pixels is not None]
    held_out = examples[::_HOLD_OUT_EVERY]
    training = [pixels for index, pixels in enumerate(examples) if index % _HOLD_OUT_EVERY]

    def loss(rng: Generator) -> Tensor:
        chosen = rng.integers(len(training), size=batch)
        first = rng.integers(_PIXELS_PER_REGION - _PIXELS_PER_STEP + 1)
        pixels = slice(first, first + _PIXELS_PER_STEP)
        return _loss(network, torch.stack([training[index][:, pixels] for index in chosen]))

    def validate() -> float:
        return -10 * np.log10(np.mean([_loss(network, pixels) for pixels in held_out]))

    recipe = {"images": len(images), "cases": cases, "scenes": scenes, "batch": batch}
    train_and_save(
        network,
        loss,
        schedule,
        output,
        validate=validate,
        checkpoint=checkpoint,
        recipe=network.settings | recipe,
        inputs=(source, Path(start)) if start else source,
        callback=callback,
    )
    return network


@torch.no_grad()
def example(source: MeasurementSimulator, number: int) -> Tensor | None:
    """Restore one simulated case, and sample its pixels as ``(regions, pixels, features + 1)``.

    The last entry is the log of the error over the noise. The result is None if the solver refuses
    the case: it has no usable pixel, or frames that show too little to be aligned.
    """
    rng = np.random.default_rng([3, number])
    simulate = source.image if (number + 1) % _VOLUME_EVERY else source.volume
    refusals = suppress(MismatchError, NoDataError)
    with collected_notes(), warnings.catch_warnings(action="ignore"), refusals:
        return _sample_pixels(rng, simulate(rng))
    return None


def _sample_pixels(rng: Generator, case: SimulatedCase) -> Tensor:
    solve = partial(run_algorithm, case.solver)
    measurement = next(case.solver.inputs(case.y).measurements())
    problem, step, _, shrinkage = solve_with_misfit(case.solver, measurement, solve)
    features = ErrorFeatures(measurement, problem, step.x)
    maps = features.compute(lambda bootstrap: solve(bootstrap).x)

    # A perfect result is the scene at the stated resolution. Each bin has its middle pixel's error.
    frame, noise = measurement.reference, features.image_noise
    sigmas = np.divide(frame.resolution, FWHM_PER_SIGMA)
    truth = ndimage.gaussian_filter(case.truth, sigmas, axes=spatial_axes(case.truth))
    bins = zip(frame.binning, noise.shape[1:], strict=True)
    middles = (..., *(slice(factor // 2, factor * count, factor) for factor, count in bins))
    image = result_image(measurement, measurement.with_lost_light(problem, step.x), shrinkage)
    error = abs(image - truth)[middles] / noise

    rows = np.concatenate([maps, np.log(error + 1e-4)[None]]).reshape(len(maps) + 1, -1).T
    restored = np.broadcast_to(~frame.sample.unrestored, error.shape)
    samples = []
    for region in _regions(truth[middles]):
        candidates = np.flatnonzero(region & restored if (region & restored).any() else restored)
        samples.append(rows[rng.choice(candidates, _PIXELS_PER_REGION)])
    return torch.from_numpy(np.array(samples, np.float16))


def _regions(truth: np.ndarray) -> list[np.ndarray]:
    """Return masks of all pixels, flat parts, edges on two scales, and the sharpest peaks."""
    axes = spatial_axes(truth)

    def steepness(image: np.ndarray) -> np.ndarray:
        return np.linalg.norm(np.gradient(image, axis=axes), axis=0)

    def top(values: np.ndarray, quantile: float) -> np.ndarray:
        # The slope of a smooth sky is no edge, however few others there are.
        return values > max(np.quantile(values, quantile), 1.5 * np.median(values))

    fine, coarse = steepness(truth), steepness(smooth(truth, 1))
    peaks = ndimage.morphological_gradient(truth, (1,) + (3,) * len(axes))
    flat = coarse <= np.quantile(coarse, 0.4)
    return [np.ones(truth.shape, bool), flat, top(fine, 0.9), top(coarse, 0.9), top(peaks, 0.98)]


def _loss(network: UncertaintyNet, examples: Tensor) -> Tensor:
    """Return the pinball loss, which is least at the errors' quantile, with a term for each region.

    That term is the log of the factor by which the region's standard deviations are off. Without
    it, a few scenes with hidden detail make all others too cautious. A loss on the share that is
    covered is no substitute: a network meets that with a speckled map.
    """
    examples = examples.float()
    log_error, log_deviation = examples[..., -1], network(examples[..., :-1])
    excess = log_error - log_deviation - np.log(2)
    pinball = torch.maximum(_COVERAGE * excess, (_COVERAGE - 1) * excess).mean()
    first, last = (round(share * excess.shape[-1]) for share in _QUANTILE_WINDOW)
    miscalibration = excess.sort().values[..., first:last].mean(-1)
    region_loss = F.smooth_l1_loss(miscalibration, 0 * miscalibration, beta=_HUBER_LIMIT)
    return pinball + _REGION_LOSS_WEIGHT * region_loss
