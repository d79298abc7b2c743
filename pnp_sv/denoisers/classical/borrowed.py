"""Denoisers that other libraries already provide, with σ translated for each."""

from importlib.util import find_spec

import numpy as np
import skimage
import torch
from torch import Tensor

from pnp_sv.base.gradients import refuse_gradient
from pnp_sv.denoisers.networks.adapter import noise_levels
from pnp_sv.denoisers.networks.pretrained import models


def tgv(x: Tensor, sigma: Tensor | float) -> Tensor:
    """Total generalised variation: like TV, but it keeps smooth shading free of steps."""
    levels = noise_levels(x, sigma).clamp_min(1e-12)
    # A new one for each call, since it starts from its last result. It takes a tenth of `ths` as
    # its threshold, and its steps suit noise near 0.1, so the image is scaled to that.
    solver = models().TGVDenoiser(n_it_max=80, crit=0)
    return solver(x * (0.1 / levels), ths=0.8) * (levels / 0.1)


def nlm(x: Tensor, sigma: Tensor | float) -> Tensor:
    """Non-local means (Buades, Coll and Morel, "A Non-Local Algorithm for Image Denoising")."""
    refuse_gradient(x)
    levels = noise_levels(x, sigma).clamp_min(1e-12)
    denoise = skimage.restoration.denoise_nl_means
    images = [
        denoise(image, 5, 6, h=0.65, sigma=1, channel_axis=-1).reshape(image.shape)
        for image in (x / levels).detach().movedim(1, -1).cpu().double().numpy()
    ]
    return torch.from_numpy(np.stack(images)).movedim(-1, 1).to(x) * levels


def bm3d(x: Tensor, sigma: Tensor | float) -> Tensor:
    """BM3D, from its authors' package, whose licence allows non-commercial use only."""
    if find_spec("bm3d") is None:
        raise ValueError("the denoiser 'bm3d' needs the extra of that name: install pnp-sv[bm3d]")
    refuse_gradient(x)
    levels = noise_levels(x, sigma).clamp_min(1e-12)
    planes = (x / levels).detach().flatten(0, 1)[:, None]
    height, width = x.shape[2:]
    padding = 0, max(16 - width, 0), 0, max(16 - height, 0)  # It needs room for a few patches.
    result = models().BM3D()(torch.nn.functional.pad(planes, padding, "replicate") / 10, 0.1)
    return result[..., :height, :width].reshape(x.shape) * 10 * levels
