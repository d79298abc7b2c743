"""Reading image files into arrays with their metadata, and writing them again.

`reading` and `writing` are the entry points, `image` and `metadata` define what they exchange, and
`formats` has one module for each file format. Nothing here imports torch.
"""

from pnp_sv.io.files import find_images
from pnp_sv.io.image import Image
from pnp_sv.io.metadata import Metadata
from pnp_sv.io.reading import read_image
from pnp_sv.io.tables import read_positions
from pnp_sv.io.writing import write_image

__all__ = ["Image", "Metadata", "find_images", "read_image", "read_positions", "write_image"]
