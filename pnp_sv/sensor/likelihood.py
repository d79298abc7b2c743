"""A model of local power spectra, fitted by Whittle's likelihood.

The PSF's transfer function H is known, so the expected power of block b at frequency f is

    scene_b(f) · (|H(f)|² + error²)  +  (floor + gain · level_b) · spectrum(f),

where the noise's ``spectrum`` is that of `pnp_sv.sensor.correlation`. Each block's scene is a power
law with its own amplitude, slope and anisotropy. The other parameters are shared by all blocks,
which is what tells them from the scene.

The fit maximises the penalised likelihood of `pnp_sv.sensor.whittle` by Fisher scoring. Each step
eliminates the parameters of the scenes, block by block, through a Schur complement.
"""

from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import Literal, NamedTuple

import numpy as np

from pnp_sv.base.linalg import matmul
from pnp_sv.sensor.correlation import DECAYS_PER_AXIS, decay_basis
from pnp_sv.sensor.spectra import LocalSpectra
from pnp_sv.sensor.whittle import whittle_score

# The priors, penalties and limits of this module are heuristics.
#: Overlap, the window and the heavy tail leave about this fraction of the values independent.
INDEPENDENT_FRACTION = 0.3

# A block's slope and anisotropy have Gaussian priors of these precisions. Its amplitude is free.
_SLOPE_PRECISION = 20.0
_ANISOTROPY_PRECISION = 4.0
# The prior's mean slope lies in this range, and is the exponent by which a spectrum falls faster
# than 1 / f². Under a narrow PSF, a flatter scene would take the place of the noise.
_MEAN_SLOPE_RANGE = 0.2, 5
# A scene's amplitude is its power at this frequency, in cycles per pixel.
_PIVOT_FREQUENCY = 0.2
# Where scene and noise explain the data equally well, this penalty on the scene's power decides.
_SCENE_PENALTY = 0.06
# An even texture under a mild blur looks like smoothed noise, but holds much of the image's
# variance. The decays therefore have this penalty, times the noise's rms over the image's.
_DECAY_PENALTY = 0.36
# A decay may lower the log spectrum by this much. Anything smoother is left to the scene.
_MAX_DECAY = 6.0
# The window leaks this fraction of smoothed noise into all frequencies.
_LEAKAGE = 1e-4

# The shared parameters are held for the first iterations, while the scenes settle.
_WARM_UP_ITERATIONS = 2
_MIN_ITERATIONS, _MAX_ITERATIONS = 7, 30
# The fit has converged when a step changes the log of the expected power by less than this, rms.
_TOLERANCE = 0.004
_SCENE_DAMPING = 0.3
_MAX_SCENE_STEP = 1.5

# The vector of shared unknowns holds the logs of floor, gain and error², and then the decays.
_LOGS, _ERROR, _DECAYS = slice(3), 2, slice(3, None)
# The index of the slope among the coefficients of a scene.
_SLOPE = 1

#: What a fit varies: the noise's floor, gain and decays, or else the operator's error.
Free = Literal["noise", "error"]


class SharedParameters(NamedTuple):
    """The parameters that are the same in all blocks.

    Attributes:
        floor: The noise's power at low frequencies, at level 0.
        gain: The increase of that power for each unit of level.
        error: The rms error of the transfer function.
        decays: The noise's spectrum, as in `NoiseCorrelation`. Without any, the noise is white.
    """

    floor: float
    gain: float
    error: float = 0.0
    decays: tuple[float, ...] = ()


@dataclass(frozen=True)
class SpectrumFit:
    """The fitted model of ``n`` blocks at ``m`` frequencies.

    Attributes:
        parameters: The estimates of the shared parameters.
        scene: The ``(n, m)`` power of the scene before it is blurred.
        noise: The ``(n, m)`` power of the noise.
        expected: The ``(n, m)`` expected power of the measurement.
        information: The Fisher information about the logs of floor and gain and about the decays,
            or else about the log of error². The scenes are profiled out, and all periodogram values
            count as independent.
    """

    parameters: SharedParameters
    scene: np.ndarray
    noise: np.ndarray
    expected: np.ndarray
    information: np.ndarray


