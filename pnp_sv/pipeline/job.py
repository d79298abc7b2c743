"""Jobs: everything that a user has asked for, as frozen and typed settings.

The command and the napari plugin both build these, and `pnp_sv.pipeline.runners` carries them out.
A job refuses settings that contradict each other, and reads no file. This module imports neither
NumPy nor torch, so that ``--help`` stays fast.
"""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pnp_sv.pipeline.settings import (
    BlurSettings,
    ComputeSettings,
    OutputSettings,
    ReadSettings,
    SolverChoice,
)

if TYPE_CHECKING:
    from pnp_sv.sensor import PoissonGaussian


@dataclass(frozen=True, kw_only=True)
class ImageJob:
    """What deblurring and simulating have in common: they turn image files into image files.

    Attributes:
        images: Image files, or folders of them.
        blurs: One blur for all the images. Frames that are fused may have one each.
        dtype: The type of the values that are written. By default float32 if the format has it.
    """

    images: tuple[Path, ...]
    output: OutputSettings
    blurs: tuple[BlurSettings, ...] = (BlurSettings(),)
    reading: ReadSettings = ReadSettings()
    dtype: str | None = None

    @property
    def input_files(self) -> list[Path]:
        """The files that the job reads besides its images."""
        return [path for blur in self.blurs for path in blur.input_files]

    def result_settings(self) -> dict[str, Any]:
        """The fields that decide an image's result, by which a batch recognises finished work.

        Every field counts unless it is named here, so that a new setting cannot be forgotten.
        """
        names = {field.name for field in fields(self)} - {"images", "output", "compute"}
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True, kw_only=True)
class DeblurJob(ImageJob):
    """Restore images.

    Attributes:
        fuse: Make one result of all the images, which are frames of one scene.
        mask: An image that is 0 where pixels are to be left out.
        uncertainty: Also compute the standard deviation of each pixel of the result.
    """

    solver: SolverChoice = SolverChoice()
    compute: ComputeSettings = ComputeSettings()
    fuse: bool = False
    mask: Path | None = None
    uncertainty: bool = False

    def __post_init__(self) -> None:
        if len(self.blurs) > 1 and not self.fuse:
            raise ValueError(
                f"got --psf {len(self.blurs)} times; give one, or --fuse for frames of one scene"
            )

    @property
    def input_files(self) -> list[Path]:
        masks = [self.mask] if self.mask else []
        return [*super().input_files, *self.solver.input_files, *masks]


@dataclass(frozen=True, kw_only=True)
class SimulateJob(ImageJob):
    """Blur sharp images, and add the ``noise`` of a sensor if there is any."""

    noise: "PoissonGaussian | None" = None
    seed: int = 0

    def __post_init__(self) -> None:
        if any(blur.psf == "auto" for blur in self.blurs):
            raise ValueError(
                "--psf auto finds the blur of a blurred image; simulate must be told one"
            )


@dataclass(frozen=True, kw_only=True)
class CalibrateJob:
    """Measure an operator from pictures of a target. `fit_beads` describes the fit's settings.

    Attributes:
        output: The file for the operator.
        target: ``"points"`` for beads or stars, or ``"edges"`` for a chart.
        sources: A table of the points to use.
        exclude: An image that is 0 everywhere but in the regions to leave out.
        wavelength: In µm. With ``f_number`` and ``pixel_size``, it asks for a Seidel lens's fit.
    """

    images: tuple[Path, ...]
    output: Path
    overwrite: bool = False
    reading: ReadSettings = ReadSettings()
    target: str = "points"
    sources: Path | None = None
    exclude: Path | None = None
    psf_size: int | None = None
    psf_depth: int | None = None
    bead_diameter: float = 0.0
    saturation: float | None = None
    wavelength: float | None = None
    f_number: float | None = None
    pixel_size: float | None = None

    def __post_init__(self) -> None:
        if self.target not in ("points", "edges"):
            raise ValueError(f"got --target {self.target}; give points or edges")
        for_points = {
            "--sources": self.sources,
            "--psf-depth": self.psf_depth,
            "--bead-diameter": self.bead_diameter,
            "--voxel-size": self.reading.voxel_size,
            "--wavelength": self.wavelength,
            "--f-number": self.f_number,
            "--pixel-size": self.pixel_size,
        }
        given = [option for option, setting in for_points.items() if setting]
        if self.target == "edges" and given:
            raise ValueError(f"{given[0]} is for points, not for --target edges")
        missing = [self.wavelength, self.f_number, self.pixel_size].count(None)
        if self.target == "points" and missing not in (0, 3):
            raise ValueError("to fit a lens, give all of --wavelength, --f-number and --pixel-size")

    @property
    def input_files(self) -> list[Path]:
        """The files that the job reads besides its images."""
        return [path for path in (self.sources, self.exclude) if path]


@dataclass(frozen=True, kw_only=True)
class LearnJob:
    """Learn an operator from image pairs. `learn_operator` describes the fit's settings.

    Attributes:
        sharp: A folder of sharp images, or one stack.
        blurred: The same scenes blurred, under the same names.
        output: The file for the operator.
    """

    sharp: Path
    blurred: Path
    output: Path
    overwrite: bool
    reading: ReadSettings
    psf_size: int
    rank: int | None
    max_parameters: int
    method: str
    layers: int
    downsample: int
    seconds: float
    seed: int


@dataclass(frozen=True, kw_only=True)
class TrainJob:
    """What the training of any network is told: its files and its `Schedule`.

    Attributes:
        images: Sharp images, or folders of them.
        output: The file for the weights.
        checkpoint: Where progress is kept. By default it lies beside the output.
        other_inputs: Further files that the training reads, such as weights to start from.
    """

    images: tuple[Path, ...]
    output: Path
    overwrite: bool
    checkpoint: Path | None
    steps: int | None
    minutes: float | None
    learning_rate: float
    seed: int
    other_inputs: tuple[Path | None, ...]
