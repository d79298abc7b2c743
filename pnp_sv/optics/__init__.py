"""Lenses and microscopes, and the PSFs that they make."""

from pnp_sv.optics.field import Optics, PSFField
from pnp_sv.optics.lens import Lens
from pnp_sv.optics.microscope import Microscope, SamplingWarning
from pnp_sv.optics.seidel import SeidelLens
from pnp_sv.optics.zernike import ZernikeLens

__all__ = [
    "Lens",
    "Microscope",
    "Optics",
    "PSFField",
    "SamplingWarning",
    "SeidelLens",
    "ZernikeLens",
]
