"""From a solution to the user's image: in their units and pixels, and at the stated resolution."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pnp_sv.base.gradients import without_gradient
from pnp_sv.sensor import Sample
from pnp_sv.sensor.sample import MIN_FLAT_FIELD
from pnp_sv.solvers.canvas import Canvas
from pnp_sv.solvers.measurement import FrameMeasurement, Measurement

# Deblurring raises the rms difference between the colours by less than this factor, a heuristic.
_LARGEST_COLOUR_GAIN = 10


def result_image(
    measurement: Measurement, x: Tensor, shrinkage: Tensor | None = None
) -> np.ndarray:
    """Return the ``(C, *space)`` image of a solution x, on the sensor's pixels.

    ``shrinkage`` is a map over the scene of the share that is to be the measurement itself.
    """
    sample = measurement.reference.sample
    image = differentiable_image(measurement, x, shrinkage)
    return _with_blank_regions(image, sample.unbinned or sample)


def differentiable_image(measurement: Measurement, x: Tensor, shrinkage: Tensor | None) -> Tensor:
    """Return the `result_image` as a tensor of double precision, without its blank regions."""
    frame = measurement.reference
    if shrinkage is not None:
        shrinkage = measurement.on_reference(shrinkage).clamp(0, 1)
    x = measurement.on_reference(x)
    return _render(frame, x, _sensor_canvas(frame, x), shrinkage)


def image_on_bins(measurement: Measurement, x: Tensor) -> np.ndarray:
    """Return the image of a solution on the pixels that it was solved on, which may be bins."""
    frame, x = measurement.reference, measurement.on_reference(x)
    return _with_blank_regions(_render(frame, x, _bin_canvas(frame, x)), frame.sample)


def deviation_on_sensor(frame: FrameMeasurement, deviation: np.ndarray) -> np.ndarray:
    """Interpolate a map of standard deviations from the bins to the sensor's pixels."""
    if (sample := frame.sample.unbinned) is None:
        return deviation
    canvas = _unbinned_canvas(frame, sample)
    # The map covers only the frame, and not the scene's margin.
    box = frame.model.frame_box([0] * len(frame.binning))
    positions = [axis - span.start for axis, span in zip(canvas.positions, box, strict=True)]
    widths = [0.0 if factor == 1 else 1.0 for factor in frame.binning]
    interpolated = replace(canvas, positions=positions).draw(torch.from_numpy(deviation), widths)
    return np.where(sample.unrestored, np.nan, interpolated.numpy())


def _render(
    frame: FrameMeasurement, x: Tensor, canvas: Canvas, shrinkage: Tensor | None = None
) -> Tensor:
    scene = frame.span * x[0].cpu().double()
    if frame.conditions.camera.correlation.between_colours:
        scene = _limit_colour(scene, frame.corrected.flat_fielded)
    points = frame.sample.points
    if points is not None:
        points = points[0].detach().cpu().double() / without_gradient(frame.model.gain)
    image = canvas.draw(scene, np.divide(frame.resolution, frame.binning), points)
    if shrinkage is not None:
        share = canvas.interpolate(shrinkage[0].cpu().double())
        image = image.lerp(canvas.interpolate(_measurement_as_scene(frame)), share)
    return frame.scale.low + image


def _sensor_canvas(frame: FrameMeasurement, x: Tensor) -> Canvas:
    unbinned = frame.sample.unbinned
    return _bin_canvas(frame, x) if unbinned is None else _unbinned_canvas(frame, unbinned)


def _bin_canvas(frame: FrameMeasurement, x: Tensor) -> Canvas:
    pixels = [np.arange(side) for side in frame.model.crop(x).shape[2:]]
    return Canvas.over(frame.model, pixels, [1] * len(pixels))


def _unbinned_canvas(frame: FrameMeasurement, unbinned: Sample) -> Canvas:
    pixels = [np.arange(side) for side in unbinned.y.shape[1:]]
    return Canvas.over(frame.model, pixels, frame.binning)


def _with_blank_regions(image: Tensor, sample: Sample) -> np.ndarray:
    values, unrestored = image.detach().numpy(), sample.unrestored
    return np.where(unrestored, sample.raw, values) if unrestored.any() else values


def _limit_colour(scene: Tensor, picture: np.ndarray) -> Tensor:
    """Desaturate a ``(C, *space)`` scene that has more colour than its measured picture allows.

    Noise that the colours share leaves their differences known far better than the problem's
    covariance says, since half of that counts as white. A prior would add a tint of its own there.
    """
    gray = scene.mean(0)
    measured_chroma = picture.var(0).mean() ** 0.5
    chroma = without_gradient((scene - gray).square().mean().sqrt())
    saturation = min(_LARGEST_COLOUR_GAIN * measured_chroma / (chroma + 1e-300), 1)
    return gray + (scene - gray) * saturation


def _measurement_as_scene(frame: FrameMeasurement) -> Tensor:
    """Return the flat-fielded measurement with its points, as a scene above the range's low end."""
    sample, model = frame.sample, frame.model
    # The flat-fielded image is smooth under the points, so with them it would be too bright.
    light = frame.light_and_picture[0] + torch.from_numpy(sample.point_light)
    flat_field = torch.from_numpy(sample.flat_field.clip(MIN_FLAT_FIELD))
    flat_fielded = model.sampling.inpainted(light / flat_field, ~sample.model.unobserved)
    picture = flat_fielded / model.gain - frame.low
    return model.to_scene(model.to_tensor(picture))[0].cpu().double()
