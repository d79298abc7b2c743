"""Units in micrometres and seconds, under the names that TIFF, ImageJ, OME and OME-Zarr use."""

MICROMETRES = {"pm": 1e-6, "Å": 1e-4, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "dm": 1e5, "m": 1e6}
MICROMETRES |= dict.fromkeys(["µm", "μm", "um", "micron", "microns", "micrometer"], 1)
MICROMETRES |= {"picometer": 1e-6, "angstrom": 1e-4, "nanometer": 1e-3, "millimeter": 1e3}
MICROMETRES |= {"centimeter": 1e4, "decimeter": 1e5, "meter": 1e6, "inch": 25400, "in": 25400}

SECONDS = {"ns": 1e-9, "µs": 1e-6, "μs": 1e-6, "us": 1e-6, "ms": 1e-3, "msec": 1e-3}
SECONDS |= {"s": 1, "sec": 1, "min": 60, "h": 3600, "hr": 3600, "d": 86400}
SECONDS |= {"nanosecond": 1e-9, "microsecond": 1e-6, "millisecond": 1e-3}
SECONDS |= {"second": 1, "minute": 60, "hour": 3600, "day": 86400}
