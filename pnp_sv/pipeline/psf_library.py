"""Astronomers' libraries of oversampled PSFs: those of WebbPSF, photutils and STScI's STDPSF."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy

from pnp_sv.io import Image, read_image
from pnp_sv.io.files import split_path
from pnp_sv.io.parsing import positive_or_none
from pnp_sv.physics.nodes import grid_positions

_STDPSF_OVERSAMPLING = 4  # The format fixes this, and no header card states it.


class _DetectorLayout(NamedTuple):
    """A detector's side in pixels, and the detectors' numbers as they lie in the grid of PSFs."""

    side: int
    numbers: list[list[int]]


# An STDPSF file may cover several detectors. Its (rows, columns) of PSFs tell the instrument.
_DETECTOR_LAYOUTS = {
    (10, 9): _DetectorLayout(2048, [[1], [2]]),  # ACS/WFC
    (8, 7): _DetectorLayout(2048, [[1], [2]]),  # WFC3/UVIS
    (6, 6): _DetectorLayout(800, [[3, 4], [2, 1]]),  # WFPC2
    (10, 20): _DetectorLayout(2048, [[1, 3, 8, 6], [2, 4, 7, 5]]),  # NIRCam's short wavelengths
}
_ONE_DETECTOR = _DetectorLayout(0, [[1]])


def read_psfs(path: Path, axes: str | None) -> tuple[Image, np.ndarray | None]:
    """Read any image of PSFs, and their ``(n, 2)`` positions as (row, col) if it states them.

    Oversampled PSFs are brought to the detector's pixels. ``FILE::detector2`` names one of the
    detectors of an STDPSF file.
    """
    file, selector = split_path(path)
    match = re.fullmatch(r"detector(\d+)", selector or "")
    detector = int(match[1]) if match else None
    image = read_image(file if match else path, axes=axes)
    header = image.metadata.native.get("fits header", {})
    if "NXPSFS" in header and "NYPSFS" in header:
        image, positions = _stdpsf_of_detector(file, image, header, detector)
        return _on_detector_pixels(image, _STDPSF_OVERSAMPLING, effective=True), positions
    if match:
        raise ValueError(f"{file} is not an STDPSF library, so it has no {selector}")
    if "DET_YX0" in header:  # This is a grid from WebbPSF or photutils.
        oversampling = positive_or_none(header.get("OVERSAMP")) or 1
        return _on_detector_pixels(image, oversampling, effective=True), _header_positions(header)
    # WebbPSF's extensions that are binned to the detector still state the computation's OVERSAMP.
    if str(header.get("EXTNAME")).startswith("DET_"):
        return image, None
    oversampling = positive_or_none(header.get("DET_SAMP", header.get("OVERSAMP"))) or 1
    return _on_detector_pixels(image, oversampling, effective=False), None


def _stdpsf_of_detector(
    file: Path, image: Image, header: Any, detector: int | None
) -> tuple[Image, np.ndarray]:
    """One detector's PSFs from an STDPSF library, and their positions on that detector."""
    grid = int(header["NYPSFS"]), int(header["NXPSFS"])
    rows = _grid_coordinates(header, "JPSFY", grid[0])
    cols = _grid_coordinates(header, "IPSFX", grid[1])
    if (len(rows), len(cols)) != grid or len(image.planes) != len(rows) * len(cols):
        raise ValueError(f"{file} lacks a position or a PSF of its NXPSFS by NYPSFS grid")
    layout = _DETECTOR_LAYOUTS.get(grid, _ONE_DETECTOR)
    numbers = np.array(layout.numbers)
    if (detector or numbers.size > 1) and detector not in numbers:
        raise ValueError(
            f"{file} holds the PSFs of {numbers.size} detector(s); name the image's, from "
            f"{file.name}::detector1 to ::detector{numbers.size}. For ACS/WFC and WFC3/UVIS, that "
            "is the version of its SCI extension"
        )
    down, across = np.argwhere(numbers == (detector or 1))[0]
    row_indices = np.split(np.arange(len(rows)), numbers.shape[0])[down]
    col_indices = np.split(np.arange(len(cols)), numbers.shape[1])[across]
    all_psfs = np.asarray(image.data).reshape(*grid, *image.shape)
    psfs = all_psfs[np.ix_(row_indices, col_indices)].reshape(-1, *image.shape)
    positions = grid_positions(
        rows[row_indices] - layout.side * down, cols[col_indices] - layout.side * across
    )
    return Image(psfs, "QYX", image.metadata), positions


