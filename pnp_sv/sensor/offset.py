"""A camera's offset, which differs from even light only where the flat field A·1 is not even."""

import numpy as np

from pnp_sv.base.filters import ramp
from pnp_sv.sensor.likelihood import INDEPENDENT, robust_weights
from pnp_sv.sensor.spectra import Spectra

_PRECISION = 1e-5  # No flat field is known to a smaller share of its value.


def fit_offset(blocks: Spectra, expected: np.ndarray, darkest: float, flat: np.ndarray) -> float:
    """The part of the level that lacks the pattern of the flat field, up to the ``darkest``.

    ``expected`` is the power of all else in the ``blocks``, and ``flat`` holds values of A·1.
    A block of mean m holds (m − offset) · pattern in its spectrum, which is a linear regression.
    The scene that lights a block is not quite at the block's level, so its contrast adds to the
    error. An offset that does not stand clear of that error is taken for light.
    """
    offset, contrast = 0.0, float(blocks.levels.var())
    expected = expected + (_PRECISION * (darkest + blocks.levels[:, None])) ** 2
    for _ in range(4):
        excess = (darkest + blocks.levels[:, None] - offset) * blocks.pattern - blocks.values
        weights = robust_weights(abs(excess) ** 2 / expected) / expected
        own = (weights * abs(blocks.pattern) ** 2).sum(1)
        pulls = (weights * (excess * blocks.pattern.conj()).real).sum(1)
        information = float((own / (1 + own * contrast)).sum()) + 1e-300
        offset += float((pulls / (1 + own * contrast)).sum()) / information
    # Neighbouring blocks share their scene, so averaging leaves much of its contrast.
    error = (1 / (INDEPENDENT * information) + contrast / 2) ** 0.5
    # A wrong offset puts the flat field into the result, so a very uneven one needs more evidence.
    needed = 1.5 + 4 * float(ramp(flat.std() / abs(flat).mean(), 0.02, 0.06))
    if not (clear := ramp(min(offset, darkest) / error, needed, 2 * needed)):
        return 0.0
    # The posterior's median, if the light at the darkest place is as likely to have any scale.
    light = np.geomspace(1e-7, 1, 400) * darkest
    cost = np.square((darkest - light - offset) / error) / 2
    posterior = np.cumsum(np.exp(cost.min() - cost) * light / (light + contrast**0.5 / 4))
    return float(clear * (darkest - np.interp(posterior[-1] / 2, posterior, light)))
