"""Muon: momentum whose singular values are all set to one.

Jordan et al., "Muon: An optimizer for hidden layers in neural networks". It needs far fewer
steps than Adam, which is what makes training on a CPU practical. PyTorch's own version takes
only matrices, and works in bfloat16, which most CPUs emulate slowly.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from pnp_sv.linalg import eigh


class Muon(torch.optim.Optimizer):
    """Updates are scaled to Adam's usual size, so that both can share a learning rate."""

    def __init__(self, weights: Iterable[Any], *, weight_decay: float) -> None:
        super().__init__(weights, {"lr": 0.0, "momentum": 0.9, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
                mean.lerp_(weight.grad, 1 - group["momentum"])
                ahead = weight.grad.lerp(mean, group["momentum"]).movedim(1, -1)
                update = _orthogonalise(ahead.flatten(1)).reshape(ahead.shape).movedim(-1, 1)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update, alpha=group["lr"])


def _orthogonalise(matrix: Tensor) -> Tensor:
    if len(matrix) > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    matrix = matrix / matrix.norm().clamp_min(1e-20)
    values, vectors = eigh(matrix @ matrix.T)
    inverse_root = (vectors * (values.clamp_min(0) + 1e-5 * values[-1] + 1e-20).rsqrt()) @ vectors.T
    return inverse_root @ matrix * (0.2 * matrix.shape[1] ** 0.5)


def optimisers(model: nn.Module, weight_decay: float) -> list[torch.optim.Optimizer]:
    """Muon for the hidden weights; Adam for biases, gains and the thin first and last layers."""
    hidden = [p for p in model.parameters() if p.ndim > 1 and min(p.shape[:2]) > 12]
    rest = [p for p in model.parameters() if p not in set(hidden)]
    muon = Muon([{"params": hidden}], weight_decay=weight_decay)
    return [muon, torch.optim.Adam([{"params": rest}], betas=(0.9, 0.99))]
