"""How far each pixel of a result may be from the scene.

A parametric bootstrap blurs the result, adds new noise and solves again. That shows the noise in a
result, and what the solver loses of a scene like it. It cannot show the detail that the result
lacks already, which is most of the error. So a small network takes the bootstrap and the result's
own detail around a pixel, all relative to the noise there, and gives the standard deviation. It is
trained on simulated measurements, for two of them to cover 95% of the errors.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from pnp_sv.base.filters import maximum_filter, smooth, spatial_axes
from pnp_sv.denoisers.networks.network import Trainable
from pnp_sv.solvers.fusion.measurement import Fusion
from pnp_sv.solvers.measurement import Measurement
from pnp_sv.solvers.problem import Problem, local_mean

WEIGHTS = Path(__file__).with_name("uncertainty.safetensors")
#: The bootstrap's solves, and the number of `clues`.
DRAWS, CLUES = 5, 51
# Less than this share of the noise counts as nothing.
_NOTHING = 0.01
# The reach of the widest averages, in pixels. That of a block's halo is about the same.
_WIDE = 16
_PROBES = 6  # Draws of white detail, by which the PSF's width is measured.
_PIXELS_AT_ONCE = 2**16


class UncertaintyNet(Trainable):
    """From ``(..., CLUES)`` to the log of the standard deviation over the noise."""

    def __init__(self, *, channels: int = 1, width: int = 96) -> None:
        super().__init__(channels, width=width)
        self.layers = nn.Sequential(
            *(nn.Linear(CLUES, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()),
            nn.Linear(width, 1),
        )
        self.direct = nn.Linear(CLUES, 1)

    def forward(self, clues: Tensor) -> Tensor:
        return (self.layers(clues / 2) + self.direct(clues / 8))[..., 0]


@torch.no_grad()
def deviation(
    measurement: Measurement | Fusion, x: Tensor, solve: Callable[[Problem], Tensor]
) -> np.ndarray:
    """That of the user's image of a solution ``x``. It is NaN where that was not restored."""
    if not measurement.problem.model.carries_light:
        raise ValueError("an uncertainty needs an operator that only moves light, as a blur does")
    found, noise = clues(measurement, x, solve)
    rows = torch.from_numpy(found).flatten(1).T.split(_PIXELS_AT_ONCE)
    ratio = torch.cat([UncertaintyNet.bundled(WEIGHTS)(own.float()) for own in rows]).exp()
    # Far from what it was trained on, a network can say anything. No error is wider than the scene.
    widest = max(float(measurement.span), np.ptp(measurement.scene(x)))
    spread = np.minimum(noise * ratio.numpy().reshape(noise.shape), widest)
    return np.where(measurement.untouched, np.nan, spread)


