"""The root of the operator classes, which needs torch but not deepinv.

Importing deepinv takes longer than importing torch and restoring a small image together. So the
package builds and uses plain torch modules throughout, and `pnp_sv.physics.public` adds deepinv's
``LinearPhysics`` to those that a user holds.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

#: A `LinearOperator` or a ``deepinv.physics.LinearPhysics``. Naming the second would import it.
AnyOperator = Any
#: A linear function from one tensor to another.
Linear = Callable[[Tensor], Tensor]


class LinearOperator(nn.Module, ABC):
    """A linear map from ``(B, C, *space)`` images to measurements, with its transpose."""

    @abstractmethod
    def A(self, x: Tensor) -> Tensor:
        """The measurement of the images ``x``, without noise."""

    @abstractmethod
    def A_adjoint(self, y: Tensor) -> Tensor:
        """The exact transpose of `A`."""


class FunctionOperator(LinearOperator):
    """An operator that is given as two functions."""

    def __init__(self, forward: Linear, adjoint: Linear) -> None:
        super().__init__()
        self._forward, self._adjoint = forward, adjoint

    def A(self, x: Tensor) -> Tensor:
        return self._forward(x)

    def A_adjoint(self, y: Tensor) -> Tensor:
        return self._adjoint(y)


def is_linear_operator(candidate: object) -> bool:
    """Whether solvers accept ``candidate``: one of our operators, or a linear one of deepinv's."""
    if isinstance(candidate, LinearOperator):
        return True
    from deepinv.physics import LinearPhysics

    return isinstance(candidate, LinearPhysics)