def initial_parameters(spectra: LocalSpectra) -> SharedParameters:
    """A starting point, from a least-squares fit to the log power of the quietest blocks."""
    power, f2 = spectra.power, spectra.squared_frequency
    quietest_fifth = np.argsort(power.mean(1))[: max(len(power) // 5, 1)]
    quiet_power = power[quietest_fifth].mean(0)
    high = f2 >= np.quantile(f2, 0.25)
    log_power = np.log(quiet_power[high] + 1e-12 * quiet_power.max())

    # Only the decay of smoothing is fitted here. That of interpolation starts at 0.
    basis = decay_basis(spectra.frequency[high])[::DECAYS_PER_AXIS].T
    smoothing = np.linalg.lstsq(basis - basis.mean(0), log_power.mean() - log_power)[0]
    decays = np.zeros((len(smoothing), DECAYS_PER_AXIS))
    decays[:, 0] = smoothing.clip(0, _MAX_DECAY)

    # Half of the variance starts as the floor, and half as photon noise.
    variance = float(np.exp(np.mean(log_power + basis @ decays[:, 0])))
    gain = variance / 2 / float(spectra.levels.mean())
    return SharedParameters(variance / 2, gain, decays=tuple(decays.ravel().tolist()))


def fit_spectra(
    spectra: LocalSpectra,
    start: SharedParameters,
    free: Free,
    known_noise: np.ndarray | float = 0.0,
) -> SpectrumFit:
    """Fit the scenes, and either the noise or the operator's error. The other stays at ``start``.

    ``known_noise`` is the power of any further noise, as one number or one for each frequency.
    """
    # Powers are taken in units of about the noise's, which keeps them within single precision.
    noise_power = start.floor + start.gain * spectra.levels.mean() + np.min(known_noise)
    unit = float(noise_power + 1e-12 * spectra.power.mean())
    decay_count = len(start.decays)
    model = _SpectrumModel(spectra, unit, known_noise, decay_count, free)

    with np.errstate(divide="ignore"):
        logs = np.log([start.floor / unit, start.gain / unit, start.error**2])
    shared = np.concatenate([logs, start.decays])
    # A log may fall by 12 from its start, and the error stays below 1.
    lower = np.concatenate([logs - 12, np.zeros(decay_count)])
    upper = np.concatenate([[np.inf, np.inf, 0], np.full(decay_count, _MAX_DECAY)])
    is_free = (np.arange(len(shared)) == _ERROR) == (free == "error")

    scenes = model.initial_scenes()
    prior_mean = np.zeros(scenes.shape[1])
    for iteration in range(_MAX_ITERATIONS):
        prediction = model.predict(shared, scenes)
        system = model.scoring_system(prediction, scenes - prior_mean)
        step = system.shared_step(shared[is_free], lower[is_free], upper[is_free])
        step *= iteration >= _WARM_UP_ITERATIONS
        shared[is_free] += step
        scenes = scenes + system.scene_step(step)
        mean_slope = np.average(scenes[:, _SLOPE], weights=system.slope_information + 1e-9)
        prior_mean[_SLOPE] = np.clip(mean_slope, *_MEAN_SLOPE_RANGE)
        converged = step @ system.information @ step < model.convergence_threshold
        if converged and iteration + 1 >= _MIN_ITERATIONS:
            break

    floor, gain, squared_error = np.exp(shared[_LOGS]).tolist()
    decays = tuple(shared[_DECAYS].tolist())
    noise = prediction.noise_level * prediction.noise_spectrum + model.known_noise
    return SpectrumFit(
        parameters=SharedParameters(unit * floor, unit * gain, squared_error**0.5, decays),
        scene=unit * (prediction.whitened_scene / model.f2).astype(float),
        noise=unit * noise.astype(float),
        expected=unit * (1 / prediction.inverse).astype(float),
        information=system.information,
    )


class _Derivatives(NamedTuple):
    """The derivative by unknown g is ``common[n, m] · by_block[n, g] · by_frequency[g, m]``."""

    common: np.ndarray
    by_block: np.ndarray
    by_frequency: np.ndarray

    def products(self, values: np.ndarray, functions: np.ndarray) -> np.ndarray:
        """Sum ``values[n, m] · functions[k, m]`` times each derivative over m, as ``(n, k, g)``."""
        pairs = functions[:, None] * self.by_frequency
        sums = matmul(values * self.common, pairs.reshape(-1, pairs.shape[-1]).T)
        return sums.reshape(-1, *pairs.shape[:2]) * self.by_block[:, None].astype(float)


class _Prediction(NamedTuple):
    """The parts of the expected power of ``n`` blocks at ``m`` frequencies.

    Attributes:
        whitened_scene: The ``(n, m)`` power of the scenes, times f².
        noise_level: The ``(n, 1)`` power of the noise at low frequencies.
        noise_spectrum: The ``(m,)`` spectrum of the noise, relative to that.
        inverse: The ``(n, m)`` reciprocal of the expected power.
        by_scene: The ``(n, m)`` derivative of the log expected power by the log of the scene's.
        by_free: The derivatives of that log by the shared unknowns that are free.
    """

    whitened_scene: np.ndarray
    noise_level: np.ndarray
    noise_spectrum: np.ndarray
    inverse: np.ndarray
    by_scene: np.ndarray
    by_free: _Derivatives


class _ScoringSystem(NamedTuple):
    """The normal equations of one step of Fisher scoring, with the scenes eliminated.

    Attributes:
        information: The Schur complement for the shared unknowns.
        gradient: The gradient of the penalised log likelihood, reduced in the same way.
        free_scene_step: The ``(n, k)`` step of the scenes if the shared unknowns stay as they are.
        scene_coupling: The ``(n, k, unknowns)`` decrease of that step per unit of a shared step.
        slope_information: The ``(n,)`` information about each block's slope.
    """

    information: np.ndarray
    gradient: np.ndarray
    free_scene_step: np.ndarray
    scene_coupling: np.ndarray
    slope_information: np.ndarray

    def shared_step(self, shared: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """A damped step of the free unknowns, projected on to their bounds."""
        active = np.where(self.gradient > 0, shared < upper, shared > lower)
        # Damping by the gradient's size keeps each step below about 1.
        damped = self.information + np.diag(abs(self.gradient) + 1e-6)
        step = np.zeros(len(shared))
        step[active] = np.linalg.solve(damped[active][:, active], self.gradient[active])
        target = (shared + step.clip(-1, 1)).clip(lower, upper)
        step[active] = target[active] - shared[active]
        return step

    def scene_step(self, shared_step: np.ndarray) -> np.ndarray:
        step = self.free_scene_step - self.scene_coupling @ shared_step
        return step.clip(-_MAX_SCENE_STEP, _MAX_SCENE_STEP)


class _SpectrumModel:
    """The data and the bases of one fit, in single precision and with powers over ``unit``."""

    def __init__(
        self,
        spectra: LocalSpectra,
        unit: float,
        known_noise: np.ndarray | float,
        decay_count: int,
        free: Free,
    ) -> None:
        self.free = free
        self.power = (spectra.power / unit).astype(np.float32)
        self.psf_power = spectra.psf_power.astype(np.float32)
        self.f2 = spectra.squared_frequency.astype(np.float32)
        self.levels = spectra.levels[:, None].astype(np.float32)
        self.ones = np.ones_like(self.levels)
        # Inpainted pixels lack noise, so a block that has some counts for little.
        self.weights = (spectra.coverage[:, None] ** 8).astype(np.float32)
        self.known_noise = np.asarray(known_noise / unit + 1e-9, np.float32)
        self.image_variance = self.power.mean() + spectra.levels.var() / unit
        self.convergence_threshold = _TOLERANCE**2 * self.weights.sum() * len(self.f2)

        self.decay_basis = decay_basis(spectra.frequency)[:decay_count].astype(np.float32)
        self.scene_basis, self.prior_precision = _scene_basis(spectra.frequency)
        products = self.scene_basis[:, :, None] * self.scene_basis[:, None]
        self.basis_products = products.reshape(len(self.f2), -1)

    def initial_scenes(self) -> np.ndarray:
        """``(n, k)`` coefficients of 1 / f² scenes that explain the lowest frequencies."""
        lowest = self.f2 <= np.quantile(self.f2, 0.05)
        above_noise = (self.power[:, lowest].mean(1) - 1).clip(0.3)
        scenes = np.zeros((len(self.power), len(self.prior_precision)))
        scenes[:, 0] = np.log(above_noise / (self.psf_power[:, lowest].mean(1) + 1e-9))
        return scenes

    def predict(self, shared: np.ndarray, scenes: np.ndarray) -> _Prediction:
        floor, gain, squared_error = np.exp(shared[_LOGS]).astype(np.float32)
        whitened_scene = np.exp(matmul(scenes.astype(np.float32).clip(-30, 30), self.scene_basis.T))
        error_power = whitened_scene * (squared_error / self.f2)
        signal = whitened_scene * self.psf_power + error_power

        falloff = np.exp(-shared[_DECAYS].astype(np.float32) @ self.decay_basis)
        noise_spectrum = falloff + np.float32(_LEAKAGE)
        noise_level = floor + gain * self.levels
        inverse = 1 / (signal + noise_level * noise_spectrum + self.known_noise)

        if self.free == "error":
            by_free = _Derivatives(error_power * inverse, self.ones, np.ones_like(self.f2)[None])
        else:
            decays = np.repeat(-noise_level, len(self.decay_basis), 1)
            by_block = np.hstack([floor * self.ones, gain * self.levels, decays])
            by_frequency = np.vstack([noise_spectrum, noise_spectrum, self.decay_basis * falloff])
            by_free = _Derivatives(inverse, by_block, by_frequency)
        by_scene = signal * inverse
        return _Prediction(whitened_scene, noise_level, noise_spectrum, inverse, by_scene, by_free)

    def scoring_system(self, prediction: _Prediction, from_prior: np.ndarray) -> _ScoringSystem:
        """Build the normal equations. ``from_prior`` is the scenes less their prior mean."""
        weights, by_scene, by_free = self.weights, prediction.by_scene, prediction.by_free
        score = weights * whittle_score(self.power * prediction.inverse)

        # Each block has a small system for the k coefficients of its scene.
        blocks, k = from_prior.shape
        scene_information = matmul(weights * by_scene**2, self.basis_products).reshape(blocks, k, k)
        penalised_score = score - _SCENE_PENALTY * weights
        scene_gradient = matmul(penalised_score * by_scene, self.scene_basis)
        scene_gradient = scene_gradient - self.prior_precision * from_prior
        coupling = by_free.products(weights * by_scene, self.scene_basis.T)
        damped = scene_information + np.diag(self.prior_precision + _SCENE_DAMPING)
        solved = np.linalg.solve(damped, np.dstack([coupling, scene_gradient]))

        # The Schur complement takes off what the scenes can explain.
        explained = np.einsum("nkg,nkh->gh", coupling, solved)
        by_block = by_free.products(weights * by_free.common, by_free.by_frequency)
        information = np.einsum("ng,ngh->gh", by_free.by_block, by_block) - explained[:, :-1]
        # The power of the operator's error comes from the scene, and has the scene's penalty.
        free_score = penalised_score if self.free == "error" else score
        gradient = by_free.products(free_score, np.ones_like(self.f2)[None]).sum((0, 1))
        gradient = gradient - explained[:, -1]
        if self.free == "noise":
            noise_variance = prediction.noise_level.mean() * prediction.noise_spectrum.mean()
            decay_penalty = _DECAY_PENALTY * np.sqrt(noise_variance / self.image_variance)
            gradient[2:] -= decay_penalty * weights.sum() * self.decay_basis.sum(1)
        return _ScoringSystem(
            information=information,
            gradient=gradient,
            free_scene_step=solved[..., -1],
            scene_coupling=solved[..., :-1],
            slope_information=scene_information[:, _SLOPE, _SLOPE],
        )


def _scene_basis(frequency: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ``(m, k)`` basis for the log of a scene's power times f², and the k prior precisions.

    Its functions are a constant, the log of the frequency, and the harmonics of degree two in the
    frequency's direction.
    """
    radius = np.linalg.norm(frequency, axis=1)
    cosines = frequency.T / radius
    harmonics = [a**2 - b**2 for a, b in pairwise(cosines)]
    harmonics += [2 * a * b for a, b in combinations(cosines, 2)]
    basis = np.stack([np.ones_like(radius), -np.log(radius / _PIVOT_FREQUENCY), *harmonics], 1)
    precisions = [0.0, _SLOPE_PRECISION] + [_ANISOTROPY_PRECISION] * len(harmonics)
    return basis.astype(np.float32), np.array(precisions)
