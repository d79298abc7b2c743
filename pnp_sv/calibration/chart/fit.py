"""An operator from pictures of slanted edges or of a chequerboard.

The sharp chart is recovered as an outline of straight sides and sharp corners. A field of PSFs is
fitted to that and the pictures, then the outline to the field, and so on in turn.
"""

import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pnp_sv.calibration.chart.edges import Edges, Verdict
from pnp_sv.calibration.chart.evidence import Estimate
from pnp_sv.calibration.chart.field import Shapes, Terms
from pnp_sv.calibration.chart.picture import Picture
from pnp_sv.calibration.chart.psfs import error_of, mtf, node_psfs, positive
from pnp_sv.calibration.chart.view import MISFIT, Reading, View
from pnp_sv.calibration.coverage import CoverageWarning, uncovered
from pnp_sv.calibration.inputs import MAX_PSF_SIZE, as_masks, as_pictures, check_side
from pnp_sv.physics import ShiftVaryingBlur
from pnp_sv.physics.nodes import corner_to_corner

_ROUNDS, _MOST_NODES = 4, 17
# The pictures share this many tiles, but each has at least the second number.
_MOST_TILES, _FEWEST_TILES = 128, 16
# A fit that is off by this share of the contrast, noise apart, has not been given a chart.
_WORST_MISFIT = 0.03


@dataclass(frozen=True)
class PictureFit:
    """What was found in one picture.

    Attributes:
        preview: The picture in gray, thinned to about a thousand pixels along the frame.
        edges: The ``(n, points, 2)`` rows and columns along each edge.
        verdicts: For each edge, "used" or why it is not.
        residuals: The rms residual near each used edge, as a share of the contrast.
    """

    preview: np.ndarray
    edges: np.ndarray
    verdicts: np.ndarray
    residuals: np.ndarray

    @property
    def places(self) -> np.ndarray:
        """The points of the used edges."""
        return self.edges[self.verdicts == Verdict.USED].reshape(-1, 2)


@dataclass(frozen=True)
class ChartCalibration:
    """What pictures of a chart showed of a lens.

    Attributes:
        physics: The operator. Its PSFs have no negative taps, as Richardson-Lucy needs.
        measured: The same as it was fitted. A blur under a pixel wide has negative lobes.
        uncovered: A coarse map of where the field is far from any used edge.
    """

    physics: ShiftVaryingBlur
    measured: ShiftVaryingBlur
    pictures: list[PictureFit]
    uncovered: np.ndarray

    def mtf(self, places: Any, frequencies: Any) -> np.ndarray:
        """The ``(places, C, 2, frequencies)`` MTF for radial lines, and for tangential ones.

        ``places`` are (row, col), and ``frequencies`` in cycles a pixel. This is the MTF of
        the optics, which leaves out the aperture of the pixels.
        """
        return mtf(self.measured, np.reshape(places, (-1, 2)).astype(float), np.ravel(frequencies))


