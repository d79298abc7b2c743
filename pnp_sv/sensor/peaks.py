"""How far each peak of a matched filter's response is a point.

Every test gives a share from 0 to 1, and the prior gets the rest of the peak's light. A small
change in the measurement therefore makes a small change in the split.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage

from pnp_sv.base.filters import maximum_filter, ramp, smooth
from pnp_sv.physics.model import ForwardModel

# Each pair holds the value at which a peak has no share, and that at which it has all.
# Its height in standard deviations of the texture around it: at first, and with all peaks fitted.
_NOTICED, _CONFIRMED = (3, 5), (8, 14)
# That of the highest peak in the image, at first.
_CLEAREST = 7, 10
# How far the response falls on two opposite sides of it. Along a line or an edge it does not.
_FALL = 0.5, 0.75
# The share of its light that falls inside the frame. The end of a line outside looks like a point.
_SEEN = 0.8, 0.95
# The same in a field of points, and the number of points that make an image such a field.
_SEEN_IN_FIELD, _FIELD = (0.45, 0.6), (2, 5)
# The variance of a source, over that at which a small resolved object fits it as well as a point.
# A point that is shared between pixels has a little, and more under a PSF that is 8% too narrow.
_SIZE, _BETWEEN_PIXELS, _TOO_NARROW = (1.5, 1), 0.2, 0.17
# That variance is taken this many standard errors high.
_DOUBT = 2
# The share of the scene's pixels around it that were measured. Missing ones make false peaks.
_MEASURED = 0.6, 0.8


@dataclass(frozen=True, eq=False)
class Peaks:
    """All maps cover the scene.

    Attributes:
        seen: The share of each pixel's light that the frame gets.
        measured: The share of the pixels around it for which the sensor has a value.
    """

    seen: np.ndarray
    measured: np.ndarray
    radius: float
    grain: float

    @classmethod
    def through(cls, model: ForwardModel, known: np.ndarray, grain: float) -> "Peaks":
        seen = model.array(model.At(torch.ones_like(model.like))).mean(0)
        fullest = maximum_filter(seen, 2 * round(model.spot_radius) + 1)
        measured = np.full(seen.shape, min(model.like.numel() / model.crop(model.ones).numel(), 1))
        if (known != model.sampling.sites).any():
            share = smooth(
                known.sum(0, keepdims=True) / model.sampling.sites.sum(0), 2 * model.spot_radius + 1
            )
            measured *= model.array(model.to_scene(model.tensor(share).expand_as(model.like))).mean(
                0
            )
        return cls(seen / fullest.clip(1e-6), measured, model.spot_radius, grain)

    @property
    def area(self) -> float:
        """About the number of pixels under a PSF."""
        return (2 * self.radius + 1) ** self.seen.ndim

    @property
    def ring(self) -> float:
        """The distance at which the response to a point has fallen to about zero."""
        return 1.2 * self.radius + 0.7

    def noticed(self, response: np.ndarray, found: float) -> np.ndarray:
        """The share of each peak before it is fitted, where so many points were ``found``."""
        tops = response == maximum_filter(response, 1)
        at = np.nonzero(tops & (response > _NOTICED[0] * self.grain / self.area**0.5))
        ring = _around(response, at, _shell(self.ring, response.ndim))
        fall = 1 - (ring + ring[:, ::-1]).max(1) / 2 / response[at]
        shares = np.zeros(response.shape)
        at_rim = ramp(self.seen[at], *_SEEN_IN_FIELD) * ramp(found, *_FIELD)
        shares[at] = ramp(fall, *_FALL) * np.maximum(ramp(self.seen[at], *_SEEN), at_rim)
        shares[at] *= ramp(self.measured[at], *_MEASURED)
        at = np.nonzero(shares)
        heights = response[at] / self._texture(response, at)
        # Fitting other points lessens the texture, which is of no help if there is no clear one.
        clearest = np.inf if found else (shares[at] * heights).max(initial=0)
        shares[at] *= ramp(heights, *_NOTICED) * ramp(clearest, *_CLEAREST)
        return shares

    @staticmethod
    def compact(
        model: ForwardModel,
        shares: np.ndarray,
        light: np.ndarray,
        residual: np.ndarray,
        known: np.ndarray,
    ) -> np.ndarray:
        """What remains of the ``shares`` where a point fits better than a small resolved object.

        Each peak was fitted as one pixel of ``light``. The ``residual`` around it is regressed on
        the PSF and its derivatives, over a plane, which gives the source's place and its variance.
        """
        at, kept = np.nonzero(shares), np.zeros(shares.shape)
        if not len(at[0]):
            return kept
        core = max(model.core_width, 0.6)
        offsets = _offsets(_ball(2.5 * core + 1.5, shares.ndim))
        frame, corner = model.crop(model.ones).shape[2:], [s.start for s in model.box([0, 0])] or 0
        places = np.transpose(at) - corner
        stamps = tuple(np.transpose(places * np.divide(residual.shape[1:], frame)).astype(int))
        psf = _nearest_psfs(model, places / np.maximum(np.subtract(frame, 1), 1))
        here, *beside = (psf(offsets + step) for step in [(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)])
        slopes = (beside[1] - beside[0]) / 2, (beside[3] - beside[2]) / 2
        terms = here, *slopes, sum(beside) / 2 - 2 * here, 1, *offsets.T
        basis = np.stack(np.broadcast_arrays(*terms), 1)
        weighted = (
            basis
            * _around(np.pad(known.mean(0), 1), tuple(s + 1 for s in stamps), offsets)[:, None]
        )
        values = _around(residual.mean(0), stamps, offsets)[..., None]
        inverse = np.linalg.inv(weighted @ basis.mT + 1e-12 * np.eye(len(terms)))
        fitted = inverse @ weighted @ values
        # The standard error comes from the regression's own residual, pixel by pixel.
        scatter = (inverse @ weighted)[:, 3] * (values - basis.mT @ fitted)[..., 0]
        flux = np.maximum(light.mean(0)[at] + fitted[:, 0, 0], 1e-30)
        shift = (fitted[:, 1:3, 0] / flux[:, None]).clip(-1, 1)
        variance = (fitted[:, 3, 0] + _DOUBT * np.linalg.norm(scatter, axis=1)) / flux
        variance -= np.square(shift).mean(1)
        kept[at] = shares[at] * ramp(variance / (_BETWEEN_PIXELS + _TOO_NARROW * core**2), *_SIZE)
        return kept

    def confirmed(self, shares: np.ndarray, heights: np.ndarray, left: np.ndarray) -> np.ndarray:
        """What remains of the ``shares`` against the texture ``left`` once all peaks are fitted."""
        at, kept = np.nonzero(shares), np.zeros(shares.shape)
        kept[at] = shares[at] * ramp(heights[at] / self._texture(left, at), *_CONFIRMED)
        return kept

    def least_size(self, shares: np.ndarray, heights: np.ndarray, left: np.ndarray) -> float:
        """The width of the smallest Gaussian spot that the data can tell from a point.

        A spot of variance v changes the image of a point by about v / radius² of its height, which
        is hidden if it is below the usual misfit. A pixel has a variance of up to 1/4 anyway.
        """
        at = np.nonzero(shares)
        misfit = np.square(_around(left, at, _shell(self.radius, left.ndim))).mean(1) ** 0.5
        weights = shares[at] * heights[at]
        usual = np.quantile(misfit / heights[at], 0.5, weights=weights, method="inverted_cdf")
        return float(max(min(usual, 0.25) * self.radius**2 - 1 / 4, 0) ** 0.5)

    def _texture(self, response: np.ndarray, at: tuple[np.ndarray, ...]) -> np.ndarray:
        """A robust standard deviation of the response within five rings of each place."""
        lattice = (_offsets(_ball(6, response.ndim)) * 5 / 6 * self.ring).round().astype(int)
        values = np.ma.masked_where(
            _around(self.seen, at, lattice) < 0.5, _around(response, at, lattice)
        )
        spread = np.ma.median(abs(values - np.ma.median(values, 1)[:, None]), 1)
        return np.maximum(np.ma.filled(spread, 0) / 0.6745, self.grain / self.area**0.5)


def _nearest_psfs(model: ForwardModel, places: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """From offsets to the ``(places, offsets)`` values of the PSFs. Places run from 0 to 1."""
    psfs = np.pad(model.psfs.mean(2), [(0, 0), (0, 0), (1, 1), (1, 1)])
    nodes = (places.clip(0, 1) * np.subtract(psfs.shape[:2], 1)).round().astype(int).T[..., None]
    taps = np.array(psfs.shape[2:])
    return lambda offsets: psfs[*nodes, *(offsets + taps // 2).clip(0, taps - 1).T]


def _around(image: np.ndarray, at: tuple[np.ndarray, ...], offsets: np.ndarray) -> np.ndarray:
    """The ``(places, offsets)`` values of ``image``. Its border continues outward."""
    parts = zip(at, offsets.T, image.shape, strict=True)
    return image[*((own[:, None] + steps).clip(0, n - 1) for own, steps, n in parts)]


def _ball(radius: float, axes: int) -> np.ndarray:
    reach = int(radius)
    return np.square(np.indices((2 * reach + 1,) * axes) - reach).sum(0) <= radius**2


def _shell(radius: float, axes: int) -> np.ndarray:
    """The offsets of the pixels at about ``radius``."""
    ball = _ball(max(radius, 1) + 0.5, axes)
    return _offsets(ball & ~ndimage.binary_erosion(ball, np.ones((3,) * axes)))


def _offsets(footprint: np.ndarray) -> np.ndarray:
    return np.argwhere(footprint) - len(footprint) // 2
