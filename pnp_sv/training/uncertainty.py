"""The recipe for the network behind `Solver.uncertainty`."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from scipy import ndimage
from torch import Tensor

from pnp_sv.base.filters import FWHM, smooth, spatial_axes
from pnp_sv.base.notes import collected_notes
from pnp_sv.solvers.fusion.alignment import MismatchError
from pnp_sv.solvers.problem import Problem
from pnp_sv.solvers.unbinned import on_pixels
from pnp_sv.solvers.uncertainty import UncertaintyNet, clues
from pnp_sv.training.measurements import Case, Measurements
from pnp_sv.training.trainer import Report, Schedule, seeded, train_and_save

# Two standard deviations cover this share of a normal distribution. The mean between the two
# quantiles stands for that one, in a sample.
_COVERED, _AROUND = 0.955, (0.93, 0.995)
# The weight of each place's own quantile in the loss, and the error beyond which it grows linearly.
_EACH, _LINEAR = 0.25, 0.2
_PIXELS = 400  # From each kind of place in a case.
_VOLUME_EVERY, _HOLD_OUT_EVERY = 8, 11
_AT_A_STEP = 200  # Of those pixels.


def train_uncertainty(
    images: Mapping[str, np.ndarray],
    output: Path,
    schedule: Schedule,
    *,
    cases: int = 3200,
    batch: int = 16,
    scenes: int = 60,
    checkpoint: Path | None = None,
    callback: Callable[[Report], None] | None = None,
) -> UncertaintyNet:
    """Restore so many simulated ``cases``, learn their errors, and save the weights.

    The score is the held-out loss in decibels, with its sign turned.
    """
    source = Measurements(images, scenes)
    examples = [own for i in range(cases) if (own := example(source, i)) is not None]
    doubt, held = seeded(UncertaintyNet, schedule.seed), examples[::_HOLD_OUT_EVERY]
    kept = [own for i, own in enumerate(examples) if i % _HOLD_OUT_EVERY]

    def loss(rng: Generator) -> Tensor:
        cases, first = rng.integers(len(kept), size=batch), rng.integers(_PIXELS - _AT_A_STEP + 1)
        return _loss(doubt, torch.stack([kept[i][:, first : first + _AT_A_STEP] for i in cases]))

    def validate() -> float:
        return -10 * np.log10(np.mean([_loss(doubt, own) for own in held]))

    recipe = {"images": len(images), "cases": cases, "scenes": scenes, "batch": batch}
    train_and_save(
        doubt,
        loss,
        schedule,
        output,
        validate=validate,
        checkpoint=checkpoint,
        recipe=doubt.settings | recipe,
        inputs=examples,
        callback=callback,
    )
    return doubt


@torch.no_grad()
def example(source: Measurements, number: int) -> Tensor | None:
    """``(places, pixels, CLUES + 1)``: the clues, and last the log of the error over the noise."""
    rng = np.random.default_rng([3, number])
    # Some frames show too little to be aligned.
    with collected_notes(), warnings.catch_warnings(action="ignore"), suppress(MismatchError):
        case = (source.image if (number + 1) % _VOLUME_EVERY else source.volume)(rng)
        return _sampled(rng, case)
    return None


def _sampled(rng: Generator, case: Case) -> Tensor:
    def solve(problem: Problem) -> Tensor:
        return case.solver.solved(problem).x

    solver = case.solver
    first = next(solver.measurements(case.y))
    solved = solver.solved_once_or_twice(first, lambda trial: solver.solved(trial.problem))
    measurement, x = solved.measurement, solved.step.x
    found, noise = clues(measurement, x, solve)
    # A perfect result is the scene at the stated resolution. Each bin has its middle pixel's error.
    sigmas = np.divide(measurement.widths, FWHM)
    truth = ndimage.gaussian_filter(case.truth, sigmas, axes=spatial_axes(case.truth))
    bins = zip(measurement.binning, noise.shape[1:], strict=True)
    middles = (..., *(slice(factor // 2, factor * n, factor) for factor, n in bins))
    image = on_pixels(solved.shown).scene(measurement.conserved(x))
    error = abs(image - truth)[middles] / noise
    rows = np.concatenate([found, np.log(error + 1e-4)[None]]).reshape(len(found) + 1, -1).T
    known = np.broadcast_to(~measurement.untouched, error.shape)
    kinds = (own & known for own in _places(truth[middles]))
    places = (np.flatnonzero(own if own.any() else known) for own in kinds)
    return torch.from_numpy(np.array([rows[rng.choice(own, _PIXELS)] for own in places], "f2"))


def _places(truth: np.ndarray) -> list[np.ndarray]:
    """Anywhere, in flat parts, at edges on two scales, and at the sharpest peaks."""
    axes = spatial_axes(truth)
    fine, coarse = (
        np.linalg.norm(np.gradient(x, axis=axes), axis=0) for x in (truth, smooth(truth, 1))
    )
    peaks = ndimage.morphological_gradient(truth, (1,) + (3,) * len(axes))
    # The slope of an even sky is no edge, however few others there are.
    steep = [
        own > max(np.quantile(own, share), 1.5 * np.median(own))
        for own, share in [(fine, 0.9), (coarse, 0.9), (peaks, 0.98)]
    ]
    return [np.ones(truth.shape, bool), coarse <= np.quantile(coarse, 0.4), *steep]


def _loss(doubt: UncertaintyNet, examples: Tensor) -> Tensor:
    """The pinball loss, which is least at the errors' quantile, and a term for each place alone.

    That term is the factor by which the place's deviations are off. Without it, a few scenes with
    hidden detail make all others too cautious. A loss on the share that is covered is no
    substitute: a network meets that with a speckled map.
    """
    examples = examples.float()
    excess = examples[..., -1] - doubt(examples[..., :-1]) - np.log(2)
    pinball = torch.maximum(_COVERED * excess, (_COVERED - 1) * excess).mean()
    first, last = (round(share * excess.shape[-1]) for share in _AROUND)
    off = excess.sort().values[..., first:last].mean(-1)
    return pinball + _EACH * F.smooth_l1_loss(off, 0 * off, beta=_LINEAR)
