"""Which colours of the blurred scene the sensor records at each of its pixels.

Maps over the sensor always have one whole plane for each colour of the scene. A sampling says which
of their entries were measured, and converts them to the layout of the user's measurement.
"""

import numpy as np

from pnp_sv.base.filters import inpaint
from pnp_sv.physics.mosaic import tiled


class Sampling:
    """Full sampling: every channel of a ``(C, *space)`` measurement is recorded at every pixel."""

    #: The ``(C, n, n)`` pixels of each colour in the repeating tile of a colour filter, if any.
    tile: np.ndarray | None = None

    def __init__(self, shape: tuple[int, ...]) -> None:
        #: The entries of a map over the sensor that stand for a real pixel.
        self.sites = np.broadcast_to(True, shape)

    def interpolated(self, planes: np.ndarray) -> np.ndarray:
        """A map over the sensor, with each colour continued between the pixels that record it."""
        return planes

    def merged(self, planes: np.ndarray) -> np.ndarray:
        """A map over the sensor in the layout of the user's measurement."""
        return planes


class ColourFilter(Sampling):
    """A mosaic: each pixel of a ``(H, W)`` frame records one colour."""

    tile: np.ndarray

    def __init__(self, tile: np.ndarray, frame: tuple[int, ...]) -> None:
        self.tile, self.sites = tile, tiled(tile, frame)

    def interpolated(self, planes: np.ndarray) -> np.ndarray:
        return inpaint(planes, self.sites)

    def merged(self, planes: np.ndarray) -> np.ndarray:
        return np.take_along_axis(planes, self.sites.argmax(0)[None], 0)