def clues(
    measurement: Measurement | Fusion, x: Tensor, solve: Callable[[Problem], Tensor]
) -> tuple[np.ndarray, np.ndarray]:
    """``(CLUES, C, *space)`` maps that tell of the error in ``x``, and the noise in the scene."""
    problem, rng = measurement.problem, np.random.default_rng(0)
    model, span = problem.model, float(measurement.span)
    sigma = float(problem.sigma) / measurement.strength

    def framed(scene: Tensor) -> np.ndarray:
        return model.array(model.crop(scene.expand_as(x))).astype(np.float32)

    def lifted(image: Tensor) -> np.ndarray:
        return framed(model.to_scene(image.expand_as(problem.y)))

    grain = lifted(x.new_ones(()) if problem.grain is None else problem.grain)
    noise = sigma * grain / lifted(model.flat).clip(0.05)
    level = span * noise.astype(float)
    plain, empty = measurement.scene(x), measurement.scene(0 * x)

    def relative(scene: Tensor) -> np.ndarray:
        """The change that ``scene`` in place of x makes in the user's image, over the noise."""
        return ((measurement.scene(scene) - plain) / level).astype(np.float32)

    def maps() -> Iterator[np.ndarray | float]:
        draws = np.array([relative(solve(problem.drawn(x, sigma, rng))) for _ in range(DRAWS)])
        scatter, bias = draws.std(0, ddof=1), draws.mean(0)
        del draws
        yield from _sizes(scatter, 0.7, 2, wide=True)
        yield from _signed(bias, 1, 2.5, wide=True)

        # The detail of the extended light, the light that was put back, and the points.
        light = (plain - empty) / span
        fine, coarse = smooth(light, 1), smooth(light, 2.5)
        yield from _signed((light - fine) / noise, 1, 2.5, wide=True)
        yield from _signed((fine - coarse) / noise, 2, wide=True)
        slopes = (
            np.gradient(light, axis=axis) for axis in spatial_axes(light) if light.shape[axis] > 1
        )
        yield from _sizes(np.sqrt(sum(map(np.square, slopes), 0 * light)) / noise, 0, 1)
        yield from _sizes(framed(x - problem.start) / noise, 1, 4)
        yield _log(framed(x - problem.lower) / noise).clip(max=6)
        yield from _signed(relative(measurement.conserved(x)), 2)
        points = (empty - measurement.conditions.scale.low) * ~measurement.untouched / level
        yield from _sizes(points, 0, 0.7, 2, wide=True)
        yield _log(maximum_filter(points, 1, spatial_axes(points)))

        # What the data still hold, and how far they are trusted.
        start = framed(problem.start)
        yield from _sizes((smooth(start, 1) - smooth(start, 2.5)) / noise, 3, wide=True)
        misfit = problem.residual(x) * problem.weights.sqrt() / sigma
        yield from _signed(framed(model.At(misfit)) * float(model.spot_area) ** 0.5, 2.5, wide=True)
        yield _log(smooth(lifted(misfit.square()), 3).clip(0) ** 0.5)
        trust = lifted(problem.weights_at(misfit)) * grain**2
        yield from (_log(smooth(trust, width).clip(0, 2)) for width in (0.7, 2.5))
        yield from (_log(grain), np.log(sigma / 0.02))

        # The blur nearby: how much of white detail it passes, and of the finest alone.
        passed = x.new_zeros(2, *problem.y.shape)
        for _ in range(_PROBES):
            white = rng.standard_normal(x.shape[1:], np.float32)
            for total, probe in zip(passed, (white, white - smooth(white, 1)), strict=True):
                total += model.A(model.tensor(probe)).square() / _PROBES
        yield from (np.log(100 * lifted(local_mean(p, _WIDE)).clip(1e-6)) / 2 for p in passed)
        seen = framed(model.At(model.flat)) * noise.size / problem.y.numel()
        yield 3 * (1 - seen).clip(-1, 1)
        yield from (
            x.ndim == 5,
            model.sampling.tile is not None,
            x.shape[1] == 3,
            problem.frames > 1,
        )
        yield min(measurement.widths[-1] / measurement.binning[-1], 8) / 2

    found = np.empty((CLUES, *noise.shape), np.float16)
    for place, values in zip(found, maps(), strict=True):
        place[:] = values
    return found, level


def _sizes(values: np.ndarray, *widths: float, wide: bool = False) -> Iterator[np.ndarray]:
    """The log of the rms in Gaussians of these ``widths``. With ``wide``, also in a region, and
    the mean of that log there, which a few large values do not rule.
    """
    squares = np.square(values, dtype=np.float32)
    logs = [_log(smooth(squares, width) ** 0.5) for width in widths]
    yield from logs
    if wide:
        regions = local_mean(torch.from_numpy(np.stack([squares, logs[0]])), _WIDE).numpy()
        yield from (_log(regions[0] ** 0.5), regions[1])


def _signed(values: np.ndarray, *widths: float, wide: bool = False) -> Iterator[np.ndarray]:
    yield np.arcsinh(3 * values)
    yield from _sizes(values, *widths, wide=wide)


def _log(values: np.ndarray) -> np.ndarray:
    return np.log(abs(values) + _NOTHING)
