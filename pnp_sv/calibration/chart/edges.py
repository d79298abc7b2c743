"""Find the straight edges in a picture of a chart, to within a fraction of their blur.

The thresholds of this module are heuristics, except where a comment derives one.
"""

from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np
from scipy import ndimage
from skimage.measure import find_contours

from pnp_sv.calibration.chart.outline import POINTS_PER_SIDE, Outline
from pnp_sv.physics.nodes import hat_functions

# Contours are traced after a Gaussian filter with this σ, in pixels.
_SMOOTHING = 1.2
# Under a Gaussian blur, an edge rises from 10% to 90% in this many standard deviations.
_RISE_OVER_SIGMA = 2.563
# A side must be this many pixels long. The limit on the whole outline bounds the work.
_MIN_SIDE_LENGTH, _MAX_OUTLINE_LENGTH = 8, 10**6
# Two sides form a corner if they turn by at least this angle.
_MIN_CORNER_ANGLE = np.pi / 6
# The chart's dark and light levels are mapped in this many blocks along the frame.
_LEVEL_BLOCKS = 48


class EdgeVerdict(StrEnum):
    """Whether a side of the outline takes part in the fit, or the reason why it does not."""

    USED = "used"
    NOT_SAMPLED = "not sampled"
    SHORT = "too short"
    CROOKED = "not straight"
    OTHER_LEVELS = "between other levels"
    STRAY = "stray"
    MISFIT = "badly fitted"
    #: Such a side closes a loop along the rim of what is visible, and is no edge of the chart.
    RIM = "rim"


@dataclass(frozen=True)
class Edges:
    """An outline with a verdict for each side, and its 10–90% rise distance in pixels."""

    outline: Outline
    verdicts: np.ndarray
    rises: np.ndarray

    @property
    def used(self) -> np.ndarray:
        return self.verdicts == EdgeVerdict.USED


def find_edges(gray: np.ndarray, hidden: np.ndarray) -> Edges:
    """Trace the contours half way between dark and light, and cut them into sides where they turn.

    ``hidden`` marks where the chart is not visible. Where two dark squares touch, a contour turns
    round either a dark square or a light one. Both give the same sides, so a chequerboard is
    traced in the same way as separate squares.
    """
    normalised = _normalise_levels(gray, hidden)
    runs, following = _trace(normalised, hidden)
    points = np.zeros((len(runs), POINTS_PER_SIDE, 2))
    verdicts = np.empty(len(runs), object)
    rises = np.zeros(len(runs))
    for index, (run, on_rim) in enumerate(runs):
        points[index], verdicts[index] = _fit_side(run, on_rim, np.hypot(*gray.shape))
        if verdicts[index] == EdgeVerdict.USED:
            rises[index], verdicts[index] = _measure_rise(normalised, points[index])

    straight = verdicts == EdgeVerdict.USED
    outline = Outline(points, np.array(following, int), np.zeros(len(runs), bool))
    outline = replace(outline, cornered=_corners(outline, straight, rises))
    in_figure = _in_figures(outline, verdicts == EdgeVerdict.RIM, rises)
    verdicts[straight & ~in_figure] = EdgeVerdict.STRAY
    outline = replace(outline, cornered=outline.cornered & in_figure & in_figure[outline.following])
    # A move by nothing sharpens the corners, which the blur had rounded.
    return Edges(outline.moved(np.zeros(points.shape[:2])), verdicts, rises)


