"""`fit_chart`: an operator from pictures of slanted edges or of a chequerboard.

The sharp chart is recovered as an outline of straight sides and sharp corners. A field of PSFs is
fitted to that and the pictures, then the outline to the field, and so on in turn.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pnp_sv.calibration.chart.edges import Edges, EdgeVerdict
from pnp_sv.calibration.chart.field import FieldTerms, PSFBasis
from pnp_sv.calibration.chart.picture import TracedChart
from pnp_sv.calibration.chart.posterior import FieldPosterior
from pnp_sv.calibration.chart.psfs import mtf, node_psfs, psf_error, without_negative_lobes
from pnp_sv.calibration.chart.samples import MAX_CHI_SQUARE, ChartResidual, ChartSamples
from pnp_sv.calibration.coverage import uncovered_map, warn_if_uncovered
from pnp_sv.calibration.inputs import (
    MAX_PSF_SIZE,
    as_images,
    as_masks,
    check_box_side,
    check_raw_frames,
)
from pnp_sv.calibration.model_error import MAX_MODEL_ERROR
from pnp_sv.calibration.pictures import screen
from pnp_sv.calibration.result import Calibration, ChartReport
from pnp_sv.physics import ShiftVaryingBlur
from pnp_sv.physics.export import returns_linear_physics
from pnp_sv.physics.nodes import corner_to_corner

# The constants of this module are heuristics.
_ROUNDS = 4
# The pictures share the first number of tiles, but each may have at least the second.
_TOTAL_TILES, _MIN_TILES_PER_PICTURE = 128, 16
# The operator's nodes are about this many pixels apart, up to the second number along each axis.
_NODE_SPACING, _MAX_NODES = 16, 17
# A picture is not of a chart if the fit is off by this fraction of the contrast, noise apart.
_MAX_MISFIT = 0.03
_MAX_OVEREXPOSED = 0.5


@dataclass(frozen=True)
class PictureFit:
    """What was found in one picture.

    Attributes:
        preview: The picture in gray, subsampled to about a thousand pixels along the frame.
        edges: The ``(n, points, 2)`` rows and columns along each edge.
        verdicts: For each edge, "used" or why it is not.
        residuals: The rms residual near each used edge, as a fraction of the contrast.
    """

    preview: np.ndarray
    edges: np.ndarray
    verdicts: np.ndarray
    residuals: np.ndarray

    @property
    def places(self) -> np.ndarray:
        """The points of the used edges."""
        return self.edges[self.verdicts == EdgeVerdict.USED].reshape(-1, 2)


@dataclass(frozen=True)
class ChartCalibration(Calibration):
    """What pictures of a chart showed of a lens.

    Attributes:
        physics: The operator. Its PSFs have no negative taps, as Richardson-Lucy needs.
        measured: The operator as it was fitted. A blur under a pixel wide has negative lobes.
        uncovered: A coarse mask of where the field is far from any used edge.
    """

    measured: ShiftVaryingBlur
    pictures: list[PictureFit]
    uncovered: np.ndarray

    def mtf(self, places: Any, frequencies: Any) -> np.ndarray:
        """The ``(places, C, 2, frequencies)`` MTF for radial lines, and for tangential ones.

        ``places`` are (row, col), and ``frequencies`` in cycles a pixel. This is the MTF of
        the optics, which leaves out the aperture of the pixels.
        """
        return mtf(self.measured, np.reshape(places, (-1, 2)).astype(float), np.ravel(frequencies))


@returns_linear_physics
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
    images = as_images(images, volume=False)
    count, shape = len(images), images.shape[2:]
    check_box_side("psf_size", psf_size)
    check_raw_frames(images, mosaic)
    charts = []
    for index, mask in enumerate(as_masks(exclude, count, shape)):
        picture = screen(
            images[index],
            exclude=mask,
            saturation=saturation,
            mosaic=mosaic,
            saturation_per_colour=True,
        )
        charts.append(TracedChart.of(picture, f"picture {index}" if count > 1 else "the picture"))
        progress(0.1 * (index + 1) / count)

    basis = _choose_basis([chart.edges for chart in charts], psf_size)
    max_tiles = max(_TOTAL_TILES // count, _MIN_TILES_PER_PICTURE)
    samples = [chart.sample(basis.radius, max_tiles) for chart in charts]
    samples, posteriors = _alternate(samples, FieldTerms.complete(basis, shape), progress)

    fits = [
        _picture_fit(chart, samples[index], [channel.residuals[index] for channel in posteriors])
        for index, chart in enumerate(charts)
    ]
    places = np.concatenate([fit.places for fit in fits])
    residuals = [residual for channel in posteriors for residual in channel.residuals]
    misfit = max(residual.misfit for residual in residuals)
    overexposed = max(residual.overexposed for residual in residuals)
    if overexposed > _MAX_OVEREXPOSED:
        raise ValueError(
            f"{overexposed:.0%} of the chart is overexposed, which makes its edges look sharper "
            "than they are; give a picture whose light parts do not saturate"
        )
    if not len(places) or not misfit < _MAX_MISFIT:
        raise ValueError(
            f"a blurred chart of two levels misses the picture by {misfit:.0%} of its contrast; "
            "give a flat chart of dark and light squares, or exclude what else is in view"
        )
    uncovered = uncovered_map(places, shape)
    report = ChartReport(
        edges=dict(Counter(str(verdict) for fit in fits for verdict in fit.verdicts)),
        residual=float(np.nanmedian(np.concatenate([fit.residuals for fit in fits]))),
        misfit=misfit,
        overexposed=overexposed,
        uncovered=float(uncovered.mean()),
    )
    warn_if_uncovered(report["uncovered"], "edge")
    physics, measured = _operators(posteriors, places, psf_size, report)
    return ChartCalibration(physics, measured, fits, uncovered)


def _choose_basis(pictures: list[Edges], psf_size: int | None) -> PSFBasis:
    """A basis that is as wide as the edges' blur. Edges that all run one way are refused."""
    rises = np.concatenate([edges.rises[edges.used] for edges in pictures])
    chords = np.concatenate([edges.outline.chords[edges.used] for edges in pictures]) @ (1, 1j)
    lengths = abs(chords)
    # As complex numbers, parallel and antiparallel chords have squares that point the same way.
    if abs(np.sum(chords**2 / lengths)) > 0.95 * lengths.sum():
        raise ValueError(
            "found edges in only one direction, which show nothing of the blur along it; give a "
            "chart of squares, or a second picture with the chart turned"
        )
    widest_rise = np.quantile(rises, 0.95)
    wanted_radius = max(1.3 * widest_rise + 6, (psf_size or 0) / 2)
    # Light that spreads over more than half a square cannot be told from a lower contrast.
    measurable_radius = max(0.45 * np.median(lengths), 0.9 * widest_rise + 2)
    radius = min(wanted_radius, measurable_radius, MAX_PSF_SIZE / 2)
    return PSFBasis(int(radius), width=0.6 * float(np.median(rises)))


