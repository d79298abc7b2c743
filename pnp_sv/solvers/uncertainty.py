"""The standard deviation of each pixel of a result.

A parametric bootstrap blurs the result, adds new noise and solves again. That shows the noise in a
result, and what the solver loses of a scene like it. It cannot show the detail that the result
lacks already, which is most of the error. So a small network takes the bootstrap and the result's
own detail around a pixel, all relative to the noise there, and gives the standard deviation. It is
trained on simulated measurements, for two standard deviations to cover 95% of the errors.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from pnp_sv.denoisers.networks.network import Trainable
from pnp_sv.solvers.error_features import FEATURE_COUNT, ErrorFeatures
from pnp_sv.solvers.measurement import Measurement
from pnp_sv.solvers.problems.image import ImageProblem
from pnp_sv.solvers.rendering import deviation_on_sensor

WEIGHTS = Path(__file__).with_name("uncertainty.safetensors")
_PIXELS_AT_ONCE = 2**16


class UncertaintyNet(Trainable):
    """Maps a pixel's features to the log of its standard deviation over the noise."""

    def __init__(self, *, channels: int = 1, width: int = 96) -> None:
        super().__init__(channels, width=width)
        self.layers = nn.Sequential(
            nn.Linear(FEATURE_COUNT, width),
            nn.SiLU(),
            nn.Linear(width, width),
            nn.SiLU(),
            nn.Linear(width, 1),
        )
        self.direct = nn.Linear(FEATURE_COUNT, 1)

    def forward(self, features: Tensor) -> Tensor:
        return (self.layers(features / 2) + self.direct(features / 8))[..., 0]


@torch.no_grad()
def standard_deviation(
    measurement: Measurement,
    problem: ImageProblem,
    x: Tensor,
    solve: Callable[[ImageProblem], Tensor],
) -> np.ndarray:
    """Return a map for the user's image of a solution x. It is NaN where that was not restored."""
    if not problem.model.preserves_positivity:
        raise ValueError("an uncertainty needs an operator that only moves light, as a blur does")
    features = ErrorFeatures(measurement, problem, x)
    network = UncertaintyNet.bundled(WEIGHTS)
    pixels = torch.from_numpy(features.compute(solve)).flatten(1).T
    log_ratio = torch.cat([network(batch.float()) for batch in pixels.split(_PIXELS_AT_ONCE)])
    noise = features.image_noise
    deviation = noise * log_ratio.exp().numpy().reshape(noise.shape)
    # Far from what it was trained on, a network can say anything. No error is wider than the scene.
    frame = measurement.reference
    deviation = np.minimum(deviation, max(float(frame.span), np.ptp(features.image)))
    return deviation_on_sensor(frame, np.where(frame.sample.unrestored, np.nan, deviation))
