"""Recordings of the priors' simulator as users would have them, with solvers that they might run.

The uncertainty network is trained on these. Their probabilities and ranges are heuristics, meant
to span the data that users have.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from pnp_sv.kernels.smoothing import smooth
from pnp_sv.physics import Mosaic, ShiftVaryingBlur
from pnp_sv.physics.boundary import trailing_index
from pnp_sv.sensor import PoissonGaussian
from pnp_sv.sensor.operator_error import PHOTOGRAPHIC_DETAIL
from pnp_sv.solvers import DPIR, FISTA, RED, HQSplitting, RichardsonLucy, Solver, Wiener
from pnp_sv.training.draws import Draws, choose, log_uniform
from pnp_sv.training.images import Patches
from pnp_sv.training.periodic import PeriodicGrid
from pnp_sv.training.simulator import ImageSimulator, Recording, VolumeSimulator
from pnp_sv.training.specimens import Specimens

_FRAME_SIDE, _MARGIN = 104, 20
_SOLVER_PROBABILITIES = {
    DPIR: 0.72,
    HQSplitting: 0.05,
    RED: 0.02,
    FISTA: 0.06,
    RichardsonLucy: 0.09,
    Wiener: 0.06,
}
_COLOUR_SHARE, _STAR_FIELD_SHARE = 0.16, 0.2


class SimulatedCase(NamedTuple):
    """A measurement ``y``, a solver for it, and the ``(C, *space)`` scene before any blur."""

    solver: Solver
    y: Any
    truth: np.ndarray


class MeasurementSimulator:
    """Simulates measurements of pictures, of specimens, and of synthetic ``scenes``.

    ``images`` are ``(1 or 3, H, W)``, and ``specimens`` are ``(Z, H, W)``.
    """

    def __init__(
        self, images: Mapping[str, np.ndarray], specimens: Mapping[str, np.ndarray], scenes: int
    ) -> None:
        side, layers = _FRAME_SIDE + 2 * _MARGIN, Specimens(specimens, scenes)
        self._gray, self._colour = (
            kind(Patches(images, channels=channels, size=side, scenes=scenes), layers)
            for kind, channels in [(_WithStarFields, 1), (ImageSimulator, 3)]
        )
        volumes = Specimens(specimens, scenes // 2 + 1, axes=3)
        self._volumes = VolumeSimulator(volumes, torch.device("cpu"))

    def __identity__(self) -> tuple[Patches, Specimens]:
        return self._gray.patches, self._gray.specimens

    def image(self, rng: Generator) -> SimulatedCase:
        """A 2-D case. It is usually gray, and now and then has two frames to fuse."""
        simulator = self._colour if rng.random() < _COLOUR_SHARE else self._gray
        frame_count = 2 if rng.random() < 0.04 else 1
        return _as_case(rng, simulator.record(rng, 1), (_MARGIN, _MARGIN), frame_count)

    def volume(self, rng: Generator) -> SimulatedCase:
        recording = self._volumes.record(rng, 1)
        return _as_case(rng, recording, recording.margin, frame_count=1)


@dataclass(frozen=True)
class _WithStarFields(ImageSimulator):
    """A solver fits stars apart, so its prior sees few. Their errors must be learned too."""

    def _pictures(self, rng: Generator, count: int, grid: PeriodicGrid, held_out: bool) -> Tensor:
        if rng.random() >= _STAR_FIELD_SHARE:
            return super()._pictures(rng, count, grid, held_out)
        fields = [_star_field(rng, grid.shape[0]) for _ in range(count)]
        return torch.tensor(np.array(fields)).float()


def _star_field(rng: Generator, side: int) -> np.ndarray:
    """Stars on a smooth sky, each in one pixel or shared between four, as ``(1, side, side)``."""
    count = int(log_uniform(rng, 8, 300))
    decades = rng.uniform(0.3, 3)
    flux = 10 ** (-decades * rng.random(count) ** rng.uniform(0.5, 1))
    positions = rng.uniform(0, side, (2, count))
    samples_per_star = rng.choice([1, 1, 16])
    stars = np.zeros((1, side, side))
    for jitter in rng.uniform(-0.5, 0.5, (samples_per_star, 2, count)):
        pixels = (positions + jitter).astype(int) % side
        np.add.at(stars[0], tuple(pixels), flux / samples_per_star)
    stars = smooth(stars, _sometimes(rng.uniform(0.3, 0.8), rng, 0.2))
    sky = log_uniform(rng, 1e-4, 0.1) * np.linspace(1, rng.uniform(1, 1.5), side)
    return 100 * (stars + sky)  # However wide their PSF, the stars then span the range.


def _sometimes(value: float, rng: Generator, probability: float) -> float:
    """``value`` with this ``probability``, and otherwise zero."""
    return value if rng.random() < probability else 0.0


def _as_case(
    rng: Generator, recording: Recording, margin: tuple[int, ...], frame_count: int
) -> SimulatedCase:
    """Cut out the frame and the PSF. The first frame may also be saturated."""
    grid, camera = recording.grid, recording.camera
    inside = trailing_index(slice(width, -width) for width in margin)
    truth = recording.truth[0][inside].numpy()
    draws = Draws(rng, 1, len(margin), recording.y.device)
    repeats = (camera.record(draws, grid, recording.blurred) for _ in range(frame_count - 1))
    frames = [y[inside].numpy() for y in (recording.y, *repeats)]
    if rng.random() < 0.05:
        frames[0] = frames[0].clip(max=np.quantile(frames[0], rng.uniform(0.95, 0.999)))

    box = tuple(slice(2 * width + 1) for width in margin)
    psf = grid.image(recording.transfer).roll(margin, grid.axes)[0, 0][box].clamp_min(0).numpy()
    psf_error = float(recording.psf_error)
    operator: Any = ShiftVaryingBlur(
        psf,
        truth.shape[1:],
        pedestal=0,
        error=psf_error * PHOTOGRAPHIC_DETAIL,
        voxel_size=(recording.aspect, 1, 1) if len(margin) == 3 else None,
    )
    measured = recording.measured[inside].numpy()
    if not recording.is_mosaic:
        frames[0] = np.where(measured, frames[0], np.nan)
    elif frame_count == 1:
        operator = Mosaic(operator, "RGGB")
        frames[0] = np.where(measured, frames[0], 0).sum(1, keepdims=True)

    noise = PoissonGaussian(float(camera.gain), float(camera.read_variance) ** 0.5)
    settings = _random_settings(rng, None if camera.untidy else noise)
    if not psf_error and rng.random() < 0.4:
        settings["skip"] = "operator_error"
    solver = choose(rng, _SOLVER_PROBABILITIES)
    if frame_count > 1:
        return SimulatedCase(solver([operator] * frame_count, **settings), frames, truth)
    return SimulatedCase(solver(operator, **settings), frames[0], truth)


def _random_settings(rng: Generator, noise: PoissonGaussian | None) -> dict[str, Any]:
    """A solver's keywords, which are mostly left at their defaults."""
    settings: dict[str, Any] = {"noise": noise if rng.random() < 0.4 else None}
    if rng.random() < 0.08:
        settings["strength"] = log_uniform(rng, 0.5, 3)
    if rng.random() < 0.2:
        settings["resolution"] = _sometimes(rng.uniform(1.5, 5), rng, 0.3)
    return settings
