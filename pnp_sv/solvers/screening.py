"""The noise of a measurement and the pixels to leave out, each of which helps to find the other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from pnp_sv.physics.defects import hot_pixels, saturated_pixels, spike_width
from pnp_sv.physics.noise import PoissonGaussian, estimate_noise
from pnp_sv.solvers.bright import BrightSources, bright_sources
from pnp_sv.solvers.filters import fill, smooth
from pnp_sv.solvers.model import Model

# How well the light of an outstanding source can be subtracted, as a share of that light.
_BRIGHT_ERROR = 0.03


class NoDataError(ValueError):
    """Every pixel of a measurement is missing or left out."""

    def __str__(self) -> str:
        return "y has no usable pixel: every one is NaN, infinite, saturated or masked"


@dataclass(frozen=True, kw_only=True)
class Assumptions:
    """What the user says about the data, which `Solver` documents, and what blocks must share."""

    noise: PoissonGaussian | None = None
    strength: float = 1.0
    resolution: float = 0.0
    nonnegative: bool = True
    saturation: float | None = None
    screen: bool = True
    data_range: tuple[float, float] | None = None
    #: The operator's gain, the sensor's pedestal, and whether there is a dark ground. None finds
    #: each from the image. ``bright`` looks for outstanding sources.
    gain: float | None = None
    pedestal: float | None = None
    dark: bool | None = None
    bright: bool = True
    #: The common count of a solver that `stops_early`.
    iterations: int | None = None

    def agreeing(self, found: Sequence[Mapping[str, Any]]) -> Self:
        """With the middle noise of the settings that were ``found``, and a range that spans all."""
        noise = sorted(found, key=lambda chosen: chosen["typical_noise"])[len(found) // 2]["noise"]
        lows, highs = zip(*(chosen["data_range"] for chosen in found), strict=True)
        return replace(
            self,
            noise=noise if isinstance(noise, PoissonGaussian) else PoissonGaussian(0, noise),
            data_range=(min(lows), max(highs)),
        )


@dataclass(frozen=True)
class Screened:
    """A ``(C, H, W)`` measurement without its holes, spikes and outstanding sources.

    ``valid`` pixels enter the fit. ``trusted`` ones are also clear of the sources' glare.
    """

    y: np.ndarray
    valid: np.ndarray
    trusted: np.ndarray
    noise: PoissonGaussian
    variance: np.ndarray
    bright: BrightSources | None
    left_out: dict[str, int]


def screen(model: Model, given: Assumptions, y: np.ndarray, wanted: np.ndarray) -> Screened:
    wanted = wanted & ~model.blind
    missing = wanted & ~np.isfinite(y)
    valid = wanted & ~missing
    saturated = hot = np.zeros_like(valid)
    if given.saturation is not None or (given.screen and model.psfs is not None):
        saturated = saturated_pixels(y, valid, given.saturation)
    y, valid = fill(y, valid), valid & ~saturated
    if not valid.any():
        raise NoDataError

    noise, bright = given.noise or estimate_noise(y, valid, model.psfs), None
    if given.screen:
        deviation = np.sqrt(_variance(noise, y))
        hot = (valid | saturated) & hot_pixels(
            y, deviation + 1e-3 * np.std(y), spike_width(model.psfs)
        )
        # Spikes everywhere are the scene's own detail, seen through too wide a PSF.
        hot &= hot.mean() < 0.03
        y, valid, saturated = fill(y, ~hot), valid & ~hot, saturated & ~hot
        if given.nonnegative and given.bright:
            bright = bright_sources(model, y, valid, float(np.median(deviation)))

    rest, trusted, doubt = y, valid, np.zeros(())
    if bright is not None:
        rest, doubt = y - bright.light, (_BRIGHT_ERROR * bright.light) ** 2
        clear = valid & (bright.light < 0.2 * bright.rest)
        trusted = clear if clear.any() else valid
    if hot.any() or bright is not None:
        noise = given.noise or estimate_noise(fill(rest, trusted), trusted, model.psfs)
    counts = {"NaN": missing.sum(), "saturated": saturated.sum(), "hot": hot.sum()}
    left_out = {cause: int(count) for cause, count in counts.items() if count}
    return Screened(rest, valid, trusted, noise, _variance(noise, y) + doubt, bright, left_out)


def _variance(noise: PoissonGaussian, y: np.ndarray) -> np.ndarray:
    if not noise.gain:
        return np.broadcast_to(noise.read_noise**2, y.shape)
    # From a smoothed image, or pixels that happen to be low would be trusted more. Even a pixel
    # that caught no photon may expect a fraction of one.
    return np.maximum(noise.variance(smooth(y, 1.5)), 0.1 * noise.gain**2)
