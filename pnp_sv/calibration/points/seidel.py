"""Fit a Seidel lens and its optical centre to the stamps of a few sources.

The parameters are the `FITTED_COEFFICIENTS` in waves, and then the offset of the optical centre
from that of the frame, in tenths of the frame. The sizes of the search are heuristics.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from pnp_sv.calibration.lens_fit import FITTED_COEFFICIENTS, field_points, fit_lens
from pnp_sv.calibration.points.bead import bead_kernel
from pnp_sv.calibration.points.measurements import SourceStamps
from pnp_sv.calibration.stamps import fourier_shift, gaussian_blur
from pnp_sv.optics import SeidelLens
from pnp_sv.physics.boundary import Shape

_COEFFICIENTS = len(FITTED_COEFFICIENTS)
# These terms of the wavefront are even in the pupil. Negating them all leaves every PSF unchanged.
_EVEN_TERMS = [index for index, name in enumerate(FITTED_COEFFICIENTS) if name != "coma"]


class _SearchStage(NamedTuple):
    """How many sources a stage fits, the σ in pixels by which it blurs them, and its effort."""

    sources: int
    blur: float
    max_evaluations: int


_COARSE = _SearchStage(sources=8, blur=1.0, max_evaluations=5)
_MEDIUM = _SearchStage(sources=16, blur=0.7, max_evaluations=8)
_FINE = _SearchStage(sources=40, blur=0.5, max_evaluations=6)


@dataclass(frozen=True)
class LensField:
    """A lens whose axis meets a frame of ``shape`` at ``centre``, with PSFs of ``size`` pixels."""

    lens: SeidelLens
    centre: np.ndarray
    shape: Shape
    size: int

    def __call__(self, places: np.ndarray, offsets: np.ndarray | float = 0) -> np.ndarray:
        """Unit-sum PSFs at ``places``, with their centroids ``offsets`` from the box's centre."""
        points = field_points(places, self.shape, self.centre)
        # Coma moves the centroid by −2λN · W131 · h, which this shift undoes.
        shifts = offsets + 2 * self.lens.resolution * self.lens.coma * points
        psfs = np.stack(
            [
                self.lens.psf(tuple(point), self.size, shift=tuple(shift)).numpy()
                for point, shift in zip(points, shifts, strict=True)
            ]
        )
        return psfs / psfs.sum((1, 2), keepdims=True)

    def with_parameters(self, parameters: np.ndarray) -> "LensField":
        """The field with these coefficients, and with the centre's offset if that follows them."""
        waves: dict[str, Any] = dict(zip(FITTED_COEFFICIENTS, parameters.tolist(), strict=False))
        field = replace(self, lens=replace(self.lens, distortion=0.0, **waves))
        if len(parameters) == _COEFFICIENTS:
            return field
        centre = (np.array(self.shape) - 1) * (0.5 + parameters[_COEFFICIENTS:] / 10)
        return replace(field, centre=centre)


