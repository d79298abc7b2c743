"""How the noise of one pixel is related to that of others: along each axis, and between colours.

Interpolation, demosaicing and compression correlate neighbouring pixels, and a sensor's readout
adds an offset to whole lines. The spectrum along each axis is modelled as

    exp(−a · sin²(π f) − b · (2 f)⁶),    with a, b ≥ 0.

The first term is that of smoothing, and the second that of interpolation, which leaves all but the
highest frequencies as they were.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import fft

#: The number of terms along each axis.
TERMS = 2
# The filter that gives white noise this spectrum is cut off this many pixels from its centre.
_REACH = 3
_SAMPLES = 32


def spectral_basis(frequency: np.ndarray) -> np.ndarray:
    """For ``(m, axes)`` frequencies, the ``(axes · TERMS, m)`` functions that the terms weigh."""
    terms = np.sin(np.pi * frequency.T) ** 2, (2 * frequency.T) ** 6
    return np.stack(terms, 1).reshape(-1, len(frequency))


@dataclass(frozen=True)
class Correlation:
    """By default the noise is white.

    Attributes:
        decays: The terms a and b of each axis in turn.
        colours: The correlation coefficient between any two colours of one pixel.
        channels: The number of colours that share it.
        stripes: For each axis, the standard deviation of an offset that each line across it has.
    """

    decays: tuple[float, ...] = ()
    colours: float = 0.0
    channels: int = 1
    stripes: tuple[float, ...] = ()

    def __bool__(self) -> bool:
        return any((*self.decays, self.colours, *self.stripes))

    @cached_property
    def autocovariances(self) -> list[np.ndarray]:
        """Along each axis, that of noise whose spectrum peaks at 1. Lag 0 is in the middle."""
        basis, lags = spectral_basis(fft.fftfreq(_SAMPLES)[:, None]), np.arange(-_REACH, _REACH + 1)
        spectra = np.exp(-np.reshape(self.decays, (-1, TERMS)) @ basis)
        # A filter's correlation with itself is a valid covariance, wherever the filter is cut off.
        filters = fft.ifft(np.sqrt(spectra)).real[:, lags]
        return [np.convolve(taps, taps) / taps.sum() ** 2 for taps in filters]

    @property
    def neighbours(self) -> tuple[float, ...]:
        """The correlation coefficient between adjacent pixels along each axis."""
        return tuple(float(c[2 * _REACH + 1] / c[2 * _REACH]) for c in self.autocovariances)

    @property
    def spatial_peak(self) -> float:
        """The power of one channel's noise at low frequencies, over its variance."""
        return float(np.prod([1 / c[2 * _REACH] for c in self.autocovariances]))

    @property
    def peak(self) -> float:
        """The largest eigenvalue of the covariance, over a pixel's variance. Stripes are apart."""
        return self.spatial_peak * (1 + (self.channels - 1) * self.colours)
