"""The shifts between channels: lateral colour, and cameras or filters that are out of register.

A source that two channels both show lies at places that differ by a smooth function of the field.
Such a pair of images is a match. The thresholds of this module are heuristics.
"""

from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.spatial import KDTree

from pnp_sv.calibration.points.channel import ChannelFit
from pnp_sv.calibration.points.sources import Source, places_of, used_sources
from pnp_sv.calibration.regression import Regressor, SmoothRegression
from pnp_sv.calibration.stamps import fourier_shift, fwhm, nearest_non_negative, resize_box
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.nodes import corner_to_corner

# Shifts of up to this many pixels are sought.
_MAX_SHIFT = 16
# A pair matches if the shift predicts it to the tolerance: half a pixel, or a sixth of the FWHM.
_MIN_TOLERANCE, _TOLERANCE_OVER_FWHM = 0.5, 1 / 6
# Each round pairs the sources that the last shift leaves within this many tolerances.
_PAIRING_RADII = (8, 8, 6, 6, 6)
# The probability with which unrelated channels may seem to show the same sources.
_FALSE_ALARM_RATE = 0.01
# The shift may change by this fraction of the FWHM from node to node. Mixing two PSFs that are d
# apart adds a variance of up to d² / 4, which is then 0.35% of a Gaussian's.
_MAX_CHANGE_BETWEEN_NODES = 1 / 20


@dataclass(frozen=True)
class ShiftMap:
    """The shift from one channel to another: an affine map of the place plus a smooth remainder."""

    shape: Shape
    affine: np.ndarray
    remainder: SmoothRegression

    def __call__(self, places: np.ndarray) -> np.ndarray:
        design = _affine_design(places, self.shape)
        return design @ self.affine + self.remainder(design[:, 1:])


class _Registration(NamedTuple):
    """A shift, and the indices of the matching sources in the first and in the second channel."""

    shift: ShiftMap
    first: np.ndarray
    second: np.ndarray


class ChannelShifts:
    """Each channel's shift from the mean of the channels with which it has sources in common.

    Attributes:
        measured: For each channel, whether it has sources in common with another.
    """

    def __init__(self, channels: list[ChannelFit]) -> None:
        self._shape = channels[0].picture.shape
        self._narrowest_fwhm = min(_widths(channel)[-2:].min() for channel in channels)
        self._maps = []
        unit, rows = np.eye(len(channels)), []
        for (i, first), (j, second) in combinations(enumerate(channels), 2):
            if registration := _register(first, used_sources(second.sources), second.centres):
                self._maps.append(registration.shift)
                rows.append(unit[j] - unit[i])
        # This matrix takes the channels' shifts to the differences that the maps measure.
        self._incidence = np.reshape(rows, (-1, len(channels)))
        self.measured = [bool(column.any()) for column in self._incidence.T]

    def __call__(self, places: np.ndarray) -> np.ndarray:
        """The ``(C, n, axes)`` shifts at ``(n, axes)`` places, in pixels."""
        # A map takes the place in its first channel, which lies half a shift before the mean.
        differences = [shift(places - shift(places) / 2) for shift in self._maps]
        # The solution of least norm keeps the channels' common centroid in place.
        inverse = np.linalg.pinv(self._incidence)
        return np.tensordot(inverse, np.reshape(differences, (-1, *places.shape)), 1)

    def node_counts(self) -> np.ndarray:
        """How many rows and columns of nodes are needed to follow the shifts."""
        side = 9
        grid = (1, side, side)[-len(self._shape) :]
        shifts = self(corner_to_corner(grid, self._shape)).reshape(-1, side, side, len(grid))
        steepest = [np.linalg.norm(np.diff(shifts, axis=axis), axis=-1).max() for axis in (1, 2)]
        allowed = _MAX_CHANGE_BETWEEN_NODES * self._narrowest_fwhm
        return 1 + np.round((side - 1) * np.array(steepest) / allowed).astype(int)


