"""Find beads or stars in one plane: its background, its noise and a first list of sources."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import torch
from scipy import ndimage
from skimage.morphology import reconstruction
from skimage.segmentation import find_boundaries, watershed

from pnp_sv.base.filters import inpaint
from pnp_sv.calibration.points.ground import FILTER, QUIETER, fit_ground, smooth_background
from pnp_sv.physics import Mosaic, ShiftVaryingBlur
from pnp_sv.physics.model import forward_model
from pnp_sv.sensor import PoissonGaussian, noise_of
from pnp_sv.sensor.clipping import clipping_level
from pnp_sv.sensor.defects import faultiness
from pnp_sv.sensor.sample import find_faults

_SIGNIFICANT = 6
# The PSF is not known yet. This is the narrowest that is not taken for a hot pixel, with a margin.
_FINEST = np.outer([1, 4, 1], [1, 4, 1])


class Verdict(StrEnum):
    USED = "used"
    SATURATED = "saturated"
    EDGE = "cut by the edge"
    CLUMP = "clump"
    CROWDED = "crowded"
    FAINT = "too faint"
    HOT = "hot pixel"
    EXCLUDED = "excluded"
    NOT_GIVEN = "not given"


@dataclass
class Source:
    """``place`` is its centre, in pixels. ``reach`` is how far its light is seen, in pixels."""

    plane: int
    place: np.ndarray
    flux: float
    reach: float = 0.0
    verdict: Verdict = Verdict.USED
    #: Whether its place is known from another colour, and so is not fitted.
    anchored: bool = False
    #: In a stack, its first FWHM along each axis.
    widths: tuple[float, ...] = ()
    #: The energy of its unit-flux image that the field last failed to predict.
    misfit: float = 0.0
    #: Whether the user named it, so that it stays in the list whatever becomes of it.
    given: bool = False


@dataclass
class Plane:
    """An image of sources. ``valid`` is False at saturated, hot and missing pixels."""

    pixels: np.ndarray
    #: Where the sensor has a pixel of this colour. The other ``pixels`` are interpolated.
    sites: np.ndarray
    valid: np.ndarray
    saturated: np.ndarray
    background: np.ndarray
    deviation: float
    #: The variance that each unit of light adds to that of the background.
    gain: float
    #: The reach of its PSFs. Only what is broader can be background.
    reach: float = 8.0
    #: Each pixel's noise, with the roughness of the background. A stack has only its ``deviation``.
    clutter: np.ndarray | None = None

    @property
    def light(self) -> np.ndarray:
        return self.pixels - self.background

    def settle(self, model: np.ndarray, used: np.ndarray | None = None) -> None:
        """Measure the background again, under a ``model`` of the sources' light.

        Only the part that is of ``used`` sources tells of the PSF's halo.
        """
        models = np.stack([model] if used is None else [used, model - used])
        clutter = np.full_like(model, self.deviation) if self.clutter is None else self.clutter
        self.background, self.clutter = fit_ground(
            self.pixels, models, self.valid & self.sites, clutter, self.deviation, self.reach
        )

    def noise_at(self, place: np.ndarray) -> float:
        if self.clutter is None:
            return self.deviation
        return self.clutter.flat[
            np.ravel_multi_index(place.round().astype(int), self.pixels.shape, "clip")
        ]

    def find(self, light: np.ndarray, index: int) -> list[Source]:
        """The sources in ``light``, which is this plane's or what a model leaves of it."""
        smoothed, grain, basins = separate(light, self.deviation)
        rims = basins * find_boundaries(basins, mode="inner")
        sources = []
        for label, box in enumerate(ndimage.find_objects(basins), 1):
            own, rim = np.where(basins[box] == label, smoothed[box], 0), rims[box] == label
            # On other light, a source ends where it meets that, and not at the background's level.
            floor = np.quantile(own[rim], 0.7) - 3 * grain if rim.any() else 0
            own = (own - np.clip(floor, 0, own.max() / 2)).clip(0)
            centre, reach = extent(own)
            corner, core = np.array([box[0].start, box[1].start]), own > 0.3 * own.max()
            source = Source(index, centre + corner, float(own.sum()), reach)
            where = np.argwhere(core) + corner
            if self.saturated[box][own > 0].any():
                source.verdict = Verdict.SATURATED
            elif where.min() == 0 or (where.max(0) == np.array(light.shape) - 1).any():
                source.verdict = Verdict.EDGE
            elif light[box][core].sum() < 15 * QUIETER * grain * core.sum() ** 0.5:
                source.verdict = Verdict.FAINT
            sources.append(source)
        return sources


def read_plane(
    pixels: np.ndarray, index: int, saturation: float | None
) -> tuple[Plane, list[Source]]:
    known, saturated = measured(pixels, saturation)
    noise = noise_of(pixels[None])
    pixels = np.where(known, pixels, np.median(pixels[known]))
    spikes = hot_pixels(pixels)
    pixels[spikes] = ndimage.median_filter(pixels, 3)[spikes]
    return _searched(pixels, index, known, saturated, spikes, noise, np.ones_like(known))


