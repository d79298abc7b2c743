"""FITS, through Astropy: plain, with compressed tiles, or inside gzip or bzip2.

A FITS file is a list of header and data units (HDUs). The first is the primary HDU, and the others
are extensions. Other programs find an extension by its position or its name, so a result keeps all
of them in place.
"""

from pnp_sv.io.formats.fits.reading import read
from pnp_sv.io.formats.fits.writing import write

__all__ = ["read", "write"]
