"""Stamps: ``(n, *box)`` pictures of one source each, in a box whose sides are odd."""

from dataclasses import dataclass

import numpy as np

from pnp_sv.calibration.stamps import energy

#: Even the brightest source differs from the smooth field by about this share of its PSF.
MODEL_FLOOR = 0.03


@dataclass(frozen=True)
class Stamps:
    """Sources, each alone, centred and at unit flux.

    ``variance`` is that of their pixels' noise. ``doubt`` adds the roughness of their background.
    ``misfit`` is what a field did not predict of each. It lessens the weight too.
    """

    places: np.ndarray
    images: np.ndarray
    variance: np.ndarray
    doubt: np.ndarray
    misfit: np.ndarray

    def __getitem__(self, which: np.ndarray) -> "Stamps":
        return Stamps(*(values[which] for values in vars(self).values()))

    @property
    def weights(self) -> np.ndarray:
        size = self.images[0].size
        power = abs(energy(self.images) - self.variance * size)
        if self.images.ndim == 3:  # A source lights about 200 pixels of its box.
            return 1 / (self.doubt * 200 + self.misfit + MODEL_FLOOR**2 * np.median(power))
        # A volume's are cut to the core, and may be too few for a median.
        return 1 / (self.variance * size + MODEL_FLOOR**2 * power[self.variance.argmin()])

    def support(self) -> np.ndarray:
        """The square within which the sources together show light above their noise."""
        mean, size = np.average(self.images, 0, 1 / self.doubt), self.images.shape[1]
        ring = abs(np.indices(mean.shape) - size // 2).max(0)
        light, pixels = np.bincount(ring.ravel(), mean.ravel()), np.bincount(ring.ravel())
        faint = light < 3 * np.sqrt(pixels / (1 / self.doubt).sum())
        # A faint ring counts only outside half of the light, since a PSF may be hollow.
        lost = faint & (light.cumsum() > 0.5 * light.sum())
        return ring <= max(lost.argmax() if lost.any() else size, 2)
