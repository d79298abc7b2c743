"""Other libraries on our problems, each at its fastest settings. Needs the benchmarks extra."""

from collections.abc import Callable
from typing import NamedTuple

import deepinv
import numpy as np
import pylops
import torch
from scipy.fft import next_fast_len

import pnp_sv as ps


class Blur(NamedTuple):
    """A library's A and Aᵀ, and our own blur of a scene with that library's layout of the PSFs."""

    A: Callable
    A_adjoint: Callable
    ours: Callable


def ours(physics):
    return Blur(physics.observe, physics.backproject, physics.observe)


def on_scene(psfs, nodes, side):
    """Our operator over a whole scene, with its PSFs on a grid of these ``nodes``."""
    places = np.stack(np.meshgrid(nodes, nodes, indexing="ij"), -1).reshape(-1, 2)
    return ps.ShiftVaryingBlur(psfs, (side, side), positions=places, boundary="zero")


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
    theirs = deepinv.physics.TiledSpaceVaryingBlur(
        filters, patch_size=2 * stride, stride=stride, blending_mode="linear", use_fft=True
    )

    def gathered(x):
        """Gathering is the transpose of scattering through the turned PSFs."""
        turned = on_scene(physics.kernels.flip(2, 3), np.arange(1, side + 1) * stride - 0.5, n)
        return physics.margin.crop(turned.A_adjoint(x))

    return Blur(theirs.A, theirs.A_adjoint, gathered)


def pylops_numba(physics):
    """Bilinear mixing between evenly spaced nodes, as ours, but summed directly."""
    side, n = round(len(physics.positions) ** 0.5), physics.margin.scene[0]
    nodes = np.arange(side) * ((n - 1) // (side - 1))
    psfs = physics.kernels.float().numpy().reshape(side, side, *physics.psf_shape)
    theirs = pylops.signalprocessing.NonStationaryConvolve2D(
        (n, n), psfs, nodes, nodes, engine="numba", dtype="float32"
    )
    return Blur(
        lambda x: theirs.matvec(np.asarray(x).ravel()),
        theirs.rmatvec,
        lambda x: on_scene(physics.kernels, nodes, n).A(x),
    )


def deepinv_terms(physics):
    theirs = deepinv_low_rank(physics)
    return Blur(theirs.A, theirs.A_adjoint, physics.observe)


OPERATORS = {
    "pnp-sv": ours,
    "deepinv tiled": deepinv_tiles,
    "deepinv low rank": deepinv_terms,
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
