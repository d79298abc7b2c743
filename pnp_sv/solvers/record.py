"""The record of what was given or estimated for a frame, which becomes `Result.settings`."""

import math
from typing import TYPE_CHECKING, Any

from pnp_sv.sensor.stages import STAGES

if TYPE_CHECKING:
    from pnp_sv.solvers.measurement import FrameMeasurement


def settings_record(frame: "FrameMeasurement") -> dict[str, Any]:
    """Describe a frame in terms of the sensor's pixels.

    If it was binned, the noise is that of white pixels which would give the bins theirs.
    """
    sample, corrected = frame.sample, frame.corrected
    camera, scale = frame.conditions.camera, frame.conditions.scale
    correlation = camera.correlation
    pixels_per_bin = math.prod(frame.binning)
    noise = camera.noise if sample.unbinned is None else camera.noise.scaled(pixels_per_bin)
    sensor_variance = correlation.peak_factor * corrected.noise_variance
    model_variance = (corrected.variance - sensor_variance)[sample.measured]
    left_out = (sample.unbinned or sample).left_out
    zeros = (0.0,) * len(frame.binning)
    return {
        "textbook": frame.textbook,
        "resolution": frame.resolution,
        "downsampling": frame.binning,
        "noise": noise if noise.gain else noise.read_noise,
        "typical_noise": pixels_per_bin**0.5 * scale.typical_noise,
        "noise_correlation": correlation.between_neighbours or zeros,
        "colour_correlation": correlation.between_colours,
        "stripes": correlation.stripes or zeros,
        "offset": camera.offset,
        "saturation": sample.saturation if sample.clipped.any() else None,
        "operator_error": float(max(model_variance.mean(), 0) ** 0.5),
        "light_in_points": pixels_per_bin * float(sample.point_light.sum()),
        "strength": frame.strength,
        "data_range": (scale.low, scale.high),
        "left_out": {cause: int(pixels.sum()) for cause, pixels in left_out.items()},
        "stages": _active_stages(frame),
    }


def has_estimated_offset(frame: "FrameMeasurement") -> bool:
    given_noise = frame.assumptions.noise
    return frame.conditions.camera.offset != (given_noise.offset if given_noise else 0)


def _active_stages(frame: "FrameMeasurement") -> list[str]:
    """Name the stages that change this result. Whether a misfit counts is decided by the solve."""
    sample, camera = frame.sample, frame.conditions.camera
    active = {
        "faults": bool((sample.unbinned or sample).left_out.keys() - {"NaN"}),
        "offset": has_estimated_offset(frame),
        "noise_correlation": bool(camera.correlation),
        "operator_error": camera.operator_error > 0,
        "downsampling": sample.unbinned is not None,
        "points": sample.points is not None,
        "reweighting": frame.problem.reweighted,
        "faint_light": sample.y.ndim == 3,
        "lost_light": True,
    }
    return [name for name in STAGES if name in frame.assumptions.stages and active.get(name)]
