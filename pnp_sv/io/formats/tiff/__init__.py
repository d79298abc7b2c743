"""TIFF, in its plain, ImageJ and OME flavours, through ``tifffile``."""

from pnp_sv.io.formats.tiff.reading import companion_files, read
from pnp_sv.io.formats.tiff.writing import write

__all__ = ["companion_files", "read", "write"]
