"""Denoisers that other libraries already provide, with σ translated for each."""

from importlib.util import find_spec

import numpy as np
import skimage
import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.base.gradients import refuse_gradient
from pnp_sv.denoisers.images import MIN_SIGMA, noise_levels
from pnp_sv.denoisers.networks.pretrained import deepinv_models

# The steps of deepinv's TGV suit noise near this σ, so an image is scaled to have it.
_TGV_SIGMA = 0.1
# These settings are heuristics. deepinv takes a tenth of ``ths``, so the threshold is 0.8 σ.
_TGV_THS, _TGV_ITERATIONS = 0.8, 80
# These heuristic settings are for noise of σ = 1.
_NLM_SETTINGS = {"patch_size": 5, "patch_distance": 6, "h": 0.65, "sigma": 1}
# BM3D needs room for a few patches.
_BM3D_MIN_SIDE = 16


def tgv(x: Tensor, sigma: Tensor | float) -> Tensor:
    """Total generalised variation, which unlike TV keeps smooth shading free of steps."""
    levels = noise_levels(x, sigma).clamp_min(MIN_SIGMA)
    # Each call builds a new solver, since deepinv's warm-starts from its last result.
    solver = deepinv_models().TGVDenoiser(n_it_max=_TGV_ITERATIONS, crit=0)
    return solver(x * (_TGV_SIGMA / levels), ths=_TGV_THS) * (levels / _TGV_SIGMA)


def nlm(x: Tensor, sigma: Tensor | float) -> Tensor:
    """Non-local means (Buades, Coll and Morel, "A Non-Local Algorithm for Image Denoising")."""
    refuse_gradient(x)
    levels = noise_levels(x, sigma).clamp_min(MIN_SIGMA)
    images = (x / levels).detach().movedim(1, -1).cpu().double().numpy()
    denoise = skimage.restoration.denoise_nl_means
    denoised = [
        denoise(image, channel_axis=-1, **_NLM_SETTINGS).reshape(image.shape) for image in images
    ]
    return torch.from_numpy(np.stack(denoised)).movedim(-1, 1).to(x) * levels


def bm3d(x: Tensor, sigma: Tensor | float) -> Tensor:
    """BM3D, from its authors' package, whose licence allows non-commercial use only."""
    if find_spec("bm3d") is None:
        raise ValueError("the denoiser 'bm3d' needs the extra of that name: install pnp-sv[bm3d]")
    refuse_gradient(x)
    levels = noise_levels(x, sigma).clamp_min(MIN_SIGMA)
    height, width = x.shape[2:]
    padding = 0, max(_BM3D_MIN_SIDE - width, 0), 0, max(_BM3D_MIN_SIDE - height, 0)
    planes = F.pad((x / levels).detach().flatten(0, 1)[:, None], padding, "replicate")
    # Every plane is scaled to σ = 0.1, so that one call serves them all.
    denoised = deepinv_models().BM3D()(planes / 10, 0.1)
    return denoised[..., :height, :width].reshape(x.shape) * 10 * levels
