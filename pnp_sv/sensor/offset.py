"""A camera's offset, which differs from uniform light only where the flat field A·1 is uneven.

Light is multiplied by the flat field, and an offset is not. The Fourier coefficients of a block of
mean m therefore hold (m − offset) times those of the normalised flat field. The estimator is a
robust linear regression for the offset, by iteratively reweighted least squares. The scene that
lights a block is not quite at the block's level, which adds a random effect for each block.
"""

import numpy as np

from pnp_sv.base.filters import ramp
from pnp_sv.sensor.likelihood import INDEPENDENT_FRACTION
from pnp_sv.sensor.spectra import LocalSpectra
from pnp_sv.sensor.whittle import robust_weights

# These numbers are heuristics.
# No flat field is known to a smaller fraction of its value.
_FLAT_FIELD_PRECISION = 1e-5
_ITERATIONS = 4
# An offset begins to count at this many standard errors, and counts in full at twice as many.
_MIN_SIGNIFICANCE = 1.5
# A wrong offset prints the flat field into the result. As the flat field's relative standard
# deviation goes through this ramp, an offset needs up to this many further standard errors.
_UNEVENNESS_RAMP = 0.02, 0.06
_EXTRA_SIGNIFICANCE = 4


def fit_offset(
    spectra: LocalSpectra, expected: np.ndarray, darkest: float, flat: np.ndarray
) -> float:
    """Estimate the offset, between 0 and the ``darkest`` level. It is 0 unless it is significant.

    ``expected`` is the ``(n, m)`` power of the scene and the noise in the ``spectra``, and ``flat``
    holds the values of A·1.
    """
    scene_variance = float(spectra.levels.var())
    offset, error = _regress(spectra, expected, darkest, scene_variance)
    unevenness = float(ramp(flat.std() / abs(flat).mean(), *_UNEVENNESS_RAMP))
    threshold = _MIN_SIGNIFICANCE + _EXTRA_SIGNIFICANCE * unevenness
    significance = ramp(min(offset, darkest) / error, threshold, 2 * threshold)
    if not significance:
        return 0.0

    # The estimate is the posterior median. The prior for the light at the darkest place is
    # log-uniform, and levels off to uniform below a quarter of the scene's standard deviation.
    light = np.geomspace(1e-7, 1, 400) * darkest
    cost = np.square((darkest - light - offset) / error) / 2
    posterior = np.exp(cost.min() - cost) * light / (light + scene_variance**0.5 / 4)
    cumulative = np.cumsum(posterior)
    median_light = np.interp(cumulative[-1] / 2, cumulative, light)
    return float(significance * (darkest - median_light))


def _regress(
    spectra: LocalSpectra, expected: np.ndarray, darkest: float, scene_variance: float
) -> tuple[float, float]:
    """The offset and its standard error. ``scene_variance`` is the random effect's variance."""
    means, flat_field = darkest + spectra.levels[:, None], spectra.flat_field
    variance = expected + (_FLAT_FIELD_PRECISION * means) ** 2
    offset = 0.0
    for _ in range(_ITERATIONS):
        residual = (means - offset) * flat_field - spectra.coefficients
        weights = robust_weights(abs(residual) ** 2 / variance) / variance
        block_information = (weights * abs(flat_field) ** 2).sum(1)
        block_scores = (weights * (residual * flat_field.conj()).real).sum(1)
        inflation = 1 + block_information * scene_variance
        information = float((block_information / inflation).sum()) + 1e-300
        offset += float((block_scores / inflation).sum()) / information
    # Neighbouring blocks share their scene, so averaging leaves much of its variance.
    return offset, (1 / (INDEPENDENT_FRACTION * information) + scene_variance / 2) ** 0.5
