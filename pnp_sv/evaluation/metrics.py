"""Image quality, for images and volumes whose peak is 1, with or without a leading channel axis."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from skimage.metrics import structural_similarity

# A spot's moments are those of its light above this fraction of its peak.
_SPOT_THRESHOLD = 0.1
# A Gaussian's FWHM is this many standard deviations of that light. For a threshold t = exp(−a),
# the light has (1 − t − t a − t a² / 2) / (1 − t − t a) times the Gaussian's variance.
_FWHM_PER_CORE_SIGMA = 3.030


def mse(image: Any, reference: Any) -> float:
    return float(np.mean(np.square(np.asarray(image, float) - np.asarray(reference, float))))


def psnr(image: Any, reference: Any) -> float:
    """The PSNR in dB for a peak of 1, over the whole frame and without clipping."""
    error = mse(image, reference)
    return float(-10 * np.log10(error)) if error else np.inf


def ssim(image: Any, reference: Any) -> float:
    """The SSIM with the Gaussian window of Wang et al., averaged over channels and planes."""
    a, b = (np.asarray(x, float).reshape(-1, *np.shape(x)[-2:]) for x in (image, reference))
    options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 1}
    return float(structural_similarity(a, b, channel_axis=0, **options))


def lpips_metric() -> Callable[[np.ndarray, np.ndarray], float] | None:
    """LPIPS on AlexNet for ``(C, H, W)`` images, or None unless torchvision has its weights.

    Nothing is downloaded here. ``torchvision.models.alexnet(weights="DEFAULT")`` fetches them.
    """
    from torchmetrics.image import LearnedPerceptualImagePatchSimilarity
    from torchvision.models import AlexNet_Weights

    name = AlexNet_Weights.IMAGENET1K_V1.url.rpartition("/")[2]
    if not Path(torch.hub.get_dir(), "checkpoints", name).exists():
        return None
    network = LearnedPerceptualImagePatchSimilarity("alex", normalize=True)

    def distance(*images: np.ndarray) -> float:
        pair = (torch.tensor(image).float().clamp(0, 1).expand(1, 3, -1, -1) for image in images)
        with torch.no_grad():
            return float(network(*pair))

    return distance


def spot_shapes(spots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The FWHM in pixels and the ellipticity, 1 − b/a, of each of ``(n, h, w)`` spots.

    Both come from the second moments of the light above a tenth of the peak, scaled to be right
    for a Gaussian. The FWHM is the geometric mean of the two axes'.
    """
    threshold = _SPOT_THRESHOLD * spots.max((1, 2), keepdims=True)
    light = (spots - threshold).clip(0).reshape(len(spots), -1)
    coordinates = np.indices(spots.shape[1:]).reshape(2, -1)
    covariances = [np.cov(coordinates, aweights=weights, bias=True) for weights in light]
    minor, major = np.sqrt(np.linalg.eigvalsh(covariances).clip(1e-6)).T
    return _FWHM_PER_CORE_SIGMA * np.sqrt(minor * major), 1 - minor / major
