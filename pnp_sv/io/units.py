"""Units of length in micrometres, under the names that TIFF, ImageJ and OME-Zarr give them."""

MICROMETRES = {"pm": 1e-6, "Å": 1e-4, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6}
MICROMETRES |= dict.fromkeys(["µm", "μm", "um", "micron", "microns", "\\u00B5m", "micrometer"], 1)
MICROMETRES |= {"angstrom": 1e-4, "nanometer": 1e-3, "millimeter": 1e3}
MICROMETRES |= {"centimeter": 1e4, "meter": 1e6, "inch": 25400}
