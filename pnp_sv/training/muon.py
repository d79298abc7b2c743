"""Muon: momentum whose singular values are all set to one.

Jordan et al., "Muon: An optimizer for hidden layers in neural networks". It needs far fewer
steps than Adam, which is what makes training on a CPU practical. PyTorch's own version takes
only matrices, and works in bfloat16, which most CPUs emulate slowly.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

# Squared singular values below this share of the largest are not raised to one. Each round
# multiplies small ones by 2.25.
_FLOOR, _ROUNDS = 1e-5, 18


class Muon(torch.optim.Optimizer):
    """Updates are scaled to Adam's usual size, so that both can share a learning rate."""

    def __init__(self, weights: Iterable[Any], *, weight_decay: float) -> None:
        super().__init__(weights, {"lr": 0.0, "momentum": 0.9, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            directions = [self._ahead(weight, group["momentum"]) for weight in weights]
            updates = _orthogonalised([direction.flatten(1) for direction in directions])
            for weight, direction, update in zip(weights, directions, updates, strict=True):
                rate = group["lr"] * 0.2 * max(update.shape) ** 0.5
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.reshape(direction.shape).movedim(-1, 1), alpha=rate)

    def _ahead(self, weight: Any, momentum: float) -> Tensor:
        """Nesterov's direction, with the inputs' channels last."""
        if "mean" not in (state := self.state[weight]):
            state["mean"] = torch.zeros_like(weight)
        mean = state["mean"].lerp_(weight.grad, 1 - momentum)
        return weight.grad.lerp(mean, momentum).movedim(1, -1)


def _orthogonalised(matrices: list[Tensor]) -> list[Tensor]:
    """(M Mᵀ)^(−½) M for each, along its shorter side. Those of one size share their work."""
    wide = [matrix.T if len(matrix) > matrix.shape[1] else matrix for matrix in matrices]
    for size in {len(matrix) for matrix in wide}:
        alike = [i for i, matrix in enumerate(wide) if len(matrix) == size]
        roots = _inverse_root(torch.stack([wide[i] @ wide[i].T for i in alike]))
        for i, root in zip(alike, roots, strict=True):
            wide[i] = root @ wide[i]
    return [w if len(w) == len(m) else w.T for w, m in zip(wide, matrices, strict=True)]


def _inverse_root(grams: Tensor) -> Tensor:
    """By the coupled iteration of Newton and Schulz, which needs nothing but products."""
    identity = torch.eye(grams.shape[-1], dtype=grams.dtype, device=grams.device)
    trace = grams.diagonal(0, 1, 2).sum(1).clamp_min(1e-30).view(-1, 1, 1)
    # ‖G⁸‖^(1/8) is a close bound on the largest eigenvalue. The 10 keeps that power in range.
    power = torch.linalg.matrix_power(10 * grams / trace, 8)
    size = trace / 10 * power.square().sum((1, 2), keepdim=True).clamp_min(1e-36) ** (1 / 16)
    root, inverse = grams / size + _FLOOR * identity, identity.expand_as(grams)
    for _ in range(_ROUNDS):
        step = torch.baddbmm(identity, inverse, root, beta=1.5, alpha=-0.5)
        root, inverse = root @ step, step @ inverse
    return inverse / size.sqrt()


def optimisers(model: nn.Module, weight_decay: float) -> list[torch.optim.Optimizer]:
    """Muon for the hidden weights; Adam for biases, gains and the thin first and last layers."""
    hidden = [p for p in model.parameters() if p.ndim > 1 and min(p.shape[:2]) > 12]
    rest = [p for p in model.parameters() if p not in set(hidden)]
    muon = Muon([{"params": hidden}], weight_decay=weight_decay)
    return [muon, torch.optim.Adam([{"params": rest}], betas=(0.9, 0.99))]
