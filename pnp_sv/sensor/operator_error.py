"""The error of A x. A wrong PSF acts on detail, so it is a share of the local detail."""

from collections.abc import Sequence

import numpy as np

from pnp_sv.base.filters import ramp, smooth
from pnp_sv.physics.model import ForwardModel
from pnp_sv.sensor.likelihood import Terms, fit_spectra
from pnp_sv.sensor.sample import Sample
from pnp_sv.sensor.spectra import Spectra

# The rms `detail` of a photograph, as a share of its range.
_PHOTOGRAPHIC_DETAIL = 0.05
# No scene is quite a power law, and with exact PSFs that alone gives the fitted error a Wald
# statistic of up to about 0.002 for each value of the periodograms. It counts from there on.
_EVIDENCE = 0.002, 0.006
# A fit that is far beyond these has misread the scene: the error of H, and the share of the detail.
_PLAUSIBLE_ERROR, _PLAUSIBLE_SHARE = 0.1, 0.3
# The error lies at edges, which a prior restores from less, so it does half the harm of noise.
_HARM = 0.5


def detail(y: np.ndarray, model: ForwardModel) -> np.ndarray:
    """What a Gaussian of `detail_width` takes from ``y``."""
    return y - smooth(y, detail_width(model))


def detail_width(model: ForwardModel) -> float:
    return max(model.spot_radius, 3.0)  # A wide blur leaves no finer detail to see.


def stated_error(samples: Sequence[Sample]) -> float:
    """An operator states its error for a photograph. A busier image does not make it larger."""
    model = samples[0].model
    if not model.error:
        return model.least_error
    power = np.mean([np.square(detail(sample.y, sample.model)).mean() for sample in samples])
    span = np.ptp([(sample.level.min(), sample.level.max()) for sample in samples]) or 1.0
    return max(model.error / max(float(power**0.5 / span), _PHOTOGRAPHIC_DETAIL), model.least_error)


def fitted(blocks: Spectra, noise: Terms, known: np.ndarray, model: ForwardModel) -> float:
    """From the power that the measurement has where the PSF should pass none.

    That power is not white. It is counted as the white noise that harms a Wiener filter as much.
    """
    fit = fit_spectra(blocks, noise._replace(error=0.03), ("error",), known)
    f2 = blocks.squared_frequency
    signal = fit.sharp * f2 * blocks.passed
    amplified = signal * fit.sharp / fit.expected**2 + 1e-300
    variances = fit.terms.error**2 * (amplified * fit.sharp).sum(1) / amplified.sum(1)
    details = (signal * np.expm1(-2 * np.pi**2 * detail_width(model) ** 2 * f2) ** 2).mean(1)
    ratio = float(variances.sum() / (details.sum() + 1e-300)) ** 0.5
    evidence = float(ramp(fit.information[2, 2] / signal.size, *_EVIDENCE))
    doubt = 1 + (fit.terms.error / _PLAUSIBLE_ERROR) ** 4 + (ratio / _PLAUSIBLE_SHARE) ** 2
    return _HARM * evidence**0.5 * ratio / doubt
