"""The correlation of the noise between pixels and between colours.

Interpolation, demosaicing and compression correlate neighbouring pixels, and a sensor's readout
adds an offset to whole lines. The noise's power spectrum is modelled as separable, with the factor

    exp(−a · sin²(π f) − b · (2 f)⁶),    a, b ≥ 0,

along each axis. The decay a describes smoothing. The decay b describes interpolation, which leaves
all but the highest frequencies as they were. `pnp_sv.sensor.noise_fit` estimates them.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import fft

DECAYS_PER_AXIS = 2
# The filter that gives white noise this spectrum is cut off this many pixels from its centre.
_FILTER_RADIUS = 3
# The filter is designed from the spectrum at this many frequencies.
_DESIGN_FREQUENCIES = 32
_ZERO_LAG = 2 * _FILTER_RADIUS


def decay_basis(frequency: np.ndarray) -> np.ndarray:
    """The ``(2 · axes, m)`` functions that the decays multiply, at ``(m, axes)`` frequencies."""
    smoothing = np.sin(np.pi * frequency.T) ** 2
    interpolation = (2 * frequency.T) ** 6
    return np.stack([smoothing, interpolation], 1).reshape(-1, len(frequency))


@dataclass(frozen=True)
class NoiseCorrelation:
    """How noise departs from being white. With the defaults it is white, and this object is false.

    Attributes:
        decays: The decays a and b of each axis in turn.
        between_colours: The correlation coefficient between any two colours of one pixel.
        channels: The number of colours that are so correlated.
        stripes: For each axis, the standard deviation of the offsets of the lines across it.
    """

    decays: tuple[float, ...] = ()
    between_colours: float = 0.0
    channels: int = 1
    stripes: tuple[float, ...] = ()

    def __bool__(self) -> bool:
        return any((*self.decays, self.between_colours, *self.stripes))

    @cached_property
    def autocovariances(self) -> list[np.ndarray]:
        """The autocovariance along each axis, with lag 0 in the middle. Its spectrum peaks at 1."""
        basis = decay_basis(fft.fftfreq(_DESIGN_FREQUENCIES)[:, None])
        spectra = np.exp(-np.reshape(self.decays, (-1, DECAYS_PER_AXIS)) @ basis)
        # A filter's autocorrelation is a valid covariance, wherever the filter is cut off.
        lags = np.arange(-_FILTER_RADIUS, _FILTER_RADIUS + 1)
        filters = fft.ifft(np.sqrt(spectra)).real[:, lags]
        return [np.convolve(taps, taps) / taps.sum() ** 2 for taps in filters]

    @property
    def between_neighbours(self) -> tuple[float, ...]:
        """The correlation coefficient between adjacent pixels along each axis."""
        return tuple(float(c[_ZERO_LAG + 1] / c[_ZERO_LAG]) for c in self.autocovariances)

    @property
    def spatial_peak_factor(self) -> float:
        """The power of one channel's noise at low frequencies, over its variance."""
        return float(np.prod([1 / c[_ZERO_LAG] for c in self.autocovariances]))

    @property
    def peak_factor(self) -> float:
        """The largest eigenvalue of the covariance without stripes, over a pixel's variance."""
        return self.spatial_peak_factor * (1 + (self.channels - 1) * self.between_colours)
