"""A lens without symmetry: Zernike terms that each vary over the field."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from scipy.special import eval_jacobi
from torch import Tensor

from pnp_sv.optics.lens import Lens


@dataclass(frozen=True, kw_only=True)
class ZernikeLens(Lens):
    """W = Σ cₙₘ(u, v) Zₙᵐ, with each Zₙᵐ of unit rms and each c in waves.

    ``terms`` maps (n, m) to a polynomial in the field's row u and column v: entry ``[i][j]``
    multiplies uⁱ vʲ. Positive m is a cosine of the angle from the columns' axis, negative a sine.
    A table may be a tensor, and the PSFs then carry its gradient.
    """

    terms: Mapping[tuple[int, int], Sequence[Sequence[float]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        for (n, m), polynomial in self.terms.items():
            if abs(m) > n or (n - m) % 2 or np.ndim(polynomial) != 2:
                raise ValueError(
                    f"got the term ({n}, {m}); give |m| ≤ n with n − m even, and a table of "
                    "coefficients such as [[0.1]]"
                )

    @classmethod
    def irregular(cls, rms: float = 0.4, *, degree: int = 3, seed: int = 0, **optics: Any) -> Self:
        """Random terms from defocus to fourth order, of about ``rms`` waves over the field."""
        rng = np.random.default_rng(seed)
        orders = [(n, m) for n in (2, 3, 4) for m in range(-n, n + 1, 2)]
        powers = np.indices((degree + 1,) * 2).sum(0)
        # As a heuristic, higher pupil orders are weaker, and higher field powers stronger.
        tables = np.stack([rng.normal(size=powers.shape) * 1.5**powers / n**2 for n, _ in orders])
        tables *= powers <= degree
        # The rms is measured over a square frame, whose corners are at field height 1.
        axis = np.linspace(-(0.5**0.5), 0.5**0.5, 9)
        coefficients = np.polynomial.polynomial.polygrid2d(axis, axis, np.moveaxis(tables, 0, -1))
        tables *= rms / np.sqrt(np.square(coefficients).sum(0).mean())
        return cls(terms=dict(zip(orders, tables.tolist(), strict=True)), **optics)

    def wavefront(self, field: tuple[float, float], rows: Tensor, cols: Tensor) -> Tensor:
        pupil = cols.numpy() + 1j * rows.numpy()
        error = torch.zeros(pupil.shape, dtype=torch.float64)
        for (n, m), polynomial in self.terms.items():
            table = torch.as_tensor(polynomial, dtype=error.dtype)
            u_powers = float(field[0]) ** torch.arange(table.shape[0]).double()
            v_powers = float(field[1]) ** torch.arange(table.shape[1]).double()
            coefficient = u_powers @ table @ v_powers
            error = error + coefficient * torch.from_numpy(_zernike(n, m, pupil))
        return error


def _zernike(n: int, m: int, pupil: np.ndarray) -> np.ndarray:
    """Zₙᵐ, of unit rms, at the complex ``pupil`` points ρ exp(iθ)."""
    # The radial polynomial is ρ^|m| times a Jacobi polynomial. That power is in ``angular``.
    radial = eval_jacobi((n - abs(m)) // 2, 0, abs(m), 2 * abs(pupil) ** 2 - 1)
    angular = (pupil ** abs(m)).imag if m < 0 else (pupil**m).real
    return np.sqrt((n + 1) * (2 if m else 1)) * radial * angular
