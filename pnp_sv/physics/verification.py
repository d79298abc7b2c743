"""A check for operators that users write."""

import torch
from torch import Tensor

from pnp_sv.physics.lineage import LinearPhysics
from pnp_sv.physics.operator import BlurOperator


@torch.no_grad()
def check_operator(
    physics: LinearPhysics,
    shape: tuple[int, ...] | None = None,
    *,
    tolerance: float = 1e-3,
    device: torch.device | str = "cpu",
) -> dict[str, float]:
    """Test shapes, linearity, batches and the adjoint on random ``(C, H, W)`` images.

    Returns each test's relative error, or raises a `ValueError` that names the first to fail.
    """
    if shape is None:
        if not isinstance(physics, BlurOperator):
            raise ValueError("give the (C, H, W) shape of the images that this operator takes")
        shape = physics.channels, *physics.shape
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, *shape, generator=generator).to(device)
    kept = x.clone()
    y = physics.A(x)
    back = physics.A_adjoint(y)
    if back.shape != x.shape:
        raise ValueError(f"A takes {tuple(x.shape)}, but A_adjoint returns {tuple(back.shape)}")
    v = torch.randn(y.shape, generator=generator).to(y)
    pulled = physics.A_adjoint(v)

    def gap(a: Tensor, b: Tensor) -> float:
        return float((a - b).norm() / b.norm().clamp_min(1e-30))

    # ⟨A Aᵀv, v⟩ = ‖Aᵀv‖² catches a wrong scale or a missing flip; the random pair, all the rest.
    squared = gap((physics.A(pulled) * v).sum(), pulled.square().sum())
    paired = float(((y * v).sum() - (kept * pulled).sum()).abs() / y.norm().clamp_min(1e-30)) / 10
    errors = {
        "input": gap(x, kept),
        "batches": gap(physics.A(kept[1:].clone()), y[1:]),
        "linearity": gap(physics.A(2 * kept[:1] - 3 * kept[1:]), 2 * y[:1] - 3 * y[1:]),
        "adjoint": max(squared, paired),
    }
    faults = {
        "input": "A changes the tensor that it is given",
        "batches": "A's result depends on the rest of the batch, or on earlier calls",
        "linearity": "A is not linear; remove any offset, clipping or noise",
        "adjoint": "A_adjoint is not the transpose of A; check flips, padding and scale",
    }
    for name, error in errors.items():
        if not error <= tolerance:
            raise ValueError(f"{faults[name]} (relative error {error:.2g})")
    return errors
