"""Find the beads or stars in a 2-D picture, with a first estimate of its background."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from skimage.segmentation import find_boundaries

from pnp_sv.calibration.pictures import RepairedChannel
from pnp_sv.calibration.points.detection import (
    DETECTION_SIGMA,
    MIN_CORE_SNR,
    NOISE_REDUCTION,
    box_side,
    centre_and_radius,
    quantile_of_few,
    segment_peaks,
)
from pnp_sv.calibration.points.plane_background import block_background, fit_plane_background
from pnp_sv.calibration.points.sources import Source, SourceImage, SourceVerdict, used_sources

# The core of a source is where it exceeds this fraction of its peak (heuristic).
_CORE_LEVEL = 0.3


@dataclass(kw_only=True)
class SourcePlane(SourceImage):
    """A 2-D image of sources. Its ``sites`` are the pixels that have this channel's colour.

    Attributes:
        psf_radius: The radius of the PSFs in pixels. Only what is broader can be background.
        clutter: Each pixel's noise together with the roughness of the background around it, as a
            standard deviation. It is None until the background has been fitted.
    """

    psf_radius: float = 8.0
    clutter: np.ndarray | None = None

    def fit_background(self, models: np.ndarray) -> None:
        """Measure the background again, under ``(groups, H, W)`` models of the sources' light."""
        clutter = self.clutter
        if clutter is None:
            clutter = np.full(self.pixels.shape, self.noise_std)
        self.background, self.clutter = fit_plane_background(
            self.pixels, models, self.valid & self.sites, clutter, self.noise_std, self.psf_radius
        )

    def noise_at(self, place: np.ndarray) -> float:
        if self.clutter is None:
            return self.noise_std
        pixel = np.ravel_multi_index(place.round().astype(int), self.pixels.shape, "clip")
        return self.clutter.flat[pixel]

    def find_sources(self, light: np.ndarray) -> list[Source]:
        smoothed, smoothed_noise, labels = segment_peaks(light, self.noise_std)
        rims = labels * find_boundaries(labels, mode="inner")
        sources = []
        for label, box in enumerate(ndimage.find_objects(labels), 1):
            spot = np.where(labels[box] == label, smoothed[box], 0)
            # A source that lies on other light ends at the level of its rim, and not at 0.
            rim = spot[rims[box] == label]
            floor = quantile_of_few(rim, 0.7) - 3 * smoothed_noise if rim.size else 0
            spot = (spot - np.clip(floor, 0, spot.max() / 2)).clip(0)

            corner = np.array([box[0].start, box[1].start])
            core = spot > _CORE_LEVEL * spot.max()
            core_pixels = np.argwhere(core) + corner
            core_noise = NOISE_REDUCTION * smoothed_noise * core.sum() ** 0.5
            if self.saturated[box][spot > 0].any():
                verdict = SourceVerdict.SATURATED
            elif (core_pixels == 0).any() or (core_pixels + 1 == light.shape).any():
                verdict = SourceVerdict.EDGE
            elif light[box][core].sum() < MIN_CORE_SNR * core_noise:
                verdict = SourceVerdict.FAINT
            else:
                verdict = SourceVerdict.USED
            centre, radius = centre_and_radius(spot)
            sources.append(Source(self.index, centre + corner, float(spot.sum()), radius, verdict))
        return sources


def search_plane(channel: RepairedChannel, index: int) -> tuple[SourcePlane, list[Source]]:
    """One channel of the picture with this ``index``, and its sources, hot pixels included."""
    plane = _with_rough_background(channel, index)

    def search() -> list[Source]:
        plane.pixels[channel.missing] = plane.background[channel.missing]
        return plane.find_sources(plane.light)

    sources = search()
    if radii := [source.radius for source in used_sources(sources)]:
        # Sources on a rough background seem wider than they are, so the narrower ones decide.
        plane.psf_radius = float(np.quantile(radii, 0.25))
        plane.fit_background(_compact_light(plane)[None])
        sources = search()
    hot_places = np.argwhere(channel.hot).astype(float)
    hot = [Source(index, place, 0, verdict=SourceVerdict.HOT) for place in hot_places]
    return plane, sources + hot


def _with_rough_background(channel: RepairedChannel, index: int) -> SourcePlane:
    pixels = channel.values.copy()
    # Over an area, one colour of a mosaic is like a full image with this many times the variance.
    sparsity = channel.sites.size / channel.sites.sum()
    background = block_background(pixels, quantile=0.2, side=32)
    variance = sparsity * float(channel.noise.variance(np.median(background)))
    # The floor keeps ratios finite in a simulation that has no noise.
    noise_std = max(variance**0.5, 1e-5 * np.ptp(pixels))
    # That quantile avoids the sources, but it lies 0.84 σ below the mean of normal noise.
    bias = min(0.84 * noise_std, np.median(pixels - background))
    return SourcePlane(
        index=index,
        pixels=pixels,
        sites=channel.sites.copy(),
        valid=channel.valid,
        saturated=channel.saturated,
        background=background + bias,
        noise_std=noise_std,
        gain=sparsity * channel.noise.gain,
    )


def _compact_light(plane: SourcePlane) -> np.ndarray:
    """A model of the sources that needs no PSF: what stands 4 σ above a box of their size."""
    smoothed = ndimage.gaussian_filter(plane.pixels, DETECTION_SIGMA)
    peaks = ndimage.white_tophat(smoothed, box_side(plane.psf_radius))
    peaks -= 4 * plane.noise_std / NOISE_REDUCTION
    # The detail that smoothing took from the peaks is theirs too.
    return np.where(peaks > 0, peaks + plane.pixels - smoothed, 0)
