"""What a calibration returns: an operator, whose ``report`` says how it was found.

A report is saved with its operator, so its keys are part of the file format. The typed
dictionaries below define them for each method.
"""

from dataclasses import dataclass
from typing import Literal, NotRequired, TypedDict

from pnp_sv.physics import ShiftVaryingBlur


@dataclass(frozen=True)
class Calibration:
    """The operator that was measured on a target. Each kind of target adds its evidence."""

    physics: ShiftVaryingBlur


class ChannelReport(TypedDict, total=False):
    """One entry of ``report["channels"]``, from beads or stars.

    Attributes:
        sources: The number of sources with each verdict.
        rank: The number of eigen-PSFs in a free-form model, the mean included.
        symmetric: Whether a plane's free-form model uses symmetry about the frame's centre.
        varies: Which of "depth" and "field" a volume's PSF changes with.
        centre: The (row, col) of a Seidel model's optical axis. Its coefficients are in waves.
        residual: The median norm of the model's error over that of a source, noise included.
        misfit: The same ratio with the noise subtracted.
        uncovered: The fraction of the field in which the PSFs are extrapolated.
        shift: The largest shift from the channels' mean in pixels, or None if it is not known.
    """

    sources: dict[str, int]
    model: Literal["free-form", "seidel"]
    rank: int
    symmetric: bool
    varies: list[str]
    centre: list[float]
    defocus: float
    spherical: float
    coma: float
    astigmatism: float
    field_curvature: float
    residual: float
    misfit: float
    uncovered: float
    psf_size: int
    psf_depth: int
    shift: float | None


class ChartReport(TypedDict):
    """The entry ``report["chart"]``, from a chart.

    Attributes:
        edges: The number of edges with each verdict.
        residual: The median over the used edges of the rms residual, over the chart's contrast.
        misfit: The rms residual without its noise, over the contrast, in the worst channel.
        overexposed: The fraction of the chart that saturates, in the worst channel.
        uncovered: The fraction of the field in which the PSFs are extrapolated.
    """

    edges: dict[str, int]
    residual: float
    misfit: float
    overexposed: float
    uncovered: float


class EstimateReport(TypedDict):
    """The entry ``report["estimate"]``, from the blurred image alone.

    Attributes:
        evidence: What in the image showed the blur.
        points: The number of stars or beads that were used.
        blocks: The number of blocks of texture that were used.
        doubt: The relative error. From points, that is their misfit. From texture, it is the
            standard error of the blur's effect on a photograph, over that effect.
        corrected: The fraction of the estimated blur that the operator has. The rest may be the
            softness of the scene itself.
        changed: The norm of the change to a given operator's PSFs, over the norm of those PSFs.
    """

    evidence: Literal["none", "points", "texture"]
    points: NotRequired[int]
    blocks: NotRequired[int]
    doubt: NotRequired[float]
    corrected: NotRequired[float]
    changed: NotRequired[float]


class PairsReport(TypedDict):
    """The whole ``report`` of an operator that was learned from pairs of images.

    Attributes:
        pairs: The number of pairs that were given.
        held_out_mse: The mean squared error on held-out data, in the blurred images' units.
        noise_variance: The part of that error that is white noise.
        rank: The number of terms in the operator.
        parameters: The number of values that it stores.
    """

    pairs: int
    held_out_mse: float
    noise_variance: float
    rank: int
    parameters: int
