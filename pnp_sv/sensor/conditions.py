"""The conditions of a measurement: its camera, and the scale of its scene."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pnp_sv.kernels.smoothing import smooth
from pnp_sv.physics.linear import FunctionOperator
from pnp_sv.physics.model import ForwardModel, forward_model
from pnp_sv.sensor.camera import Camera, fit_camera
from pnp_sv.sensor.correction import CorrectedImage, Correction, correct_image
from pnp_sv.sensor.noise import PoissonGaussian
from pnp_sv.sensor.sample import Sample
from pnp_sv.sensor.scale import SceneScale, estimate_scale
from pnp_sv.sensor.stages import STAGES

# An image of unknown blur is taken to have a Gaussian PSF of this σ in pixels (a heuristic).
_SLIGHT_BLUR = 0.6


@dataclass(frozen=True)
class Conditions:
    """All that is estimated about a measurement before it is restored."""

    camera: Camera
    scale: SceneScale


@dataclass(frozen=True, kw_only=True)
class Assumptions:
    """What is known about a measurement beforehand. Whatever is None is estimated.

    Attributes:
        noise, saturation, data_range: The user's settings, which `Solver` documents.
        resolution: The FWHM that the user asks for along each axis, in the sensor's pixels.
        black: The value of a pixel without light, as a file states it.
        stages: The names of the stages that may act.
        reference_weight: The weight of a pixel with exactly this noise, or else the median.
        camera: The camera that the frames of a series share.
        scale: The scale that the blocks of a frame share.
        binning: The size of the bins that those blocks share.
    """

    noise: PoissonGaussian | None = None
    saturation: float | None = None
    black: float | None = None
    stages: frozenset[str] = frozenset(STAGES)
    data_range: tuple[float, float] | None = None
    resolution: tuple[float, ...] | None = None
    reference_weight: float | None = None
    camera: Camera | None = None
    scale: SceneScale | None = None
    binning: tuple[int, ...] | None = None


@torch.no_grad()
def estimate_conditions(
    samples: Sequence[Sample], given: Assumptions, correct: Correction = correct_image
) -> Conditions:
    """Fit the model of a measurement to ``samples``, for all that is not ``given``.

    A caller that needs a corrected image too can ``correct`` it through a cache.
    """
    pixels_per_bin = math.prod(samples[0].binning)
    noise = None if given.noise is None else given.noise.scaled(1 / pixels_per_bin)
    camera = given.camera or fit_camera(
        samples, noise, given.stages, given.reference_weight, given.black
    )

    def views() -> Iterator[tuple[Sample, CorrectedImage, ForwardModel, Tensor]]:
        for sample in samples:  # Only one corrected image is in memory at a time.
            corrected = correct(sample, camera)
            yield sample, corrected, sample.model, torch.from_numpy(corrected.flat_fielded)

    resolution = given.resolution
    if resolution is not None:  # A scale is stated in the sample's pixels, which may be bins.
        resolution = tuple(np.divide(resolution, samples[0].binning or 1).tolist())
    scale = given.scale or estimate_scale(views(), camera, given.data_range, resolution)
    return Conditions(camera, scale)


def estimate_noise(y: np.ndarray, model: ForwardModel | None = None) -> PoissonGaussian:
    """The noise of a ``(C, *space)`` image. Without a ``model``, its blur is taken to be slight."""

    def blur(x: Tensor) -> Tensor:
        return torch.from_numpy(smooth(x[0].numpy(), _SLIGHT_BLUR))[None]

    model = model or forward_model(FunctionOperator(blur, blur), torch.ones(1, *y.shape))
    sample = Sample.of(model, y, np.ones(y.shape), np.zeros(y.shape), screen=False)
    return fit_camera([sample], noise=None, stages=()).noise
