"""The noise and the operator's error, by Whittle's likelihood of local power spectra.

The PSF is known, so the power of block b at frequency f is expected to be

    scene_b(f) · (|H(f)|² + error²)  +  (floor + gain · level_b) · exp(−decay · f²).

Each block's scene is a power law with its own height, slope and direction. The other terms are
the same in all blocks, which is what tells them from the scene. Whittle, "Estimation and
Information in Stationary Time Series".
"""

from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from pnp_sv.linalg import matmul
from pnp_sv.sensor.spectra import Spectra

Values = TypeVar("Values", np.ndarray, Tensor)

# An edge puts its power into few frequencies, so a periodogram z, over its expectation, is given
# the heavy-tailed density (1 + z / (ν k))^−(ν + 1). This k leaves the fit to pure noise unbiased:
# it solves E[(ν + 1) z / (ν k + z)] = 1 for an exponential z.
_NU, _K = 5, 0.8526
# The precisions of a block's log height, of its slope about the common one, and of its direction.
_HEIGHT, _SLOPE, _DIRECTION = 0.0, 12.0, 4.0
# The common slope lies in this range, by which the spectrum falls faster than 1 / f².
_SLOPES = -1, 5
# Where scene and noise explain the data equally well, this slight cost on the scene decides.
_PARSIMONY = 0.06
# An even texture under a mild blur looks like smoothed noise, but is much of the image. Decay
# therefore has this cost, in proportion to the noise's rms over the image's.
_WHITENESS = 0.06
# Slopes are reckoned from this frequency, in cycles a pixel, at which the scene has its height.
_PIVOT = 0.2
# That of noise smoothed by a Gaussian of one pixel. Anything smoother is left to the scene.
_MOST_DECAY = 4 * np.pi**2
# The share of smoothed noise that the window spreads over all frequencies.
_LEAK = 1e-4
#: Overlap, the window and the heavy tail leave about this share of the values independent.
INDEPENDENT = 0.3
_ROUNDS, _TOLERANCE = 30, 0.004


class Terms(NamedTuple):
    """What all blocks share. ``floor`` is the variance at level 0, and ``error`` is relative."""

    floor: float
    gain: float
    decay: float = 0.0
    error: float = 0.0


@dataclass(frozen=True)
class Fit:
    """``sharp`` and ``expected`` are the power of the scene and of the measurement, ``(n, m)``.

    ``information`` is Fisher's, about the decay and the logarithms of the other terms, as if
    all values of the periodograms were independent. The blocks' own unknowns are allowed for.
    """

    terms: Terms
    sharp: np.ndarray
    expected: np.ndarray
    information: np.ndarray


def robust_weights(z: Values) -> Values:
    """Those of values whose power is ``z`` times their expectation."""
    return (_NU + 1) / (_NU * _K + z)


def robust_cost(z: Tensor) -> Tensor:
    """The negative log density of ``z``. Its derivatives are the `robust_weights`."""
    return (_NU + 1) * (1 + z / (_NU * _K)).log()


