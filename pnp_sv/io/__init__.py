"""Files to arrays with their metadata, and back."""

from pnp_sv.io.files import find_images, read_image
from pnp_sv.io.image import Image
from pnp_sv.io.metadata import Metadata
from pnp_sv.io.tables import read_positions
from pnp_sv.io.writing import write_image

__all__ = ["Image", "Metadata", "find_images", "read_image", "read_positions", "write_image"]
