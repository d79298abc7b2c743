"""Find beads in a Z stack: its background, its noise, a first list of sources, and their box."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from pnp_sv.calibration.points.sources import (
    Plane,
    Source,
    Verdict,
    hot_pixels,
    measured,
    separate,
)
from pnp_sv.calibration.stamps import centroids, fwhm, peak_region
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.nodes import hats
from pnp_sv.sensor import noise_of

# The side of the cells in which the background is measured.
_CELL = 16
# The pixels between the knots of the background's pattern, and the rounds in which it is fitted.
_STIFFNESS, _SETTLING = 96, 20
# A plane is in the beads' box if this share of them have it within the stack.
_SEEN = 0.4


@dataclass
class Stack(Plane):
    """A volume of sources. Its ``sites`` are the voxels that have a value.

    Its sources' ``flux`` is in units of their peak, since no stack holds all of a bead's light.
    """

    def settle(self, model: np.ndarray, used: np.ndarray | None = None) -> None:
        """Fit the background as a level for each plane plus a smooth pattern that all share.

        A wide-field cone is as faint and broad as any background, but it leaves the plane in focus
        dark. So the pattern is stiff, and a cell counts by 1 / ((3σ)² + model² + excess²): only
        where it holds no light, whether of a known source or of something else.
        """
        counts = _cell_sums(self.valid, _CELL)
        cells, lit = (
            _cell_sums(values * self.valid, _CELL) / counts.clip(1)
            for values in (self.pixels - model, model)
        )
        known, sides = counts > 0, self.pixels.shape[1:]
        down, across = (
            hats(np.linspace(0, n - 1, max(round(n / _STIFFNESS), 1) + 1), np.arange(n))
            for n in sides
        )
        basis = np.kron(*(_cell_means(part) for part in (down, across)))
        # The smoothest quarter of the steps between cells are below 0.45 σ.
        steps = abs(np.diff(cells)[known[..., 1:] & known[..., :-1]])
        rough = np.quantile(steps, 0.25) / 0.45 if steps.size else 0
        noise = 9 * np.maximum(self.deviation**2 / counts.clip(1), rough**2)
        cells, lit, noise, known = (a.reshape(len(a), -1) for a in (cells, lit, noise, known))
        doubt = noise + lit**2

        levels, knots = np.full((len(cells), 1), np.quantile(cells[known], 0.1)), 0 * basis[:, 0]
        for _ in range(_SETTLING):
            left = cells - levels - knots @ basis
            weights = known / (doubt + left.clip(0) ** 2) + 1e-9 / doubt.max()
            normal = basis * weights.sum(0) @ basis.T
            normal += 1e-6 * normal.max() * np.eye(len(basis))
            knots += np.linalg.solve(normal, basis @ (weights * left).sum(0))
            left = cells - knots @ basis
            levels = np.average(left, 1, weights)
            carpet = _carpet(levels, np.average(left + lit, 1, known + 1e-9) - levels)
            # The level is right as it is in the darkest planes. In a gel, all are alike.
            darkness = (known / (noise + (lit + carpet[:, None]) ** 2)).sum(1)
            carpet = (carpet - np.average(carpet, 0, darkness)).clip(0)
            levels = (levels - carpet)[:, None]
        pattern = down.T @ knots.reshape(len(down), -1) @ across
        self.background = np.add(levels[..., None], pattern, dtype=np.float32)

    def find(self, light: np.ndarray, index: int) -> list[Source]:
        """Sources are told apart as seen from above, since a PSF has several crests along Z.

        One that lies under another shows in the residual, once the brighter is modelled.
        """
        light = light * self.sites
        above = ndimage.uniform_filter1d(light, 3, 0).max(0)
        # The greatest of many noisy values is above their mean.
        above -= np.quantile(above[self.sites.any(0)], 0.2)
        smoothed, grain, basins = separate(above, self.deviation / 2)
        sources = []
        for label, box in enumerate(ndimage.find_objects(basins), 1):
            footprint = peak_region(np.where(basins[box] == label, smoothed[box], 0), 0.2) > 0
            part = np.s_[:, *box]
            column = ndimage.gaussian_filter(light[part], 0.7) * footprint
            if column.max() < 2 * self.deviation:  # That is 8 σ of the smoothed noise.
                continue
            top = peak_region(column, 0.5)
            corner, core = (0, box[0].start, box[1].start), peak_region(column, 0.3) > 0
            place = centroids(top[None])[0] + np.array(top.shape) // 2 + corner
            source, where = Source(index, place, float(column.max())), np.argwhere(core)
            source.widths = fwhm(column)
            cut = (where + corner == 0).any() or (where + corner + 1 == light.shape).any()
            if self.saturated[part][core].any():
                source.verdict = Verdict.SATURATED
            elif cut or not self.sites[part][core].all():
                source.verdict = Verdict.EDGE
            elif source.flux < 15 * grain:
                source.verdict = Verdict.FAINT
            sources.append(source)
        return sources


def read_stack(
    voxels: np.ndarray, index: int, saturation: float | None
) -> tuple[Stack, list[Source]]:
    known, saturated = measured(voxels, saturation)
    voxels = np.where(known, voxels, np.median(voxels[known]))
    noise = noise_of(voxels[None, voxels.var((1, 2)).argmax()].astype(float))
    # A hot pixel is in every plane, and a cosmic ray in one. Either spoils its whole column.
    spikes = hot_pixels(voxels.mean(0)) | hot_pixels(voxels.max(0))
    rows, cols = np.nonzero(spikes)
    near = np.clip(np.mgrid[-1:2, -1:2].reshape(2, 9, 1).T + np.c_[rows, cols][:, None], 0, None)
    near = np.minimum(near, np.array(spikes.shape) - 1)
    voxels[:, rows, cols] = np.median(voxels[:, near[..., 0], near[..., 1]], 2)

    variance = float(noise.variance(np.median(voxels.mean((1, 2)))))
    deviation = max(variance**0.5, 1e-5 * float(np.ptp(voxels)))
    valid, saturated = known & ~spikes & ~saturated, saturated & ~spikes
    stack = Stack(voxels, known, valid, saturated, np.zeros_like(voxels), deviation, noise.gain)
    stack.settle(np.zeros_like(voxels))
    places = np.c_[voxels[:, rows, cols].argmax(0), rows, cols].astype(float)
    hot = [Source(index, place, 0, verdict=Verdict.HOT) for place in places]
    return stack, stack.find(stack.light, index) + hot


def box_for(sources: list[Source], shape: Shape) -> np.ndarray:
    """The planes that the beads see, and room in them for the cone of a wide-field microscope.

    The core is 0.51 λ/NA wide and 1.77 nλ/NA² deep, so the cone's slope NA/n is 3.5 times their
    ratio. That holds in voxels of any shape.
    """
    used = [source for source in sources if source.verdict == Verdict.USED]
    planes = np.array([source.place[0] for source in used])
    half = round(max(np.quantile(room, 1 - _SEEN) for room in (planes, shape[0] - 1 - planes)))
    depth, *across = np.median([source.widths for source in used], 0)
    radius = max(across) * (3 + 3.5 * half / depth)
    return np.array([2 * half + 1, *[min(2 * round(radius) + 1, (min(shape[1:]) - 2) | 1)] * 2])


def _carpet(levels: np.ndarray, light: np.ndarray) -> np.ndarray:
    """The part of each plane's level that is the beads' own, given the ``light`` seen above it.

    Out of focus, wide-field cones merge into an even carpet. It shows as a level that rises on both
    sides of the beads, by as much as their light falls. A true background does not mirror them.
    """
    lost, focus = light.max() - light, light.argmax()
    sides = [side for side in (np.s_[: focus + 1], np.s_[focus:]) if np.ptp(lost[side])]
    slopes = [np.cov(lost[side], levels[side])[0, 1] / lost[side].var(ddof=1) for side in sides]
    return np.clip(min(slopes, default=0), 0, 1) * lost


def _cell_means(rows: np.ndarray) -> np.ndarray:
    starts = np.arange(0, rows.shape[1], _CELL)
    return np.add.reduceat(rows, starts, 1) / np.diff(starts, append=rows.shape[1])


def _cell_sums(values: np.ndarray, side: int) -> np.ndarray:
    """The sums over squares in each plane. Those at the far edges may be smaller."""
    for axis in (2, 1):
        values = np.add.reduceat(values, np.arange(0, values.shape[axis], side), axis, np.float32)
    return values.astype(float)
