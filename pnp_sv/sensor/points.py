"""Stars and puncta: the second component of a scene, which is sparse and positive.

A denoiser cannot follow a point that is far brighter than its ground, and leaves a dark ring. Such
points are therefore fitted first, over a smooth ground, and the prior sees what remains. Hook and
Lucy, "Image Restorations of High Photometric Quality", split a scene in two for the same reason.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from pnp_sv.base.filters import maximum_filter, smooth
from pnp_sv.physics.model import ForwardModel
from pnp_sv.sensor.peaks import Peaks

# The descent steps of each round. The first fits single pixels, which is quick.
_STEPS = (4, 8, 10, 10, 10, 10)
# How freely a point's light may move to the next pixels, and to those that the residual asks for.
_DIFFUSION, _GROWTH = 0.1, 0.3


def ground_width(model: ForwardModel) -> float:
    """That of the Gaussian which separates points from the ground under them."""
    return max(0.75 * model.spot_radius, 1.2)


@dataclass(frozen=True, eq=False)
class PointFit:
    """Points over a free ground in each small window of ``y``, with ``weights`` of up to 1."""

    model: ForwardModel
    y: np.ndarray
    weights: np.ndarray

    @cached_property
    def coverage(self) -> np.ndarray:
        return smooth(self.weights, ground_width(self.model)).clip(1e-3)

    def ground(self, image: np.ndarray) -> np.ndarray:
        return smooth(self.weights * image, ground_width(self.model)) / self.coverage

    def refined(self, points: Tensor, guide: Tensor, steps: int) -> Tensor:
        """Accelerated projected descent on the misfit.

        Each pixel's step is in proportion to the ``guide``, as in De Pierro, "A Modified
        Expectation Maximization Algorithm for Penalized Likelihood Estimation in Emission
        Tomography". Any guide gives a safe step, and the points' own light keeps them sparse.
        """
        model, width, ahead = self.model, ground_width(self.model), points
        area = (2 * model.spot_radius + 1) ** (self.y.ndim - 1)
        curvature = model.At(model.tensor(self.weights) * model.A(guide))
        step = guide / curvature.clamp_min(1e-4 * curvature.max() / area + 1e-30)
        for k in range(steps):
            misfit = self.y - model.array(model.A(ahead)).astype(np.float32)
            detail = misfit - smooth(self.ground(misfit), width)
            pull = model.At(model.tensor(self.weights * detail))
            previous, points = points, ahead.addcmul(step, pull).clamp_min(0)
            ahead = points.lerp(previous, -k / (k + 3))
        return points


def find_points(
    model: ForwardModel, y: np.ndarray, known: np.ndarray, clipped: np.ndarray, grain: float
) -> Tensor | None:
    """The scene of the points in the ``(C, *space)`` image ``y``, if it has any.

    Only ``known`` pixels are fitted, though ``clipped`` ones guide the search too. ``grain`` is the
    least that the noise can be. Each round adds the peaks of what is still unexplained, and refits
    all points.
    """
    width, scale = ground_width(model), float(np.ptp(y)) or 1.0
    y, grain = ((y - y.min()) / scale).astype(np.float32), max(grain / scale, 1e-6)
    fit = PointFit(model, y, known.astype(np.float32))

    def matched(image: np.ndarray) -> np.ndarray:
        """The detail of ``image``, carried back to the scene. A point gives a peak at its place."""
        return model.array(model.At(model.tensor(image - smooth(image, width))))

    def aligned(light: np.ndarray) -> Tensor:
        """One colour of a mosaic has too few pixels to place a point, so all share its shape."""
        if model.sampling.tile is not None:
            colour = smooth(light, width)
            light = light.sum(0) * colour / colour.sum(0).clip(1e-30)
        return model.tensor(light)

    peaks = Peaks.through(model, known | clipped, grain)
    residual, response = y, matched(y)
    shares = heights = kept = 0 * peaks.seen
    light = 0 * response
    for steps in _STEPS:
        # A point's light lies within a pixel of its peak. What a resolved object leaves around
        # itself is no new point.
        support = maximum_filter(heights > 0, 1)
        resolved = maximum_filter((heights > 0) * (1 - shares), round(3 * peaks.ring) // 2)
        new = peaks.noticed(response.mean(0), kept.sum()) * ~support * (1 - resolved)
        if not (new.any() or support.any()):
            return None
        grown = light + _DIFFUSION * smooth(light, 0.8) + _GROWTH * response.clip(0)
        heights = heights + (new > 0) * response.mean(0)
        guide = support * grown + (new > 0) * response.clip(0)
        points = fit.refined(aligned(light), aligned(guide), steps)
        last, residual = residual, y - model.array(model.A(points))
        residual = model.sampling.interpolated(np.where(known, residual, fit.ground(residual)))
        response, light = matched(residual), model.array(points)
        shares = shares + peaks.compact(
            model, new, light, residual, model.sampling.interpolated(1.0 * known)
        )
        if not (kept := peaks.confirmed(shares, heights, response.mean(0))).any():
            return None
        if abs(residual - last).max() < grain:
            break
    light = light * maximum_filter(kept, 1)
    return model.tensor(scale * smooth(light, peaks.least_size(kept, heights, response.mean(0))))