def fit_chart(
    images: Any,
    *,
    psf_size: int | None = None,
    saturation: float | None = None,
    mosaic: str | None = None,
    exclude: Any = None,
    progress: Callable[[float], object] = lambda fraction: None,
) -> ChartCalibration:
    """Fit each channel's PSF field to one picture of a two-level chart, or to a list of them.

    Args:
        images: ``(H, W)``, ``(C, H, W)`` or ``(H, W, C)``, in linear light. NaN is not measured.
        psf_size: The odd side of the PSFs' box. By default it follows the widest edges.
        saturation: Pixels at or above this are saturated. By default it is detected.
        mosaic: The pattern, as `Mosaic` takes it, if the images are raw frames of a colour camera.
            The result is then the blur of R, G and B.
        exclude: An ``(H, W)`` mask that is True at pixels to leave out, or one for each picture.
    """
    stack = as_pictures(images, volume=False)
    shape = stack.shape[2:]
    check_side("psf_size", psf_size)
    if mosaic is not None and stack.shape[1] > 1:
        raise ValueError(f"got {stack.shape[1]} channels; give mosaics as (H, W) or (N, 1, H, W)")
    pictures: list[Picture] = []
    for image, mask in zip(stack, as_masks(exclude, len(stack), shape), strict=True):
        name = f"picture {len(pictures)}" if len(stack) > 1 else "the picture"
        pictures.append(Picture.read(image, mask, saturation, mosaic, name))
        progress(0.1 * len(pictures) / len(stack))
    shapes = _shapes([picture.edges for picture in pictures], psf_size)
    most = max(_MOST_TILES // len(pictures), _FEWEST_TILES)
    views = [picture.view(shapes.radius, most) for picture in pictures]
    views, estimates = _alternate(views, Terms.every(shapes, shape), progress)

    fits = [
        _judged(picture, view, [estimate.readings[i] for estimate in estimates])
        for i, (picture, view) in enumerate(zip(pictures, views, strict=True))
    ]
    places = np.concatenate([fit.places for fit in fits])
    readings = [reading for estimate in estimates for reading in estimate.readings]
    misfit, overexposed = max(r.misfit for r in readings), max(r.overexposed for r in readings)
    if overexposed > 0.5:
        raise ValueError(
            f"{overexposed:.0%} of the chart is overexposed, which makes its edges look sharper "
            "than they are; give a picture whose light parts do not saturate"
        )
    if not len(places) or not misfit < _WORST_MISFIT:
        raise ValueError(
            f"a blurred chart of two levels misses the picture by {misfit:.0%} of its contrast; "
            "give a flat chart of dark and light squares, or exclude what else is in view"
        )
    far = uncovered(places, shape)
    if far.any():
        message = f"{far.mean():.0%} of the field is far from any edge; its PSFs are extrapolated"
        warnings.warn(message, CoverageWarning, stacklevel=2)

    report = {
        "edges": dict(Counter(str(verdict) for fit in fits for verdict in fit.verdicts)),
        "residual": float(np.nanmedian(np.concatenate([fit.residuals for fit in fits]))),
        "misfit": misfit,
        "overexposed": overexposed,
        "uncovered": float(far.mean()),
    }
    return ChartCalibration(*_operators(estimates, places, psf_size, report), fits, far)


def _operators(
    estimates: list[Estimate], places: np.ndarray, psf_size: int | None, report: dict[str, Any]
) -> tuple[ShiftVaryingBlur, ShiftVaryingBlur]:
    """The operator for solvers, and the one with the PSFs as they were measured."""
    shape = estimates[0].field.terms.shape
    nodes = np.minimum(np.array(shape) // 16 + 2, _MOST_NODES)
    positions = corner_to_corner(tuple(nodes.tolist()), shape)
    measured = node_psfs([estimate.field for estimate in estimates], positions, places, psf_size)
    psfs = np.stack([positive(own) for own in measured.swapaxes(0, 1)], 1)
    error = max(map(error_of, estimates, (psfs - measured).swapaxes(0, 1)))
    settings: dict[str, Any] = {"shape": shape, "positions": positions, "report": {"chart": report}}
    settings["error"] = min(float(np.hypot(error, report["misfit"])), 0.5)
    first, second = (ShiftVaryingBlur.rebuild(settings | {"psfs": a}) for a in (psfs, measured))
    return first, second


def _shapes(found: list[Edges], psf_size: int | None) -> Shapes:
    """The shapes that the PSFs need. Edges that all run one way cannot show them."""
    rises = np.concatenate([edges.rises[edges.used] for edges in found])
    chords = np.concatenate([edges.outline.chords[edges.used] for edges in found]) @ (1, 1j)
    if abs(np.sum(chords**2 / abs(chords))) > 0.95 * abs(chords).sum():
        raise ValueError(
            "found edges in only one direction, which show nothing of the blur along it; give a "
            "chart of squares, or a second picture with the chart turned"
        )
    widest = np.quantile(rises, 0.95)
    # Light that spreads over more than half a square cannot be told from a lower contrast.
    room = max(0.45 * np.median(abs(chords)), 0.9 * widest + 2)
    radius = min(max(1.3 * widest + 6, (psf_size or 0) / 2), room, MAX_PSF_SIZE / 2)
    return Shapes(int(radius), 0.6 * float(np.median(rises)))


def _alternate(
    views: list[View], terms: Terms, progress: Callable[[float], object]
) -> tuple[list[View], list[Estimate]]:
    estimates = [Estimate.first(terms, views, channel) for channel in range(len(views[0].pixels))]
    for done in range(_ROUNDS):
        if done:
            fields = [estimate.field for estimate in estimates]
            views = [
                view.aligned([estimate.readings[i] for estimate in estimates], fields)
                for i, view in enumerate(views)
            ]
        for channel, estimate in enumerate(estimates):
            estimates[channel] = estimate.improved(views)
            progress(0.1 + 0.9 * (done + (channel + 1) / len(estimates)) / _ROUNDS)
    return views, estimates


def _judged(picture: Picture, view: View, readings: list[Reading]) -> PictureFit:
    verdicts = view.edges.verdicts.copy()
    surprises = np.fmax.reduce([reading.surprises for reading in readings])
    verdicts[view.edges.used & np.isnan(surprises)] = Verdict.SPARE
    verdicts[surprises > MISFIT] = Verdict.MISFIT
    squares = sum(view.by_side(r.weights * r.residual**2) for r in readings)
    contrasts = sum(view.by_side(r.weights * r.contrast**2) for r in readings)
    residuals = np.sqrt(squares / np.where(verdicts == Verdict.USED, contrasts, np.nan))
    real = verdicts != Verdict.RIM
    points = view.edges.outline.points
    return PictureFit(picture.preview, points[real], verdicts[real], residuals[real])
