"""The statistical model of a measurement, and an estimator for each of its terms.

    y = gain · Poisson(A x / gain) + offset + read noise + the operator's error

Some pixels are also clipped, and some are simply wrong. The scene x is extended light plus point
sources. A measurement passes through three steps, each of which builds a frozen object:

1. `Sample.of` screens the pixels, for which it needs no model of the noise.
2. `estimate_conditions` fits the `Camera`, and finds the scene's range and resolution.
3. `correct_image` takes off what is not extended light, and gives each pixel a variance.

Many decisions are soft. A pair of thresholds ``(start, end)`` is a linear ramp from 0 to 1, so that
a small change in the data makes a small change in the result.
"""

from pnp_sv.sensor.camera import Camera
from pnp_sv.sensor.conditions import Assumptions, Conditions, estimate_conditions, estimate_noise
from pnp_sv.sensor.noise import PoissonGaussian, simulate
from pnp_sv.sensor.sample import NoDataError, Sample
from pnp_sv.sensor.scale import SceneScale

__all__ = [
    "Assumptions",
    "Camera",
    "Conditions",
    "NoDataError",
    "PoissonGaussian",
    "Sample",
    "SceneScale",
    "estimate_conditions",
    "estimate_noise",
    "simulate",
]
