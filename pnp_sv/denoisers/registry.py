"""Denoisers by name."""

import os
from collections.abc import Callable
from importlib.metadata import entry_points
from pathlib import Path

from pnp_sv.base.atomic import StrPath
from pnp_sv.denoisers.classical import borrowed
from pnp_sv.denoisers.classical.ftransform import ftransform
from pnp_sv.denoisers.classical.hosvd import hosvd
from pnp_sv.denoisers.classical.ksvd import ksvd
from pnp_sv.denoisers.classical.proximal import L1, NonNegative, TotalVariation
from pnp_sv.denoisers.classical.shearlet import shearlet
from pnp_sv.denoisers.classical.wavelet import Wavelet
from pnp_sv.denoisers.classical.wnnm import wnnm
from pnp_sv.denoisers.functions import as_prior
from pnp_sv.denoisers.networks.adapter import NetworkDenoiser
from pnp_sv.denoisers.networks.pretrained import PRETRAINED
from pnp_sv.denoisers.networks.volume_net import VolumeNet
from pnp_sv.denoisers.networks.volumes import VolumeDenoiser
from pnp_sv.denoisers.planes import PlaneDenoiser
from pnp_sv.denoisers.prior import Denoiser
from pnp_sv.denoisers.trainable import load_network

ENTRY_POINTS = "pnp_sv.denoisers"
_WEIGHTS_FOLDER = Path(__file__).with_name("weights")
# Each name of a bundled denoiser maps to the prefix of its files.
_BUNDLED_PREFIXES = {"default": "", "unet": "", "unrolled": "unrolled-"}


def _load_trained(channels: int, weights: StrPath | None = None) -> Denoiser:
    """The denoiser in a file that pnp-sv trained, which by default is the bundled ``unet``."""
    network = load_network(weights or _bundled_weights("unet", channels))
    if isinstance(network, VolumeNet):
        return VolumeDenoiser(network)
    return NetworkDenoiser(network, channels=network.channels, unrolled=network.unrolled)


def _bundled_weights(name: StrPath, channels: int, volume: bool = False) -> Path:
    kind = "volume" if volume else "colour" if channels == 3 else "gray"
    return _WEIGHTS_FOLDER / f"{_BUNDLED_PREFIXES[str(name)]}{kind}.safetensors"


#: The denoisers that have weights. Each is built by ``factory(channels, weights)``.
NETWORKS: dict[str, Callable[[int, StrPath | None], Denoiser]] = {
    **dict.fromkeys(_BUNDLED_PREFIXES, _load_trained),
    **PRETRAINED,
}

TRAINING_FREE: dict[str, Denoiser] = {
    "tv": TotalVariation(),
    "tgv": borrowed.tgv,
    "wavelet": Wavelet(),
    "nlm": borrowed.nlm,
    "bm3d": borrowed.bm3d,
    "wnnm": PlaneDenoiser(wnnm, differentiable=False),
    "hosvd": PlaneDenoiser(hosvd, differentiable=False),
    "shearlet": PlaneDenoiser(shearlet),
    "ksvd": PlaneDenoiser(ksvd, differentiable=False),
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
    # Our own names and files are tried first, since searching other packages takes time.
    if is_path and (name in NETWORKS or name in TRAINING_FREE or Path(name).is_file()):
        return
    if name not in list_denoisers():
        raise ValueError(
            f"got the denoiser {name!r}; give a callable, a file from 'pnp-sv train denoiser', "
            f"or one of {', '.join(list_denoisers())}"
        )


def get_denoiser(
    name: StrPath = "default",
    channels: int = 1,
    *,
    weights: StrPath | None = None,
    aspect: float | None = None,
) -> Denoiser:
    """A ``denoise(x, sigma)`` for ``(B, C, H, W)`` tensors in [0, 1], of any size.

    ``name`` is from `list_denoisers`, or a file that ``pnp-sv train denoiser`` wrote. Three
    ``channels`` choose a network's colour weights. ``weights`` is a local file to use instead.

    Given a voxel's ``aspect``, its depth over its width, it is for ``(B, C, D, H, W)`` volumes.
    """
    check_denoiser(name)
    denoiser = named_denoiser(name, channels, aspect is not None, weights)
    return denoiser if aspect is None else as_prior(denoiser).for_volumes(aspect)


def named_denoiser(name: StrPath, channels: int, volume: bool, weights: StrPath | None) -> Denoiser:
    """The denoiser of this name or file, with its weights loaded.

    ``volume`` chooses the bundled 3-D weights. The caller must still apply `Prior.for_volumes`.
    """
    if weights is None and name in _BUNDLED_PREFIXES:
        weights = _bundled_weights(name, channels, volume)
    if name in NETWORKS:
        return NETWORKS[str(name)](channels, weights)
    if name not in TRAINING_FREE and name in list_denoisers():
        factory = entry_points(group=ENTRY_POINTS)[str(name)].load()
        return factory(channels, weights)
    if weights is not None:
        raise ValueError(f"got weights for the denoiser {name!r}, which takes none")
    return TRAINING_FREE[str(name)] if name in TRAINING_FREE else _load_trained(channels, name)
