"""The interface by which a lens or a microscope gives its PSFs to an operator."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from torch import Tensor


@dataclass(frozen=True, kw_only=True, eq=False)
class PSFField:
    """PSFs sampled at several places in a frame.

    Attributes:
        positions: ``(n, axes)`` pixel coordinates, one row for each PSF.
        report: The optics' settings, as JSON values. The operator saves them.
        voxel_size: In micrometres, if the optics know it.
    """

    psfs: Tensor
    positions: np.ndarray
    report: dict[str, Any]
    voxel_size: tuple[float, ...] | None = None


class Optics(Protocol):
    """An optical system that `ShiftVaryingBlur.from_lens` accepts."""

    def psf_field(
        self,
        shape: tuple[int, ...],
        *,
        grid: tuple[int, ...] | None = None,
        size: Any = None,
        centred: bool = False,
    ) -> PSFField:
        """The PSFs of a frame of this ``shape``, with a default for each setting that is None."""
