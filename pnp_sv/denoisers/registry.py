"""Denoisers by name."""

import os
from collections.abc import Callable
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path

from pnp_sv.atomic import StrPath
from pnp_sv.denoisers import borrowed
from pnp_sv.denoisers.adapter import NetworkDenoiser
from pnp_sv.denoisers.ftransform import ftransform
from pnp_sv.denoisers.hosvd import hosvd
from pnp_sv.denoisers.ksvd import ksvd
from pnp_sv.denoisers.planes import PlaneDenoiser
from pnp_sv.denoisers.pretrained import PRETRAINED
from pnp_sv.denoisers.prior import Denoiser
from pnp_sv.denoisers.proximal import L1, NonNegative, TotalVariation
from pnp_sv.denoisers.shearlet import shearlet
from pnp_sv.denoisers.trainable import load_network
from pnp_sv.denoisers.wavelet import Wavelet
from pnp_sv.denoisers.wnnm import wnnm

ENTRY_POINTS = "pnp_sv.denoisers"
_BUNDLED = Path(__file__).with_name("weights")


def _ours(channels: int, weights: StrPath | None = None, *, prefix: str = "") -> Denoiser:
    bundled = _BUNDLED / f"{prefix}{'colour' if channels == 3 else 'gray'}.safetensors"
    network = load_network(bundled if weights is None else weights)
    return NetworkDenoiser(network, channels=network.channels, unrolled=network.unrolled)


#: Each is called as ``factory(channels, weights)``.
NETWORKS: dict[str, Callable[[int, StrPath | None], Denoiser]] = {
    "default": _ours,
    "unet": _ours,
    "unrolled": partial(_ours, prefix="unrolled-"),
    **PRETRAINED,
}

TRAINING_FREE: dict[str, Denoiser] = {
    "tv": TotalVariation(),
    "tgv": borrowed.tgv,
    "wavelet": Wavelet(),
    "nlm": borrowed.nlm,
    "bm3d": borrowed.bm3d,
    "wnnm": PlaneDenoiser(wnnm),
    "hosvd": PlaneDenoiser(hosvd),
    "shearlet": PlaneDenoiser(shearlet),
    "ksvd": PlaneDenoiser(ksvd),
    "ftransform": PlaneDenoiser(ftransform),
    "l1": L1(),
    "nonnegative": NonNegative(),
}


def list_denoisers() -> list[str]:
    """Every name that `get_denoiser` knows, with those that other packages add."""
    added = sorted(entry_points(group=ENTRY_POINTS).names)
    return list(dict.fromkeys([*NETWORKS, *TRAINING_FREE, *added]))


def check_denoiser(name: StrPath) -> None:
    """Refuse what is neither a known name nor a file, without loading anything."""
    is_path = isinstance(name, str | os.PathLike)
    if name not in list_denoisers() and not (is_path and Path(name).is_file()):
        raise ValueError(
            f"got the denoiser {name!r}; give a callable, a file from 'pnp-sv train denoiser', "
            f"or one of {', '.join(list_denoisers())}"
        )


def get_denoiser(
    name: StrPath = "default", channels: int = 1, *, weights: StrPath | None = None
) -> Denoiser:
    """A ``denoise(x, sigma)`` for ``(B, C, H, W)`` tensors in [0, 1], of any size.

    ``name`` is from `list_denoisers`, or a file that ``pnp-sv train denoiser`` wrote. Three
    ``channels`` choose a network's colour weights. ``weights`` is a local file to use instead.
    """
    check_denoiser(name)
    if name in NETWORKS:
        return NETWORKS[str(name)](channels, weights)
    if name not in TRAINING_FREE and name in list_denoisers():
        return entry_points(group=ENTRY_POINTS)[str(name)].load()(channels, weights)
    if weights is not None:
        raise ValueError(f"got weights for the denoiser {name!r}, which takes none")
    return TRAINING_FREE[str(name)] if name in TRAINING_FREE else _ours(channels, name)