def shift_psfs(psfs: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Move unit-sum ``psfs`` by their ``offsets``, in a box that grows to hold them."""
    if not offsets.any():
        return psfs
    box = psfs.shape[1:] + 2 * np.ceil(abs(offsets).max(0)).astype(int)
    return nearest_non_negative(fourier_shift(resize_box(psfs, tuple(box)), offsets))


def anchor_sources(sources: list[Source], reference: ChannelFit) -> None:
    """Fix each source at the place of its match in a ``reference`` colour, plus the smooth shift.

    The red or blue pixels of a mosaic are too sparse to place a sharp source. A fit would pull it
    towards the nearest of them.
    """
    sources = used_sources(sources)
    # The places from the first search are good only to about a pixel.
    if registration := _register(reference, sources, places_of(sources), min_tolerance=1.0):
        places = reference.stamps.places[registration.first]
        places = places + registration.shift(places)
        for index, place in zip(registration.second, places, strict=True):
            sources[index].place = place
            sources[index].anchored = True


def _widths(channel: ChannelFit) -> np.ndarray:
    return np.array(fwhm(np.median(channel.modelled, 0)))


def _register(
    reference: ChannelFit,
    sources: list[Source],
    places: np.ndarray,
    min_tolerance: float = _MIN_TOLERANCE,
) -> _Registration | None:
    """Find the shift from a ``reference`` channel to the ``sources`` of another, at ``places``.

    Pairing and fitting alternate, as in the iterative closest point algorithm. The result is None
    unless the pairs agree with the shift far better than unrelated sources would.
    """
    shape, origins = reference.picture.shape, reference.centres
    tolerance = np.maximum(min_tolerance, _TOLERANCE_OVER_FWHM * _widths(reference))
    origin_pictures = np.array([source.picture for source in used_sources(reference.sources)])
    target_pictures = np.array([source.picture for source in sources])

    def scaled(points: np.ndarray, pictures: np.ndarray) -> np.ndarray:
        """Coordinates in units of the tolerance, with one more that sets the pictures far apart."""
        return np.c_[points / tolerance, 1e6 * pictures]

    targets = KDTree(scaled(places, target_pictures))
    max_distance = _MAX_SHIFT / tolerance.min()
    near = KDTree(scaled(origins, origin_pictures)).sparse_distance_matrix(
        targets, max_distance, output_type="ndarray"
    )
    if not len(near):
        return None
    # The first guess is the most common offset to a neighbour, with a preference for short ones.
    offsets = (places[near["j"]] - origins[near["i"]]) / tolerance
    votes = KDTree(offsets).query_ball_point(offsets, 3, return_length=True)
    scores = votes / (1 + np.linalg.norm(offsets, axis=1) / max_distance)
    predicted = offsets[scores.argmax()] * tolerance

    for radius in _PAIRING_RADII:
        moved = scaled(origins + predicted, origin_pictures)
        distances, nearest = targets.query(moved, distance_upper_bound=radius)
        paired = np.flatnonzero(np.isfinite(distances))
        if not len(paired):
            return None
        offsets = places[nearest[paired]] - origins[paired]
        shift, errors = _fit_shift(origins[paired], offsets, tolerance, shape)
        predicted = shift(origins)

    # Unrelated sources match at a Poisson rate, and any shift up to this one could have been found.
    matches = int((errors < 1).sum())
    possible_pairs = np.equal.outer(origin_pictures, target_pictures).sum()
    chance_matches = np.pi * tolerance[-2:].prod() * possible_pairs / np.prod(shape[-2:])
    shifts_tried = 1 + np.square(predicted[paired] / tolerance).sum(1).max()
    false_alarm = shifts_tried * stats.poisson.sf(matches - 1, chance_matches)
    # Sources on a lattice are not Poisson distributed, so most of the pairs must match as well.
    if false_alarm > _FALSE_ALARM_RATE or 2 * matches <= len(paired):
        return None
    close = paired[errors < 2]
    return _Registration(shift, close, nearest[close])


class _AffineFit(NamedTuple):
    """An affine map, with its residuals and the weight of each pair.

    ``held_out`` has the leave-one-out residuals, and ``errors`` their lengths in tolerances.
    """

    matrix: np.ndarray
    residuals: np.ndarray
    held_out: np.ndarray
    errors: np.ndarray
    weights: np.ndarray


def _fit_shift(
    places: np.ndarray, offsets: np.ndarray, tolerance: np.ndarray, shape: Shape
) -> tuple[ShiftMap, np.ndarray]:
    """The map that predicts held-out ``offsets`` best, and its error for each, in tolerances."""
    design = _affine_design(places, shape)
    # A huge penalty on the slopes makes the map a constant. A true affine map needs four pairs.
    fits = [_fit_affine(design, offsets, tolerance, slope_penalty=1e9)]
    if len(offsets) > 3:
        fits.append(_fit_affine(design, offsets, tolerance, slope_penalty=1e-3))
    best = min(fits, key=lambda fit: fit.errors.clip(max=2).mean())
    regressor = Regressor(design[:, 1:], best.weights)
    remainder, predicted = regressor.fit(best.residuals, targets=best.held_out)
    errors = np.linalg.norm((best.held_out - predicted) / tolerance, axis=1)
    return ShiftMap(shape, best.matrix, remainder), errors


def _fit_affine(
    design: np.ndarray, offsets: np.ndarray, tolerance: np.ndarray, slope_penalty: float
) -> _AffineFit:
    """Iteratively reweighted least squares with Cauchy weights, since some pairs are outliers."""
    errors = np.linalg.norm((offsets - np.median(offsets, 0)) / tolerance, axis=1)
    for _ in range(8):
        weights = 1 / (1 + (errors / (2 * np.median(errors) + 1e-3)) ** 2)
        gram = design.T * weights @ design + np.diag([0, slope_penalty, slope_penalty])
        estimator = np.linalg.solve(gram, design.T * weights)
        residuals = offsets - design @ estimator @ offsets
        leverage = np.einsum("nt,tn->n", design, estimator)
        held_out = residuals / (1 - leverage[:, None]).clip(1e-3)
        errors = np.linalg.norm(held_out / tolerance, axis=1)
    return _AffineFit(estimator @ offsets, residuals, held_out, errors, weights)


def _affine_design(places: np.ndarray, shape: Shape) -> np.ndarray:
    """Rows of (1, row, col), measured from the frame's centre in units of half its longer side."""
    centre = (np.array(shape[-2:]) - 1) / 2
    return np.c_[np.ones(len(places)), (places[:, -2:] - centre) / centre.max()]
