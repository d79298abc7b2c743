"""The shifts between channels: lateral colour, and cameras or filters that are out of register.

A source that two channels both show lies at places that differ by a smooth function of the field.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import stats
from scipy.spatial import KDTree

from pnp_sv.calibration.points.channel import ChannelFit
from pnp_sv.calibration.points.sources import Source, Verdict
from pnp_sv.calibration.smooth_field import FOLDS, Stage, fit_stage
from pnp_sv.calibration.stamps import fourier_shift, fwhm, nearest_non_negative, resize_box
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.nodes import corner_to_corner

# A source's images in two channels are sought within this many pixels of each other.
_FARTHEST = 16
# They are twins if the smooth shift leaves them within half a pixel, or a sixth of their FWHM.
_TOLERANCE, _OF_WIDTH = 0.5, 1 / 6
# Each round pairs the sources that the last shift leaves within this many tolerances.
_GATES = (8, 8, 6, 6, 6)
# How often unrelated channels may seem to share their sources.
_CHANCE = 0.01
# The most that the shift may change between nodes, as a share of the FWHM. Mixing two PSFs that are
# d apart adds a variance of up to d² / 4, which for this is 0.35% of a Gaussian's.
_STEP = 1 / 20


@dataclass(frozen=True)
class Shift:
    """An affine function of the place across the field, and a smooth remainder."""

    shape: Shape
    affine: np.ndarray
    remainder: Stage

    def __call__(self, places: np.ndarray) -> np.ndarray:
        terms = _terms(places, self.shape)
        return terms @ self.affine + self.remainder(terms[:, 1:])


class Shifts:
    """Each channel's shift from the mean of those with which it has sources in common."""

    def __init__(self, channels: list[ChannelFit]) -> None:
        self.shape, self.links = channels[0].picture.shape, {}
        for (i, first), (j, second) in combinations(enumerate(channels), 2):
            if found := _match(first, _used(second.sources), second.centres):
                self.links[i, j] = found[0]
        self.width = min(_widths(channel)[-2:].min() for channel in channels)
        unit = np.eye(len(channels))
        self.incidence = np.reshape([unit[j] - unit[i] for i, j in self.links], (-1, len(unit)))
        #: Whether each channel has sources in common with another.
        self.shared = [bool(links.any()) for links in self.incidence.T]

    def __call__(self, places: np.ndarray) -> np.ndarray:
        """As ``(C, n, axes)``. The solution of least norm keeps the common centroid in place."""
        # A shift is a function of the place in its first channel, which is half a step back.
        steps = [shift(places - shift(places) / 2) for shift in self.links.values()]
        measured = np.reshape(steps, (-1, *places.shape))
        return np.tensordot(np.linalg.pinv(self.incidence), measured, 1)

    def nodes(self) -> np.ndarray:
        """How many rows and columns of nodes follow the shifts."""
        grid = (1, 9, 9)[-len(self.shape) :]
        shifts = self(corner_to_corner(grid, self.shape)).reshape(-1, 9, 9, len(grid))
        change = [8 * np.linalg.norm(np.diff(shifts, axis=a), axis=-1).max() for a in (1, 2)]
        return 1 + np.round(np.array(change) / (_STEP * self.width)).astype(int)