def _normalise_levels(gray: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    """The smoothed picture, scaled to about 0 for dark and 1 for light however the chart is lit.

    Weighted by the slope, the values across an edge are uniformly distributed between its two
    levels, whatever the blur. Their local mean and variance therefore give those levels.
    """
    smoothed = ndimage.gaussian_filter(gray, _SMOOTHING)
    slope = np.hypot(*np.gradient(smoothed))
    slope[ndimage.maximum_filter(hidden, 7)] = 0
    # The median slope comes from the noise or, in a dense chart, from the feet of the edges.
    slope = (slope - min(3 * np.median(slope), np.quantile(slope, 0.99) / 8)).clip(0)
    smoothed -= smoothed.mean()

    side = -(-max(gray.shape) // _LEVEL_BLOCKS)
    row_starts, col_starts = (np.arange(0, size, side) for size in gray.shape)

    def local_sum(values: np.ndarray) -> np.ndarray:
        blocks = np.add.reduceat(np.add.reduceat(values, col_starts, 1), row_starts, 0, float)
        # The wider and weaker Gaussians carry the levels to where there are no edges.
        return np.sum([ndimage.gaussian_filter(blocks, 3.0**k) / 30**k for k in (1, 2, 3)], 0)

    total = local_sum(slope) + 1e-300
    weighted = np.multiply(slope, smoothed, out=slope)
    mean = local_sum(weighted) / total
    weighted *= smoothed
    variance = local_sum(weighted) / total - mean**2
    # A uniform distribution of width w has the variance w² / 12.
    contrast = np.sqrt(12 * variance.clip(1e-12))

    down = hat_functions(row_starts + side / 2, np.arange(gray.shape[0])).astype(np.float32)
    across = hat_functions(col_starts + side / 2, np.arange(gray.shape[1])).astype(np.float32)
    smoothed -= down.T @ np.float32(mean) @ across
    return smoothed / (down.T @ np.float32(contrast) @ across) + 0.5


def _trace(
    normalised: np.ndarray, hidden: np.ndarray
) -> tuple[list[tuple[np.ndarray, bool]], list[int]]:
    """The `_straight_runs` of all the contours, and for each the index of the next in its loop."""
    dark = (normalised < 0.5) & ~hidden
    length = sum(np.count_nonzero(np.diff(dark, axis=axis)) for axis in (0, 1))
    if length > _MAX_OUTLINE_LENGTH:
        raise ValueError(
            f"found {length:,} pixels of outline between dark and light, and the limit is "
            f"{_MAX_OUTLINE_LENGTH:,}; give a chart of larger squares, or exclude what else is in "
            "view"
        )
    # All that is hidden or outside the frame counts as light, so that every contour is closed.
    padded = np.pad(np.where(hidden, 1, normalised), 1, constant_values=1)
    rim = ndimage.maximum_filter(np.pad(hidden, 1, constant_values=True), 3)
    runs: list[tuple[np.ndarray, bool]] = []
    following = []
    for contour in find_contours(padded, 0.5):
        if len(contour) > 4 * _MIN_SIDE_LENGTH:
            loop = contour[:-1]
            new_runs = _straight_runs(loop - 1, rim[*loop.round().astype(int).T])
            following += [len(runs) + (i + 1) % len(new_runs) for i in range(len(new_runs))]
            runs += new_runs
    return runs, following


def _straight_runs(loop: np.ndarray, on_rim: np.ndarray) -> list[tuple[np.ndarray, bool]]:
    """Split a closed contour into runs of points that keep to one of its four main directions.

    Each run comes with whether it lies on the rim, where the directions are those of the frame.
    """
    tangents = (np.roll(loop, -2, 0) - np.roll(loop, 2, 0)) @ (1, 1j)
    # As complex numbers, four perpendicular directions have the same fourth power.
    slant = np.angle(np.sum(tangents[~on_rim] ** 4)) / 4
    quarter_turns = np.round((np.angle(tangents) - np.where(on_rim, 0, slant)) / (np.pi / 2)) % 4
    labels = np.where(on_rim, quarter_turns + 4, quarter_turns)
    # A direction that lasts for less than three points is noise, or part of a corner.
    steady = (labels == np.roll(labels, 1)) & (labels == np.roll(labels, -1))
    loop, labels, on_rim = loop[steady], labels[steady], on_rim[steady]
    starts = np.flatnonzero(labels != np.roll(labels, 1))
    if not len(starts):
        return []
    runs = np.split(np.roll(loop, -starts[0], 0), starts[1:] - starts[0])
    return list(zip(runs, on_rim[starts], strict=True))


def _fit_side(run: np.ndarray, on_rim: bool, diagonal: float) -> tuple[np.ndarray, EdgeVerdict]:
    """The points of a side: on a parabola through the ``run`` if that is straight, else as traced.

    The parabola is fitted to the middle of the run, because the blur has rounded its ends.
    """
    traced = run[np.linspace(0, len(run) - 1, POINTS_PER_SIDE).round().astype(int)]
    if on_rim:
        return traced, EdgeVerdict.RIM
    if np.hypot(*(run[-1] - run[0])) < _MIN_SIDE_LENGTH:
        return traced, EdgeVerdict.SHORT
    middle = run[len(run) // 5 : len(run) - len(run) // 5]
    centre, chord = middle.mean(0), middle[-1] - middle[0]
    axes = np.array([chord, (chord[1], -chord[0])]) / (np.hypot(*chord) + 1e-9)
    along, across = axes @ (middle - centre).T
    # The last row is a prior on the curvature: distortion bends a line to a radius of a few of the
    # frame's diagonals, which shows only in a long side.
    design = np.vstack([np.vander(along, 3), (3 * diagonal, 0, 0)])
    parabola = np.linalg.lstsq(design, np.append(across, 0))[0]
    if np.std(across - np.polyval(parabola, along)) > 0.25 + 0.004 * len(run):
        return traced, EdgeVerdict.CROOKED
    first, last = (run[[0, -1]] - centre) @ axes[0]
    along = np.linspace(first, last, POINTS_PER_SIDE)
    return centre + np.column_stack([along, np.polyval(parabola, along)]) @ axes, EdgeVerdict.USED


def _measure_rise(normalised: np.ndarray, points: np.ndarray) -> tuple[float, EdgeVerdict]:
    """A side's 10–90% rise distance in pixels, and whether it joins the chart's two levels."""
    chord = points[-1] - points[0]
    length = np.hypot(*chord) + 1e-9
    radius = int(min(0.6 * length + 2, 100))
    across = np.arange(-radius, radius + 1)
    quarter = POINTS_PER_SIDE // 4
    places = points[quarter:-quarter, None] + across[:, None] * chord[::-1] * (1, -1) / length
    profile = ndimage.map_coordinates(normalised, places.T, float, 1, "nearest").mean(1)

    # The profile is made monotonic from the middle outward, so that the next edge does not count.
    dark_half = np.minimum.accumulate(profile[radius::-1])[::-1]
    light_half = np.maximum.accumulate(profile[radius:])
    monotonic = np.concatenate([dark_half[:-1], light_half])
    low, high = dark_half[0], light_half[-1]
    start, end = np.interp(low + np.array([0.1, 0.9]) * (high - low), monotonic, across)
    # The smoothing widened the edge, in quadrature.
    rise = np.sqrt(max((end - start) ** 2 - (_RISE_OVER_SIGMA * _SMOOTHING) ** 2, 1))
    if abs(low + high - 1) > 0.35 or not 0.6 < high - low < 1.8:
        return rise, EdgeVerdict.OTHER_LEVELS
    return rise, EdgeVerdict.SHORT if length < rise else EdgeVerdict.USED


def _corners(outline: Outline, straight: np.ndarray, rises: np.ndarray) -> np.ndarray:
    """A mask of the ``straight`` sides that meet the next straight side at a clear angle."""
    after = outline.following
    cosines = np.sum(outline.normals * outline.normals[after], 1)
    angled = abs(cosines) < np.cos(_MIN_CORNER_ANGLE)
    gaps = np.hypot(*(outline.points[:, -1] - outline.points[after, 0]).T)
    return straight & straight[after] & angled & (gaps < _MIN_SIDE_LENGTH + rises)


def _in_figures(outline: Outline, rim: np.ndarray, rises: np.ndarray) -> np.ndarray:
    """A mask of the sides that belong to a figure of the chart, and are not straight by chance.

    A long side does if it has a corner with another long one, or if each of its ends is a corner or
    meets the ``rim``. So does any side that has a corner with such a side.
    """
    after, before = outline.following, outline.following.argsort()
    cornered = outline.cornered

    def has_corner_with(sides: np.ndarray) -> np.ndarray:
        return (cornered & sides[after]) | (cornered & sides)[before]

    long = outline.lengths > 2 * np.maximum(_MIN_SIDE_LENGTH, rises)
    clean_ends = (cornered | rim[after]) & (cornered | rim)[before]
    certain = long & (has_corner_with(long) | clean_ends)
    return certain | has_corner_with(certain)
