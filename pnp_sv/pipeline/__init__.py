"""Files in, files out."""

from pnp_sv.pipeline.operators import OperatorSource
from pnp_sv.pipeline.planes import blur_image, deblur_image

__all__ = ["OperatorSource", "blur_image", "deblur_image"]
