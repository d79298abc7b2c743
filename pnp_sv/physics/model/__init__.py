"""Any linear operator, as a solver needs it: from the unknown image to the sensor, at unit gain."""

from torch import Tensor

from pnp_sv.physics.linear import AnyOperator
from pnp_sv.physics.model.blur import BlurModel, MosaicModel
from pnp_sv.physics.model.generic import ForwardModel
from pnp_sv.physics.mosaic import Mosaic
from pnp_sv.physics.operator import BlurOperator

__all__ = ["ForwardModel", "forward_model"]


def forward_model(physics: AnyOperator, like: Tensor) -> ForwardModel:
    """Wrap an operator in the model that knows most about it, for measurements ``like`` this."""
    if isinstance(physics, Mosaic):
        return MosaicModel(physics, like)
    if isinstance(physics, BlurOperator):
        return BlurModel(physics, like)
    return ForwardModel(physics, like)
