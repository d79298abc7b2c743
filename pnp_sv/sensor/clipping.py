"""The level at which a sensor's pixels are full, from the histogram of their values."""

import numpy as np

# A sensor may fill up anywhere between these multiples of the white level that its file states.
_NEAR_WHITE = 0.75, 1.1
# The levels at which single pixels fill up scatter by at most this share of the range, each way.
_SCATTER = 0.015
# A pile has at least so many pixels, and is so many times as dense as the values below it.
_FEWEST, _DENSER = 8, 3


def clipping_level(values: np.ndarray, suspected: float = np.inf) -> float:
    """The largest value, if it is the ``suspected`` level or pixels pile up there. Else infinity.

    The counts of a noisy image fall towards its largest value. Three pixels at the top, and over
    twice as many as at any of the next three levels, are therefore a pile.
    """
    top = values.max(initial=-np.inf)
    piled, below = np.sum(values == top), values[values < top]
    if top == suspected or piled < 3 or not len(below):
        return suspected if top == suspected else np.inf
    return float(top) if piled > 2 * np.unique(below, return_counts=True)[1][-3:].max() else np.inf


def level_near_white(histogram: np.ndarray, white: float, black: float) -> float | None:
    """The least of the clipped counts, if there are any. ``histogram`` has the number of each.

    Pixels do not all fill up at the same count, nor at the stated ``white``, so they form a narrow
    pile at the top. An even, bright surface does too. But light rises to that gradually, through
    ever more pixels, while it passes a sensor's limit at full speed.
    """
    values = np.flatnonzero(histogram)
    # Hot pixels can lie above a pile, and a statement that many values exceed is wrong.
    within = values[values <= _NEAR_WHITE[1] * white]
    if not len(within) or histogram[within[-1] + 1 :].sum() > _FEWEST:
        return None
    stated = float(white) if values[-1] >= white else None
    width = max(round(_SCATTER * (white - black)), 1)
    top = int(np.searchsorted(np.cumsum(histogram), histogram.sum() - _FEWEST // 2))
    if top < _NEAR_WHITE[0] * white:
        return stated

    def density(first: int, last: int) -> float:
        """The pixels in each ``width``, from ``first`` to ``last`` widths below the top."""
        start, stop = (max(top + 1 - n * width, 0) for n in (last, first))
        return float(histogram[start:stop].sum()) / (last - first)

    pile, near, far = density(0, 1), density(2, 5), density(10, 25)
    chance = 2 * (far / 3) ** 0.5 + 1
    if pile < max(_DENSER * near, _FEWEST) or near > 2 * far + chance:
        return stated
    # The pile is about normal, and reaches as far below its median as four standard deviations.
    levels = np.arange(max(top - 2 * width, 0), within[-1] + 1)
    excess = np.cumsum(histogram[levels] - near / width)
    middle, upper = (levels[np.argmax(excess >= share * excess.max())] for share in (0.5, 0.84))
    return float(min(middle - 4 * (upper - middle), white))