def _grid_coordinates(header: Any, prefix: str, count: int) -> np.ndarray:
    """The coordinates of an STDPSF grid along one axis, counted from 0.

    The file counts from 1. It has a card for each coordinate or, in a large grid, five in a card.
    """
    cards = [f"{prefix}{number:02d}" for number in range(1, count + 1)]
    if cards[0] not in header:
        cards = [f"{prefix}{letter}5" for letter in "ABCD"]
    text = " ".join(str(header.get(card, "")) for card in cards)
    return np.array(text.split(), float) - 1


def _header_positions(header: Any) -> np.ndarray:
    """The (y, x) in the cards DET_YX0, DET_YX1 and so on."""
    positions: list[list[str]] = []
    while (card := f"DET_YX{len(positions)}") in header:
        # Newer writers leave NumPy's spelling in the card: (np.float64(0.0), np.float64(2047.0)).
        numbers = re.findall(r"(?<![\w.])-?\d+\.?\d*(?:[eE][+-]?\d+)?", str(header[card]))
        if len(numbers) != 2:
            raise ValueError(f"got {card} = {header[card]!r}; it should be a position (y, x)")
        positions.append(numbers)
    return np.array(positions, float)


def _on_detector_pixels(image: Image, oversampling: float, *, effective: bool) -> Image:
    """Bring oversampled PSFs to the detector's pixels.

    An ``effective`` PSF (Anderson and King, "Toward High-Precision Astrometry with WFPC2") is
    already integrated over a detector pixel, so it is only sampled. Any other is integrated here.
    Both are centred on the middle of their array, between two samples if its size is even.
    """
    psfs = np.asarray(image.data, float)
    if oversampling == 1 or not np.isfinite(psfs).all():
        return image
    to_pixels = _sample_at_pixels if effective else _integrate_over_pixels
    for axis in (-2, -1):
        middle = (psfs.shape[axis] - 1) / 2
        radius = middle // oversampling
        centres = middle + oversampling * np.arange(-radius, radius + 1)
        psfs = to_pixels(psfs, axis, centres, oversampling)
    meta = image.metadata
    scale = meta.sky_scale and (oversampling * meta.sky_scale[0], oversampling * meta.sky_scale[1])
    return Image(psfs, image.axes, replace(meta, sky_scale=scale, pixel_size=None))


def _sample_at_pixels(psfs: np.ndarray, axis: int, centres: np.ndarray, width: float) -> np.ndarray:
    """Interpolate along an axis at the ``centres`` of pixels that are ``width`` samples wide."""
    spline = scipy.interpolate.CubicSpline(np.arange(psfs.shape[axis]), psfs, axis)
    return width * spline(centres)


def _integrate_over_pixels(
    psfs: np.ndarray, axis: int, centres: np.ndarray, width: float
) -> np.ndarray:
    """Sum along an axis over pixels at these ``centres`` that are ``width`` samples wide.

    The cumulative sum is interpolated monotonically, so that a positive PSF stays positive.
    """
    size = psfs.shape[axis]
    edges = np.append(centres - width / 2, centres[-1] + width / 2).clip(-0.5, size - 0.5)
    cumulative = np.insert(psfs.cumsum(axis), 0, 0, axis)
    curve = scipy.interpolate.PchipInterpolator(np.arange(size + 1) - 0.5, cumulative, axis)
    return np.diff(curve(edges), axis=axis)
