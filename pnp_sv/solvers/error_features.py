"""The features of each pixel from which the uncertainty network predicts its error.

The bundled network was trained on exactly these maps, in this order. To change one, or any number
in this module, is to train the network again.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from pnp_sv.base.devices import white_noise
from pnp_sv.base.filters import maximum_filter, spatial_axes
from pnp_sv.kernels.smoothing import smooth
from pnp_sv.sensor.sample import MIN_FLAT_FIELD
from pnp_sv.solvers.averages import local_mean
from pnp_sv.solvers.measurement import Measurement
from pnp_sv.solvers.problems.image import ImageProblem
from pnp_sv.solvers.problems.mosaic import MosaicProblem
from pnp_sv.solvers.problems.volume import VolumeProblem
from pnp_sv.solvers.rendering import image_on_bins

FEATURE_COUNT = 51
BOOTSTRAP_DRAWS = 5
_NEGLIGIBLE = 0.01  # Less than this share of the noise counts as nothing.
# The widest averages reach this many pixels, which is about as far as a block's halo.
_REGION_REACH = 16
_PROBES = 6  # The width of the local PSF is measured on so many draws of white noise.
_LEAST_WEIGHT = 1e-4  # No simulated pixel is noisier than this weight says.

Maps = Iterator[np.ndarray | float]


@dataclass(frozen=True, eq=False)
class ErrorFeatures:
    """The features of a solution x. All maps are ``(C, *space)``, on the pixels of the solve."""

    measurement: Measurement
    problem: ImageProblem
    x: Tensor

    def compute(self, solve: Callable[[ImageProblem], Tensor]) -> np.ndarray:
        """Return all features as ``(FEATURE_COUNT, C, *space)``, in half precision."""
        rng = np.random.default_rng(0)
        maps = chain(
            self._of_bootstrap(solve, rng),
            self._of_result(),
            self._of_data(),
            self._of_blur(rng),
            self._of_problem(),
        )
        features = np.empty((FEATURE_COUNT, *self._noise.shape), np.float16)
        for feature, values in zip(features, maps, strict=True):
            feature[:] = values
        return features

    @cached_property
    def image(self) -> np.ndarray:
        return image_on_bins(self.measurement, self.x)

    @cached_property
    def image_noise(self) -> np.ndarray:
        """The standard deviation of the measurement's noise, in the units of the `image`."""
        return float(self.measurement.reference.span) * self._noise.astype(float)

    def _of_bootstrap(
        self, solve: Callable[[ImageProblem], Tensor], rng: np.random.Generator
    ) -> Maps:
        """Yield the scatter and the bias of solutions for new noise."""
        problems = (
            resampled(self.problem, self.x, self._sigma, rng) for _ in range(BOOTSTRAP_DRAWS)
        )
        changes = np.array([self._change_to(solve(problem)) for problem in problems])
        scatter, bias = changes.std(0, ddof=1), changes.mean(0)
        del changes
        yield from _log_rms(scatter, 0.7, 2, regional=True)
        yield from _value_and_log_rms(bias, 1, 2.5, regional=True)

    def _of_result(self) -> Maps:
        """Yield the detail of the extended light, the light that was put back, and the points."""
        measurement, problem, x, noise = self.measurement, self.problem, self.x, self._noise
        frame = measurement.reference
        points_alone = image_on_bins(measurement, 0 * x)
        light = (self.image - points_alone) / float(frame.span)
        fine, coarse = smooth(light, 1), smooth(light, 2.5)
        yield from _value_and_log_rms((light - fine) / noise, 1, 2.5, regional=True)
        yield from _value_and_log_rms((fine - coarse) / noise, 2, regional=True)
        yield from _log_rms(_gradient_magnitude(light) / noise, 0, 1)
        yield from _log_rms(self._from_scene(x - problem.start) / noise, 1, 4)
        yield _log(self._from_scene(x - problem.lower_bound) / noise).clip(max=6)
        yield from _value_and_log_rms(self._change_to(measurement.with_lost_light(problem, x)), 2)
        restored = ~frame.sample.unrestored
        points = (points_alone - frame.conditions.scale.low) * restored / self.image_noise
        yield from _log_rms(points, 0, 0.7, 2, regional=True)
        yield _log(maximum_filter(points, 1, spatial_axes(points)))

    def _of_data(self) -> Maps:
        """Yield the measurement's detail, the residual, and how far the pixels are trusted."""
        problem, model = self.problem, self.problem.model
        start = self._from_scene(problem.start)
        yield from _log_rms((smooth(start, 1) - smooth(start, 2.5)) / self._noise, 3, regional=True)
        whitened = problem.residual(self.x) * problem.weights.sqrt() / self._sigma
        matched = self._from_scene(model.A_adjoint(whitened)) * float(model.psf_area) ** 0.5
        yield from _value_and_log_rms(matched, 2.5, regional=True)
        yield _log(smooth(self._from_sensor(whitened.square()), 3).clip(0) ** 0.5)
        reliability = self._from_sensor(problem.active_weights(whitened)) * self._noise_map**2
        for width in 0.7, 2.5:
            yield _log(smooth(reliability, width).clip(0, 2))
        yield _log(self._noise_map)
        yield np.log(self._sigma / 0.02)

    def _of_blur(self, rng: np.random.Generator) -> Maps:
        """Yield the power that the local PSF passes of white and of fine detail, and its losses."""
        problem, model = self.problem, self.problem.model
        powers = self.x.new_zeros(2, *problem.y.shape)
        for _ in range(_PROBES):
            white = rng.standard_normal(self.x.shape[1:], np.float32)
            for power, probe in zip(powers, (white, white - smooth(white, 1)), strict=True):
                power += model.A(model.to_tensor(probe)).square() / _PROBES
        for power in powers:
            yield np.log(100 * self._from_sensor(local_mean(power, _REGION_REACH)).clip(1e-6)) / 2
        backprojected = self._from_scene(model.A_adjoint(model.flat_field))
        sensitivity = backprojected * self._noise.size / problem.y.numel()
        yield 3 * (1 - sensitivity).clip(-1, 1)

    def _of_problem(self) -> Maps:
        """Yield the numbers that are the same at every pixel."""
        frame = self.measurement.reference
        yield isinstance(self.problem, VolumeProblem)
        yield isinstance(self.problem, MosaicProblem)
        yield self.x.shape[1] == 3
        yield self.problem.frame_count > 1
        yield min(frame.resolution[-1] / frame.binning[-1], 8) / 2

    @property
    def _sigma(self) -> float:
        """The typical noise, without the user's strength."""
        return float(self.problem.sigma) / self.measurement.reference.strength

    @cached_property
    def _noise_map(self) -> np.ndarray:
        noise_map = self.problem.noise_map
        return self._from_sensor(self.x.new_ones(()) if noise_map is None else noise_map.on_sensor)

    @cached_property
    def _noise(self) -> np.ndarray:
        """The standard deviation of the flat-fielded measurement, in the units of x."""
        flat_field = self._from_sensor(self.problem.model.flat_field)
        return self._sigma * self._noise_map / flat_field.clip(MIN_FLAT_FIELD)

    def _change_to(self, other_x: Tensor) -> np.ndarray:
        """Return the change that another solution makes in the image, over the noise."""
        change = image_on_bins(self.measurement, other_x) - self.image
        return (change / self.image_noise).astype(np.float32)

    def _from_scene(self, values: Tensor) -> np.ndarray:
        model = self.problem.model
        return model.to_array(model.crop(values.expand_as(self.x))).astype(np.float32)

    def _from_sensor(self, values: Tensor) -> np.ndarray:
        return self._from_scene(self.problem.model.to_scene(values.expand_as(self.problem.y)))


