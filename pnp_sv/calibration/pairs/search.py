"""The structured fit of one channel. Each added freedom must earn its place on held-out pairs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from pnp_sv.calibration.pairs.least_squares import NodeModel
from pnp_sv.calibration.pairs.refinement import Factors, refine
from pnp_sv.calibration.pairs.shrinkage import shrunk
from pnp_sv.calibration.pairs.stored import Pairs
from pnp_sv.calibration.pairs.whitening import Whitening
from pnp_sv.physics.boundary import Boundary, Shape
from pnp_sv.physics.neural import upsample

#: A callback that receives the share of the work that is done.
Progress = Callable[[float], object]

# A change is worth more of the same if it leaves less than this share of the held-out error.
_WORTHWHILE = 0.9
# A squared error, relative to the peak, that no camera could tell from none.
_EXACT = 1e-9
# The steps of each round of least squares.
_ROUNDS = 8, 8, 10, 12, 16, 20, 25, 30, 40, 40
# The preconditioner's damping, for each tap of a PSF and each unit of the rms error that is left.
# While that error is large, a bolder step would fill the fine detail of the PSFs with it.
_DAMPING = 1.5e-3
# Damped as for this squared error, a few steps mend the low frequencies and leave the others.
_COARSE = 1e-4
# What one refinement may cost, in pixels × terms × evaluations: about ten seconds on a laptop.
_REFINEMENT_WORK = 5e8


@dataclass(frozen=True)
class Fit:
    """``trust`` is each pixel's weight: less near a border that light from outside has crossed."""

    factors: Factors
    offset: float
    boundary: Boundary
    trust: Tensor


class _Nodes(NamedTuple):
    """PSFs on a grid, the surroundings and the weights of their fit, and its held-out error."""

    psfs: Tensor
    grid: Shape
    boundary: Boundary
    trust: Tensor
    error: float = math.inf

    def seen(self, pairs: Pairs) -> Pairs:
        return replace(pairs, boundary=self.boundary, weights=pairs.weights * self.trust)

    def scored(self, held: Pairs) -> "_Nodes":
        held = self.seen(held)
        return self._replace(error=float(held.error(NodeModel(held, self.grid).predict(self.psfs))))


def search(
    used: Pairs, held: Pairs, rank: int | None, max_parameters: int, progress: Progress
) -> Fit:
    grid, some = _grid(used, 3), used.sample()
    psfs = torch.zeros(grid[0] * grid[1], *used.margin.psf_shape)
    nodes = _bordered(some, held, _solve(some, held, _Nodes(psfs, grid, "open", used.inside())))
    nodes = _finest(some, held, nodes, progress)
    # From the sample's solution, the other pairs need to be read only a few dozen times.
    if len(some) < len(used):
        nodes = _finest(used, held, _solve(used, held, nodes), lambda share: None)

    progress(0.6)
    (psfs, grid, boundary, trust, _), used, held = nodes, nodes.seen(used), nodes.seen(held)
    psfs, used = _denoised(used, held, grid, psfs), used.sample()
    progress(0.75)
    factors = _sharpen_maps(Factors.of_nodes(psfs, grid), used, held, rank, max_parameters)
    residual = used.frames - factors.predict(used)
    offset = float(used.mean(residual))
    # An offset far below what the images can resolve is none.
    resolved = offset**2 > 0.01 * used.mean(residual**2)
    return Fit(factors, offset if resolved else 0.0, boundary, trust)


def _finest(used: Pairs, held: Pairs, nodes: _Nodes, progress: Progress) -> _Nodes:
    """Finer and finer grids, while there are data to fill them."""
    for step, count in enumerate((5, 9, 17)):
        progress(0.1 + 0.15 * step)
        finer = _grid(used, count)
        enough = math.prod(finer + used.margin.psf_shape) < 2 * len(used) * used.weights.sum()
        if finer <= nodes.grid or nodes.error < _EXACT or not enough:
            continue
        start = upsample(nodes.psfs.permute(1, 2, 0).unflatten(2, nodes.grid), finer)
        psfs = start.flatten(2).permute(2, 0, 1)
        candidate = _solve(used, held, nodes._replace(psfs=psfs, grid=finer))
        if candidate.error > _WORTHWHILE * nodes.error and count > 5:
            break
        nodes = _bordered(used, held, candidate)
    return nodes