def moved(psfs: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Unit-sum ``psfs`` moved by their ``offsets``, in a box that has grown to hold them."""
    if not offsets.any():
        return psfs
    box = psfs.shape[1:] + 2 * np.ceil(abs(offsets).max(0)).astype(int)
    return nearest_non_negative(fourier_shift(resize_box(psfs, tuple(box)), offsets))


def anchor(sources: list[Source], known: ChannelFit) -> None:
    """Put ``sources`` where their twins in a ``known`` colour are, but for the smooth shift.

    A mosaic's red pixels are too few to place a sharp source: it would be drawn to the nearest.
    """
    own = _used(sources)
    # A first place is only good to about one of a mosaic's pixels.
    if found := _match(known, own, np.array([source.place for source in own]), least=1.0):
        shift, twins = found
        places = known.stamps.places[twins[0]]
        for which, place in zip(twins[1], places + shift(places), strict=True):
            own[which].place, own[which].anchored = place, True


def _used(sources: list[Source]) -> list[Source]:
    return [source for source in sources if source.verdict == Verdict.USED]


def _widths(channel: ChannelFit) -> np.ndarray:
    return np.array(fwhm(np.median(channel.modelled, 0)))


def _match(
    known: ChannelFit, sources: list[Source], places: np.ndarray, least: float = _TOLERANCE
) -> tuple[Shift, np.ndarray] | None:
    """The shift from a ``known`` channel to the ``places`` of ``sources``, and the ``(2, n)``
    indices of the pairs. None, unless they agree with it far better than unrelated ones would."""
    shape, start = known.picture.shape, known.centres
    tolerance = np.maximum(least, _OF_WIDTH * _widths(known))
    pictures = [np.array([s.plane for s in own]) for own in (_used(known.sources), sources)]

    def tree(points: np.ndarray, which: int) -> KDTree:
        """In tolerances, and with the pictures far apart."""
        return KDTree(np.c_[points / tolerance, 1e6 * pictures[which]])

    ends, reach = tree(places, 1), _FARTHEST / tolerance.min()
    near = tree(start, 0).sparse_distance_matrix(ends, reach, output_type="ndarray")
    if not len(near):
        return None
    # The first guess is the commonest step to a neighbour, and the shortest among equals.
    steps = (places[near["j"]] - start[near["i"]]) / tolerance
    votes = KDTree(steps).query_ball_point(steps, 3, return_length=True)
    guess = steps[np.argmax(votes / (1 + np.linalg.norm(steps, axis=1) / reach))] * tolerance
    for gate in _GATES:
        distances, nearest = ends.query(tree(start + guess, 0).data, distance_upper_bound=gate)
        if not len(paired := np.flatnonzero(np.isfinite(distances))):
            return None
        steps = places[nearest[paired]] - start[paired]
        shift, misses = _fit(start[paired], steps, tolerance, shape)
        guess = shift(start)

    # Unrelated sources are twins by chance at a Poisson rate, and for any shift up to this one.
    twins, disc = int((misses < 1).sum()), np.pi * tolerance[-2:].prod()
    rate = disc * np.equal.outer(*pictures).sum() / np.prod(shape[-2:])
    tried = 1 + np.square(guess[paired] / tolerance).sum(1).max()
    # Sources on a lattice have neighbours at any rate, so most of the pairs must be twins too.
    if tried * stats.poisson.sf(twins - 1, rate) > _CHANCE or 2 * twins <= len(paired):
        return None
    return shift, np.stack([paired, nearest[paired]])[:, misses < 2]


def _fit(
    places: np.ndarray, steps: np.ndarray, tolerance: np.ndarray, shape: Shape
) -> tuple[Shift, np.ndarray]:
    """The shift that predicts held-out ``steps`` best, and its miss of each, in tolerances."""
    terms, fits = _terms(places, shape), []
    for slopes in (1e9, 1e-3)[: 1 + (len(steps) > 3)]:  # A constant, then an affine map.
        misses = np.linalg.norm((steps - np.median(steps, 0)) / tolerance, axis=1)
        for _ in range(8):  # Cauchy's weights, since some pairs are not twins.
            weights = 1 / (1 + (misses / (2 * np.median(misses) + 1e-3)) ** 2)
            normal = terms.T * weights @ terms + np.diag([0, slopes, slopes])
            solve = np.linalg.solve(normal, terms.T * weights)
            left, leverage = steps - terms @ solve @ steps, np.einsum("nt,tn->n", terms, solve)
            held_out = left / (1 - leverage[:, None]).clip(1e-3)
            misses = np.linalg.norm(held_out / tolerance, axis=1)
        fits.append((misses, solve @ steps, left, held_out, weights))
    _, affine, left, held_out, weights = min(fits, key=lambda fit: fit[0].clip(max=2).mean())
    folds = np.arange(len(steps)) % FOLDS
    remainder, guess = fit_stage(terms[:, 1:], left, weights, folds, unseen=held_out)
    return Shift(shape, affine, remainder), np.linalg.norm((held_out - guess) / tolerance, axis=1)


def _terms(places: np.ndarray, shape: Shape) -> np.ndarray:
    centre = (np.array(shape[-2:]) - 1) / 2
    return np.c_[np.ones(len(places)), (places[:, -2:] - centre) / centre.max()]
