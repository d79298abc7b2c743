"""Point sources, such as stars and puncta: the component of a scene that is sparse and positive.

A denoiser cannot follow a point that is far brighter than its surroundings, and leaves a dark ring.
Such points are therefore fitted first, and the prior sees what remains. Hook and Lucy, "Image
Restorations of High Photometric Quality", split a scene in two for the same reason.

The model is y = A points + a smooth local background. The estimator is greedy: each round detects
the peaks of a matched filter on the residual, and refits all points by non-negative least squares.
`pnp_sv.sensor.peaks` decides which peaks are points.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from pnp_sv.base.filters import maximum_filter
from pnp_sv.kernels.smoothing import smooth
from pnp_sv.physics.data_step import safe_ratio
from pnp_sv.physics.model import ForwardModel
from pnp_sv.sensor.peaks import PeakTests, reject_resolved
from pnp_sv.sensor.roughness import in_single_precision

# These numbers are heuristics.
# The descent steps of each round. The first round fits single pixels, which is quick.
_STEPS_PER_ROUND = (4, 8, 10, 10, 10, 10)
# A pixel's step grows with its light, with this fraction of the light within about a pixel, and
# with this fraction of the matched filter's response. The last two let a point move.
_DIFFUSION, _DIFFUSION_WIDTH = 0.1, 0.8
_GROWTH = 0.3
# A colour of a mosaic tells its own flux if its pixels get this much of their fair share of it.
_WELL_SEEN = 0.2


def local_background_width(model: ForwardModel) -> float:
    """The σ in pixels of the Gaussian that separates points from their background (a heuristic)."""
    return max(0.75 * model.psf_radius, 1.2)


@dataclass(frozen=True, eq=False)
class PointFit:
    """The least-squares fit of points to ``y``, with a free constant background in each window.

    The windows are Gaussians of `local_background_width`, and the ``weights`` are at most 1.
    """

    model: ForwardModel
    y: Tensor
    weights: Tensor

    def local_background(self, image: Tensor) -> Tensor:
        """The weighted mean of ``image`` in the window around each pixel."""
        return self._window_mean(self.weights * image).div_(self._mean_weight)

    def refine(self, points: Tensor, step_shape: Tensor, steps: int) -> Tensor:
        """Improve the scene ``points`` by accelerated projected gradient descent.

        Each pixel's step is in proportion to ``step_shape``, by the separable surrogate of De
        Pierro, "A Modified Expectation Maximization Algorithm for Penalized Likelihood Estimation
        in Emission Tomography". Any shape gives a safe step, and that of the points themselves
        keeps them sparse.
        """
        model = self.model
        spot_area = (2 * model.psf_radius + 1) ** (self.y.ndim - 2)
        curvature = model.A_adjoint(self.weights * model.A(step_shape))
        step = step_shape / curvature.clamp_min(1e-4 * curvature.max() / spot_area + 1e-30)
        extrapolated = points
        for k in range(steps):
            residual = self.y - model.A(extrapolated)
            residual -= self._window_mean(self.local_background(residual))
            descent = model.A_adjoint(residual.mul_(self.weights))
            previous = points
            points = extrapolated.addcmul(step, descent).clamp_min_(0)
            extrapolated = points.lerp(previous, -k / (k + 3))  # This is Nesterov's momentum.
        return points

    @cached_property
    def _mean_weight(self) -> Tensor:
        return self._window_mean(self.weights).clamp_min(1e-3)

    def _window_mean(self, image: Tensor) -> Tensor:
        return smooth(image[0], local_background_width(self.model))[None]


def find_points(
    model: ForwardModel, y: np.ndarray, known: np.ndarray, clipped: np.ndarray, min_noise: float
) -> Tensor | None:
    """The scene of the point sources in a ``(C, H, W)`` image, or None if it has none.

    Only ``known`` pixels are fitted, though ``clipped`` ones guide the search too. ``min_noise`` is
    a lower bound on the noise's standard deviation.
    """
    image_range, y = in_single_precision(y)
    min_noise = max(min_noise / image_range, 1e-6)
    sampling, width = model.sampling, local_background_width(model)
    fit = PointFit(model, model.to_tensor(y), model.to_tensor(known))
    tests = PeakTests.for_model(model, known | clipped, min_noise)

    # The share of a pixel's colours that can be interpolated from known ones.
    known_share = sampling.interpolated(known.astype(np.float32)).mean(0)

    def as_array(images: Tensor) -> np.ndarray:
        return images[0].cpu().numpy()  # It keeps the working precision, which is the faster.

    def matched_filter(image: np.ndarray) -> np.ndarray:
        """Back-project the high-passed ``image``. A point gives a peak at its place."""
        return as_array(model.A_adjoint(model.to_tensor(image - smooth(image, width))))

    def as_scene(light: np.ndarray) -> Tensor:
        return model.to_tensor(sampling.with_common_shape(light, width))

    response = matched_filter(y)
    mean_response = response.mean(0)
    points = np.zeros_like(response)
    # These maps are 0 but at the peaks. They hold each one's response when it was detected, its
    # score after the test of its size, and its score against the latest residual.
    heights = scores = confirmed = np.zeros_like(mean_response)
    for steps in _STEPS_PER_ROUND:
        # A point's light lies within a pixel of its peak. The residual around a resolved object
        # must not be taken for new points.
        support = maximum_filter(heights > 0, 1)
        new_scores = tests.detect(mean_response, confirmed.sum()) * ~support
        if (resolved := (heights > 0) * (1 - scores)).any():
            new_scores *= 1 - maximum_filter(resolved, round(3 * tests.ring_radius) // 2)
        is_new = new_scores > 0
        if not (is_new.any() or support.any()):
            return None
        heights = heights + is_new * mean_response

        wanted = response.clip(0)
        mobility = points + _DIFFUSION * smooth(points, _DIFFUSION_WIDTH) + _GROWTH * wanted
        step_shape = support * mobility + is_new * wanted
        scene = fit.refine(as_scene(points), as_scene(step_shape), steps)
        if sampling.is_mosaic:
            scene = _with_unseen_colours_limited(model, scene)
        points = as_array(scene)

        misfit = fit.y - model.A(scene)
        misfit = misfit.where(fit.weights > 0, fit.local_background(misfit))
        residual = sampling.interpolated(as_array(misfit))
        response = matched_filter(residual)
        previous_response, mean_response = mean_response, response.mean(0)

        scores = scores + reject_resolved(model, new_scores, points, residual, known_share)
        confirmed = tests.confirm(scores, heights, mean_response)
        if not confirmed.any():
            return None
        if tests.have_settled(confirmed, mean_response, previous_response):
            break

    points = points * maximum_filter(confirmed, 1)
    # A point is drawn no smaller than the data can show it to be.
    size = tests.smallest_resolved_width(confirmed, heights, mean_response)
    return model.to_tensor(image_range * smooth(points, size))


def _with_unseen_colours_limited(model: ForwardModel, points: Tensor) -> Tensor:
    """Keep a colour that a mosaic hardly sees of a point from outshining those that it does see.

    Under a narrow PSF, the nearest pixels of a colour may get only a hundredth of a point's light.
    Any other light there would then be fitted by a point a hundred times too bright.
    """
    sites, image = model.to_tensor(model.sampling.sites), model.A(points)
    fair_energy = model.A_adjoint(image) * sites.mean((2, 3), keepdim=True)
    seen = (safe_ratio(model.A_adjoint(sites * image), fair_energy) / _WELL_SEEN).clamp(0, 1)
    common = safe_ratio((seen**2 * points).sum(1, keepdim=True), (seen**2).sum(1, keepdim=True))
    return points.minimum(common.lerp(points, seen))
