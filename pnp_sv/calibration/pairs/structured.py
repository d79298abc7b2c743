"""The default fit of one channel: PSFs on a grid, their truncated SVD, and then finer maps.

The held-out pairs choose the rank and the maps' resolution, by thresholds that are heuristics.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pnp_sv.calibration.pairs.grid_fit import NEGLIGIBLE_MSE, WORTHWHILE_RATIO, fit_grid, grid_shape
from pnp_sv.calibration.pairs.image_pairs import ImagePairs
from pnp_sv.calibration.pairs.low_rank import LowRankTerms, refine_terms
from pnp_sv.calibration.pairs.whitening import Whitening
from pnp_sv.physics.boundary import Boundary

# The rank is the least whose held-out MSE is within this factor of the best.
_RANK_TOLERANCE = 1.01
# One run of L-BFGS may cost this many pixels × terms × evaluations: about ten seconds on a laptop.
_REFINEMENT_BUDGET = 5e8
# A run takes as many pairs as leave it the full number of evaluations, but no fewer than ten.
_MIN_PAIRS = 10
_FULL_EVALUATIONS = 200
# The two runs that choose a side are shorter, and a very short run is not worth starting.
_SCOUTING_EVALUATIONS = 50
_MIN_EVALUATIONS = 15


@dataclass(frozen=True)
class StructuredFit:
    """The operator of one channel, and the ``(H, W)`` weights that its fit gave to the border."""

    terms: LowRankTerms
    offset: float
    boundary: Boundary
    border_weights: Tensor


class _Candidate(NamedTuple):
    terms: LowRankTerms
    held_out_mse: float


def fit_structured(
    training: ImagePairs,
    held_out: ImagePairs,
    rank: int | None,
    max_parameters: int,
    progress: Callable[[float], object],
) -> StructuredFit:
    """Fit pairs of one channel. ``progress`` is called with the fraction of the work done."""
    nodes = fit_grid(training, held_out, progress)
    progress(0.75)
    training = nodes.apply_border(training).subset()
    held_out = nodes.apply_border(held_out)
    terms = LowRankTerms.from_node_psfs(nodes.psfs, nodes.grid)
    terms = _refine_maps(terms, training, held_out, rank, max_parameters)

    residual = training.frames - terms.predict(training)
    offset = float(training.weighted_mean(residual))
    # An offset of under a tenth of the rms residual is taken to be none.
    if offset**2 <= 0.01 * training.weighted_mean(residual**2):
        offset = 0.0
    return StructuredFit(terms, offset, nodes.boundary, nodes.border_weights)


def _truncate(
    terms: LowRankTerms,
    held_out: ImagePairs,
    whitening: Whitening,
    rank: int | None,
    max_parameters: int,
) -> _Candidate:
    """The SVD of ``terms``, cut to the given ``rank`` or else to the least rank that fits well."""
    terms = terms.svd(whitening)
    affordable = max(max_parameters // terms[:1].parameter_count, 1)
    max_rank = min(rank or terms.rank, terms.rank, affordable)
    predicted = torch.zeros_like(held_out.frames)
    errors = []
    for index in range(max_rank):
        predicted += terms[index : index + 1].predict(held_out)
        errors.append(float(held_out.mse(predicted)))
    if rank:
        return _Candidate(terms[:max_rank], errors[-1])
    acceptable = _RANK_TOLERANCE * min(errors) + NEGLIGIBLE_MSE / 10
    last = next(index for index, error in enumerate(errors) if error <= acceptable)
    return _Candidate(terms[: last + 1], errors[last])


def _refine_maps(
    start: LowRankTerms,
    training: ImagePairs,
    held_out: ImagePairs,
    rank: int | None,
    max_parameters: int,
) -> LowRankTerms:
    """Refine a few terms on ever finer maps, to follow what no grid can, such as a mask's edge.

    The first round tries the maps before the kernels and after them, and the better side goes on.
    """
    whitening = Whitening(training)
    best = _truncate(start, held_out, whitening, rank, max_parameters)
    # Terms that are weaker than the present error only describe that error.
    significant = int((best.terms.strengths(whitening).square() > best.held_out_mse / 2).sum())
    leading = best.terms[: rank or max(significant, 2)]

    starts = [leading, leading.swap_sides()]
    previous_mse = best.held_out_mse
    grid = tuple(leading.before.shape[1:])
    while previous_mse > NEGLIGIBLE_MSE:
        choosing_side = len(starts) == 2
        subdivisions = 4 if choosing_side else 2
        grid = grid_shape(training, subdivisions * (max(grid) - 1) + 1)
        # Each term stores a map on one side, a constant on the other, and a kernel.
        affordable = max_parameters // (math.prod(grid) + 1 + leading.kernels[0].numel())
        if affordable < min(starts[0].rank, rank or 2):
            break
        starts = [terms[:affordable].upsample_maps(grid) for terms in starts]
        pair_count, evaluations = _plan_run(starts[0].rank, training)
        limit = _SCOUTING_EVALUATIONS if choosing_side else _FULL_EVALUATIONS
        evaluations = min(evaluations, limit)
        if evaluations < _MIN_EVALUATIONS:
            break

        candidates = []
        for terms in starts:
            refined = refine_terms(terms, training[:pair_count], whitening, evaluations)
            candidates.append(_truncate(refined, held_out, whitening, rank, max_parameters))
        winner = min(candidates, key=lambda candidate: candidate.held_out_mse)
        if winner.held_out_mse < best.held_out_mse:
            best = winner
        if winner.held_out_mse > WORTHWHILE_RATIO * previous_mse:
            break
        starts = [winner.terms]
        previous_mse = winner.held_out_mse
    return best.terms


def _plan_run(rank: int, training: ImagePairs) -> tuple[int, int]:
    """How many pairs a run of L-BFGS takes, and how many evaluations the budget then allows."""
    pair_evaluations = _REFINEMENT_BUDGET / (rank * training.frames[0].numel())
    pair_count = max(int(pair_evaluations / _FULL_EVALUATIONS), _MIN_PAIRS)
    pair_count = min(pair_count, len(training))
    return pair_count, int(pair_evaluations / pair_count)