def first_guess(spectra: Spectra) -> Terms:
    """From a straight line through the log power of the quietest fifth of the blocks."""
    power, f2 = spectra.power, spectra.squared_frequency
    quiet = power[np.argsort(power.mean(1))[: max(len(power) // 5, 1)]].mean(0)
    upper = f2 >= np.quantile(f2, 0.25)
    logs = np.log(quiet[upper] + 1e-12 * quiet.max())
    decay = float(np.clip(-np.polyfit(f2[upper], logs, 1)[0], 0, _MOST_DECAY))
    variance = float(np.exp(np.mean(logs + decay * f2[upper])))
    return Terms(variance / 2, variance / 2 / float(spectra.levels.mean()), decay)


def fit_spectra(spectra: Spectra, start: Terms, free: tuple[str, ...], white: float = 0.0) -> Fit:
    """The likeliest values of the ``free`` terms, by Fisher scoring from ``start``.

    ``white`` is a further variance that is known.
    """
    levels = spectra.levels
    unit = start.floor + start.gain * levels.mean() + white + 1e-12 * spectra.power.mean()
    power, passed, f2, level, weight = (
        a.astype(np.float32)
        for a in (
            spectra.power / unit,
            spectra.passed,
            spectra.squared_frequency,
            levels[:, None],
            spectra.shares[:, None] ** 8,  # Filled pixels lack noise, and so count for little.
        )
    )
    basis, precision = _scene_basis(spectra.frequency)
    pairs = (basis[:, :, None] * basis[:, None]).reshape(len(basis), -1)
    own, usual = np.zeros((len(power), len(precision))), np.zeros(len(precision))
    lowest = f2 <= np.quantile(f2, 0.05)
    own[:, 0] = np.log(
        (power[:, lowest].mean(1) - 1).clip(0.3) / (passed[:, lowest].mean(1) + 1e-9)
    )

    with np.errstate(divide="ignore"):
        shared = np.log(
            [start.floor / unit, start.gain / unit, np.exp(start.decay), start.error**2]
        )
    low, high = shared - [12, 12, start.decay, 12], [np.inf, np.inf, _MOST_DECAY, 0]
    movable, longest = np.isin(Terms._fields, free), np.array([1, 1, 5, 1])
    for turn in range(_ROUNDS):
        floor, gain, _, error = np.exp(shared).astype(np.float32)
        scene = np.exp(matmul(own.astype(np.float32).clip(-30, 30), basis.T))
        wrong, falloff = scene * (error / f2), np.exp(-np.float32(shared[2]) * f2)
        seen, shape = scene * passed + wrong, falloff + np.float32(_LEAK)
        noise = floor + gain * level
        inverse = 1 / (seen + noise * shape + np.float32(white / unit + 1e-9))

        # The score of each value, and the derivatives of its log expectation.
        z = power * inverse
        score = weight * (z * robust_weights(z) - 1)
        by_scene = seen * inverse
        parts = floor * shape, gain * level * shape, -noise * (f2 * falloff), wrong
        by_shared = np.stack([part * inverse for part in parts])

        # A Newton step for all unknowns, with each block's own eliminated first.
        curvature = matmul(weight * by_scene**2, pairs).reshape(len(own), len(precision), -1)
        gradient = matmul((score - _PARSIMONY * weight) * by_scene, basis) - precision * (
            own - usual
        )
        coupling = np.moveaxis(matmul(by_shared * (weight * by_scene), basis), 0, 2)
        solved = np.linalg.solve(
            curvature + np.diag(precision + 0.3), np.dstack([coupling, gradient])
        )
        explained = np.einsum("nkg,nkh->gh", coupling, solved)
        flat = by_shared.reshape(len(shared), -1)
        information = matmul((by_shared * weight).reshape(flat.shape), flat.T) - explained[:, :-1]
        pull = matmul(flat, score.ravel()) - explained[:, -1]
        loudness = np.sqrt(noise.mean() * shape.mean() / (power.mean() + levels.var() / unit))
        pull[2] -= _WHITENESS * loudness * weight.sum() * len(f2)
        pull[-1] -= _PARSIMONY * (weight * by_shared[-1]).sum()  # The error is scene too.

        # The blocks settle for two rounds first. Damping keeps each step below `longest`.
        moving = movable & (turn > 1) & np.where(pull > 0, shared < high, shared > low)
        damped, step = information + np.diag(abs(pull) / longest + 1e-6), np.zeros(len(shared))
        step[moving] = np.linalg.solve(damped[moving][:, moving], pull[moving])
        step[moving] = (shared + step.clip(-longest, longest)).clip(low, high)[moving] - shared[
            moving
        ]
        shared, own = (
            shared + step,
            own + (solved[..., -1] - solved[..., :-1] @ step).clip(-1.5, 1.5),
        )
        usual[1] = np.clip(np.average(own[:, 1], weights=curvature[:, 1, 1] + 1e-9), *_SLOPES)
        if turn > 5 and step @ information @ step < _TOLERANCE**2 * weight.sum() * len(f2):
            break
    floor, gain, _, error = np.exp(shared)
    terms = Terms(float(unit * floor), float(unit * gain), float(shared[2]), float(error**0.5))
    return Fit(terms, unit * scene / f2.astype(float), unit / inverse.astype(float), information)


def _scene_basis(frequency: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The functions whose mix is the log of a scene's spectrum times f², and their precisions."""
    radius = np.linalg.norm(frequency, axis=1)
    cosines = frequency.T / radius
    directions = [a**2 - b**2 for a, b in pairwise(cosines)]
    directions += [2 * a * b for a, b in combinations(cosines, 2)]
    basis = np.stack([np.ones_like(radius), -np.log(radius / _PIVOT), *directions], 1)
    return basis.astype(np.float32), np.array([_HEIGHT, _SLOPE] + [_DIRECTION] * len(directions))
