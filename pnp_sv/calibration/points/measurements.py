"""The stamps of sources together with their uncertainties, as the fits of a field need them."""

from dataclasses import dataclass, fields

import numpy as np

from pnp_sv.calibration.stamps import energy

#: Even the brightest source differs from a smooth field by about this fraction of its norm. The
#: value is a heuristic, which keeps one source from outweighing all the others.
MODEL_ERROR_FLOOR = 0.03
# A source in a plane lights about this many pixels of its box (heuristic).
_LIT_PIXELS = 200


@dataclass(frozen=True)
class SourceStamps:
    """Images of single sources, without their neighbours, centred and at unit flux.

    Attributes:
        places: The ``(n, axes)`` places of the sources, in pixels.
        images: The ``(n, *box)`` stamps. In a stack, these are cut to the beads' cores.
        noise_variance: The variance of the noise in a pixel of each stamp.
        total_variance: That variance plus the one from the roughness of the background.
        misfit: The squared error with which the last field predicted each stamp.
    """

    places: np.ndarray
    images: np.ndarray
    noise_variance: np.ndarray
    total_variance: np.ndarray
    misfit: np.ndarray

    def __getitem__(self, which: np.ndarray) -> "SourceStamps":
        return SourceStamps(*(getattr(self, field.name)[which] for field in fields(self)))

    def plane_weights(self) -> np.ndarray:
        """The inverse of the squared error that each 2-D stamp is expected to have."""
        floor = MODEL_ERROR_FLOOR**2 * np.median(self._signal_energy())
        return 1 / (self.total_variance * _LIT_PIXELS + self.misfit + floor)

    def stack_weights(self) -> np.ndarray:
        """The inverse of the squared error that each 3-D core is expected to have."""
        # A stack may have too few beads for a median, so the least noisy one sets the floor.
        floor = MODEL_ERROR_FLOOR**2 * self._signal_energy()[self.noise_variance.argmin()]
        return 1 / (self.noise_variance * self.images[0].size + floor)

    def support(self) -> np.ndarray:
        """A mask of the square in which the mean of the 2-D stamps is 3 σ above its noise."""
        precisions = 1 / self.total_variance
        mean = np.average(self.images, 0, precisions)
        ring = abs(np.indices(mean.shape) - len(mean) // 2).max(0)
        ring_light = np.bincount(ring.ravel(), mean.ravel())
        ring_noise = np.sqrt(np.bincount(ring.ravel()) / precisions.sum())
        # A PSF may be hollow, so a faint ring ends it only outside half of its light.
        outer = ring_light.cumsum() > 0.5 * ring_light.sum()
        ends = (ring_light < 3 * ring_noise) & outer
        return ring <= max(ends.argmax() if ends.any() else len(mean), 2)

    def _signal_energy(self) -> np.ndarray:
        return abs(energy(self.images) - self.noise_variance * self.images[0].size)
