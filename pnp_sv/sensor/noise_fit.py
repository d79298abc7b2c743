"""Estimates of the noise: its variance at each level, and its correlation.

The model is Poisson-Gaussian noise that may have been smoothed, plus stripes, plus the white errors
of quantisation and of JPEG. The last three are measured directly. The rest is a maximum-likelihood
fit to the periodograms of small blocks, by `pnp_sv.sensor.likelihood`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pnp_sv.base.filters import ramp, spatial_axes
from pnp_sv.sensor.correlation import NoiseCorrelation
from pnp_sv.sensor.likelihood import (
    INDEPENDENT_FRACTION,
    SpectrumFit,
    fit_spectra,
    initial_parameters,
)
from pnp_sv.sensor.noise import PoissonGaussian
from pnp_sv.sensor.patterns import stripe_sigma
from pnp_sv.sensor.roughness import quantisation_step
from pnp_sv.sensor.sample import Sample
from pnp_sv.sensor.spectra import LocalSpectra

# These thresholds are heuristics.
# An estimate of the noise is uncertain by about a tenth, and so is a correlation that rests on it.
_CORRELATION_RAMP = 0.1, 0.2
# The gain counts as it rises from two to four of its standard errors.
_GAIN_SIGNIFICANCE_RAMP = 2, 4
# A lower bound on the noise relies on this fraction of a measured power.
_CERTAIN_FRACTION = 0.92
# In its finest detail, a scene has at most this many times its mean power.
_MAX_FINE_DETAIL = 2.5
# The median of a periodogram is this fraction of its mean, as for any exponential variable.
_MEDIAN_OVER_MEAN = np.log(2)


@dataclass(frozen=True, eq=False)
class NoiseFit:
    """The fit of the noise to some `LocalSpectra`, and the estimates that follow from it.

    Attributes:
        spectra: The data of the fit.
        fit: The fitted model of those data.
        darkest: The level of the image from which the levels of the blocks count.
        white_variance: The variance of the error of quantisation or JPEG, whichever is larger.
        stripes: For each axis, the standard deviation of the offsets of the lines across it.
    """

    spectra: LocalSpectra
    fit: SpectrumFit
    darkest: float
    white_variance: float
    stripes: np.ndarray

    @property
    def block_levels(self) -> np.ndarray:
        """The mean of each block, in the units of y."""
        return self.darkest + self.spectra.levels

    @cached_property
    def low_frequency_noise(self) -> PoissonGaussian:
        """The white noise that has the power which the fitted noise has at low frequencies."""
        floor, gain = self._floor_and_gain
        white = self.white_variance
        mean_level = float(self.spectra.levels.mean())

        # Where the scene hides the noise, too high an estimate erases texture and too low a one
        # does little harm. The variance is therefore taken one standard error low.
        jacobian = np.array([floor, gain * mean_level]) / (floor + gain * mean_level)
        log_variance_error = abs(jacobian @ self._log_covariance @ jacobian) ** 0.5
        shrinkage = np.exp(-min(log_variance_error, 1))
        floor = white + shrinkage * (floor - white)
        gain = shrinkage * gain

        # As far as the gain is not significant, its variance at the mean level joins the floor.
        significance = ramp(1 / self._log_errors[1], *_GAIN_SIGNIFICANCE_RAMP)
        floor = float(floor + (1 - significance) * gain * mean_level)
        gain = float(significance * gain)
        return PoissonGaussian(gain, floor**0.5, self.darkest if gain else 0.0)

    @property
    def dark_level(self) -> float:
        """A lower bound on the value of a pixel that gets no light.

        Photon noise grows from zero at that value, so the level at which the whole variance would
        vanish lies below it.
        """
        floor, gain = self._floor_and_gain
        # The margin is three standard errors, and a heuristic 20% for what the model lacks.
        margin = np.exp(min(3 * self._log_errors.sum() + 0.2, 30))
        return max(float(self.darkest - floor / gain * margin), 0.0)

    def correlation(self, with_colours: bool) -> NoiseCorrelation:
        """The correlation between pixels and, if asked, between the three colours."""
        decays = self.fit.parameters.decays
        significant = NoiseCorrelation(decays).spatial_peak_factor > 1 + _CORRELATION_RAMP[0]
        return NoiseCorrelation(
            decays=decays if significant else (),
            between_colours=self._colour_correlation() if with_colours else 0.0,
            channels=3 if with_colours else 1,
            stripes=tuple(self.stripes.tolist()),
        )

    def _colour_correlation(self) -> float:
        """Estimate the correlation ρ between colours from the power of their differences.

        The difference of two colours holds 1 − ρ of the sum of their noise powers. The colours of
        the scene only add to it, so the estimate is a lower bound.
        """
        spectra, fit = self.spectra, self.fit
        order = np.argsort(spectra.locations, kind="stable")
        same_location = spectra.locations[order[1:]] == spectra.locations[order[:-1]]
        if not same_location.any():
            return 0.0
        first, second = order[:-1][same_location], order[1:][same_location]
        noise = fit.noise[first] + fit.noise[second]
        ratios = abs(spectra.coefficients[first] - spectra.coefficients[second]) ** 2 / noise
        # The weights favour the frequencies that hold nothing but noise.
        noise_fraction = noise / (fit.expected[first] + fit.expected[second])
        median = np.quantile(ratios, 0.5, weights=noise_fraction**4, method="inverted_cdf")
        correlation = 1 - median / _MEDIAN_OVER_MEAN
        return float(correlation * ramp(correlation, *_CORRELATION_RAMP))

    @property
    def _floor_and_gain(self) -> tuple[float, float]:
        return self.fit.parameters.floor + self.white_variance, self.fit.parameters.gain

    @cached_property
    def _log_covariance(self) -> np.ndarray:
        """The covariance of the estimates of log floor and log gain."""
        information = INDEPENDENT_FRACTION * self.fit.information[:2, :2]
        return np.linalg.inv(information + 1e-3 * np.eye(2))

    @property
    def _log_errors(self) -> np.ndarray:
        """The standard errors of log floor and log gain."""
        return np.sqrt(abs(self._log_covariance.diagonal()))


def fit_noise(
    samples: Sequence[Sample], spectra: LocalSpectra, darkest: float, with_stripes: bool
) -> NoiseFit:
    """Fit the noise to the ``spectra`` of the ``samples``, whose lowest level is ``darkest``."""
    stripes = _stripe_sigmas(samples) if with_stripes else np.zeros(len(spectra.stripe_power))
    step = max(quantisation_step(sample.at_sampled_pixels(sample.y)) for sample in samples)
    quantisation_variance = step**2 / 12
    jpeg_variance = float(np.median([sample.jpeg_error for sample in samples])) ** 2

    start = initial_parameters(spectra)
    if samples[0].model.sampling.is_mosaic:  # Nothing has smoothed the noise of a raw frame.
        start = start._replace(decays=())
    known_noise = quantisation_variance + stripes**2 @ spectra.stripe_power
    fit = fit_spectra(spectra, start, "noise", known_noise)
    return NoiseFit(spectra, fit, darkest, max(quantisation_variance, jpeg_variance), stripes)


def excess_variance(spectra: LocalSpectra, variances: np.ndarray) -> float:
    """A lower bound on the variance of white noise that the blocks have beyond their ``variances``.

    Such noise shows at the quarter of the frequencies where the MTF is lowest. No scene puts much
    more power there than a white one that accounts for all of the block's power.
    """
    mtf_squared = spectra.psf_power * spectra.squared_frequency
    white_scene = spectra.power.sum(1) / (mtf_squared.sum(1) + 1e-300)
    scene_bound = _MAX_FINE_DETAIL * mtf_squared * white_scene[:, None]
    stop_band = mtf_squared <= np.quantile(mtf_squared, 0.25, 1)[:, None]
    power = _CERTAIN_FRACTION * spectra.power / _MEDIAN_OVER_MEAN
    excess = power - scene_bound - variances[:, None]
    # The rank of the median of n values has a standard error of 0.5 / √n. Three are taken off.
    quantile = max(0.5 - 1.5 / (INDEPENDENT_FRACTION * stop_band.sum()) ** 0.5, 0)
    return max(float(np.quantile(excess[stop_band], quantile)), 0.0)


def limit_correlation(correlation: NoiseCorrelation, max_factor: float) -> NoiseCorrelation:
    """Weaken the decays until the spatial peak factor is about ``max_factor`` at most."""
    max_factor = max(max_factor, 1)
    if correlation.spatial_peak_factor <= max_factor:
        return correlation
    fraction = np.log(max_factor) / np.log(correlation.spatial_peak_factor)
    return replace(correlation, decays=tuple(float(fraction * d) for d in correlation.decays))


def _stripe_sigmas(samples: Sequence[Sample]) -> np.ndarray:
    """The standard deviation of the offsets of the lines across each axis."""
    axes = spatial_axes(samples[0].y)
    psfs = samples[0].model.psfs
    psfs = psfs.reshape(-1, *psfs.shape[-len(axes) :])
    sigmas = []
    for axis in axes:
        images = [sample.model.sampling.for_stripes(sample.y, axis) for sample in samples]
        sigmas.append(stripe_sigma(images, psfs, axis))
    return np.array(sigmas)
