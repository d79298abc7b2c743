"""From a measurement in the user's units to a `Problem`."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from pnp_sv.solvers import levels
from pnp_sv.solvers.filters import fill, smooth
from pnp_sv.solvers.measurement import Measurement
from pnp_sv.solvers.misfit import fitted_variance
from pnp_sv.solvers.model import Model
from pnp_sv.solvers.problem import Problem
from pnp_sv.solvers.screening import Assumptions, Screened, screen

# As shares of the intensity range: the noise of single precision, and a bound that binds nothing.
_SMALLEST_SIGMA, _FAR_BELOW = 1e-5, -100.0
# The rms fine detail of a photograph, for which operators state their error.
_PHOTOGRAPHIC_DETAIL = 0.05


def prepare(
    model: Model, given: Assumptions, y: np.ndarray, trust: np.ndarray, background: np.ndarray
) -> Measurement:
    """Read the noise, the bad pixels and the levels of one ``(C, H, W)`` image."""
    seen = screen(model, given, y, trust > 0)
    y, flat = (seen.y - background) / model.gain, model.array(model.flat)
    deviation = float(np.sqrt(np.median(seen.variance))) / model.gain
    blur, bounded = model.psfs is not None, given.nonnegative and model.carries_light

    # `level` is the measurement as a picture of the scene: flat-fielded, and without the pedestal.
    plain = y if seen.bright is None else fill(y, seen.trusted)
    found = given.pedestal
    if found is None and given.screen and model.carries_light:
        found = levels.pedestal(plain, flat)
    pedestal = found or 0.0
    if model.carries_light:
        level = fill((plain - pedestal) / np.maximum(flat, 0.05), ~model.blind)
    else:
        level = model.array(model.At(model.tensor(plain)))
    tilt = levels.gradient(level) if blur and given.screen and not given.data_range else None
    level = level if tilt is None else level - tilt
    if given.data_range is None:
        low, high = levels.intensity_range(level, deviation, abs(plain).max())
    else:
        low, high = (value - pedestal for value in given.data_range)
    scale = high - low

    def in_scene(values: Any) -> Tensor:
        if np.ndim(values) == 0:
            return model.like.new_tensor(values / scale)
        standard = model.tensor(values / scale)
        return model.lift(standard) if model.carries_light else standard

    data, known = model.tensor((y - pedestal - low * flat) / scale), in_scene(0.0)
    bound = levels.no_light(plain, deviation) - pedestal if bounded else -np.inf
    if tilt is not None:
        known, bound = in_scene(tilt), bound - tilt
        data = data - model.A(known)
    ground = None
    if bounded and blur and given.dark is not False:
        ground = levels.dark_ground(level, deviation, 2 * model.reach, known=bool(given.dark))
    bound = bound if ground is None else np.maximum(ground, bound)

    unit = scale * model.gain
    variance = seen.variance / unit**2 / np.where(seen.valid, trust, 1)
    least = _operator_variance(model, level / scale, variance) + _SMALLEST_SIGMA**2
    variance = variance + least
    problem = Problem(
        model,
        data,
        start=in_scene(level - low),
        lower=in_scene(np.maximum(bound - low, _FAR_BELOW * scale)),
        scale=scale,
        background=model.tensor(background / unit) if background.any() else 0.0,
        **_weigh(model, seen, variance, given.strength),
    )
    error = 0.0
    if ground is not None and given.screen:
        # Blank ground has no noise to fit, and says nothing about it.
        lit = seen.trusted & (plain > plain.min() + 1e-6 * scale)
        fitted = fitted_variance(problem, variance, lit if lit.any() else seen.trusted)
        fitted = np.maximum(fitted, variance if given.noise else least)
        problem = replace(problem, **_weigh(model, seen, fitted, given.strength))
        error = max(float(np.mean(fitted - variance)), 0) ** 0.5

    problem.chosen |= {
        "noise": seen.noise if seen.noise.gain else seen.noise.read_noise,
        "operator_error": error * unit,
        "typical_noise": problem.sigma / given.strength * unit,
        "strength": given.strength,
        "data_range": (pedestal + low, pedestal + high),
        "left_out": seen.left_out,
        "bright_sources": seen.bright is not None,
        "dark_ground": ground is not None,
        "pedestal": found,
        "gain": model.gain,
    }
    return Measurement(
        problem,
        zero=pedestal + low,
        gradient=known,
        bright=0.0 if seen.bright is None else seen.bright.scene / unit,
        counted=model.tensor(seen.trusted) if bounded else None,
        dark=ground is not None,
        resolution=given.resolution,
    )


def _operator_variance(model: Model, image: np.ndarray, noise: np.ndarray) -> np.ndarray | float:
    """An operator's stated error, placed where the image has detail for a wrong PSF to act on."""
    if not model.error:
        return 0.0
    width = max(model.spot_radius, 3)  # A wide blur leaves no finer detail to see.
    detail = np.maximum(smooth((image - smooth(image, width)) ** 2, width) - noise, 0)
    return model.error**2 * detail / max(detail.mean(), _PHOTOGRAPHIC_DETAIL**2)


def _weigh(model: Model, seen: Screened, variance: np.ndarray, strength: float) -> dict[str, Any]:
    """A problem's ``sigma`` and ``weights``. No pixel counts for more than fifty typical ones."""
    typical = float(min(variance[seen.trusted].mean(), 2 * np.median(variance[seen.trusted])))
    weights = np.where(seen.valid, typical / np.maximum(variance, 0.02 * typical), 0)
    return {
        "sigma": strength * typical**0.5,
        "weights": model.tensor(weights) if np.ptp(weights) > 1e-6 else model.like.new_ones(()),
    }
