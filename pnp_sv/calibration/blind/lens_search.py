"""A multi-start search for the lens that best explains an image.

The posterior has many local maxima. Many Seidel lenses are therefore scored on a few blocks, and
ever fewer of them get ever more steps, data and parameters.
"""

from collections.abc import Callable

import torch

from pnp_sv.calibration.blind.lens_model import (
    PRIOR_STDS,
    SEIDEL_COUNT,
    SYMMETRIC_COUNT,
    lens_model,
    seidel_guesses,
)
from pnp_sv.calibration.blind.map_fit import MAPFit
from pnp_sv.calibration.blind.samples import ImageSamples

# The early stages see this many blocks, and each stage keeps this many lenses.
_SCOUTING_BLOCKS = 100
_GUESSES = 64
_SHORTLIST = 12
_DESCENTS = 6
_FINALISTS = 2
# Two descents have found the same lens if their PSFs differ by less than this share of their norm.
_SAME_LENS = 0.25
# The scene is first fitted under this moderately aberrated Seidel lens.
_TYPICAL_LENS = 0.5, 0.7, 0, 0, 0.7, 0
# The gradient vanishes where a Gaussian's width or all aberrations are 0, so they start from this.
_NEAR_ZERO = 0.1
# Two further starts have next to no aberrations, and a Gaussian of these standardised widths.
_GAUSSIAN_STARTS = _NEAR_ZERO, 2


def search_lens(samples: ImageSamples, progress: Callable[[float], object]) -> MAPFit:
    """Search for the likeliest lens, and return its fit with all the parameters free."""
    seidel = lens_model(samples.frame, SEIDEL_COUNT)
    symmetric = lens_model(samples.frame, SYMMETRIC_COUNT)
    full = lens_model(samples.frame, len(PRIOR_STDS))

    scout = MAPFit.start(samples.subsample(_SCOUTING_BLOCKS), seidel, torch.tensor(_TYPICAL_LENS))
    fits = _best([scout.jump_to(guess) for guess in seidel_guesses(_GUESSES)], _SHORTLIST)
    fits = _best([fit.optimise(1, fix_psfs=True) for fit in fits], _DESCENTS)
    progress(0.3)
    fits = _distinct([fit.optimise(5) for fit in fits])[:_FINALISTS]
    progress(0.6)

    slight_gaussian = torch.full([SYMMETRIC_COUNT - SEIDEL_COUNT], _NEAR_ZERO)
    starts = [torch.cat([fit.parameters, slight_gaussian]) for fit in fits]
    for width in _GAUSSIAN_STARTS:
        guess = torch.tensor([_NEAR_ZERO] * SEIDEL_COUNT + [width, _NEAR_ZERO, _NEAR_ZERO])
        fit = scout.jump_to(guess, symmetric).optimise(1, fix_psfs=True).optimise(4)
        starts.append(fit.parameters)
    (best,) = _best([MAPFit.start(samples, symmetric, start).optimise(3) for start in starts], 1)
    progress(0.9)

    no_misalignment = torch.zeros(len(PRIOR_STDS) - SYMMETRIC_COUNT)
    parameters = torch.cat([best.parameters, no_misalignment])
    return best.jump_to(parameters, full).optimise(3, robust=True)


def _distinct(fits: list[MAPFit]) -> list[MAPFit]:
    """The best fit of each lens, in order. Several descents often end at the same maximum."""
    kept: list[MAPFit] = []
    for fit in _best(fits, len(fits)):
        if all((fit.psfs - other.psfs).norm() > _SAME_LENS * other.psfs.norm() for other in kept):
            kept.append(fit)
    return kept


def _best(fits: list[MAPFit], count: int) -> list[MAPFit]:
    return sorted(fits, key=lambda fit: fit.cost)[:count]
