"""Lenses, and the PSFs that they make."""

from pnp_sv.optics.lens import Lens
from pnp_sv.optics.seidel import SeidelLens
from pnp_sv.optics.zernike import ZernikeLens

__all__ = ["Lens", "SeidelLens", "ZernikeLens"]
