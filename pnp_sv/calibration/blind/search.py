"""The lens that explains an image best, from no knowledge of it."""

from collections.abc import Callable

import torch

from pnp_sv.calibration.blind.evidence import Evidence
from pnp_sv.calibration.blind.field import Field
from pnp_sv.calibration.blind.fit import Fit
from pnp_sv.calibration.blind.lenses import SEIDEL, SPREADS, SYMMETRIC, grid_of, guesses, lens_psfs

# The likelihood has many peaks. So many lenses are scored on a few blocks, and the best climb.
_TRIED, _CLIMBING, _FINALISTS, _FEW_BLOCKS = 64, 6, 2, 100


def best_lens(evidence: Evidence, progress: Callable[[float], object]) -> Fit:
    shape = evidence.blocks.cuts.frame
    nodes = grid_of(shape)
    psfs = lens_psfs(nodes.positions, shape)
    seidel, symmetric, whole = (Field(nodes, n, psfs) for n in (SEIDEL, SYMMETRIC, len(SPREADS)))

    few = evidence.thinned(_FEW_BLOCKS)
    first = few.fit(seidel, torch.tensor([0.5, 0.7, 0, 0, 0.7, 0]))
    tried = _best([first.moved(numbers) for numbers in guesses(_TRIED)], 2 * _CLIMBING)
    tried = _best([fit.descended(1, hold=True) for fit in tried], _CLIMBING)
    progress(0.3)
    climbed = _best([fit.descended(5) for fit in tried], _FINALISTS)

    # A Gaussian's width enters squared, so it must start above 0 to move at all.
    starts = [torch.cat([fit.numbers, torch.tensor([0.1, 0.1, 0.1])]) for fit in climbed]
    progress(0.6)
    for width in 0.1, 2:
        plain = first.moved(torch.tensor([0.1] * SEIDEL + [width, 0.1, 0.1]), symmetric)
        starts.append(plain.descended(1, hold=True).descended(4).numbers)
    (best,) = _best([evidence.fit(symmetric, numbers).descended(3) for numbers in starts], 1)
    progress(0.9)
    numbers = torch.cat([best.numbers, torch.zeros(len(SPREADS) - SYMMETRIC)])
    return best.moved(numbers, whole).descended(3, robust=True)


def _best(fits: list[Fit], count: int) -> list[Fit]:
    return sorted(fits, key=lambda fit: fit.cost)[:count]
