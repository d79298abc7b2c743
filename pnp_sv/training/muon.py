"""The Muon optimiser: momentum whose singular values are all set to one.

Jordan et al., "Muon: An optimizer for hidden layers in neural networks". It needs far fewer
steps than Adam, which is what makes training on a CPU practical. PyTorch's own version takes
only matrices, and works in bfloat16, which most CPUs emulate slowly.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

# This fraction of a Gram matrix's largest eigenvalue is added to all of them, so that directions
# which are only rounding error are not amplified.
_DAMPING = 1e-5
# Each iteration multiplies a small eigenvalue by 2.25, so 15 bring the damping up to one.
_NEWTON_SCHULZ_ITERATIONS = 18
# The entries of an update have this rms, which is typical of Adam's updates.
_UPDATE_RMS = 0.2
# A weight with at most this many input or output channels is left to Adam. The limit is a
# heuristic, which covers a layer that reads or writes 2×2 cells of three colours.
_THIN_CHANNELS = 12


class Muon(torch.optim.Optimizer):
    """Orthogonalised Nesterov momentum, scaled so that it can share a learning rate with Adam."""

    def __init__(self, weights: Iterable[Any], *, weight_decay: float) -> None:
        super().__init__(weights, {"lr": 0.0, "momentum": 0.9, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            directions = [self._nesterov_direction(weight, group["momentum"]) for weight in weights]
            updates = _orthogonalise([direction.flatten(1) for direction in directions])
            for weight, direction, update in zip(weights, directions, updates, strict=True):
                # An orthogonal matrix has entries of rms 1 / √(its longer side).
                step_size = group["lr"] * _UPDATE_RMS * max(update.shape) ** 0.5
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.reshape(direction.shape).movedim(-1, 1), alpha=step_size)

    def _nesterov_direction(self, weight: Any, momentum: float) -> Tensor:
        """Update the running mean of the gradient. The result has the input channels last."""
        state = self.state[weight]
        if "mean" not in state:
            state["mean"] = torch.zeros_like(weight)
        mean = state["mean"].lerp_(weight.grad, 1 - momentum)
        return weight.grad.lerp(mean, momentum).movedim(1, -1)


def _orthogonalise(matrices: list[Tensor]) -> list[Tensor]:
    """The polar factor (M Mᵀ)^(−½) M of each matrix M."""
    # Tall matrices are transposed, which makes M Mᵀ small. Gram matrices of one size are batched.
    is_tall = [len(matrix) > matrix.shape[1] for matrix in matrices]
    wide = [matrix.T if tall else matrix for matrix, tall in zip(matrices, is_tall, strict=True)]
    for rows in {len(matrix) for matrix in wide}:
        batch = [i for i, matrix in enumerate(wide) if len(matrix) == rows]
        inverse_roots = _inverse_square_root(torch.stack([wide[i] @ wide[i].T for i in batch]))
        for i, inverse_root in zip(batch, inverse_roots, strict=True):
            wide[i] = inverse_root @ wide[i]
    return [matrix.T if tall else matrix for matrix, tall in zip(wide, is_tall, strict=True)]


def _inverse_square_root(grams: Tensor) -> Tensor:
    """G^(−½) for ``(B, n, n)`` Gram matrices, by the coupled Newton-Schulz iteration."""
    identity = torch.eye(grams.shape[-1], dtype=grams.dtype, device=grams.device)
    trace = grams.diagonal(0, 1, 2).sum(1).clamp_min(1e-30).view(-1, 1, 1)
    # The iteration needs eigenvalues of at most one, and ‖G⁸‖^(1/8) is a close upper bound on the
    # largest. The factor of 10 keeps that power within the range of single precision.
    power = torch.linalg.matrix_power(10 * grams / trace, 8)
    largest = trace / 10 * power.square().sum((1, 2), keepdim=True).clamp_min(1e-36) ** (1 / 16)
    root = grams / largest + _DAMPING * identity
    inverse_root = identity.expand_as(grams)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        correction = torch.baddbmm(identity, inverse_root, root, beta=1.5, alpha=-0.5)
        root = root @ correction
        inverse_root = correction @ inverse_root
    return inverse_root / largest.sqrt()


def make_optimisers(model: nn.Module, weight_decay: float) -> list[torch.optim.Optimizer]:
    """Muon for the hidden weights, and Adam for biases, gains and thin first and last layers."""
    hidden, others = [], []
    for weight in model.parameters():
        if weight.ndim > 1 and min(weight.shape[:2]) > _THIN_CHANNELS:
            hidden.append(weight)
        else:
            others.append(weight)
    muon = Muon([{"params": hidden}], weight_decay=weight_decay)
    return [muon, torch.optim.Adam([{"params": others}], betas=(0.9, 0.99))]
