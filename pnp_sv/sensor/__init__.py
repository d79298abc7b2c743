"""What the camera did: noise, offset, clipping and defects, as frozen `Conditions`.

    y = gain · Poisson(A x / gain) + offset + read noise + the operator's error,

with some pixels clipped and some simply wrong. x is extended light plus points.
"""

from pnp_sv.sensor.camera import Camera
from pnp_sv.sensor.conditions import Assumptions, Conditions, Scale, estimate_conditions, noise_of
from pnp_sv.sensor.noise import PoissonGaussian, simulate
from pnp_sv.sensor.sample import NoDataError, Sample

__all__ = [
    "Assumptions",
    "Camera",
    "Conditions",
    "NoDataError",
    "PoissonGaussian",
    "Sample",
    "Scale",
    "estimate_conditions",
    "noise_of",
    "simulate",
]
