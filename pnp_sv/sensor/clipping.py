"""The level at which a sensor saturates, from the histogram of its values.

Clipping moves every brighter value to one level, which makes a spike at the top of the histogram.
`clipping_level` finds a spike of one exact value. `level_near_white` finds the wider one of a raw
frame, whose pixels saturate at slightly different counts.
"""

import numpy as np

# These thresholds are heuristics.
# A sensor may saturate anywhere between these multiples of the white level that its file states.
_LOWEST_SATURATION = 0.75
_HIGHEST_SATURATION = 1.1
# The saturation levels of single pixels scatter by at most this fraction of the range, each way.
_SCATTER = 0.015
# A spike has at least this many pixels. Up to as many hot pixels may lie above it.
_MIN_SPIKE_PIXELS = 8
# A spike is at least this many times as high as the histogram just below it.
_MIN_SPIKE_RATIO = 3


def clipping_level(values: np.ndarray, suspected: float = np.inf) -> float:
    """The largest of the ``values`` if they are clipped there, and otherwise infinity.

    They are clipped if the largest equals the ``suspected`` level, or if the histogram has a spike
    there. The histogram of a noisy image falls towards its top, so a spike is at least three pixels
    and over twice as many as at any of the next three levels.
    """
    top = values.max(initial=-np.inf)
    if top == suspected:
        return suspected
    count_at_top = np.sum(values == top)
    below = values[values < top]
    if count_at_top < 3 or not len(below):
        return np.inf
    _, counts_below = np.unique(below, return_counts=True)
    return float(top) if count_at_top > 2 * counts_below[-3:].max() else np.inf


def level_near_white(histogram: np.ndarray, white: float, black: float) -> float | None:
    """The lowest value at which a raw frame is clipped, or None if it is not.

    ``histogram[v]`` is the number of pixels of value v. ``white`` and ``black`` are the levels that
    the file states. An evenly bright surface also makes a spike, but the histogram rises gradually
    towards it. Below a spike from clipping, the histogram stays level.
    """
    values = np.flatnonzero(histogram)
    plausible = values[values <= _HIGHEST_SATURATION * white]
    if not len(plausible) or histogram[plausible[-1] + 1 :].sum() > _MIN_SPIKE_PIXELS:
        return None  # The stated white level is wrong, since many pixels lie far above it.
    without_spike = float(white) if values[-1] >= white else None
    # The top of the histogram leaves out the brightest few pixels, which may be hot.
    top = int(np.searchsorted(np.cumsum(histogram), histogram.sum() - _MIN_SPIKE_PIXELS // 2))
    if top < _LOWEST_SATURATION * white:
        return without_spike

    width = max(round(_SCATTER * (white - black)), 1)

    def density(first: int, last: int) -> float:
        """The mean count in bins of ``width``, from ``first`` to ``last`` bins below the top."""
        start = max(top + 1 - last * width, 0)
        stop = max(top + 1 - first * width, 0)
        return float(histogram[start:stop].sum()) / (last - first)

    spike, near, far = density(0, 1), density(2, 5), density(10, 25)
    counting_error = 2 * (far / 3) ** 0.5 + 1  # The near density is a mean of 3 Poisson counts.
    rises_gradually = near > 2 * far + counting_error
    if spike < max(_MIN_SPIKE_RATIO * near, _MIN_SPIKE_PIXELS) or rises_gradually:
        return without_spike

    # The spike is about Gaussian. Clipping begins four standard deviations below its median.
    levels = np.arange(max(top - 2 * width, 0), plausible[-1] + 1)
    cumulative = np.cumsum(histogram[levels] - near / width)
    median = levels[np.argmax(cumulative >= 0.5 * cumulative.max())]
    sigma = levels[np.argmax(cumulative >= 0.84 * cumulative.max())] - median
    return float(min(median - 4 * sigma, white))
