"""The noise and the operator's error, by Whittle's likelihood of local power spectra.

The PSF is known, so the power of block b at frequency f is expected to be

    scene_b(f) · (|H(f)|² + error²)  +  (floor + gain · level_b) · spectrum(f),

with the spectrum of `pnp_sv.sensor.correlation`.

Each block's scene is a power law with its own height, slope and direction. The other terms are
the same in all blocks, which is what tells them from the scene. Whittle, "Estimation and
Information in Stationary Time Series".
"""

from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from pnp_sv.base.linalg import matmul
from pnp_sv.sensor.correlation import TERMS, spectral_basis
from pnp_sv.sensor.spectra import Spectra

Values = TypeVar("Values", np.ndarray, Tensor)

# An edge puts its power into few frequencies, so a periodogram z, over its expectation, is given
# the heavy-tailed density (1 + z / (ν k))^−(ν + 1). This k leaves the fit to pure noise unbiased:
# it solves E[(ν + 1) z / (ν k + z)] = 1 for an exponential z.
_NU, _K = 5, 0.8526
# The precisions of a block's log height, of its slope about the common one, and of its direction.
_HEIGHT, _SLOPE, _DIRECTION = 0.0, 20.0, 4.0
# The common slope lies in this range, by which the spectrum falls faster than 1 / f². Under a
# narrow PSF, a flatter scene would take the place of the noise.
_SLOPES = 0.2, 5
# Where scene and noise explain the data equally well, this slight cost on the scene decides.
_PARSIMONY = 0.06
# An even texture under a mild blur looks like smoothed noise, but is much of the image. Decay
# therefore has this cost, in proportion to the noise's rms over the image's.
_WHITENESS = 0.36
# Slopes are reckoned from this frequency, in cycles a pixel, at which the scene has its height.
_PIVOT = 0.2
# Either term may lower the spectrum by this much, in its logarithm. Anything smoother is left to
# the scene.
_MOST_DECAY = 6.0
# The share of smoothed noise that the window spreads over all frequencies.
_LEAK = 1e-4
#: Overlap, the window and the heavy tail leave about this share of the values independent.
INDEPENDENT = 0.3
_ROUNDS, _TOLERANCE = 30, 0.004


class Terms(NamedTuple):
    """What all blocks share.

    Attributes:
        floor, gain: The noise's power at low frequencies: at level 0, and for each unit of level.
        error: The rms error of the transfer function.
        decays: The terms of the noise's spectrum, as `Correlation` has them. With none it is white.
    """

    floor: float
    gain: float
    error: float = 0.0
    decays: tuple[float, ...] = ()


@dataclass(frozen=True)
class Fit:
    """``sharp``, ``noise`` and ``expected`` are ``(n, m)`` powers: of the scene, of the noise and
    of the measurement.

    ``information`` is Fisher's, about the logarithms of the first three terms and about the decays,
    as if all values of the periodograms were independent. The blocks' own unknowns are allowed for.
    """

    terms: Terms
    sharp: np.ndarray
    noise: np.ndarray
    expected: np.ndarray
    information: np.ndarray


def robust_weights(z: Values) -> Values:
    """Those of values whose power is ``z`` times their expectation."""
    return (_NU + 1) / (_NU * _K + z)


def robust_cost(z: Tensor) -> Tensor:
    """The negative log density of ``z``. Its derivatives are the `robust_weights`."""
    return (_NU + 1) * (1 + z / (_NU * _K)).log()