def _alternate(
    samples: list[ChartSamples], terms: FieldTerms, progress: Callable[[float], object]
) -> tuple[list[ChartSamples], list[FieldPosterior]]:
    """Fit the fields and the outlines in turn. Return the samples and each channel's posterior."""
    channels = len(samples[0].pixels)
    posteriors = [FieldPosterior.initial(terms, samples, channel) for channel in range(channels)]
    for completed in range(_ROUNDS):
        if completed:
            fields = [posterior.field for posterior in posteriors]
            samples = [
                picture.realigned([posterior.residuals[index] for posterior in posteriors], fields)
                for index, picture in enumerate(samples)
            ]
        for channel in range(channels):
            posteriors[channel] = posteriors[channel].improved(samples)
            progress(0.1 + 0.9 * (completed + (channel + 1) / channels) / _ROUNDS)
    return samples, posteriors


def _picture_fit(
    chart: TracedChart, samples: ChartSamples, channels: list[ChartResidual]
) -> PictureFit:
    """The final verdict and the residual of each edge in one picture."""
    edges = samples.edges
    verdicts = edges.verdicts.copy()
    chi_square = np.fmax.reduce([channel.chi_square for channel in channels])
    verdicts[edges.used & np.isnan(chi_square)] = EdgeVerdict.NOT_SAMPLED
    verdicts[chi_square > MAX_CHI_SQUARE] = EdgeVerdict.MISFIT
    errors = sum(samples.sum_by_side(fit.weights * fit.residual**2) for fit in channels)
    contrasts = sum(samples.sum_by_side(fit.weights * fit.contrast**2) for fit in channels)
    residuals = np.sqrt(errors / np.where(verdicts == EdgeVerdict.USED, contrasts, np.nan))
    kept = verdicts != EdgeVerdict.RIM
    return PictureFit(chart.preview, edges.outline.points[kept], verdicts[kept], residuals[kept])


def _operators(
    posteriors: list[FieldPosterior], places: np.ndarray, psf_size: int | None, report: ChartReport
) -> tuple[ShiftVaryingBlur, ShiftVaryingBlur]:
    """The operator for solvers, and the one with the PSFs as they were measured."""
    fields = [posterior.field for posterior in posteriors]
    shape = fields[0].terms.shape
    counts = np.minimum(np.array(shape) // _NODE_SPACING + 2, _MAX_NODES)
    positions = corner_to_corner(tuple(counts.tolist()), shape)
    measured = node_psfs(fields, positions, places, psf_size)
    psfs = np.stack([without_negative_lobes(channel) for channel in measured.swapaxes(0, 1)], 1)
    error = max(map(psf_error, posteriors, (psfs - measured).swapaxes(0, 1)))
    settings: dict[str, Any] = {
        "shape": shape,
        "positions": positions,
        "report": {"chart": report},
        "error": min(float(np.hypot(error, report["misfit"])), MAX_MODEL_ERROR),
    }
    return (
        ShiftVaryingBlur.rebuild(settings | {"psfs": psfs}),
        ShiftVaryingBlur.rebuild(settings | {"psfs": measured}),
    )
