"""The error of A x that comes from a wrong PSF.

A wrong PSF leaves flat regions as they are and misplaces detail. Its error is therefore modelled as
noise whose standard deviation is a fixed fraction of the local rms `detail`. That fraction is
`Camera.operator_error`: the larger of what the operator states, and of what a fit finds in the
power at the frequencies that the PSF should not pass.
"""

from collections.abc import Sequence

import numpy as np

from pnp_sv.base.filters import ramp
from pnp_sv.kernels.smoothing import smooth
from pnp_sv.physics.model import ForwardModel
from pnp_sv.sensor.likelihood import SharedParameters, fit_spectra
from pnp_sv.sensor.sample import Sample
from pnp_sv.sensor.spectra import LocalSpectra

# These numbers are heuristics.
# The rms `detail` of a typical photograph, as a fraction of its range.
PHOTOGRAPHIC_DETAIL = 0.05
MIN_DETAIL_WIDTH = 3.0
# The fit starts from this rms error of the transfer function.
_INITIAL_ERROR = 0.03
# No scene is quite a power law. With exact PSFs, that alone gives the fitted error a Wald statistic
# of up to about 0.002 for each value of the periodograms, so the error counts from there on.
_EVIDENCE_RAMP = 0.002, 0.006
# A fit has misread the scene if it is far beyond this rms error of the transfer function, or beyond
# this fraction of the detail.
_PLAUSIBLE_TRANSFER_ERROR = 0.1
_PLAUSIBLE_FRACTION = 0.3
# The error lies at edges, which a prior restores well, so it does about half the harm of noise.
_RELATIVE_HARM = 0.5


def detail(y: np.ndarray, model: ForwardModel) -> np.ndarray:
    """High-pass filter an image, by subtracting its Gaussian blur of σ = `detail_width`."""
    return y - smooth(y, detail_width(model))


def detail_width(model: ForwardModel) -> float:
    """The scale of `detail` in pixels. It grows with the PSF, which leaves no finer detail."""
    return max(model.psf_radius, MIN_DETAIL_WIDTH)


def detail_power_response(squared_frequency: np.ndarray, model: ForwardModel) -> np.ndarray:
    """The squared transfer function of the filter in `detail`."""
    return np.expm1(-2 * (np.pi * detail_width(model)) ** 2 * squared_frequency) ** 2


def stated_error(samples: Sequence[Sample]) -> float:
    """The error that the operator states, as a fraction of the detail of the ``samples``.

    An operator states its error as a fraction of a photograph's range. An image with more detail
    than a photograph does not make that error larger.
    """
    model = samples[0].model
    if not model.error:
        return model.least_error
    power = np.mean([np.square(detail(sample.y, sample.model)).mean() for sample in samples])
    image_range = np.ptp([(sample.level.min(), sample.level.max()) for sample in samples]) or 1.0
    relative_detail = max(float(power**0.5 / image_range), PHOTOGRAPHIC_DETAIL)
    return max(model.error / relative_detail, model.least_error)


def fit_operator_error(
    spectra: LocalSpectra, noise: SharedParameters, known_noise: np.ndarray, model: ForwardModel
) -> float:
    """Estimate the operator's error, as a fraction of the detail, with the ``noise`` held fixed.

    The error's power is not white. It counts as the white noise that would do as much harm to a
    Wiener filter. ``known_noise`` is as in `fit_spectra`.
    """
    fit = fit_spectra(spectra, noise._replace(error=_INITIAL_ERROR), "error", known_noise)
    transfer_error = fit.parameters.error
    signal = fit.scene * spectra.squared_frequency * spectra.psf_power
    wiener_gain = signal * fit.scene / fit.expected**2 + 1e-300  # This is |W|² of the filter W.
    variances = transfer_error**2 * (wiener_gain * fit.scene).sum(1) / wiener_gain.sum(1)
    detail_power = (signal * detail_power_response(spectra.squared_frequency, model)).mean(1)
    fraction = float(variances.sum() / (detail_power.sum() + 1e-300)) ** 0.5

    wald_statistic = fit.information[0, 0]
    evidence = float(ramp(wald_statistic / signal.size, *_EVIDENCE_RAMP))
    implausibility = (
        1
        + (transfer_error / _PLAUSIBLE_TRANSFER_ERROR) ** 4
        + (fraction / _PLAUSIBLE_FRACTION) ** 2
    )
    return _RELATIVE_HARM * evidence**0.5 * fraction / implausibility
