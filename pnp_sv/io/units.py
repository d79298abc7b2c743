"""The units of length and time, under the names that TIFF, ImageJ, OME and OME-Zarr give them."""

#: This maps a unit of length to its size in µm. Files use both the micro sign and the Greek mu.
MICROMETRES: dict[str, float] = {
    **dict.fromkeys(["pm", "picometer"], 1e-6),
    **dict.fromkeys(["Å", "angstrom"], 1e-4),
    **dict.fromkeys(["nm", "nanometer"], 1e-3),
    **dict.fromkeys(["µm", "μm", "um", "micron", "microns", "micrometer"], 1),
    **dict.fromkeys(["mm", "millimeter"], 1e3),
    **dict.fromkeys(["cm", "centimeter"], 1e4),
    **dict.fromkeys(["in", "inch"], 25400),
    **dict.fromkeys(["dm", "decimeter"], 1e5),
    **dict.fromkeys(["m", "meter"], 1e6),
}

#: This maps a unit of time to its length in seconds.
SECONDS: dict[str, float] = {
    **dict.fromkeys(["ns", "nanosecond"], 1e-9),
    **dict.fromkeys(["µs", "μs", "us", "microsecond"], 1e-6),
    **dict.fromkeys(["ms", "msec", "millisecond"], 1e-3),
    **dict.fromkeys(["s", "sec", "second"], 1),
    **dict.fromkeys(["min", "minute"], 60),
    **dict.fromkeys(["h", "hr", "hour"], 3600),
    **dict.fromkeys(["d", "day"], 86400),
}
