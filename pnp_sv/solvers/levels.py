"""How dark the scene can be, and how much of a measurement's level is not light at all."""

import numpy as np
from scipy import ndimage
from skimage.measure import block_reduce

from pnp_sv.solvers.filters import smooth


def pedestal(y: np.ndarray, flat: np.ndarray) -> float | None:
    """The part of the darkest level that the sensor added, rather than the optics passed.

    Light bears the pattern of the flat field A·1, and a camera offset does not. The pedestal p
    is therefore the one for which (y − p) / A·1 is smoothest, between zero and the darkest level.
    Unless the image clearly shows the pattern, all of that level is taken for pedestal. Where
    the flat field has no pattern, the pedestal makes no difference, and is None.
    """
    darkest = float(smooth(y, 1.5).min())
    if np.ptp(flat) < 1e-4 or min(y.shape[1:]) < 3:
        return None
    step = max(min(y.shape[1:]) // 64, 1)
    lit = np.maximum(flat, 0.05)
    image, pattern = (
        _curvatures(smooth(a, step / 2)[:, ::step, ::step]) for a in (y / lit, 1 / lit)
    )
    if not pattern.any():
        return None
    # Least absolute deviations, so that the scene's own edges do not count: a weighted median.
    ratios = image[pattern != 0] / pattern[pattern != 0]
    best = np.quantile(ratios, 0.5, weights=abs(pattern[pattern != 0]), method="inverted_cdf")
    # Neighbouring samples are far from independent, hence so many standard errors.
    doubt = 15 * np.median(abs(image - best * pattern)) / np.linalg.norm(pattern)
    if abs(best - darkest) <= doubt:
        return darkest
    return float(np.clip(best, min(darkest, 0), max(darkest, 0)))


def _curvatures(image: np.ndarray) -> np.ndarray:
    return np.concatenate([np.diff(image, 2, axis).ravel() for axis in (1, 2)])


def dark_ground(
    y: np.ndarray, deviation: float, reach: int, *, known: bool = False
) -> np.ndarray | None:
    """A map just below the background, if ``y`` shows bright things on even ground.

    Beads, cells and stars add light to a background and take none away, so the scene cannot dip
    below it, whatever the camera's offset. That bound is what keeps dark rings from forming.
    ``known`` says that it does, as ``y`` is a block of an image that does.
    """
    side, smoothed = max(reach, 24), smooth(y, 1.5)
    grain = deviation / 5.3  # What that smoothing leaves of the noise.

    def spread(blocks: np.ndarray) -> np.ndarray:
        zoomed = ndimage.zoom(blocks, (1, side, side), order=1, mode="nearest", grid_mode=True)
        return zoomed[:, : y.shape[1], : y.shape[2]]

    # An opening removes the blocks that an object fills, and keeps a slope.
    quartiles = block_reduce(smoothed, (1, side, side), _quartile, np.nan)
    ground = spread(ndimage.grey_opening(quartiles, (1, 3, 3), mode="nearest"))
    dips = block_reduce(ground - smoothed, (1, side, side), np.nanmax, np.nan)
    dips = np.maximum(dips - 3.5 * grain, 0)
    contrast = y.max() - np.median(ground)
    if not known and (
        not np.quantile(dips, 0.9) < 0.04 * contrast
        or np.median(y - ground) > 0.1 * contrast
        or np.ptp(ground) > 0.3 * contrast
    ):
        return None
    # Blur makes a real dip shallower than it is, so leave it room.
    return ground - spread(ndimage.maximum_filter(4 * dips, (1, 3, 3))) - grain / 2


def _quartile(blocks: np.ndarray, axis: tuple[int, ...]) -> np.ndarray:
    """The lower one of each block, without its NaN padding. NumPy's own loops over the blocks."""
    values = np.sort(blocks.reshape(*blocks.shape[: axis[0]], -1))
    return np.take_along_axis(values, np.isfinite(values).sum(-1, keepdims=True) // 4, -1)[..., 0]


def no_light(y: np.ndarray, deviation: float) -> float:
    """The darkest scene that ``y`` allows: zero, unless a background was over-subtracted."""
    if y.min() >= -1e-6 * y.max():
        return 0.0
    if smooth(y, 1.5).min() > -1.5 * deviation:  # Only the noise is negative.
        return -deviation / 2
    return float(y.min() - np.ptp(y))


def gradient(image: np.ndarray) -> np.ndarray | None:
    """The plane that fits ``image`` best, about its mean, if it makes up much of the range."""
    rows, cols = (np.arange(n) - (n - 1) / 2 for n in image.shape[1:])
    down = image.mean((0, 2)) @ rows / (rows @ rows or 1)
    across = image.mean((0, 1)) @ cols / (cols @ cols or 1)
    plane, smoothed = down * rows[:, None] + across * cols, smooth(image, 1)
    return (
        np.broadcast_to(plane, image.shape)
        if np.ptp(smoothed - plane) < 0.75 * np.ptp(smoothed)
        else None
    )


def intensity_range(image: np.ndarray, deviation: float, magnitude: float) -> tuple[float, float]:
    """The values that a prior should see as 0 and 1. Their span stays above rounding errors."""
    smoothed = smooth(image, 1)
    darkest = float(smoothed.min())
    brightest = float(max(smoothed.max(), image.max() - 5 * deviation))
    # Sharpening widens the range, so leave room on both sides.
    room = 0.05 * (brightest - darkest)
    low = darkest - min(max(darkest, 0), room)
    span = max(brightest + room - low, 5 * deviation, 1e-4 * magnitude)
    return low, low + (float(span) or 1e-20)
