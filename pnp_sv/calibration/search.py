"""The structured fit of one channel. Each added freedom must earn its place on held-out pairs."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pnp_sv.calibration.least_squares import NodeModel, Pairs, Whitening
from pnp_sv.calibration.refinement import Factors, refine
from pnp_sv.physics.boundary import PAD_MODES, Boundary, Shape
from pnp_sv.physics.neural import upsample

#: A callback that receives the share of the work that is done.
Progress = Callable[[float], object]

# A change is worth more of the same if it leaves less than this share of the held-out error.
_WORTHWHILE = 0.9
# A squared error, relative to the peak, that no camera could tell from none.
_EXACT = 1e-8
# What one refinement may cost, in pixels × terms × evaluations: about ten seconds on a laptop.
_REFINEMENT_WORK = 5e8


@dataclass(frozen=True)
class Fit:
    """``trust`` is each pixel's weight: less near a border that light from outside has crossed."""

    factors: Factors
    offset: float
    boundary: Boundary
    trust: Tensor


def search(
    used: Pairs, held: Pairs, rank: int | None, max_parameters: int, progress: Progress
) -> Fit:
    grid, margin = _grid(used, 3), used.margin
    # The pixels that no light from outside the frame can reach.
    inner = [n - k + 1 for n, k in zip(margin.frame, margin.psf_shape, strict=True)]
    inside = margin.extend(torch.ones(inner), "constant")
    psfs = torch.zeros(grid[0] * grid[1], *margin.psf_shape)
    psfs[:, psfs.shape[1] // 2, psfs.shape[2] // 2] = 1
    psfs, _ = _solve(_trusting(used, inside), _trusting(held, inside), grid, psfs)
    boundary, trust, error = _border(held, grid, psfs, inside)

    # Finer and finer grids of nodes, while there are data to fill them.
    for step, count in enumerate((5, 9, 17)):
        progress(0.1 + 0.15 * step)
        finer = _grid(used, count)
        unknowns = finer[0] * finer[1] * psfs[0].numel()
        if finer == grid or error < _EXACT or 4 * unknowns > used.weights.sum():
            break
        start = upsample(psfs.permute(1, 2, 0).unflatten(2, grid), finer)
        own, checked = (_surrounded(pairs, boundary, trust) for pairs in (used, held))
        candidate, new = _solve(own, checked, finer, start.flatten(2).permute(2, 0, 1))
        if new > _WORTHWHILE * error and count > 5:
            break
        grid, psfs = finer, candidate
        boundary, trust, error = _border(held, grid, psfs, inside)

    progress(0.7)
    used, held = (_surrounded(pairs, boundary, trust) for pairs in (used, held))
    factors = _sharpen_maps(Factors.of_nodes(psfs, grid), used, held, rank, max_parameters)
    residual = used.frames - factors.predict(used)
    offset = float(used.mean(residual))
    # An offset far below what the images can resolve is none.
    resolved = offset**2 > 0.01 * used.mean(residual**2)
    return Fit(factors, offset if resolved else 0.0, boundary, trust)


def _grid(pairs: Pairs, count: int) -> Shape:
    rows, cols = (min(count, n // 2 + 1) for n in pairs.margin.frame)
    return rows, cols


def _trusting(pairs: Pairs, trust: Tensor) -> Pairs:
    return replace(pairs, weights=pairs.weights * trust)


def _surrounded(pairs: Pairs, boundary: Boundary, trust: Tensor | int = 1) -> Pairs:
    scenes = pairs.margin.extend(pairs.margin.crop(pairs.scenes), PAD_MODES[boundary])
    return replace(pairs, scenes=scenes, boundary=boundary, weights=pairs.weights * trust)


def _solve(used: Pairs, held: Pairs, grid: Shape, psfs: Tensor) -> tuple[Tensor, float]:
    """Least squares, stopped when the held-out error stops falling, before the noise is fitted."""
    model, check = NodeModel(used, grid), NodeModel(held, grid)
    best = float(held.error(check.predict(psfs)))
    for steps in (10, 14, 18):
        candidate = model.improve(psfs, steps)
        error, previous = float(held.error(check.predict(candidate))), best
        if error < best:
            psfs, best = candidate, error
        if error > 0.4 * previous or error < _EXACT:
            break
    return psfs, best


def _border(
    held: Pairs, grid: Shape, psfs: Tensor, inside: Tensor
) -> tuple[Boundary, Tensor, float]:
    """What lay outside the frame, how far each pixel can then be trusted, and the error left."""
    guesses: list[Boundary] = ["open", "zero", "circular"]
    predicted = {name: NodeModel(_surrounded(held, name), grid).predict(psfs) for name in guesses}
    squares, interior = {}, _trusting(held, inside)
    for name in guesses:
        residual = held.frames - predicted[name]
        squares[name] = (residual - interior.mean(residual)).square().mean((0, 1))
    best = min(squares, key=lambda name: squares[name].mean() * (1 if name == "open" else 1.5))

    rows, cols = (torch.minimum(torch.arange(n), torch.arange(n).flip(0)) for n in inside.shape)
    depth = torch.minimum(rows[:, None], cols).clamp_max(max(held.margin.psf_shape) // 2)
    variance = depth.flatten().bincount(squares[best].flatten()) / depth.flatten().bincount()
    variance += _EXACT
    # A varying PSF is hardest to fit at the edge, so a moderate excess there proves nothing.
    trust = (4 * variance[-1] / variance).clamp_max(1).square().float()[depth]
    return best, trust, float(_trusting(held, trust).error(predicted[best]))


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
    good = 1.01 * min(errors) + _EXACT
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
        if finer == grid or room < min(front[0].rank, rank or 2):
            break
        trials = []
        for factors in front:
            factors = factors.terms(slice(room)).resized(factors.side, finer)
            pixels = factors.rank * used.frames[0].numel()
            count = min(max(int(_REFINEMENT_WORK / pixels / 200), 10), len(used.frames))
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