def first_guess(spectra: Spectra) -> Terms:
    """From a least-squares fit to the log power of the quietest fifth of the blocks."""
    power, f2 = spectra.power, spectra.squared_frequency
    quiet = power[np.argsort(power.mean(1))[: max(len(power) // 5, 1)]].mean(0)
    upper = f2 >= np.quantile(f2, 0.25)
    logs = np.log(quiet[upper] + 1e-12 * quiet.max())
    smoothing = spectral_basis(spectra.frequency[upper])[::TERMS].T
    slopes = np.linalg.lstsq(smoothing - smoothing.mean(0), logs.mean() - logs)[0]
    decays = np.outer(slopes.clip(0, _MOST_DECAY), np.eye(TERMS)[0])
    variance = float(np.exp(np.mean(logs + smoothing @ decays[:, 0])))
    gain = variance / 2 / float(spectra.levels.mean())
    return Terms(variance / 2, gain, decays=tuple(decays.ravel().tolist()))


def fit_spectra(
    spectra: Spectra, start: Terms, free: tuple[str, ...], known: np.ndarray | float = 0.0
) -> Fit:
    """The likeliest values of the ``free`` terms, by Fisher scoring from ``start``.

    ``known`` is the power of any further noise, at all frequencies or at each.
    """
    levels = spectra.levels
    unit = start.floor + start.gain * levels.mean() + np.min(known) + 1e-12 * spectra.power.mean()
    unit = float(unit)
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

    count = len(start.decays)
    decay_basis = spectral_basis(spectra.frequency)[:count].astype(np.float32)
    further = np.asarray(known / unit + 1e-9, np.float32)
    with np.errstate(divide="ignore"):
        logs = np.log([start.floor / unit, start.gain / unit, start.error**2])
    shared = np.concatenate([logs, start.decays])
    low, high = [*(logs - 12), *[0] * count], [np.inf, np.inf, 0, *[_MOST_DECAY] * count]
    movable = np.repeat(np.isin(Terms._fields, free), [1, 1, 1, count])
    for turn in range(_ROUNDS):
        floor, gain, error = np.exp(shared[:3]).astype(np.float32)
        scene = np.exp(matmul(own.astype(np.float32).clip(-30, 30), basis.T))
        wrong, falloff = scene * (error / f2), np.exp(-shared[3:].astype(np.float32) @ decay_basis)
        seen, shape = scene * passed + wrong, falloff + np.float32(_LEAK)
        noise = floor + gain * level
        inverse = 1 / (seen + noise * shape + further)

        # The score of each value, and the derivatives of its log expectation.
        z = power * inverse
        score = weight * (z * robust_weights(z) - 1)
        by_scene = seen * inverse
        parts = [floor * shape, gain * level * shape, wrong]
        parts += [-noise * (term * falloff) for term in decay_basis]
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
        pull[2] -= _PARSIMONY * (weight * by_shared[2]).sum()  # The error is scene too.
        pull[3:] -= _WHITENESS * loudness * weight.sum() * decay_basis.sum(1)

        # The blocks settle for two rounds first. Damping keeps each step below 1.
        moving = movable & (turn > 1) & np.where(pull > 0, shared < high, shared > low)
        damped, step = information + np.diag(abs(pull) + 1e-6), np.zeros(len(shared))
        step[moving] = np.linalg.solve(damped[moving][:, moving], pull[moving])
        step[moving] = (shared + step.clip(-1, 1)).clip(low, high)[moving] - shared[moving]
        shared, own = (
            shared + step,
            own + (solved[..., -1] - solved[..., :-1] @ step).clip(-1.5, 1.5),
        )
        usual[1] = np.clip(np.average(own[:, 1], weights=curvature[:, 1, 1] + 1e-9), *_SLOPES)
        if turn > 5 and step @ information @ step < _TOLERANCE**2 * weight.sum() * len(f2):
            break
    floor, gain, error = np.exp(shared[:3]).tolist()
    terms = Terms(unit * floor, unit * gain, error**0.5, tuple(shared[3:].tolist()))
    powers = scene / f2, noise * shape + further, 1 / inverse
    sharp, all_noise, expected = (unit * part.astype(float) for part in powers)
    return Fit(terms, sharp, all_noise, expected, information)


def _scene_basis(frequency: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The functions whose mix is the log of a scene's spectrum times f², and their precisions."""
    radius = np.linalg.norm(frequency, axis=1)
    cosines = frequency.T / radius
    directions = [a**2 - b**2 for a, b in pairwise(cosines)]
    directions += [2 * a * b for a, b in combinations(cosines, 2)]
    basis = np.stack([np.ones_like(radius), -np.log(radius / _PIVOT), *directions], 1)
    return basis.astype(np.float32), np.array([_HEIGHT, _SLOPE] + [_DIRECTION] * len(directions))
