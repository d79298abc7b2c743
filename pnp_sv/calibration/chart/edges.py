"""Find the straight edges in a picture of a chart, to within a fraction of their blur."""

from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np
from scipy import ndimage
from skimage.measure import find_contours

from pnp_sv.calibration.chart.outline import STEPS, Outline
from pnp_sv.physics.nodes import hats

_SMOOTHING = 1.2  # The width of the Gaussian under which contours are traced, in pixels.
_RISE = 2.563  # From 10 to 90% of an edge, in standard deviations of a Gaussian blur.
_SHORTEST, _LONGEST = 8, 10**6  # The pixels of the shortest side, and of all the outline.
_BLOCKS = 48  # The chart's two levels are mapped in this many blocks along the frame.


class Verdict(StrEnum):
    USED = "used"
    SPARE = "not sampled"
    SHORT = "too short"
    CROOKED = "not straight"
    UNLIKE = "between other levels"
    STRAY = "stray"
    MISFIT = "badly fitted"
    #: A side that closes a loop along the rim of what is seen. It is no edge of the chart.
    RIM = "rim"


@dataclass(frozen=True)
class Edges:
    """For each side of the ``outline``: a verdict, and the pixels that it takes to rise."""

    outline: Outline
    verdicts: np.ndarray
    rises: np.ndarray

    @property
    def used(self) -> np.ndarray:
        return self.verdicts == Verdict.USED


def find_edges(picture: np.ndarray, hidden: np.ndarray) -> Edges:
    """Trace the contours half way between dark and light, and cut them where they turn.

    Where two dark squares touch, a contour turns round either of them or round a light one. Both
    give the same sides, so a chequerboard needs no case of its own.
    """
    shade = _shade(picture, hidden)
    dark = (shade < 0.5) & ~hidden
    if (length := sum(np.count_nonzero(np.diff(dark, axis=axis)) for axis in (0, 1))) > _LONGEST:
        raise ValueError(
            f"found {length:,} pixels of outline between dark and light, and the limit is "
            f"{_LONGEST:,}; give a chart of larger squares, or exclude what else is in view"
        )
    rim = ndimage.maximum_filter(np.pad(hidden, 1, constant_values=True), 3)
    runs: list[tuple[np.ndarray, bool]] = []
    following = []
    for contour in find_contours(np.pad(np.where(hidden, 1, shade), 1, constant_values=1), 0.5):
        if len(contour) > 4 * _SHORTEST:
            own = _runs(contour[:-1] - 1, rim[*contour[:-1].round().astype(int).T])
            following += [len(runs) + (i + 1) % len(own) for i in range(len(own))]
            runs += own
    sides = [_side(*run, np.hypot(*picture.shape)) for run in runs]
    points = np.reshape([points for points, _ in sides], (-1, len(STEPS), 2))
    verdicts = np.array([verdict for _, verdict in sides], object)
    outline = Outline(points, np.array(following, int), np.zeros(len(sides), bool))

    rises = np.zeros(len(sides))
    for index in np.flatnonzero(verdicts == Verdict.USED):
        rises[index], verdicts[index] = _profile(shade, points[index])
    cornered = _corners(outline, verdicts == Verdict.USED, rises)
    held = _in_figures(replace(outline, cornered=cornered), verdicts == Verdict.RIM, rises)
    verdicts[(verdicts == Verdict.USED) & ~held] = Verdict.STRAY
    outline = replace(outline, cornered=cornered & held & held[outline.following])
    return Edges(outline.moved(np.zeros(points.shape[:2])), verdicts, rises)


def _corners(outline: Outline, straight: np.ndarray, rises: np.ndarray) -> np.ndarray:
    """Which of the ``straight`` sides meet the next at a clear angle."""
    after = outline.following
    angled = abs(np.sum(outline.normals * outline.normals[after], 1)) < np.cos(np.pi / 6)
    gaps = np.hypot(*(outline.points[:, -1] - outline.points[after, 0]).T)
    return straight & straight[after] & angled & (gaps < _SHORTEST + rises)


def _in_figures(outline: Outline, rim: np.ndarray, rises: np.ndarray) -> np.ndarray:
    """Which sides belong to a chart's figure, and are not just straight by chance.

    Such a side is long, and has a corner with another long one or ends cleanly both ways. It
    vouches for the shorter sides at its corners.
    """
    after, before, cornered = outline.following, outline.following.argsort(), outline.cornered

    def beside(sides: np.ndarray) -> np.ndarray:
        return (cornered & sides[after]) | (cornered & sides)[before]

    long = outline.lengths > 2 * np.maximum(_SHORTEST, rises)
    sure = long & (beside(long) | ((cornered | rim[after]) & (cornered | rim)[before]))
    return sure | beside(sure)


