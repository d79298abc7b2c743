"""A rotationally symmetric lens with the primary aberrations."""

import json
import math
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from torch import Tensor

from pnp_sv.base.gradients import without_gradient
from pnp_sv.optics.lens import Lens

COEFFICIENTS = ("defocus", "spherical", "coma", "astigmatism", "field_curvature", "distortion")


@dataclass(frozen=True, kw_only=True)
class SeidelLens(Lens):
    """Seidel's wavefront polynomial, with its six coefficients in waves.

        W = Wd ρ² + W040 ρ⁴ + W131 h ρ² x + W222 h² x² + W220 h² ρ² + W311 h³ x

    Here h is the field height, ρ the pupil radius and x the pupil coordinate towards the field
    point. Positive coma and distortion move light towards the axis.

    A coefficient may be a scalar tensor, and the PSFs then carry its gradient.
    """

    defocus: float = 0.0
    spherical: float = 0.0
    coma: float = 0.0
    astigmatism: float = 0.0
    field_curvature: float = 0.0
    distortion: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in COEFFICIENTS:
            if not abs(getattr(self, name)) < math.inf:
                raise ValueError(f"got {name}={getattr(self, name)}; give a number of waves")

    @classmethod
    def zemax_f5(cls, **changes: Any) -> Self:
        """The f/5 singlet of the ShiVaNet thesis (Table 3.1), at 0.55 µm on 3.906 µm pixels."""
        lens = cls(
            spherical=4.963, coma=2.637, astigmatism=9.025, field_curvature=7.536, distortion=0.157
        )
        return replace(lens, **changes)

    def scaled(self, factor: float) -> Self:
        """A copy of this lens with every coefficient multiplied by ``factor``."""
        return replace(self, **{name: factor * getattr(self, name) for name in COEFFICIENTS})

    def _report(self, field_points: np.ndarray, centred: bool) -> dict[str, Any]:
        # A subclass has terms that the six coefficients do not describe.
        if type(self) is not SeidelLens:
            return {}
        settings = {f.name: without_gradient(getattr(self, f.name)) for f in fields(self)}
        report = {"lens": settings, "fields": field_points.tolist(), "centred": centred}
        # The round trip turns NumPy's scalars into Python's.
        return json.loads(json.dumps(report, default=float))

    def wavefront(self, field: tuple[float, float], rows: Tensor, cols: Tensor) -> Tensor:
        h2 = field[0] ** 2 + field[1] ** 2
        rho2 = rows**2 + cols**2
        hx = field[0] * rows + field[1] * cols
        return (
            (self.defocus + self.field_curvature * h2) * rho2
            + self.spherical * rho2**2
            + self.coma * rho2 * hx
            + self.astigmatism * hx**2
            + self.distortion * h2 * hx
        )
