"""A check for operators that users write."""

import torch
from torch import Tensor

from pnp_sv.physics.linear import AnyOperator
from pnp_sv.physics.operator import BlurOperator

_FAULTS = {
    "input": "A changes the tensor that it is given",
    "batches": "A's result depends on the rest of the batch, or on earlier calls",
    "linearity": "A is not linear; remove any offset, clipping or noise",
    "adjoint": "A_adjoint is not the transpose of A; check flips, padding and scale",
}
# The dot test's error is one random draw, not an rms over pixels, so it is given this much slack.
# The factor is a heuristic.
_DOT_TEST_SLACK = 10


@torch.no_grad()
def check_operator(
    physics: AnyOperator,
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
    given = torch.randn(2, *shape, generator=generator).to(device)
    x = given.clone()  # A faulty operator may overwrite the tensor that it is given.
    y = physics.A(given)
    adjoint_shape = tuple(physics.A_adjoint(y).shape)
    if adjoint_shape != x.shape:
        raise ValueError(f"A takes {tuple(x.shape)}, but A_adjoint returns {adjoint_shape}")
    v = torch.randn(y.shape, generator=generator).to(y)
    adjoint_v = physics.A_adjoint(v)

    # ⟨A Aᵀv, v⟩ = ‖Aᵀv‖² catches a wrong scale or a missing flip.
    norm_error = _relative_error((physics.A(adjoint_v) * v).sum(), adjoint_v.square().sum())
    # The dot test, ⟨A x, v⟩ = ⟨x, Aᵀv⟩, catches every other fault of the adjoint.
    dot_difference = (y * v).sum() - (x * adjoint_v).sum()
    dot_error = float(dot_difference.abs() / y.norm().clamp_min(1e-30)) / _DOT_TEST_SLACK
    errors = {
        "input": _relative_error(given, x),
        "batches": _relative_error(physics.A(x[1:].clone()), y[1:]),
        "linearity": _relative_error(physics.A(2 * x[:1] - 3 * x[1:]), 2 * y[:1] - 3 * y[1:]),
        "adjoint": max(norm_error, dot_error),
    }
    for name, error in errors.items():
        if not error <= tolerance:
            raise ValueError(f"{_FAULTS[name]} (relative error {error:.2g})")
    return errors


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-30))
