"""What any optics hand to an operator."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from torch import Tensor


@dataclass(frozen=True, kw_only=True, eq=False)
class PSFField:
    """PSFs at ``positions`` in a frame, with a ``report`` that fits JSON."""

    psfs: Tensor
    positions: np.ndarray
    report: dict[str, Any]
    voxel_size: tuple[float, ...] | None = None


class Optics(Protocol):
    def psf_field(
        self,
        shape: tuple[int, ...],
        *,
        grid: tuple[int, ...] | None = None,
        size: Any = None,
        centred: bool = False,
    ) -> PSFField:
        """The PSFs of a frame of this ``shape``. The optics choose what is None."""
