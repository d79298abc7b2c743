"""Pixels that do not follow the imaging model, and are better left out of the data term."""

from typing import Any

import numpy as np
from scipy import ndimage

_PAIRS = np.array([[0, 1], [1, 0], [1, 1], [1, -1]])
_AROUND = np.indices((5, 5)).reshape(2, -1).T - 2


def saturated_pixels(y: np.ndarray, valid: np.ndarray, level: float | None) -> np.ndarray:
    """Pixels at or above ``level``. Without one: a pile of pixels at the largest value."""
    if level is not None:
        return valid & (y >= level)
    found = np.zeros_like(valid)
    for plane, known, out in zip(y, valid, found, strict=True):
        values = plane[known]
        below = values[values < values.max(initial=-np.inf)]
        piled = len(values) - len(below)
        # A drawing has piles at all of its few values, and a blank image is one pile.
        if 3 <= piled < len(values) / 2 and piled > 2 * np.sum(below == below.max()):
            out[:] = known & (plane > below.max())
    return found


def spike_width(psfs: np.ndarray | None) -> float:
    """A width for `hot_pixels` that is clearly below that of any of the ``(n, h, w)`` PSFs.

    It is zero where they are themselves about one pixel wide, since a spike may then be a star.
    """
    if psfs is None:
        return 0.0
    peaks = np.array([(i, *np.unravel_index(p.argmax(), p.shape)) for i, p in enumerate(psfs)])
    narrowest = float(_profile(psfs, peaks, "constant")[1].max(1).min())
    return min(0.6 * narrowest, 0.35) if narrowest >= 0.2 else 0.0


def hot_pixels(y: np.ndarray, deviation: np.ndarray | float, width: float) -> np.ndarray:
    """Clear spikes and pits whose neighbours reach less than ``width`` of their height."""
    found = np.zeros(y.shape, bool)
    if not width:
        return found
    cross = np.array([[[0, 1, 0], [1, 0, 1], [0, 1, 0]]]) / 4
    places = np.argwhere(abs(y - ndimage.convolve(y, cross, mode="mirror")) > 5 * deviation)
    height, shoulders = _profile(y, places, "reflect")
    index = tuple(places.T)
    # Real detail curves differently along axes and diagonals; a spike's surroundings do not.
    prominence = abs(height) * (1 - shoulders.max(1) - 1.5 * np.ptp(shoulders, axis=1))
    clear = prominence > 5 * np.broadcast_to(deviation, y.shape)[index]
    found[index] = clear & (shoulders.max(1) < width)
    return found


def _profile(images: np.ndarray, places: np.ndarray, mode: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each place's height over its surroundings, and the share of it that its neighbours reach.

    Neighbours are averaged in four opposite pairs, which cancels any slope.
    """
    padded = np.pad(images, ((0, 0), (2, 2), (2, 2)), mode)

    def at(offsets: np.ndarray) -> np.ndarray:
        rows, cols = places[:, 1:2] + offsets[:, 0] + 2, places[:, 2:] + offsets[:, 1] + 2
        return padded[places[:, :1], rows, cols]

    ground = np.median(at(_AROUND), axis=1, keepdims=True)
    height = at(np.zeros((1, 2), int)) - ground
    shoulders = (at(_PAIRS) + at(-_PAIRS)) / 2 - ground
    return height[:, 0], shoulders / np.where(height == 0, np.inf, height)
