"""A free-form PSF field: eigen-PSFs whose coefficients vary smoothly.

Each coefficient is a Gaussian process over the field, with the length scale and the noise that
predict held-out sources best. A coefficient that predicts nothing is dropped, which sets the rank.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.spatial.distance import cdist

from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.nodes import grid_positions, nodes_at

_LENGTHS = (0.25, 0.5, 1.0, 2.0, 4.0)  # In half-diagonals of the frame.
_RIDGES = np.append(10.0 ** np.arange(-5, 3.1, 0.5), np.inf)
_MOST_TERMS, FOLDS = 64, 6
# The most that a PSF is changed beyond the sources, as a share of its norm. Further along a
# straight line, a widening PSF gets a hole.
_BOLDEST = 0.25
_KNOTS = grid_positions(*[np.linspace(-1, 1, 14)] * 2)


@dataclass(frozen=True)
class Stage:
    """``mean + Σ features(length) · images``, with images flattened."""

    mean: np.ndarray
    parts: dict[float, np.ndarray]
    rank: int
    knots: np.ndarray

    def __call__(self, fields: np.ndarray) -> np.ndarray:
        total = np.tile(self.mean, (len(fields), 1))
        for length, images in self.parts.items():
            total += _matern(fields, self.knots, length) @ images
        return total


class Hull:
    """Far from its ``count`` sources a fit drifts to their mean, so it goes half a spacing out."""

    def __init__(self, known: np.ndarray, count: int) -> None:
        self.nodes, self.step = nodes_at(np.unique(known.round(3), axis=0)), 1 / np.sqrt(count)

    def rim(self, fields: np.ndarray) -> np.ndarray:
        """The nearest points that lie among the sources."""
        nodes, shares = self.nodes.mix(fields)
        return np.einsum("pk,pkd->pd", shares, self.nodes.positions[nodes])

    def __call__(self, fields: np.ndarray) -> np.ndarray:
        rim = self.rim(fields)
        beyond = np.linalg.norm(fields - rim, axis=1, keepdims=True)
        return rim + (fields - rim) * self.step / np.maximum(beyond, self.step)


class SmoothField:
    """Fits ``(n, k, k)`` unit-flux ``stamps`` at ``places``, each with an inverse variance.

    Most optics are nearly symmetric about their axis, so each source also tells of its seven
    mirror images. A first stage fits that symmetric part and a second what it leaves, if this
    predicts held-out sources better than no symmetry does.

    ``held_out`` is each stamp as predicted by a fit that did not see it.
    """

    def __init__(
        self, places: np.ndarray, stamps: np.ndarray, weights: np.ndarray, shape: Shape
    ) -> None:
        self.centre, self.size = (np.array(shape) - 1) / 2, stamps.shape[1]
        fields, flat = self._fields(places), stamps.reshape(len(stamps), -1)
        weights, folds = weights / weights.mean(), np.arange(len(stamps)) % FOLDS

        plain, plain_guess = fit_stage(fields, flat, weights, folds)
        mirrored, images = _mirror_images(fields, stamps)
        first, guess = fit_stage(mirrored, images, np.tile(weights, 8), np.tile(folds, 8), copies=8)
        first_guess, left = guess[: len(flat)], flat - first(fields)
        second, second_guess = fit_stage(fields, left, weights, folds, unseen=flat - first_guess)

        guesses = plain_guess, first_guess + second_guess
        errors = [weights @ np.square(flat - guess).sum(1) for guess in guesses]
        self.symmetric = bool(errors[1] < errors[0])
        self.stages = [first, second] if self.symmetric else [plain]
        self.held_out = guesses[self.symmetric].reshape(stamps.shape)
        self._hull = Hull(mirrored if self.symmetric else fields, len(fields))
        self.rank = 1 + max(stage.rank for stage in self.stages)

    def __call__(self, places: np.ndarray) -> np.ndarray:
        fields = self._fields(places)
        flat, beyond = (
            sum(stage(at) for stage in self.stages)
            for at in (self._hull.rim(fields), self._hull(fields))
        )
        most = _BOLDEST * np.linalg.norm(flat, axis=1, keepdims=True)
        change = np.linalg.norm(beyond - flat, axis=1, keepdims=True)
        flat = flat + (beyond - flat) * most / np.maximum(change, most + 1e-30)
        return flat.reshape(-1, self.size, self.size)

    def _fields(self, places: np.ndarray) -> np.ndarray:
        return (places - self.centre) / self.centre.max()


def _mirror_images(fields: np.ndarray, stamps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The field points and the flattened stamps under the eight symmetries of a square."""
    signs = list(product((1, -1), repeat=2))
    moved = np.concatenate([fields * sign for sign in signs])
    flipped = np.concatenate([stamps[:, ::down, ::across] for down, across in signs])
    images = np.concatenate([flipped, flipped.mT])
    return np.concatenate([moved, moved[:, ::-1]]), images.reshape(len(images), -1)


