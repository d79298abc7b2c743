"""Priors: each is a callable ``denoise(x, sigma)``."""

from pnp_sv.denoisers.classical.proximal import ProximalPrior
from pnp_sv.denoisers.functions import Volumetric
from pnp_sv.denoisers.planes import PlaneDenoiser
from pnp_sv.denoisers.registry import get_denoiser, list_denoisers

__all__ = ["PlaneDenoiser", "ProximalPrior", "Volumetric", "get_denoiser", "list_denoisers"]
