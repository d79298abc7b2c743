"""The form that every model of the PSFs takes, so that one fit serves them all."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from pnp_sv.physics.nodes import Nodes


@dataclass(frozen=True)
class PSFModel:
    """A field of PSFs as a function of a few parameters.

    The parameters are standardised: the prior of each is normal, with mean 0 and variance 1.

    Attributes:
        psfs: The function from the parameters to the ``(n, C, *taps)`` PSFs at the ``nodes``.
    """

    nodes: Nodes
    parameter_count: int
    psfs: Callable[[Tensor], Tensor]