def _matern(fields: np.ndarray, knots: np.ndarray, length: float) -> np.ndarray:
    distance = 5**0.5 * cdist(fields, knots) / length
    return (1 + distance + distance**2 / 3) * np.exp(-distance)


def fit_stage(
    fields: np.ndarray,
    flat: np.ndarray,
    weights: np.ndarray,
    folds: np.ndarray,
    knots: np.ndarray = _KNOTS,
    *,
    copies: int = 1,
    unseen: np.ndarray | None = None,
) -> tuple[Stage, np.ndarray]:
    """The stage, and its held-out predictions. Those are judged against ``unseen``, if given."""
    mean = np.average(flat, 0, weights)
    centred, root = flat - mean, np.sqrt(weights)[:, None]
    basis = _leading_directions(root * centred, _MOST_TERMS)
    values = centred @ basis.T
    wanted = values if unseen is None else (unseen - mean) @ basis.T

    # Among so many settings one wins by chance, the more so the fewer the sources.
    best = weights @ wanted**2 * (1 - 8 * (weights**2).sum() / weights.sum() ** 2 * copies)
    guess, parts = np.zeros_like(values), np.zeros((len(_LENGTHS), len(knots), len(basis)))
    for which, length in enumerate(_LENGTHS if knots.size and len(set(folds)) == FOLDS else ()):
        power, modes = np.linalg.eigh(_matern(knots, knots, length))
        kept = power > 1e-7 * power[-1]
        lift = modes[:, kept] / np.sqrt(power[kept])
        features = _matern(fields, knots, length) @ lift
        guesses = np.zeros((len(_RIDGES), *values.shape))
        for fold in range(FOLDS):
            out = folds == fold
            modes, shares = _ridge((root * features)[~out], (root * values)[~out])
            guesses[:, out] = features[out] @ modes @ shares
        errors = weights @ np.square(guesses - wanted)
        choice, terms = errors.argmin(0), np.arange(len(basis))
        better = errors[choice, terms] < best
        best = np.where(better, errors[choice, terms], best)
        guess[:, better] = guesses[choice, :, terms].T[:, better]
        parts[..., better] = 0
        modes, shares = _ridge(root * features, root * values)
        fitted = lift @ modes @ shares[choice, :, terms].T
        parts[which][:, better] = fitted[:, better]
    used = {length: p @ basis for length, p in zip(_LENGTHS, parts, strict=True) if p.any()}
    return Stage(mean, used, int(parts.any((0, 1)).sum()), knots), mean + guess @ basis


def _ridge(features: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two factors of the ``(ridges, features, terms)`` solutions, from the smaller Gram matrix."""
    if len(features) < features.shape[1]:
        power, mixes = np.linalg.eigh(features @ features.T)
        modes, shares = features.T @ mixes, mixes.T @ values
    else:
        power, modes = np.linalg.eigh(features.T @ features)
        shares = modes.T @ (features.T @ values)
    return modes, shares / (power[:, None] + _RIDGES[:, None, None])


def _leading_directions(rows: np.ndarray, count: int) -> np.ndarray:
    """The leading right singular vectors, by two power iterations from a fixed random start."""
    sketch = np.random.default_rng(0).standard_normal((len(rows), min(count + 10, *rows.shape)))
    for _ in range(2):
        sketch = np.linalg.qr(rows @ (rows.T @ sketch))[0]
    return np.linalg.svd(sketch.T @ rows, full_matrices=False)[2][:count]
