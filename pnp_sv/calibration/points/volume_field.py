"""A field of 3-D PSFs, each of which is a weighted sum of the beads' stamps.

A 3-D stamp is large and mostly noise. So the weights are a smooth function of place that is fitted
to the stamps' bright cores, and the faint cones are then mixed with the same weights.
"""

from itertools import product

import numpy as np
from scipy import fft, ndimage

from pnp_sv.calibration.points.bead import deconvolve_bead
from pnp_sv.calibration.points.measurements import MODEL_ERROR_FLOOR, SourceStamps
from pnp_sv.calibration.regression import Regressor
from pnp_sv.calibration.smooth_field import SampledRegion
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

# The sets of axes along which the PSF may vary, from the cheapest operator to the most costly.
_VARYING_AXES: tuple[list[int], ...] = ([], [0], [1, 2], [0, 1, 2])
# These limit the nodes along Z, and along each lateral axis, where more nodes cost far more.
_MAX_AXIAL_NODES, MAX_LATERAL_NODES = 6, 4
# Denoising splits a plane into bands at these Gaussian σ, in pixels. It then averages the power of
# each band, and of the remainder, over the second σ. Both sets are heuristics.
_BAND_SIGMAS, _POWER_SIGMAS = (1, 2, 4, 8), (1.5, 2, 4, 8, 8)


class VolumeField:
    """A field in a stack of ``shape``, from the ``cores`` of beads and their whole ``images``.

    The PSF varies with depth, across the field or both only if that predicts held-out cores
    better, by `MODEL_ERROR_FLOOR` of their norm.

    Attributes:
        axes: The axes along which the PSF varies.
        held_out: Each core as predicted by a fit that did not see it.
        rank: The number of eigen-PSFs, the mean included.
        support: A mask of the voxels in which the beads together show light.
        mean: The weighted mean of the images, within the support.
    """

    def __init__(self, cores: SourceStamps, images: np.ndarray, shape: Shape) -> None:
        self.cores, self.images, self.shape = cores, images, shape
        weights = cores.stack_weights()
        weights = weights / weights.mean()
        scores, self._scores_to_mix = _principal_scores(cores.images, weights)
        points = self._points(cores.places)
        self._region = SampledRegion(points[:, 1:], len(points))

        lowest_error = np.inf
        min_gain = MODEL_ERROR_FLOOR**2 * weights @ energy(cores.images)
        for axes in _VARYING_AXES:
            if 0 in axes and not _at_several_depths(cores):
                continue
            inducing = grid_positions(*[np.linspace(-1, 1, 5)] * len(axes)) if axes else np.empty(0)
            regression, held_out = Regressor(points[:, axes], weights, inducing).fit(scores)
            error = weights @ energy(scores - held_out)
            if error < lowest_error - min_gain:
                lowest_error = error
                self.axes, self._regression = axes, regression
                self.held_out = np.tensordot(held_out @ self._scores_to_mix, cores.images, 1)
        self.rank = 1 + self._regression.rank
        mean = np.tensordot((weights / len(weights)).astype(images.dtype), images, 1)
        self.support = _support(mean)
        self.mean = mean * self.support

    def __call__(self, places: np.ndarray) -> np.ndarray:
        """The image that a bead would have at each of ``(n, 3)`` places, noise included."""
        images = np.tensordot(self._mixes(places).astype(self.images.dtype), self.images, 1)
        return np.multiply(images, self.support, out=images)

    def psfs(self, places: np.ndarray, bead_diameter: np.ndarray) -> np.ndarray:
        """The unit-sum PSFs at ``places``, denoised and without the shape of the bead.

        Each is centred on its part above half the peak. The centroid of all its light would depend
        on where the stack happens to cut the cone.
        """
        core = self.cores.images.shape[1:]
        psfs = []
        for mix in self._mixes(places):
            image = np.tensordot(mix.astype(self.images.dtype), self.images, 1).astype(float)
            variance = mix**2 @ self.cores.noise_variance
            image = _denoise_planes(image, max_variance=2 * variance) * self.support
            image = _denoise_spectrum(image, max_noise_power=variance * np.prod(core))
            psf = deconvolve_bead(image[None], bead_diameter, iterations=10)
            peak = peak_region(gaussian_blur(crop_centre(psf, core), 0.7)[0], 0.5)
            centred = fourier_shift(psf / psf.sum(), -centroids(peak[None]))
            psfs.append(nearest_non_negative(centred))
        return np.concatenate(psfs)

    def node_counts(self) -> Shape:
        """The fewest nodes along each axis that interpolate the field to `MODEL_ERROR_FLOOR`."""
        places = self.cores.places
        exact = self._scores(places)
        axial_counts = range(2, _MAX_AXIAL_NODES + 1) if 0 in self.axes else [1]
        lateral_counts = range(2, MAX_LATERAL_NODES + 1) if 1 in self.axes else [1]
        for lateral, axial in product(lateral_counts, axial_counts):
            grid = node_grid((axial, lateral, lateral), self.shape, places)
            nodes, weights = nodes_at(grid).mix(places)
            interpolated = np.einsum("pk,pkt->pt", weights, self._scores(grid)[nodes])
            if energy(interpolated - exact).sum() < MODEL_ERROR_FLOOR**2 * energy(exact).sum():
                break
        return axial, lateral, lateral

    def _mixes(self, places: np.ndarray) -> np.ndarray:
        """The ``(places, beads)`` weight of each bead's stamp in the PSF at each place."""
        return self._scores(places) @ self._scores_to_mix

    def _scores(self, places: np.ndarray) -> np.ndarray:
        """The regression's value at each place. It is not extrapolated in depth."""
        points = self._points(places)
        bead_depths = self._points(self.cores.places)[:, 0]
        depths = points[:, 0].clip(bead_depths.min(), bead_depths.max())
        points = np.c_[depths, self._region.clamp(points[:, 1:])]
        return self._regression(points[:, self.axes])

    def _points(self, places: np.ndarray) -> np.ndarray:
        """Places as offsets from the centre, over half the stack's depth or its longer side."""
        centre = (np.array(self.shape) - 1) / 2
        return (places - centre) / (centre[0], centre[1:].max(), centre[1:].max())


