"""One trainer for every network."""

from pnp_sv.training.denoiser import train_denoiser as train_denoiser
from pnp_sv.training.judge import train_judge as train_judge
from pnp_sv.training.pairs import MeasuredPairs as MeasuredPairs
from pnp_sv.training.pairs import SimulatedPairs as SimulatedPairs
from pnp_sv.training.pairs import random_lenses as random_lenses
from pnp_sv.training.schedule import Schedule as Schedule
from pnp_sv.training.shivanet import train_network as train_network
from pnp_sv.training.shivanet import train_shivanet as train_shivanet
from pnp_sv.training.trainer import train as train
from pnp_sv.training.uncertainty import train_uncertainty as train_uncertainty
from pnp_sv.training.volume_prior import train_volume_prior as train_volume_prior