def fit_seidel(
    stamps: SourceStamps, lens: SeidelLens, shape: Shape, bead_diameter: float
) -> tuple[LensField, np.ndarray]:
    """Return the fitted field, and its model of each stamp.

    The search begins with many starts on a few blurred stamps, where the cost is smoother, and
    takes the best on to more stamps and finer detail. Intensity cannot tell a wavefront's even
    terms from their negatives, so the result has positive spherical aberration.
    """
    size = stamps.images.shape[1]
    start = LensField(lens, (np.array(shape) - 1) / 2, shape, size)
    bead = bead_kernel(bead_diameter)
    best_measured = np.argsort(-stamps.plane_weights(), kind="stable")[: 3 * _FINE.sources]
    order = best_measured[_farthest_first(stamps.places[best_measured])]
    # The lens may put a source's centroid slightly off the place that the photometry found.
    place_errors = np.zeros_like(stamps.places)
    # A coefficient is limited to blurs of about the box's size, and the centre to the frame.
    limits = np.array([size / lens.resolution] * _COEFFICIENTS + [5, 5])

    def model(parameters: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # A sharp PSF is aliased, so it is drawn between the pixels and then centred, as its stamp.
        places = stamps.places[chosen]
        offsets = places - places.round()
        psfs = start.with_parameters(parameters)(places, offsets + place_errors[chosen])
        beads = ndimage.convolve(psfs, bead[None], mode="constant")
        return _align(fourier_shift(beads, -offsets), stamps.images[chosen])

    def descend(starts: Iterable[np.ndarray], stage: _SearchStage, count: int) -> list[np.ndarray]:
        """The minima from these starts, which each have ``count`` parameters. The best is first."""
        chosen = order[: stage.sources]
        images = stamps.images[chosen]
        norms = np.linalg.norm(gaussian_blur(images, stage.blur), axis=(1, 2), keepdims=True)

        def residuals(parameters: np.ndarray) -> np.ndarray:
            modelled, _ = model(parameters, chosen)
            return (gaussian_blur(modelled - images, stage.blur) / norms).ravel()

        fits = fit_lens(
            residuals,
            starts,
            max_evaluations=stage.max_evaluations,
            tolerance=1e-3,
            limits=limits[:count],
        )
        return [fit.parameters for fit in fits]

    centred = descend(_starting_coefficients(stamps, start), _COARSE, _COEFFICIENTS)
    finalists = [np.append(coefficients, [0, 0]) for coefficients in centred[:3]]
    parameters = descend(finalists, _MEDIUM, len(limits))[0]
    for _ in range(2):
        chosen = order[: _FINE.sources]
        _, moves = model(parameters, chosen)
        place_errors[chosen] += moves
        parameters = descend([parameters], _FINE, len(limits))[0]
    if parameters[FITTED_COEFFICIENTS.index("spherical")] < 0:
        parameters[_EVEN_TERMS] *= -1
    modelled, _ = model(parameters, np.arange(len(stamps.places)))
    return start.with_parameters(parameters), modelled


def _align(models: np.ndarray, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit a shift, a gain and an offset to each model. Return the models and the shifts."""
    count, step = len(models), 0.01
    shifts = np.zeros((count, 2))
    for _ in range(3):
        moved = fourier_shift(models, shifts)
        slopes = [
            (fourier_shift(models, shifts + step * unit) - moved) / step for unit in np.eye(2)
        ]
        design = np.stack([moved, *slopes, np.ones_like(moved)], -1).reshape(count, -1, 4)
        solution = np.linalg.solve(design.mT @ design, design.mT @ images.reshape(count, -1, 1))
        gains, moments = solution[:, :1, 0], solution[:, 1:3, 0]
        shifts += (moments / gains).clip(-0.5, 0.5)
    return (design @ solution).reshape(models.shape), shifts


def _farthest_first(places: np.ndarray) -> np.ndarray:
    """An order that starts in the middle, in which each place is the farthest from those before."""
    order = [int(np.linalg.norm(places - places.mean(0), axis=1).argmin())]
    distance = np.full(len(places), np.inf)
    for _ in places[1:]:
        distance = np.minimum(distance, np.linalg.norm(places - places[order[-1]], axis=1))
        distance[order] = -1
        order.append(int(distance.argmax()))
    return np.array(order)


def _starting_coefficients(stamps: SourceStamps, field: LensField) -> list[np.ndarray]:
    """Twelve lenses whose spots are as large as the sources, with different mixes of signs."""
    squared_radius = np.square(np.indices(stamps.images.shape[1:]) - field.size // 2).sum(0)
    cores = stamps.images * (stamps.images > 0.05 * stamps.images.max((1, 2), keepdims=True))
    rms_radii = np.sqrt((cores * squared_radius).sum((1, 2)) / cores.sum((1, 2)))
    # W waves of defocus make a spot with an rms radius of 2√2 λN W.
    waves = rms_radii / (8**0.5 * field.lens.resolution)
    heights = np.linalg.norm(stamps.places - field.centre, axis=1) / np.linalg.norm(field.centre)
    slope, intercept = np.polyfit(heights**2, waves, 1) if len(waves) > 2 else (0, waves.mean())
    on_axis = max(intercept, 0.2) * np.array([(1, 0.1), (0, 0.8), (-1, 1.3)])
    off_axis = max(abs(slope), 0.2) * np.array([(0.7, 0.7), (-0.7, -0.7), (1.5, -0.5), (-1.5, 0.5)])
    return [
        np.array([defocus, spherical, 0, astigmatism, curvature])
        for (defocus, spherical), (astigmatism, curvature) in product(on_axis, off_axis)
    ]