def node_grid(counts: Shape, shape: Shape, places: np.ndarray) -> np.ndarray:
    """Node positions from corner to corner. In a volume, they span the depths of the ``places``."""
    knots = [np.unique(axis) for axis in corner_to_corner(counts, shape).T]
    if len(shape) == 3 and counts[0] > 1:
        knots[0] = np.linspace(places[:, 0].min(), places[:, 0].max(), counts[0])
    return grid_positions(*knots)


def _principal_scores(cores: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The coordinates of the cores in an orthonormal basis of their span.

    The second result is the matrix that takes such coordinates to a weight for each core.
    """
    rows = cores.reshape(len(cores), -1).astype(float)
    root_weights = np.sqrt(weights)[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(root_weights * (rows @ rows.T) * root_weights.T)
    kept = eigenvalues > 1e-10 * eigenvalues[-1]
    vectors, singular_values = eigenvectors[:, kept], np.sqrt(eigenvalues[kept])
    return vectors * singular_values / root_weights, (vectors / singular_values * root_weights).T


def _at_several_depths(cores: SourceStamps) -> bool:
    """Whether the beads scatter about a plane by over half their FWHM, an eighth of the core.

    The plane may be tilted. On a tilted coverslip, a change across the field would otherwise pass
    for a change with depth.
    """
    depths = cores.places[:, 0]
    design = np.c_[cores.places[:, 1:], np.ones(len(depths))]
    residuals = depths - design @ np.linalg.lstsq(design, depths)[0]
    return bool(residuals.std() > cores.images.shape[1] / 8)


def _support(mean: np.ndarray) -> np.ndarray:
    """A mask of the region around the peak in which the smoothed ``mean`` is 3 σ above zero.

    Beyond it, the slightest error in the background would outweigh the beads. The negative values
    show how large such errors are.
    """
    smoothed = ndimage.gaussian_filter(mean, (1, 3, 3))
    background_error = np.sqrt(np.mean(np.append(smoothed[smoothed < 0], 0) ** 2))
    return peak_region(smoothed, np.clip(3 * background_error / smoothed.max(), 1e-6, 0.1)) > 0


def _denoise_planes(psf: np.ndarray, max_variance: float) -> np.ndarray:
    """Split each plane into bands of detail, and keep each band where it is above its noise.

    The core then keeps all its detail, a faint cone its broad shape, and empty space nothing. Fewer
    beads show the outer planes, so each plane's noise is measured separately, in its finest band.
    Fine rings would pass for noise there, which ``max_variance`` guards against.
    """

    def bands(planes: np.ndarray) -> np.ndarray:
        blurred = [gaussian_blur(planes, sigma) for sigma in _BAND_SIGMAS]
        return -np.diff([planes, *blurred, np.zeros_like(planes)], axis=0)

    impulse = np.zeros((1, 65, 65))
    impulse[0, 32, 32] = 1
    noise_gains = energy(bands(impulse))
    details = bands(psf)
    # The median magnitude of normal noise is 0.6745 σ.
    finest_noise = np.median(abs(details[0]), (1, 2), keepdims=True) / 0.6745
    variance = (finest_noise**2 / noise_gains[0]).clip(max=max_variance)
    for detail, noise_gain, sigma in zip(details, noise_gains, _POWER_SIGMAS, strict=True):
        power = ndimage.gaussian_filter(detail**2, (1, sigma, sigma))
        detail *= _shrinkage(power, noise_gain * variance)
    return details.sum(0)


def _denoise_spectrum(psf: np.ndarray, max_noise_power: float) -> np.ndarray:
    """Remove the frequencies that hold only noise.

    The optics pass none of them, and a solver would take them for detail that it can restore.
    """
    spectrum = fft.fftn(psf)
    power = ndimage.gaussian_filter(abs(spectrum) ** 2, 1, mode="wrap")
    noise_power = min(max_noise_power, np.median(power))
    return fft.ifftn(spectrum * _shrinkage(power, noise_power)).real


def _shrinkage(power: np.ndarray, noise_power: np.ndarray | float) -> np.ndarray:
    """A gain that is 0 up to twice the power of the noise, and rises quickly to 1 above that."""
    return 1 - (2 * noise_power / np.maximum(power, 2 * noise_power + 1e-300)) ** 2
