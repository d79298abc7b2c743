"""The class that operators derive from: deepinv's, unless a process says that it has no use for it.

Importing deepinv takes longer than importing torch and restoring a small image together. With
``PNP_SV_WITHOUT_DEEPINV`` in the environment, operators serve this package's solvers alone.
"""

import os
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

__all__ = ["LinearPhysics", "ZeroNoise"]

if TYPE_CHECKING or not os.environ.get("PNP_SV_WITHOUT_DEEPINV"):
    from deepinv.physics import LinearPhysics, ZeroNoise
else:

    class ZeroNoise(nn.Identity):
        pass

    class LinearPhysics(nn.Module):
        """As much of deepinv's class as a solver uses."""

        def __init__(self, A: Any = None, A_adjoint: Any = None, **parts: nn.Module) -> None:
            super().__init__()
            self.forw, self.A_adj = A, A_adjoint
            for name, part in parts.items():
                self.add_module(name, part)
            self.register_buffer("_device_holder", torch.zeros(()), persistent=False)

        def A(self, x: Tensor) -> Tensor:
            return self.forw(x)

        def A_adjoint(self, y: Tensor) -> Tensor:
            return self.A_adj(y)
