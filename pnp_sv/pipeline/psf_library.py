"""Astronomers' libraries of oversampled PSFs: those of WebbPSF, photutils and STScI's STDPSF."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy

from pnp_sv.io import Image, read_image
from pnp_sv.io.files import split_path
from pnp_sv.io.metadata import positive
from pnp_sv.physics.nodes import grid_positions

_STDPSF_OVERSAMPLING = 4  # The format fixes it, and no card states it.
# An STDPSF file may cover several detectors, and is known by its rows and columns of PSFs. This has
# the side of each detector in pixels, and their numbers as they lie, from the first row of PSFs on.
_DETECTORS = {
    (10, 9): (2048, [[1], [2]]),  # ACS/WFC
    (8, 7): (2048, [[1], [2]]),  # WFC3/UVIS
    (6, 6): (800, [[3, 4], [2, 1]]),  # WFPC2
    (10, 20): (2048, [[1, 3, 8, 6], [2, 4, 7, 5]]),  # NIRCam's short wavelengths
}


def read_psfs(path: Path, axes: str | None) -> tuple[Image, np.ndarray | None]:
    """Any image of PSFs. A library comes on the detector's pixels, with its rows and columns.

    ``FILE::detector2`` names one of the detectors of an STDPSF file.
    """
    file, part = split_path(path)
    detector = re.fullmatch(r"detector(\d+)", part or "")
    image = read_image(file if detector else path, axes=axes)
    header = image.metadata.native.get("fits header", {})
    if "NXPSFS" in header and "NYPSFS" in header:
        image, places = _stdpsf(file, image, header, int(detector[1]) if detector else None)
        return _on_detector_pixels(image, _STDPSF_OVERSAMPLING, integrated=True), places
    if detector:
        raise ValueError(f"{file} is not an STDPSF library, so it has no {part}")
    if "DET_YX0" in header:
        factor = positive(header.get("OVERSAMP")) or 1
        return _on_detector_pixels(image, factor, integrated=True), _listed_positions(header)
    # One PSF from WebbPSF. Its OVERSAMP is that of the computation, also in its binned extensions.
    factor = positive(header.get("DET_SAMP", header.get("OVERSAMP"))) or 1
    if str(header.get("EXTNAME")).startswith("DET_"):
        return image, None
    return _on_detector_pixels(image, factor, integrated=False), None


def _stdpsf(file: Path, image: Image, header: Any, detector: int | None) -> tuple[Image, Any]:
    counts = int(header["NYPSFS"]), int(header["NXPSFS"])
    rows, cols = (
        _knots(header, card, n) for card, n in zip(("JPSFY", "IPSFX"), counts, strict=True)
    )
    if (len(rows), len(cols)) != counts or len(image.planes) != len(rows) * len(cols):
        raise ValueError(f"{file} lacks a position or a PSF of its NXPSFS by NYPSFS grid")
    side, numbers = _DETECTORS.get(counts, (0, [[1]]))
    layout = np.array(numbers)
    if (detector or layout.size > 1) and detector not in layout:
        raise ValueError(
            f"{file} holds the PSFs of {layout.size} detector(s); name the image's, from "
            f"{file.name}::detector1 to ::detector{layout.size}. For ACS/WFC and WFC3/UVIS, that "
            "is the version of its SCI extension"
        )
    down, across = np.argwhere(layout == (detector or 1))[0]
    in_rows = np.split(np.arange(len(rows)), layout.shape[0])[down]
    in_cols = np.split(np.arange(len(cols)), layout.shape[1])[across]
    psfs = np.asarray(image.data)
    psfs = psfs.reshape(*counts, *image.shape)[np.ix_(in_rows, in_cols)].reshape(-1, *image.shape)
    places = grid_positions(rows[in_rows] - side * down, cols[in_cols] - side * across)
    return Image(psfs, "QYX", image.metadata), places


def _knots(header: Any, card: str, count: int) -> np.ndarray:
    """The grid's coordinates, which the file counts from 1. A large grid has five in each card."""
    numbered = [f"{card}{i:02d}" for i in range(1, count + 1)]
    cards = numbered if numbered[0] in header else [f"{card}{letter}5" for letter in "ABCD"]
    return np.array([n for name in cards for n in str(header.get(name, "")).split()], float) - 1


def _listed_positions(header: Any) -> np.ndarray:
    places: list[list[str]] = []
    while (card := f"DET_YX{len(places)}") in header:
        # Newer writers leave NumPy's spelling in the card: (np.float64(0.0), np.float64(2047.0)).
        numbers = re.findall(r"(?<![\w.])-?\d+\.?\d*(?:[eE][+-]?\d+)?", str(header[card]))
        if len(numbers) != 2:
            raise ValueError(f"got {card} = {header[card]!r}; it should be a position (y, x)")
        places.append(numbers)
    return np.array(places, float)


def _on_detector_pixels(library: Image, factor: float, *, integrated: bool) -> Image:
    """A library is already ``integrated`` over a detector pixel, so it is only sampled.

    Anderson and King, "Toward High-Precision Astrometry with WFPC2", call that an effective PSF.
    It is centred on the middle of its box, between two samples if their number is even.
    """
    psfs, meta = np.asarray(library.data, float), library.metadata
    if factor == 1 or not np.isfinite(psfs).all():
        return library
    for axis in (-2, -1):
        size = psfs.shape[axis]
        middle = (size - 1) / 2
        places = middle + factor * np.arange(-(middle // factor), middle // factor + 1)
        if integrated:
            psfs = factor * scipy.interpolate.CubicSpline(np.arange(size), psfs, axis)(places)
            continue
        edges = np.append(places - factor / 2, places[-1] + factor / 2).clip(-0.5, size - 0.5)
        light = np.insert(psfs.cumsum(axis), 0, 0, axis)
        curve = scipy.interpolate.PchipInterpolator(np.arange(size + 1) - 0.5, light, axis)
        psfs = np.diff(curve(edges), axis=axis)
    scale = meta.sky_scale and (factor * meta.sky_scale[0], factor * meta.sky_scale[1])
    return Image(psfs, library.axes, replace(meta, sky_scale=scale, pixel_size=None))