def _grid(pairs: Pairs, count: int) -> Shape:
    rows, cols = (min(count, n // 2 + 1) for n in pairs.margin.frame)
    return rows, cols


def _solve(used: Pairs, held: Pairs, nodes: _Nodes) -> _Nodes:
    """Least squares, stopped when the held-out error stops falling, before the noise is fitted."""
    held, psfs = nodes.seen(held), nodes.psfs
    model, check = NodeModel(nodes.seen(used), nodes.grid), NodeModel(held, nodes.grid)
    best, damping = float(held.error(check.predict(psfs))), math.inf
    for steps in _ROUNDS:
        damping = min(_damping(psfs, best), damping / 2)
        candidate = model.improve(psfs, steps, damping)
        error, previous = float(held.error(check.predict(candidate))), best
        if error < best:
            psfs, best = candidate, error
        if error > 0.8 * previous or error < _EXACT:
            break
    return nodes._replace(psfs=psfs, error=best)


def _damping(psfs: Tensor, error: float) -> float:
    return _DAMPING * psfs[0].numel() * error**0.5


def _denoised(used: Pairs, held: Pairs, grid: Shape, psfs: Tensor) -> Tensor:
    """Shrink the PSFs and fit them again, for as long as that helps."""
    model, check = NodeModel(used, grid), NodeModel(held, grid)
    best = float(held.error(check.predict(psfs)))
    for _ in range(3 * (best > _EXACT)):
        candidate = model.improve(shrunk(psfs, used, grid, best), 12, _damping(psfs, _COARSE))
        if (error := float(held.error(check.predict(candidate)))) >= best:
            break
        psfs, best = candidate, error
    return psfs


def _bordered(used: Pairs, held: Pairs, nodes: _Nodes) -> _Nodes:
    """Find what lay outside the frame, and how far each pixel can then be trusted.

    Wide PSFs adapt to wrong surroundings, so each guess gets a short fit of its own.
    """
    trust, everywhere = _trust(held, nodes), torch.ones_like(nodes.trust)
    if nodes.boundary != "open" and trust.min() == 1:
        return nodes

    def tried(boundary: Boundary) -> _Nodes:
        guess = nodes._replace(boundary=boundary, trust=everywhere)
        model = NodeModel(guess.seen(used.sample()), nodes.grid)
        damping = _damping(nodes.psfs, guess.scored(held).error)
        return guess._replace(psfs=model.improve(nodes.psfs, 8, damping)).scored(held)

    known = min(tried("zero"), tried("circular"), key=lambda guess: guess.error)
    if 1.5 * known.error < tried("open").error:
        return nodes if known.boundary == nodes.boundary else _solve(used, held, known)
    if nodes.boundary == "open":
        return nodes._replace(trust=trust).scored(held)
    nodes = nodes._replace(boundary="open")
    return _solve(used, held, nodes._replace(trust=_trust(held, nodes)))


def _trust(held: Pairs, nodes: _Nodes) -> Tensor:
    """Each pixel's weight, from the error at its depth in the frame over that in the middle."""
    trusted = nodes.seen(held)
    residual = held.frames - NodeModel(trusted, nodes.grid).predict(nodes.psfs)
    squares = (residual - trusted.mean(residual)).square().mean((0, 1))
    rows, cols = (torch.minimum(torch.arange(n), torch.arange(n).flip(0)) for n in squares.shape)
    depth = torch.minimum(rows[:, None], cols).clamp_max(max(held.margin.psf_shape) // 2)
    variance = depth.flatten().bincount(squares.flatten()) / depth.flatten().bincount() + _EXACT
    # A varying PSF is hardest to fit at the edge, so a moderate excess there proves nothing.
    return (4 * variance[-1] / variance).clamp_max(1).square().float()[depth]


def _truncated(
    factors: Factors, held: Pairs, whitening: Whitening, rank: int | None, max_parameters: int
) -> tuple[Factors, float]:
    """The fewest leading terms that come within a few percent of the best held-out error."""
    ordered = factors.ordered(whitening)
    room = max(max_parameters // ordered.terms(slice(1)).size, 1)
    most = min(rank or ordered.rank, ordered.rank, room)
    total, errors = torch.zeros_like(held.frames), []
    for term in range(most):
        total += ordered.terms(slice(term, term + 1)).predict(held)
        errors.append(float(held.error(total)))
    good = 1.01 * min(errors) + _EXACT / 10
    count = most if rank else next(i + 1 for i, error in enumerate(errors) if error <= good)
    return ordered.terms(slice(count)), errors[count - 1]


def _sharpen_maps(
    start: Factors, used: Pairs, held: Pairs, rank: int | None, max_parameters: int
) -> Factors:
    """Refine a few terms on ever finer maps: the case of a mask, whose edge no grid can follow.

    The maps are tried before the kernels and after them, and the better side goes on.
    """
    whitening = Whitening(used)
    best, error = _truncated(start, held, whitening, rank, max_parameters)
    strength = whitening.whiten(best.kernels).norm(dim=1).square()
    # Terms weaker than the present error only describe that error.
    few = best.terms(slice(rank or max(int((strength > error / 2).sum()), 2)))
    front = [few, Factors(few.kernels, few.after, few.before)]
    last, grid = error, tuple(best.before.shape[1:])
    while last > _EXACT:
        finer = _grid(used, 4 * max(grid) - 3 if len(front) == 2 else 2 * max(grid) - 1)
        room = max_parameters // (finer[0] * finer[1] + 1 + few.kernels[0].numel())
        if room < min(front[0].rank, rank or 2):
            break
        trials = []
        for factors in front:
            factors = factors.terms(slice(room)).resized(factors.side, finer)
            pixels = factors.rank * used.frames[0].numel()
            count = min(max(int(_REFINEMENT_WORK / pixels / 200), 10), len(used))
            evaluations = min(int(_REFINEMENT_WORK / pixels / count), 200 // len(front) ** 2)
            if evaluations >= 15:
                refined = refine(factors, used[:count], whitening, evaluations)
                trials.append(_truncated(refined, held, whitening, rank, max_parameters))
        if not trials:
            break
        winner, new = min(trials, key=lambda trial: trial[1])
        best, error = (winner, new) if new < error else (best, error)
        if new > _WORTHWHILE * last:
            break
        front, last, grid = [winner], new, finer
    return best
