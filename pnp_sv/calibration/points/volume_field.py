"""A field of 3-D PSFs, each of which is a weighted sum of the beads' own stamps.

A 3-D stamp is large and mostly noise. So the weights are those that predict the stamps' bright
cores, as a smooth function of place, and the faint cones follow.
"""

from itertools import product

import numpy as np
from scipy import fft, ndimage

from pnp_sv.calibration.points.bead import without_bead
from pnp_sv.calibration.points.measurements import MODEL_FLOOR, Stamps
from pnp_sv.calibration.smooth_field import FOLDS, Hull, fit_stage
from pnp_sv.calibration.stamps import (
    centroids,
    crop_centre,
    energy,
    fourier_shift,
    gaussian_blur,
    nearest_non_negative,
    peak_region,
)
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.nodes import corner_to_corner, grid_positions, nodes_at

#: The axes along which the PSF may change, from the cheapest operator to the dearest.
_MODELS: tuple[list[int], ...] = ([], [0], [1, 2], [0, 1, 2])
# The most nodes along each axis. An operator's cost grows far faster with those across the field.
_MOST_DEPTHS, MOST_SIDES = 6, 4


class VolumeField:
    """Fits the ``cores`` of the whole ``images``, in a stack of ``shape``.

    The PSF changes with depth, across the field or both, only if that predicts held-out beads
    better by `MODEL_FLOOR` of a core. ``held_out`` is each core as so predicted.
    """

    def __init__(self, cores: Stamps, images: np.ndarray, shape: Shape) -> None:
        self.cores, self.images, self.shape = cores, images, shape
        weights, flat = cores.weights, cores.images.reshape(len(images), -1).astype(float)
        weights, folds = weights / weights.mean(), np.arange(len(flat)) % FOLDS
        # The cores in the coordinates of their own span, and the way back to a weight for each.
        root = np.sqrt(weights)[:, None]
        power, modes = np.linalg.eigh(root * (flat @ flat.T) * root.T)
        kept = power > 1e-10 * power[-1]
        modes, sizes = modes[:, kept], np.sqrt(power[kept])
        scores, self._unmix = modes * sizes / root, (modes / sizes * root).T
        fields = self._fields(cores.places)
        self._hull = Hull(fields[:, 1:], len(fields))

        best, worthwhile = np.inf, MODEL_FLOOR**2 * weights @ energy(cores.images)
        for axes in _MODELS:
            if 0 in axes and not _at_several_depths(cores):
                continue
            knots = grid_positions(*[np.linspace(-1, 1, 5)] * len(axes)) if axes else np.empty(0)
            stage, guess = fit_stage(fields[:, axes], scores, weights, folds, knots)
            if (error := weights @ energy(scores - guess)) < best - worthwhile:
                best, self.axes, self._stage = error, axes, stage
                self.held_out = np.tensordot(guess @ self._unmix, cores.images, 1)
        self.rank = 1 + self._stage.rank
        mean = np.tensordot((weights / len(weights)).astype(images.dtype), images, 1)
        self.support = _support(mean)
        self.mean = mean * self.support

    def __call__(self, places: np.ndarray) -> np.ndarray:
        psfs = np.tensordot(self._shares(places).astype(self.images.dtype), self.images, 1)
        return np.multiply(psfs, self.support, out=psfs)

    def counts(self) -> Shape:
        """The fewest nodes along each axis between which the field is linear, to `MODEL_FLOOR`."""
        places, wanted = self.cores.places, self._scores(self.cores.places)
        depths = range(2, _MOST_DEPTHS + 1) if 0 in self.axes else [1]
        sides = range(2, MOST_SIDES + 1) if 1 in self.axes else [1]
        for side, depth in product(sides, depths):
            grid = node_grid((depth, side, side), self.shape, places)
            nodes, shares = nodes_at(grid).mix(places)
            mixed = np.einsum("pk,pkt->pt", shares, self._scores(grid)[nodes])
            if energy(mixed - wanted).sum() < MODEL_FLOOR**2 * energy(wanted).sum():
                break
        return depth, side, side

    def psfs(self, places: np.ndarray, diameter: np.ndarray) -> np.ndarray:
        """The PSFs at unit sum, without noise or the bead, and centred on their brightest part.

        The centroid of all the light would depend on where the stack happens to cut the cone.
        """
        found, core = [], self.cores.images.shape[1:]
        for shares in self._shares(places):
            psf = np.tensordot(shares.astype(self.images.dtype), self.images, 1).astype(float)
            variance = shares**2 @ self.cores.variance
            psf = _in_band(_denoised(psf, 2 * variance) * self.support, variance * np.prod(core))
            psf = without_bead(psf[None], diameter, rounds=10)
            top = peak_region(gaussian_blur(crop_centre(psf, core), 0.7)[0], 0.5)
            found.append(
                nearest_non_negative(fourier_shift(psf / psf.sum(), -centroids(top[None])))
            )
        return np.concatenate(found)

    def _shares(self, places: np.ndarray) -> np.ndarray:
        """The weight of each stamp at each place."""
        return self._scores(places) @ self._unmix

    def _scores(self, places: np.ndarray) -> np.ndarray:
        """Beyond the beads' depths, the nearest holds."""
        fields, depths = self._fields(places), self._fields(self.cores.places)[:, 0]
        fields = np.c_[fields[:, 0].clip(depths.min(), depths.max()), self._hull(fields[:, 1:])]
        return self._stage(fields[:, self.axes])

    def _fields(self, places: np.ndarray) -> np.ndarray:
        centre = (np.array(self.shape) - 1) / 2
        return (places - centre) / (centre[0], centre[1:].max(), centre[1:].max())


