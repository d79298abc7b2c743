"""One trainer for every network."""

from pnp_sv.training.denoiser import train_denoiser
from pnp_sv.training.pairs import MeasuredPairs, SimulatedPairs, random_lenses
from pnp_sv.training.shivanet import train_network, train_shivanet
from pnp_sv.training.trainer import Schedule, train

__all__ = [
    "MeasuredPairs",
    "Schedule",
    "SimulatedPairs",
    "random_lenses",
    "train",
    "train_denoiser",
    "train_network",
    "train_shivanet",
]
