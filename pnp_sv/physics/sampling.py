"""Which colours of the blurred scene the sensor records at each of its pixels.

A map over the sensor, such as a measurement or its weights, always has one whole plane for each
colour of the scene. A sampling says which of those entries were measured, and holds what differs
between a mosaic and an ordinary image. Under full sampling, each method returns its input.
"""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import fft, ndimage

from pnp_sv.base.filters import maximum_filter, median_of_nine, spatial_axes
from pnp_sv.base.gradients import apply_self_adjoint
from pnp_sv.base.inpainting import inpaint
from pnp_sv.kernels.smoothing import smooth
from pnp_sv.physics.demosaicing import interpolate_colours, interpolation_reach
from pnp_sv.physics.mosaic import repeat_tile


class Sampling:
    """Full sampling: every channel of a ``(C, *space)`` measurement is recorded at every pixel."""

    is_mosaic = False
    #: The ``(C, n, n)`` pixels of each colour in the repeating tile of a colour filter, if any.
    tile: np.ndarray | None = None
    #: The number of pixels after which the pattern of measured entries repeats.
    period = 1

    def __init__(self, shape: tuple[int, ...]) -> None:
        #: True at the entries of a map over the sensor that stand for a real pixel.
        self.sites = np.broadcast_to(True, shape)

    @cached_property
    def density(self) -> float:
        """The fraction of a map's entries that are `sites`."""
        return self.sites.mean()

    def interpolated(self, planes: np.ndarray) -> np.ndarray:
        """A map over the sensor, with each colour continued between the pixels that record it."""
        return planes

    def inpainted(self, planes: Any, known: np.ndarray) -> Any:
        """An `interpolated` array or tensor, in which only the ``known`` sites are used."""
        return inpaint(planes, known)

    def merged(self, planes: np.ndarray) -> np.ndarray:
        """A map over the sensor in the layout of the user's measurement."""
        return planes

    def without_colour_pattern(self, planes: np.ndarray) -> np.ndarray:
        """The `merged` measurement, without the steps from one colour filter to the next.

        The sensor's flaws show in this view at the scale of its pixels. A hot pixel is blurred in
        an interpolated plane, and in a raw frame it hides among those steps.
        """
        return planes

    def for_stripes(self, planes: np.ndarray, axis: int) -> np.ndarray:
        """A view of the measurement in which each line across ``axis`` keeps its offset."""
        return planes

    def with_common_shape(self, scene: np.ndarray, width: float) -> np.ndarray:
        """A scene whose colours share their detail below ``width`` pixels, if they must.

        One colour of a mosaic has too few pixels to locate a point source by itself.
        """
        return scene

    def scene_frequency(self, frequency: np.ndarray) -> np.ndarray:
        """The frequency of the scene that dominates at each ``(..., axes)`` one of the sensor."""
        return frequency


class ColourFilter(Sampling):
    """A mosaic: each pixel of a ``(H, W)`` frame records one colour."""

    is_mosaic = True
    tile: np.ndarray

    def __init__(self, tile: np.ndarray, frame: tuple[int, ...]) -> None:
        self.tile = tile
        self.period = tile.shape[-1]
        self.sites = repeat_tile(tile, frame)
        self._densest_colour = tile.sum((1, 2)).argmax()

    def interpolated(self, planes: np.ndarray) -> np.ndarray:
        return self.inpainted(planes, self.sites)

    def inpainted(self, planes: Any, known: np.ndarray) -> Any:
        known = known & self.sites
        if min(known.shape[1:]) < self.period:
            return inpaint(planes, known)
        planes = apply_self_adjoint(lambda values: np.where(known, values, 0.0), planes)
        near_gap = maximum_filter(self.sites & ~known, interpolation_reach(self.tile), (1, 2))
        return inpaint(interpolate_colours(planes, self.tile), known | ~near_gap)

    def merged(self, planes: np.ndarray) -> np.ndarray:
        return np.take_along_axis(planes, self.sites.argmax(0)[None], 0)

    def without_colour_pattern(self, planes: np.ndarray) -> np.ndarray:
        colour = local_colour(planes)
        return self.merged(planes - colour) + colour.mean(0)

    def for_stripes(self, planes: np.ndarray, axis: int) -> np.ndarray:
        # The densest colour has pixels in every line. Its holes are filled from their line alone.
        plane = planes[[self._densest_colour]]
        sites = self.sites[[self._densest_colour]].astype(float)
        along_line = 2 if axis == 1 else 1
        total = ndimage.uniform_filter1d(plane * sites, self.period, along_line)
        count = ndimage.uniform_filter1d(sites, self.period, along_line)
        return np.divide(total, count, out=plane, where=count > 0.5 / self.period)

    def with_common_shape(self, scene: np.ndarray, width: float) -> np.ndarray:
        colour = smooth(scene, width)
        return scene.sum(0) * colour / colour.sum(0).clip(1e-30)

    def scene_frequency(self, frequency: np.ndarray) -> np.ndarray:
        # The mask of a colour repeats the scene's spectrum around each of the mask's carrier
        # frequencies. A scene's power falls with frequency, so the nearest carrier dominates.
        mask_spectrum = abs(fft.fftn(self.tile[self._densest_colour]))
        carriers = np.argwhere(mask_spectrum > 1e-9) / self.period
        aliases = (frequency[..., None, :] - carriers + 0.5) % 1 - 0.5
        nearest = np.square(aliases).sum(-1).argmin(-1)
        return np.take_along_axis(aliases, nearest[..., None, None], -2)[..., 0, :]


def local_colour(planes: np.ndarray) -> np.ndarray:
    """Each plane under a separable median filter, which keeps edges but not pixels or lines.

    The filter is over twice as long as one pixel is wide in an interpolated plane.
    """
    for axis in spatial_axes(planes):
        planes = median_of_nine(planes, axis)
    return planes
