"""Outliers that no scene could make through the PSF: hot pixels, rays, bad lines and blank regions.

Optics spread a step over several pixels, and a fault of the sensor does not. Each test therefore
compares a step between neighbouring pixels with the steps beside it. The PSFs give the largest
ratio that real detail can have, and the local roughness gives the allowance for noise.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from pnp_sv.base.filters import (
    Coordinates,
    coordinates_of,
    maximum_filter,
    neighbour_along,
    ramp,
    spatial_axes,
)
from pnp_sv.base.inpainting import inpaint
from pnp_sv.physics.model import ForwardModel
from pnp_sv.physics.sampling import local_colour
from pnp_sv.sensor.roughness import in_single_precision, local_roughness, quantisation_step

# Gaussian noise exceeds this many standard deviations about once in a billion pixels.
_NOISE_SIGMAS = 6
# The other thresholds are heuristics.
# Faults are sought that are up to this many pixels across, and of any length.
_MAX_FAULT_WIDTH = 3
# Real detail may be this many times as sharp as the PSF allows, as if that were a third too wide.
_SHARPNESS_MARGIN = 3
# Faulty pixels are isolated if they are less than this fraction of their line.
_ISOLATED_FRACTION = 0.05
# In a mosaic, a neighbour that gets less than this fraction of a point's peak says little about it.
_MIN_NEIGHBOUR_RESPONSE = 0.05
# A peak in a mosaic is real light as the fraction that its neighbours predict goes through this.
_PREDICTED_RAMP = 0.25, 0.5
# Noise does not repeat one value this many times in a row.
_MIN_BLANK_RUN = 9
# In a plane that was recorded, at least this fraction of the pixels differ from their neighbours.
_MIN_VARYING_FRACTION = 0.02


def find_faults(
    y: np.ndarray, known: np.ndarray, model: ForwardModel, min_noise: float = 0.0
) -> np.ndarray:
    """The `fault_scores` of single pixels and of whole lines in a ``(C, *space)`` measurement.

    The result has the shape of ``y``, or is ``(H, W)`` for a mosaic.
    """
    psfs = model.psfs.reshape(-1, *model.psfs.shape[1 - y.ndim :])
    sampling, sites = model.sampling, model.sampling.sites
    if not sampling.is_mosaic:
        scores = fault_scores(y, psfs, min_noise, known)
        return _with_faulty_lines(scores, y, psfs, min_noise, sites, known)
    min_noise = max(min_noise, quantisation_step(y[sites]) / 2)
    scores = fault_scores(sampling.without_colour_pattern(y), psfs, min_noise)
    scores = scores * _unexplained_by_same_colour(y, model) * sites
    return _with_faulty_lines(scores, y, psfs, min_noise, sites, known).max(0)


def fault_scores(
    y: np.ndarray, psfs: np.ndarray, min_noise: float = 0.0, known: np.ndarray | None = None
) -> np.ndarray:
    """From 0 to 1, how surely each pixel is hot or dead, or part of a bad line or a cosmic ray.

    The score is 0 where a pixel stands out by as much as the noise and the ``(n, *taps)`` PSFs
    allow, and 1 at twice that. The noise's standard deviation is taken as at least ``min_noise``.
    """
    image_range, y = in_single_precision(y)
    sigma = np.maximum(local_roughness(y, known), min_noise / image_range + 1e-30)
    scores = np.zeros_like(y)
    starts = [_possible_starts(y, axis, _NOISE_SIGMAS * sigma) for axis in spatial_axes(y)]
    if not any(len(pixels[0]) for pixels in starts):
        return scores
    for run, sharpness in zip(_runs(y, starts), _psf_sharpness(psfs), strict=True):
        noise = sigma[run.starts]
        allowed = _NOISE_SIGMAS * noise + _SHARPNESS_MARGIN * sharpness * (run.shoulder + noise)
        run_scores = ramp(np.maximum(run.rise, run.fall) / allowed, 1, 2)
        for position in range(run.width):  # Every pixel of a run gets the run's score.
            np.maximum.at(scores, _moved(run.starts, position, run.axis, y.shape), run_scores)
    return scores


def _with_faulty_lines(
    scores: np.ndarray,
    y: np.ndarray,
    psfs: np.ndarray,
    min_noise: float,
    sites: np.ndarray,
    known: np.ndarray,
) -> np.ndarray:
    """Raise the ``scores`` of single pixels to those of their rows and columns.

    The mean of a line shows a far smaller fault than one pixel does. The means are over the
    ``sites``, which leave out the holes in a mosaic's planes.
    """
    combined = scores
    for axis in spatial_axes(y):
        along_lines = tuple(other for other in spatial_axes(y) if other != axis)
        # A few hot pixels must not make their whole line look faulty.
        isolated = (scores == 1) & (scores.mean(along_lines, keepdims=True) < _ISOLATED_FRACTION)
        sums = inpaint(y, ~isolated).sum(along_lines, where=sites)
        means = sums / sites.sum(along_lines).clip(1)
        # A line without a known pixel has no mean by which its neighbours could be judged.
        means = inpaint(means, (known & sites).any(along_lines))
        line_scores = fault_scores(means, psfs.sum(along_lines), min_noise)
        combined = np.maximum(combined, np.expand_dims(line_scores, along_lines))
    return combined


def _unexplained_by_same_colour(y: np.ndarray, model: ForwardModel) -> np.ndarray:
    """From 0 to 1, how far each pixel of a mosaic stands out alone among those of its colour.

    A point of one pure colour looks like a hot pixel among its direct neighbours, but it also
    lights the nearest pixels of that colour. A ridge regression of those on a Gaussian spot
    predicts its peak.
    """
    sites = model.sampling.sites
    spot = np.exp(-2 * np.arange(-3, 4) ** 2 / model.psf_radius**2)

    def over_neighbours(planes: np.ndarray, profile: np.ndarray) -> np.ndarray:
        """Filter by the separable ``profile``, leaving out the pixel in the middle."""
        down = ndimage.correlate1d(planes, profile, 1, mode="constant")
        return ndimage.correlate1d(down, profile, 2, mode="constant") - planes

    excess = in_single_precision(y)[1]
    excess = (excess - local_colour(excess)) * sites
    spot_energy = over_neighbours(sites.astype(np.float32), spot**2)
    matched = over_neighbours(excess, spot)
    predicted = matched / (spot_energy + _MIN_NEIGHBOUR_RESPONSE**2)
    return 1 - ramp(predicted * excess / (excess**2 + 1e-30), *_PREDICTED_RAMP)


class _Runs(NamedTuple):
    """Runs of ``width`` pixels along ``axis``. Each array has an entry for each run.

    Attributes:
        starts: The coordinates of the run's first pixel.
        rise: How far the run stands above all its neighbours.
        fall: How far it lies below all of them.
        shoulder: The step from those neighbours to the pixels beyond them.
    """

    axis: int
    width: int
    starts: Coordinates
    rise: np.ndarray
    fall: np.ndarray
    shoulder: np.ndarray


def _runs(y: np.ndarray, starts: list[Coordinates]) -> Iterator[_Runs]:
    """Yield single pixels among all their neighbours, then runs of each width along each axis.

    ``starts`` holds the `_possible_starts` along each spatial axis.
    """
    yield _single_pixels(y, starts[0])

    for axis, pixels in enumerate(starts, 1):
        steps = range(-2, _MAX_FAULT_WIDTH + 2)
        at = {step: y[_moved(pixels, step, axis, y.shape)] for step in steps}
        step_before = abs(at[-1] - at[-2])
        run_min = run_max = at[0]
        for width in range(1, _MAX_FAULT_WIDTH + 1):
            run_min = np.minimum(run_min, at[width - 1])
            run_max = np.maximum(run_max, at[width - 1])
            rise = run_min - np.maximum(at[-1], at[width])
            fall = np.minimum(at[-1], at[width]) - run_max
            step_after = abs(at[width] - at[width + 1])
            yield _Runs(axis, width, pixels, rise, fall, (step_before + step_after) / 2)


def _possible_starts(y: np.ndarray, axis: int, least_height: np.ndarray | float) -> Coordinates:
    """The pixels with a step of over ``least_height`` before them, and one back soon after."""
    padding = [(1, _MAX_FAULT_WIDTH) if other == axis else (0, 0) for other in range(y.ndim)]
    steps = np.diff(np.pad(y, padding, "reflect"), axis=axis)
    windows = sliding_window_view(steps, 1 + _MAX_FAULT_WIDTH, axis)
    steep = coordinates_of(abs(windows[..., 0]) > least_height)
    near = windows[steep]
    step_back = (-np.sign(near[:, :1]) * near[:, 1:]).max(1)
    returns = step_back > np.broadcast_to(least_height, y.shape)[steep]
    return tuple(coordinates[returns] for coordinates in steep)


def _single_pixels(y: np.ndarray, pixels: Coordinates) -> _Runs:
    """Compare these ``pixels`` with their 8 neighbours, or 26 in a volume, and those beyond."""
    axes = spatial_axes(y)
    padded = np.pad(y, [(0, 0)] + [(2, 2)] * len(axes), "reflect")
    boxes = sliding_window_view(padded, (5,) * len(axes), axes)[pixels]
    distance = abs(np.indices(boxes.shape[1:]) - 2).max(0)
    value, neighbours = y[pixels], boxes[:, distance == 1]
    highest, lowest = neighbours.max(1), neighbours.min(1)
    shoulder = np.where(value > highest, highest - boxes.min(axes), boxes.max(axes) - lowest)
    return _Runs(1, 1, pixels, value - highest, lowest - value, shoulder)


def _moved(pixels: Coordinates, steps: int, axis: int, shape: tuple[int, ...]) -> Coordinates:
    """The pixels that lie so many ``steps`` further along ``axis``, or else at the border."""
    return *pixels[:axis], (pixels[axis] + steps).clip(0, shape[axis] - 1), *pixels[axis + 1 :]


def _psf_sharpness(psfs: np.ndarray) -> list[float]:
    """For each of the `_runs`, the largest ratio of rise to shoulder in the image of any point."""
    psfs = np.pad(psfs, [(0, 0)] + [(2, 2)] * (psfs.ndim - 1)).astype(np.float32)
    psfs /= psfs.max(spatial_axes(psfs), keepdims=True).clip(1e-30)
    # Cropping to the region above a twentieth of the peak saves time on wide wings.
    cores = ndimage.find_objects(maximum_filter(psfs.max(0) > 0.05, 3).astype(int))
    if cores:
        psfs = psfs[:, *cores[0]]
    # A point between two pixels makes the sharpest run of even width.
    between_pixels = [(psfs + neighbour_along(psfs, 1, axis)) / 2 for axis in spatial_axes(psfs)]
    images, ratios = np.concatenate([psfs, *between_pixels]), []
    for run in _runs(images, [_possible_starts(images, axis, 0) for axis in spatial_axes(images)]):
        # The small addend keeps ripples in the wings from counting as sharp detail.
        largest = float((run.rise / (run.shoulder + 3e-3)).max(initial=0))
        # The top of any smooth peak is a parabola, which has this ratio.
        ratios.append(max(largest, run.width / (run.width + 2)))
    return ratios


def blank_pixels(y: np.ndarray, known: np.ndarray, min_noise: float = 0.0) -> np.ndarray:
    """A mask of the regions that were filled in, not measured: one value within a sharp outline.

    A dark region has one value too, but light fades into it. Steps up to ``min_noise`` are noise.
    """
    return _blank_regions(y, known, min_noise) | _unrecorded_planes(y, known)


def _blank_regions(y: np.ndarray, known: np.ndarray, min_noise: float) -> np.ndarray:
    constant = np.zeros(y.shape, bool)
    for axis in spatial_axes(y):
        if y.shape[axis] >= _MIN_BLANK_RUN:
            like_neighbours, lines = known.copy(), y.swapaxes(0, axis)
            like_next = lines[1:] == lines[:-1]
            like_neighbours.swapaxes(0, axis)[1:] &= like_next
            like_neighbours.swapaxes(0, axis)[:-1] &= like_next
            # An erosion and a dilation keep the runs of one value that are long enough.
            run_centres = ~maximum_filter(~like_neighbours, _MIN_BLANK_RUN // 2 - 1, [axis])
            if run_centres.any():
                constant |= maximum_filter(run_centres, _MIN_BLANK_RUN // 2, [axis])
    if not constant.any():
        return constant

    connectivity = ndimage.generate_binary_structure(y.ndim, 1)
    connectivity[[0, 2]] = False  # A region lies within one channel.
    labels, count = ndimage.label(constant, connectivity)
    # An outline is sharp if, summed around the region, its first step far exceeds the next.
    noise_step = max(quantisation_step(y[known]), min_noise)
    outside = known & ~constant
    sharpness = np.zeros(count + 1)
    for axis in spatial_axes(y):
        for way in (1, -1):
            outline = coordinates_of(
                constant
                & neighbour_along(outside, way, axis)
                & neighbour_along(outside, 2 * way, axis)
            )
            near, far = (y[_moved(outline, steps * way, axis, y.shape)] for steps in (1, 2))
            first_step, next_step = abs(near - y[outline]), abs(far - near)
            excess = first_step - _SHARPNESS_MARGIN * (next_step + noise_step)
            sharpness += np.bincount(labels[outline], excess, count + 1)
    return (sharpness > 0)[labels]


def _unrecorded_planes(y: np.ndarray, known: np.ndarray) -> np.ndarray:
    """A mask of the constant planes of a volume, if a recorded plane lies alone between two.

    `_blank_regions` misses these, since it needs two recorded planes to see how fast light fades.
    """
    if y.ndim < 4:
        return np.zeros(y.shape, bool)
    varying_fraction = np.mean((y != neighbour_along(y, 1, 3)) & known, (2, 3), keepdims=True)
    constant = varying_fraction == 0
    recorded = varying_fraction > _MIN_VARYING_FRACTION
    alone = recorded & neighbour_along(constant, 1, 1) & neighbour_along(constant, -1, 1)
    return known & constant & alone.any(1, keepdims=True)
