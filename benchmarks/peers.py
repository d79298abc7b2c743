"""Other libraries on our problems, each at its fastest settings. Needs the benchmarks extra."""

import deepinv
import numpy as np
import pylops
import torch
from scipy.fft import next_fast_len

import pnp_sv as ps


def ours(physics):
    return physics.observe, physics.backproject


def deepinv_low_rank(physics, rank=None):
    """The fewest eigen-PSFs whose error on photographs is below 0.001 of their range."""
    eigen = ps.ProductConvolution.from_blur(physics, rank=rank)
    parts = (part.float().transpose(0, 1)[None] for part in (eigen.kernels, eigen.weights))
    return deepinv.physics.SpaceVaryingBlur(*parts, padding="valid", use_fft=True)


def deepinv_tiles(physics):
    """Linear windows at half overlap, one for each PSF. It gathers where we scatter.

    Its windows cannot be cut by the frame's edge as ours are, so its nodes lie a little closer.
    Of the strides that give as many windows, this takes one whose FFT is fast.
    """
    side = round(len(physics.positions) ** 0.5)
    n, k = physics.margin.scene[0], physics.psf_shape[0]
    strides = range(-(-n // (side + 1)), -(-n // side))
    stride = next((s for s in strides if next_fast_len(2 * s + k - 1) == 2 * s + k - 1), strides[0])
    filters = physics.kernels.float().transpose(0, 1)[None]
    return deepinv.physics.TiledSpaceVaryingBlur(
        filters, patch_size=2 * stride, stride=stride, blending_mode="linear", use_fft=True
    )


def pylops_numba(physics):
    """Bilinear mixing between evenly spaced nodes, as ours, but summed directly."""
    side, n = round(len(physics.positions) ** 0.5), physics.margin.scene[0]
    nodes = np.arange(side) * ((n - 1) // (side - 1))
    psfs = physics.kernels.float().numpy().reshape(side, side, *physics.psf_shape)
    theirs = pylops.signalprocessing.NonStationaryConvolve2D(
        (n, n), psfs, nodes, nodes, engine="numba", dtype="float32"
    )
    return (lambda x: theirs.matvec(np.asarray(x).ravel())), theirs.rmatvec


def on_frame(blurred, physics):
    """A peer's result on our frame. PyLops gives the whole scene, as a vector."""
    if isinstance(blurred, torch.Tensor):
        return blurred
    return physics.margin.crop(torch.from_numpy(blurred).view(1, 1, *physics.margin.scene))


def _pair(operator):
    return operator.A, operator.A_adjoint


#: Each gives A and Aᵀ for one of our operators.
OPERATORS = {
    "pnp-sv": ours,
    "deepinv tiled": lambda physics: _pair(deepinv_tiles(physics)),
    "deepinv low rank": lambda physics: _pair(deepinv_low_rank(physics)),
    "PyLops": pylops_numba,
}


def deepinv_dpir(physics, theirs, weights):
    """At its best: FFDNet, the true noise, and a start from the padded measurement."""
    state = torch.load(weights, weights_only=True)
    sizes = (12, 96, 3) if "color" in weights.name else (15, 64, 1)
    ffdnet = deepinv.models.FFDNet(*sizes, pretrained=None).eval()
    ffdnet.load_state_dict(state)
    model = deepinv.optim.DPIR(sigma=0.01, denoiser=ffdnet)

    def restore(y):
        batch = torch.from_numpy(y).view(1, -1, *physics.shape)
        start = physics.margin.extend(batch, "edge")
        x = physics.margin.crop(model(batch, theirs, init=(start, start)))
        return x.numpy().reshape(y.shape)

    return restore
