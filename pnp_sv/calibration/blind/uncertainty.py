"""Propagate the posterior covariance of a fit's parameters to the error of its blurred images."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnp_sv.calibration.blind.map_fit import MAPFit
from pnp_sv.calibration.model_error import natural_variance
from pnp_sv.physics.boundary import trailing_index

# A solver counts an operator's error as noise. This error lies at edges, where it does less harm
# than noise of the same variance would, so only this fraction of it is declared.
_ERROR_DISCOUNT = 0.3
# The error is averaged over at most this many nodes, for speed.
_MAX_NODES = 9


class PSFUncertainty(NamedTuple):
    """The standard error of a typical photograph's blurred image, in two units.

    Attributes:
        model_error: As a fraction of the image's range, and discounted: an operator's ``error``.
        relative_error: As a fraction of the rms change that the blur makes to the photograph.
    """

    model_error: float
    relative_error: float


def psf_uncertainty(fit: MAPFit, pixel_steps: np.ndarray) -> PSFUncertainty:
    """Sum the effects of one standard deviation along each principal axis of the covariance.

    ``pixel_steps`` is the length of a pixel along a row, measured in steps along each axis.
    """
    nodes = np.random.default_rng(0).permutation(len(fit.psfs))[:_MAX_NODES]

    def image_variance(kernels: Tensor) -> float:
        kernel_list = kernels[nodes].flatten(0, 1).double().numpy()
        return float(natural_variance(kernel_list, pixel_steps).mean())

    variances, directions = torch.linalg.eigh(fit.covariance)
    offsets = (directions * variances.clamp_min(0).sqrt()).T
    psf_errors = (fit.model.psfs(fit.parameters + offset) - fit.psfs for offset in offsets)
    rms_error = sum(map(image_variance, psf_errors)) ** 0.5

    # The blur changes an image by its convolution with the PSF less a unit impulse.
    change = fit.psfs.clone()
    change[trailing_index(n // 2 for n in change.shape[2:])] -= 1
    rms_change = image_variance(change) ** 0.5
    return PSFUncertainty(_ERROR_DISCOUNT * rms_error, rms_error / (rms_change + 1e-12))
