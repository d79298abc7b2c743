"""From errors in PSFs to an operator's ``error``: the rms error that they cause in an image."""

import numpy as np
import torch
from scipy import fft

from pnp_sv.calibration.stamps import frequency_norms
from pnp_sv.physics.eigen_psfs import VARIANCE_PER_OCTAVE, natural_image_gram

#: No operator states a larger error. An image between 0 and 1 has at most this standard deviation.
MAX_MODEL_ERROR = 0.5


def natural_variance(kernels: np.ndarray, pixel_steps: np.ndarray) -> torch.Tensor:
    """The variance of a natural scene after convolution with each of ``(n, *taps)`` kernels.

    A photograph has the power spectrum c/f². A volume is taken to have c/f³, which gives each of
    its planes the spectrum of a photograph. ``pixel_steps`` is the length of a pixel along a row,
    measured in steps along each axis.
    """
    if kernels.ndim == 3:
        return natural_image_gram(torch.from_numpy(kernels)[:, None])[0].diagonal()
    frequency = frequency_norms(kernels.shape[1:], pixel_steps)
    # The integral of c/f³ over one octave is 4π c ln 2.
    scale = VARIANCE_PER_OCTAVE / (4 * np.pi * np.log(2)) * pixel_steps.prod()
    power = scale / np.where(frequency, frequency, np.inf) ** 3
    return torch.tensor([np.mean(abs(fft.fftn(kernel)) ** 2 * power) for kernel in kernels])
