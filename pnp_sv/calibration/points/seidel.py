"""Seidel coefficients and the optical centre, from a handful of sources."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from scipy import ndimage
from scipy.optimize import approx_fprime, least_squares

from pnp_sv.calibration.points.bead import sphere
from pnp_sv.calibration.points.measurements import Stamps
from pnp_sv.calibration.stamps import fourier_shift, gaussian_blur
from pnp_sv.optics import SeidelLens
from pnp_sv.physics.boundary import Shape

# Distortion only moves a PSF, and a bead's true place is unknown.
FITTED = ("defocus", "spherical", "coma", "astigmatism", "field_curvature")
_MOST_SOURCES, _SCOUTS = 40, 8


@dataclass(frozen=True)
class LensField:
    """A lens on a sensor. Field height 1 is half the frame's diagonal from ``centre``."""

    lens: SeidelLens
    centre: np.ndarray
    shape: Shape
    size: int

    def __call__(self, places: np.ndarray, offsets: np.ndarray | float = 0) -> np.ndarray:
        """Unit-sum PSFs, with their centroids at ``offsets`` from the centre."""
        fields = (places - self.centre) / np.hypot(self.shape[0] - 1, self.shape[1] - 1) * 2
        # Coma moves the mean ray by −2λN · W131 · h.
        back = offsets + 2 * self.lens.resolution * self.lens.coma * fields
        points = zip(map(tuple, fields), map(tuple, back), strict=True)
        psfs = np.stack([self.lens.psf(at, self.size, shift=by).numpy() for at, by in points])
        return psfs / psfs.sum((1, 2), keepdims=True)

    def moved(self, values: np.ndarray) -> "LensField":
        """``values`` are the coefficients, then the centre's offset in tenths of the frame."""
        waves: dict[str, Any] = dict(zip(FITTED, values.tolist(), strict=False))
        lens = replace(self.lens, distortion=0.0, **waves)
        return replace(self, lens=lens, centre=(np.array(self.shape) - 1) * (0.5 + values[5:] / 10))


def fit_seidel(
    stamps: Stamps, lens: SeidelLens, shape: Shape, bead_diameter: float
) -> tuple[LensField, np.ndarray]:
    """The fitted field, and its version of each stamp.

    The misfit has many local minima. Several starts of the right size are therefore tried on a few
    blurred stamps, where it is smoother, and the best goes on to all the detail. Intensity cannot
    tell a wavefront's even terms from their negatives: spherical aberration is made positive.
    """
    size = stamps.images.shape[1]
    start, bead = LensField(lens, (np.array(shape) - 1) / 2, shape, size), sphere(bead_diameter)
    best = np.argsort(-stamps.weights, kind="stable")[: 3 * _MOST_SOURCES]
    order = best[_spread_out(stamps.places[best])]

    nudges = np.zeros_like(stamps.places)

    def drawn(values: np.ndarray, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # Drawn between pixels and moved back, as the stamps were: a sharp PSF is aliased.
        places = stamps.places[which]
        offsets = places - places.round()
        psfs = start.moved(values)(places, offsets + nudges[which])
        model = ndimage.convolve(psfs, bead[None], mode="constant")
        return _aligned(fourier_shift(model, -offsets), stamps.images[which])

    def descend(
        values: np.ndarray, count: int, blur: float, steps: int, free: int
    ) -> tuple[float, np.ndarray]:
        which = order[:count]
        scale = np.linalg.norm(
            gaussian_blur(stamps.images[which], blur), axis=(1, 2), keepdims=True
        )

        def misfit(moved: np.ndarray) -> np.ndarray:
            residual = drawn(np.append(moved, values[free:]), which)[0] - stamps.images[which]
            return (gaussian_blur(residual, blur) / scale).ravel()

        jacobian = partial(approx_fprime, f=misfit, epsilon=0.01)
        limits = np.array([size / lens.resolution] * 5 + [5, 5])[:free]
        result = least_squares(
            misfit, values[:free], jacobian, (-limits, limits), max_nfev=steps, ftol=1e-3
        )
        return result.cost, np.append(result.x, values[free:])

    tries = [descend(guess, _SCOUTS, 1.0, 5, 5) for guess in _guesses(stamps, start)]
    tries.sort(key=lambda t: t[0])
    _, values = min((descend(v, 2 * _SCOUTS, 0.7, 8, 7) for _, v in tries[:3]), key=lambda t: t[0])
    for _ in range(2):
        which = order[:_MOST_SOURCES]
        nudges[which] += drawn(values, which)[1]
        _, values = descend(values, _MOST_SOURCES, 0.5, 6, 7)
    values[[0, 1, 3, 4]] *= np.sign(values[1]) or 1
    return start.moved(values), drawn(values, np.arange(len(stamps.places)))[0]


def _aligned(model: np.ndarray, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The model moved, scaled and raised onto each image, and how far it was moved."""
    moves = np.zeros((len(model), 2))
    for _ in range(3):
        here = fourier_shift(model, moves)
        slopes = [(fourier_shift(model, moves + step) - here) / 0.01 for step in 0.01 * np.eye(2)]
        design = np.stack([here, *slopes, np.ones_like(here)], -1).reshape(len(model), -1, 4)
        shares = np.linalg.solve(design.mT @ design, design.mT @ images.reshape(len(model), -1, 1))
        moves += (shares[:, 1:3, 0] / shares[:, :1, 0]).clip(-0.5, 0.5)
    return (design @ shares).reshape(model.shape), moves


def _spread_out(places: np.ndarray) -> np.ndarray:
    """An order in which each next source is the furthest from those before it."""
    order = [int(np.linalg.norm(places - places.mean(0), axis=1).argmin())]
    distance = np.full(len(places), np.inf)
    for _ in places[1:]:
        distance = np.minimum(distance, np.linalg.norm(places - places[order[-1]], axis=1))
        distance[order] = -1
        order.append(int(distance.argmax()))
    return np.array(order)


def _guesses(stamps: Stamps, start: LensField) -> list[np.ndarray]:
    """Starts whose spots are as large as the inner and outer sources, in each mix of signs."""
    radius2 = np.square(np.indices(stamps.images.shape[1:]) - start.size // 2).sum(0)
    cores = stamps.images * (stamps.images > 0.05 * stamps.images.max((1, 2), keepdims=True))
    radii = np.sqrt((cores * radius2).sum((1, 2)) / cores.sum((1, 2)))
    # W waves of defocus make a spot with an rms radius of 2√2 λN W.
    waves = radii / (8**0.5 * start.lens.resolution)
    heights = np.linalg.norm(stamps.places - start.centre, axis=1) / np.linalg.norm(start.centre)
    slope, axial = np.polyfit(heights**2, waves, 1) if len(waves) > 2 else (0, waves.mean())
    axial, growth = max(axial, 0.2), max(abs(slope), 0.2)
    on_axis = [(1, 0.1), (0, 0.8), (-1, 1.3)]
    off_axis = [(0.7, 0.7), (-0.7, -0.7), (1.5, -0.5), (-1.5, 0.5)]
    return [
        np.array([d * axial, s * axial, 0, a * growth, f * growth, 0, 0])
        for (d, s), (a, f) in product(on_axis, off_axis)
    ]