def node_grid(counts: Shape, shape: Shape, places: np.ndarray) -> np.ndarray:
    """Nodes from corner to corner, and in a volume over the depths of the beads' ``places``."""
    knots = [np.unique(axis) for axis in corner_to_corner(counts, shape).T]
    if len(shape) == 3 and counts[0] > 1:
        knots[0] = np.linspace(places[:, 0].min(), places[:, 0].max(), counts[0])
    return grid_positions(*knots)


def _at_several_depths(cores: Stamps) -> bool:
    """Whether the beads leave one plane by more than half their FWHM, an eighth of the core.

    On a tilted coverslip, a change across the field would pass for one with depth.
    """
    depths, terms = cores.places[:, 0], np.c_[cores.places[:, 1:], np.ones(len(cores.places))]
    off = depths - terms @ np.linalg.lstsq(terms, depths)[0]
    return bool(off.std() > cores.images.shape[1] / 8)


def _support(mean: np.ndarray) -> np.ndarray:
    """The region around the peak in which the beads together show light.

    Beyond it, the slightest error in the background would outweigh them. The values below zero
    tell how large such errors are.
    """
    broad = ndimage.gaussian_filter(mean, (1, 3, 3))
    rough = np.sqrt(np.mean(np.append(broad[broad < 0], 0) ** 2))
    return peak_region(broad, np.clip(3 * rough / broad.max(), 1e-6, 0.1)) > 0


def _denoised(psf: np.ndarray, most: float) -> np.ndarray:
    """Each plane, split into bands of detail, with each band kept where it is above its noise.

    The core so keeps all its detail, a faint cone its broad shape, and empty space nothing. The
    noise of a plane is measured in its finest band, since fewer beads see the outer planes. Fine
    rings would pass for noise there, so its variance is taken to be at ``most`` this.
    """

    def bands(planes: np.ndarray) -> np.ndarray:
        levels = [planes, *(gaussian_blur(planes, width) for width in (1, 2, 4, 8)), 0 * planes]
        return -np.diff(levels, axis=0)

    point = np.zeros((1, 65, 65))
    point[0, 32, 32] = 1
    details, gains = bands(psf), energy(bands(point))
    # The median size of Gaussian noise is 0.6745 σ.
    variance = (np.median(abs(details[0]), (1, 2), keepdims=True) / 0.6745) ** 2 / gains[0]
    variance = variance.clip(max=most)
    for detail, gain, width in zip(details, gains, (1.5, 2, 4, 8, 8), strict=True):
        detail *= _kept(ndimage.gaussian_filter(detail**2, (1, width, width)), gain * variance)
    return details.sum(0)


def _in_band(psf: np.ndarray, grain: float) -> np.ndarray:
    """Without the frequencies that hold only noise, whose power is at most ``grain``.

    The optics pass none of them, and a solver would take them for detail that it can restore.
    """
    spectrum = fft.fftn(psf)
    power = ndimage.gaussian_filter(abs(spectrum) ** 2, 1, mode="wrap")
    return fft.ifftn(spectrum * _kept(power, min(grain, np.median(power)))).real


def _kept(power: np.ndarray, noise: np.ndarray | float) -> np.ndarray:
    """The gain for a local ``power``: none up to twice the noise's, and soon all above that."""
    return 1 - (2 * noise / np.maximum(power, 2 * noise + 1e-300)) ** 2