def resampled(
    problem: ImageProblem, x: Tensor, sigma: float, rng: np.random.Generator
) -> ImageProblem:
    """Return the problem of a new measurement of the scene x, with a typical noise of ``sigma``.

    Pixels that are left out or clipped stay as they are.
    """
    model = problem.model
    used = (problem.weights > 0).expand_as(problem.y)
    if problem.clipped is not None:
        used = used & ~problem.clipped
    noise = sigma * white_noise(rng, problem.y) * problem.weights.clamp_min(_LEAST_WEIGHT).rsqrt()
    y_change = used * (model.A(x) + noise - problem.y)

    # The first estimate is smooth where the pixels have little weight, and stays so.
    flat_field = model.flat_field.clamp_min(MIN_FLAT_FIELD)
    start_change = y_change * problem.reliability.clamp_max(1) / flat_field
    picture = model.sampling.interpolated(model.to_array(start_change))
    if isinstance(problem, VolumeProblem):  # A volume starts smooth, and above its lower bound.
        start = problem.project(problem.start + model.to_scene(model.to_tensor(smooth(picture, 1))))
    else:
        start = problem.start + model.to_scene(model.to_tensor(picture))
    return replace(problem, y=problem.y + y_change, start=start)


def _log_rms(values: np.ndarray, *widths: float, regional: bool = False) -> Maps:
    """Yield the log of the rms in Gaussian windows of these ``widths``.

    With ``regional``, also yield it for a wide region, and the region's mean of the first log,
    which a few large values do not dominate.
    """
    squares = np.square(values, dtype=np.float32)
    logs = [_log(smooth(squares, width) ** 0.5) for width in widths]
    yield from logs
    if regional:
        stacked = torch.from_numpy(np.stack([squares, logs[0]]))
        mean_square, mean_log = local_mean(stacked, _REGION_REACH).numpy()
        yield _log(mean_square**0.5)
        yield mean_log


def _value_and_log_rms(values: np.ndarray, *widths: float, regional: bool = False) -> Maps:
    yield np.arcsinh(3 * values)
    yield from _log_rms(values, *widths, regional=regional)


def _gradient_magnitude(image: np.ndarray) -> np.ndarray:
    squares = np.zeros_like(image)
    for axis in spatial_axes(image):
        if image.shape[axis] > 1:
            squares += np.gradient(image, axis=axis) ** 2
    return np.sqrt(squares)


def _log(values: np.ndarray) -> np.ndarray:
    return np.log(abs(values) + _NEGLIGIBLE)
