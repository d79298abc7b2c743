"""Find the beads in a Z stack, and the box that their PSFs need."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from pnp_sv.calibration.pictures import RepairedChannel
from pnp_sv.calibration.points.detection import MIN_CORE_SNR, segment_peaks
from pnp_sv.calibration.points.sources import Source, SourceImage, SourceVerdict, used_sources
from pnp_sv.calibration.points.stack_background import fit_stack_background
from pnp_sv.calibration.stamps import centroids, fwhm, peak_region
from pnp_sv.physics.boundary import Shape

# A bead's footprint and its core end at these fractions of its peak (heuristics).
_FOOTPRINT_LEVEL, _CORE_LEVEL = 0.2, 0.3
# The PSF has a plane only if this fraction of the beads have that plane in the stack (heuristic).
_MIN_PLANE_COVERAGE = 0.4


@dataclass(kw_only=True)
class SourceStack(SourceImage):
    """A 3-D image of sources. Its ``sites`` are the voxels that have a measurement."""

    def fit_background(self, model: np.ndarray) -> None:
        """Measure the background again, under a ``model`` of the sources' light."""
        self.background = fit_stack_background(self.pixels, model, self.valid, self.noise_std)

    def find_sources(self, light: np.ndarray) -> list[Source]:
        """Find the beads in a projection along Z, because one PSF has several crests on that axis.

        A bead that lies under another shows later, in the residual of the brighter one's model.
        """
        light = light * self.sites
        projection = ndimage.uniform_filter1d(light, 3, 0).max(0)
        # The maximum of many noisy values is biased upwards.
        projection -= np.quantile(projection[self.sites.any(0)], 0.2)
        smoothed, smoothed_noise, labels = segment_peaks(projection, self.noise_std / 2)
        sources = []
        for label, box in enumerate(ndimage.find_objects(labels), 1):
            spot = np.where(labels[box] == label, smoothed[box], 0)
            footprint = peak_region(spot, _FOOTPRINT_LEVEL) > 0
            column = np.s_[:, *box]
            bead = ndimage.gaussian_filter(light[column], 0.7) * footprint
            peak = float(bead.max())
            # That filter leaves a quarter of the noise, so this asks for an SNR of 8.
            if peak < 2 * self.noise_std:
                continue

            corner = 0, box[0].start, box[1].start
            core = peak_region(bead, _CORE_LEVEL) > 0
            core_voxels = np.argwhere(core) + corner
            at_border = (core_voxels == 0).any() or (core_voxels + 1 == light.shape).any()
            if self.saturated[column][core].any():
                verdict = SourceVerdict.SATURATED
            elif at_border or not self.sites[column][core].all():
                verdict = SourceVerdict.EDGE
            elif peak < MIN_CORE_SNR * smoothed_noise:
                verdict = SourceVerdict.FAINT
            else:
                verdict = SourceVerdict.USED
            offset = centroids(peak_region(bead, 0.5)[None])[0]
            place = offset + np.array(bead.shape) // 2 + corner
            sources.append(Source(self.index, place, peak, verdict=verdict, widths=fwhm(bead)))
        return sources


def search_stack(channel: RepairedChannel, index: int) -> tuple[SourceStack, list[Source]]:
    """One channel of the stack with this ``index``, and its sources, hot pixels included."""
    voxels, valid = channel.values, channel.valid
    variance = float(channel.noise.variance(np.median(voxels.mean((1, 2)))))
    # The floor keeps ratios finite in a simulation that has no noise.
    noise_std = max(variance**0.5, 1e-5 * float(np.ptp(voxels)))
    stack = SourceStack(
        index=index,
        pixels=voxels,
        sites=~channel.missing,
        valid=valid,
        saturated=channel.saturated,
        background=fit_stack_background(voxels, np.zeros_like(voxels), valid, noise_std),
        noise_std=noise_std,
        gain=channel.noise.gain,
    )
    rows, cols = np.nonzero(channel.hot)
    hot_places = np.c_[voxels[:, rows, cols].argmax(0), rows, cols].astype(float)
    hot = [Source(index, place, 0, verdict=SourceVerdict.HOT) for place in hot_places]
    return stack, stack.find_sources(stack.light) + hot


def cone_box(sources: list[Source], shape: Shape) -> Shape:
    """A box with the planes that the beads show, and room for the cone of a wide-field PSF.

    The core is 0.51 λ/NA wide and 1.77 nλ/NA² deep, so the cone's slope NA/n is 3.5 times its width
    over its depth. That holds in voxels of any shape.
    """
    beads = used_sources(sources)
    planes_before = np.array([bead.place[0] for bead in beads])
    planes_after = shape[0] - 1 - planes_before
    quantile = 1 - _MIN_PLANE_COVERAGE
    half_depth = round(max(np.quantile([planes_before, planes_after], quantile, axis=1)))
    axial_width, *lateral_widths = np.median([bead.widths for bead in beads], 0)
    # Three more widths hold the rings at the rim of the cone.
    radius = max(lateral_widths) * (3 + 3.5 * half_depth / axial_width)
    side = min(2 * round(radius) + 1, (min(shape[1:]) - 2) | 1)
    return 2 * half_depth + 1, side, side
