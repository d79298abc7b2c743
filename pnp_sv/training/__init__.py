"""One trainer for every network."""

from pnp_sv.training.denoiser import train_denoiser
from pnp_sv.training.trainer import Schedule, train

__all__ = ["Schedule", "train", "train_denoiser"]