def _shade(picture: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    """The smoothed picture, with about 0 for dark and 1 for light however the chart is lit.

    Weighted by the slope, the values across an edge are uniform between its two levels, whatever
    the blur. Their local mean and variance therefore give those levels.
    """
    smooth = ndimage.gaussian_filter(picture, _SMOOTHING)
    slope = np.hypot(*np.gradient(smooth))
    slope[ndimage.maximum_filter(hidden, 7)] = 0
    # The median slope is that of the noise or, in a dense chart, of the edges' feet.
    slope = (slope - min(3 * np.median(slope), np.quantile(slope, 0.99) / 8)).clip(0)
    smooth -= smooth.mean()
    side = -(-max(picture.shape) // _BLOCKS)
    starts = [np.arange(0, n, side) for n in picture.shape]
    sums = []
    for _ in range(3):
        blocks = np.add.reduceat(np.add.reduceat(slope, starts[1], 1), starts[0], 0, float)
        # The wider Gaussians carry the levels to where there are no edges.
        sums.append(sum(ndimage.gaussian_filter(blocks, 3.0**k) / 30**k for k in (1, 2, 3)))
        slope *= smooth
    middle, square = np.divide(sums[1:], sums[0] + 1e-300)
    contrast = np.sqrt(12 * (square - middle**2).clip(1e-12))
    down, across = (
        hats(own + side / 2, np.arange(n)).astype(np.float32)
        for own, n in zip(starts, picture.shape, strict=True)
    )
    smooth -= down.T @ np.float32(middle) @ across
    return smooth / (down.T @ np.float32(contrast) @ across) + 0.5


def _runs(contour: np.ndarray, on_rim: np.ndarray) -> list[tuple[np.ndarray, bool]]:
    """The parts of a closed contour that keep to one of its four main directions, or to the rim."""
    steps = (np.roll(contour, -2, 0) - np.roll(contour, 2, 0)) @ (1, 1j)
    main = np.angle(np.sum(steps[~on_rim] ** 4)) / 4
    quarters = np.round((np.angle(steps) - np.where(on_rim, 0, main)) / (np.pi / 2)) % 4
    kinds = quarters + 4 * on_rim
    # A direction that lasts for less than three points is noise, or part of a corner.
    steady = (kinds == np.roll(kinds, 1)) & (kinds == np.roll(kinds, -1))
    contour, kinds = contour[steady], kinds[steady]
    if not len(turns := np.flatnonzero(kinds != np.roll(kinds, 1))):
        return []
    parts = np.split(np.roll(contour, -turns[0], 0), turns[1:] - turns[0])
    return list(zip(parts, kinds[turns] >= 4, strict=True))


def _side(run: np.ndarray, on_rim: bool, diagonal: float) -> tuple[np.ndarray, Verdict]:
    """A parabola through the middle of a ``run``, whose ends the blur has rounded."""
    traced = run[np.linspace(0, len(run) - 1, len(STEPS)).round().astype(int)]
    if on_rim or np.hypot(*(run[-1] - run[0])) < _SHORTEST:
        return traced, Verdict.RIM if on_rim else Verdict.SHORT
    middle = run[len(run) // 5 : len(run) - len(run) // 5]
    centre, chord = middle.mean(0), middle[-1] - middle[0]
    axes = np.array([chord, (chord[1], -chord[0])]) / (np.hypot(*chord) + 1e-9)
    along, across = axes @ (middle - centre).T
    # Distortion bends a line to a radius of a few diagonals, which shows only in a long one.
    design = np.vstack([np.vander(along, 3), (3 * diagonal, 0, 0)])
    parabola = np.linalg.lstsq(design, np.append(across, 0))[0]
    if np.std(across - np.polyval(parabola, along)) > 0.25 + 0.004 * len(run):
        return traced, Verdict.CROOKED
    first, last = (run[[0, -1]] - centre) @ axes[0]
    places = np.linspace(first, last, len(STEPS))
    return centre + np.column_stack([places, np.polyval(parabola, places)]) @ axes, Verdict.USED


def _profile(shade: np.ndarray, points: np.ndarray) -> tuple[float, Verdict]:
    """The pixels that a side takes to rise from 10 to 90%, and whether it is the chart's step."""
    chord, quarter = points[-1] - points[0], len(STEPS) // 4
    length = np.hypot(*chord) + 1e-9
    reach = int(min(0.6 * length + 2, 100))
    across = np.arange(-reach, reach + 1)
    places = points[quarter:-quarter, None] + across[:, None] * chord[::-1] * (1, -1) / length
    profile = ndimage.map_coordinates(shade, places.T, float, 1, "nearest").mean(1)
    # Outward from the middle, so that the next edge does not count.
    falling, rising = (
        np.minimum.accumulate(profile[reach::-1]),
        np.maximum.accumulate(profile[reach:]),
    )
    low, high = falling[-1], rising[-1]
    ends = np.interp(low + np.array([0.1, 0.9]) * (high - low), [*falling[:0:-1], *rising], across)
    rise = np.sqrt(max(np.ptp(ends) ** 2 - (_RISE * _SMOOTHING) ** 2, 1))
    if abs(low + high - 1) > 0.35 or not 0.6 < high - low < 1.8:
        return rise, Verdict.UNLIKE
    return rise, Verdict.SHORT if length < rise else Verdict.USED