def read_mosaic(
    pixels: np.ndarray, index: int, saturation: float | None, pattern: str
) -> list[tuple[Plane, list[Source]]]:
    """As `read_plane`, for each of R, G and B. Sources are sought in the interpolated planes."""
    known, saturated = measured(pixels, saturation)
    finest = Mosaic(ShiftVaryingBlur(np.pad(_FINEST, 1), pixels.shape), pattern)
    model = forward_model(finest, torch.ones(1, 1, *pixels.shape))
    planes = np.broadcast_to(pixels, model.sampling.sites.shape)
    noise = noise_of(planes, model)
    spikes = (
        find_faults(
            inpaint(planes, model.sampling.sites & known), model.sampling.sites & known, model
        )
        > 0
    )
    planes = inpaint(planes, model.sampling.sites & known & ~spikes)
    return [
        _searched(plane, index, known | ~own, saturated & own, spikes & own, noise, own)
        for plane, own in zip(planes, model.sampling.sites, strict=True)
    ]


def extent(source: np.ndarray) -> tuple[np.ndarray, float]:
    """The centre of a picture of one source, and how far it has a twentieth of its peak."""
    rows, cols = np.nonzero(source >= 0.05 * source.max())
    weights = source[rows, cols]
    centre = np.array([rows @ weights, cols @ weights]) / weights.sum()
    return centre, float(np.quantile(np.hypot(rows - centre[0], cols - centre[1]), 0.95))


def side_for(reach: float) -> int:
    """Of a box with room for a source and its faint wings."""
    return 2 * int(np.ceil(1.6 * reach)) + 1


def hot_pixels(pixels: np.ndarray) -> np.ndarray:
    return faultiness(pixels[None], _FINEST[None])[0] > 0


def measured(pixels: np.ndarray, saturation: float | None) -> tuple[np.ndarray, np.ndarray]:
    """The pixels that have a value, and those of them that are saturated."""
    known = np.isfinite(pixels)
    if not known.any() or not np.ptp(pixels[known]):
        raise ValueError("found no sources: the image is blank")
    saturation = clipping_level(pixels[known]) if saturation is None else saturation
    return known, known & (pixels >= saturation)


def _searched(
    pixels: np.ndarray,
    index: int,
    known: np.ndarray,
    saturated: np.ndarray,
    spikes: np.ndarray,
    noise: PoissonGaussian,
    sites: np.ndarray,
) -> tuple[Plane, list[Source]]:
    """The plane and its sources, from ``pixels`` in which the ``spikes`` are already replaced."""
    # Over an area, an interpolated plane is like a full one with this many times the variance.
    sparsity = sites.size / sites.sum()
    background = smooth_background(pixels, 0.2, 32)
    variance = sparsity * float(noise.variance(np.median(background)))
    deviation = max(variance**0.5, 1e-5 * np.ptp(pixels))
    # The lower fifth of a block is 0.84 σ below its mean.
    lift = min(0.84 * deviation, np.median(pixels - background))

    valid, saturated = known & ~spikes & ~saturated, saturated & ~spikes
    plane = Plane(
        pixels, sites, valid, saturated, background + lift, deviation, sparsity * noise.gain
    )
    pixels[~known] = plane.background[~known]
    sources = plane.find(plane.light, index)
    if reaches := [source.reach for source in sources if source.verdict == Verdict.USED]:
        # Until the PSF is known, the sources are what stands out of a box of their size. Those on
        # a rough background seem wider than they are.
        plane.reach = float(np.quantile(reaches, 0.25))
        smoothed = ndimage.gaussian_filter(pixels, FILTER)
        peaks = ndimage.white_tophat(smoothed, side_for(plane.reach)) - 4 * deviation / QUIETER
        plane.settle(np.where(peaks > 0, peaks + pixels - smoothed, 0))
        pixels[~known] = plane.background[~known]
        sources = plane.find(plane.light, index)
    hot = [Source(index, at, 0, verdict=Verdict.HOT) for at in np.argwhere(spikes).astype(float)]
    return plane, sources + hot


def separate(light: np.ndarray, deviation: float) -> tuple[np.ndarray, float, np.ndarray]:
    """Peaks that are clear of the noise, and parted from any brighter one by a deep valley.

    An aberrated PSF has ripples and several crests; the valleys between those are shallow.
    Returns the smoothed ``light``, its noise, and a label for the basin of each peak.
    """
    smoothed = ndimage.gaussian_filter(light, FILTER)
    # Measured after smoothing, since noise may be correlated between pixels.
    low, high = np.quantile(smoothed, [0.05, 0.3])  # These are 1.12 σ apart.
    grain = max(deviation / QUIETER, float(high - low) / 1.12)
    height = np.log(np.maximum(smoothed, 0) + 3 * grain)
    domes = height - reconstruction(height - np.log(1.5), height)
    peaks = (domes > 0.999 * np.log(1.5)) & (smoothed > _SIGNIFICANT * grain)
    markers, _ = ndimage.label(peaks, np.ones((3, 3)))
    return smoothed, grain, watershed(-smoothed, markers, mask=smoothed > 2 * grain)
