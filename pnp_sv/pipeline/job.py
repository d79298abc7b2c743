"""Jobs: everything that a user has asked for, as frozen and typed settings.

The command and the napari plugin both build these, and `pnp_sv.pipeline.runners` carries them out.
A job refuses settings that contradict each other, and reads no file. This module imports neither
NumPy nor torch, so that ``--help`` stays fast.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from pnp_sv.sensor import PoissonGaussian


@dataclass(frozen=True, kw_only=True)
class ReadSettings:
    """Corrections to what an image's file states. None keeps what the file says.

    Attributes:
        axes: A letter for each axis, such as ``"TYX"``.
        mosaic: The colour filter pattern, such as ``"RGGB"``, or ``"none"``.
        voxel_size: (z, y, x) or (y, x), in µm.
        linearize: Whether the values are sRGB, and are to be decoded to linear light.
    """

    axes: str | None = None
    mosaic: str | None = None
    voxel_size: tuple[float, ...] | None = None
    linearize: bool | None = None


@dataclass(frozen=True, kw_only=True)
class OutputSettings:
    """Which files are written, and where. None of this changes the values of a result.

    Attributes:
        path: The result's file, or a folder for several results.
        suffix: The extension of the results in a folder. By default each keeps its input's.
        preview: Also write a before-and-after picture.
        report: Also write an HTML report.
        save_psf: A file in which to save the operator. All the images must then share it.
    """

    path: Path
    suffix: str | None = None
    overwrite: bool = False
    preview: bool = False
    report: bool = False
    save_psf: Path | None = None


@dataclass(frozen=True, kw_only=True)
class ComputeSettings:
    """Where the work runs. A batch may be resumed with other values of these.

    Attributes:
        memory: A frame that needs more than this, such as ``"4GB"``, is solved in blocks.
        scheduler: The address of a dask.distributed cluster.
    """

    device: str = "auto"
    memory: int | str | None = None
    scheduler: str | None = None


@dataclass(frozen=True, kw_only=True)
class OpticsSettings:
    """The numbers of a lens or of a microscope, as far as the user gave them.

    An ``f_number`` makes it a lens, whose ``seidel`` coefficients are in waves of the median
    ``wavelength``. `microscope_of` describes the other attributes.
    """

    f_number: float | None = None
    seidel: Mapping[str, float] | None = None
    wavelength: Sequence[float] | None = None
    na: float | None = None
    immersion: float | None = None
    sample: float | None = None
    pinhole: Sequence[float] | None = None
    excitation: Sequence[float] | None = None
    depth: float | None = None
    inward: bool | None = None


@dataclass(frozen=True, kw_only=True)
class BlurSettings:
    """One way to say what the blur is: a ``psf``, a ``fwhm`` or ``optics``.

    With none of them, the blur is computed for the microscope that each image's file describes.

    Attributes:
        psf: A saved operator, an image of one PSF or a stack of them, or ``"auto"`` to estimate it.
        fwhm: The width of a Gaussian in pixels: one value, (y, x) or (z, y, x).
        psf_size: The size of the PSFs that are computed from optics: one side, (y, x) or (z, y, x).
        refine: Improve the given blur by fitting it to the image.
        planes: Give a 2-D operator even for a volume, from the plane in which the PSF is in focus.
        boundary: What lies outside the frame. By default a saved operator's, or else ``"open"``.
        positions: A table with the position of each PSF of a stack.
        grid: The rows and columns of a stack without positions, after its depths if it has any.
        psf_axes: The axes of the PSF file, if it states none or wrong ones.
        normalize: Scale each PSF of the file to unit sum.
        psf_background: A level to subtract from the PSFs, which are then clipped at zero. By
            default any pedestal is estimated and subtracted.
        centre_psf: Move the PSFs' common core to the centre of their array.
        offset: Where on the sensor a cropped image begins, as (row, col) in unbinned pixels, or as
            (plane, row, col).
        binning: How many sensor pixels each way make one pixel of the image.
    """

    psf: Path | Literal["auto"] | None = None
    fwhm: Sequence[float] | None = None
    optics: OpticsSettings = OpticsSettings()
    psf_size: tuple[int, ...] | None = None
    refine: bool = False
    planes: bool = False
    boundary: str | None = None
    positions: Path | None = None
    grid: tuple[int, ...] | None = None
    psf_axes: str | None = None
    normalize: bool = True
    psf_background: float | None = None
    centre_psf: bool = False
    offset: tuple[int, ...] | None = None
    binning: int = 1

    def __post_init__(self) -> None:
        if self.psf == "auto" and self.refine:
            raise ValueError("--refine improves a blur that is given, and --psf auto needs none")
        self._check_one_route()
        if self.psf_size and (self.psf or self.fwhm):
            raise ValueError(
                "--psf-size is the box of a lens's or a microscope's computed PSF; leave it out "
                "with --psf or --fwhm"
            )
        changed = _changed_fields(self)
        if self.is_saved_operator and changed & _PSF_STACK_FIELDS:
            raise ValueError(
                f"{self.psf} is a saved operator; options for a PSF stack do not apply"
            )
        if self.psf_file is None and changed & _PSF_FILE_FIELDS:
            raise ValueError("got options for a PSF file, but none; name it with --psf")

    @property
    def psf_file(self) -> Path | None:
        return self.psf if isinstance(self.psf, Path) else None

    @property
    def is_saved_operator(self) -> bool:
        return self.psf_file is not None and self.psf_file.suffix.lower() == ".safetensors"

    @property
    def is_estimated(self) -> bool:
        """Whether the operator depends on the image's pixel values."""
        return self.refine or self.psf == "auto"

    @property
    def input_files(self) -> list[Path]:
        return [path for path in (self.psf_file, self.positions) if path]

    def _check_one_route(self) -> None:
        optics = _changed_fields(self.optics)
        of_lens = optics & {"f_number", "seidel"}
        if of_lens:
            of_lens |= optics & {"wavelength"}  # Without a lens, a wavelength is a microscope's.
        of_microscope = optics - of_lens

        routes = []
        if self.psf is not None:
            routes.append("--psf")
        if self.fwhm is not None:
            routes.append("--fwhm")
        if of_lens:
            routes.append(f"a lens's {_as_options(of_lens)}")
        if of_microscope:
            routes.append(f"a microscope's {_as_options(of_microscope)}")
        if len(routes) > 1:
            raise ValueError(f"got both {routes[0]} and {routes[1]}; give one or the other")
        if of_lens and "f_number" not in of_lens:
            raise ValueError("got --seidel without the lens's --f-number")


# The fields of `BlurSettings` that need an image of PSFs, and those that need any file.
_PSF_STACK_FIELDS = {"positions", "grid", "psf_axes", "normalize", "psf_background", "centre_psf"}
_PSF_FILE_FIELDS = _PSF_STACK_FIELDS | {"offset", "binning"}


def _changed_fields(settings: Any) -> set[str]:
    """The names of a dataclass's fields whose values differ from their defaults."""
    return {
        field.name for field in fields(settings) if getattr(settings, field.name) != field.default
    }


def _as_options(names: set[str]) -> str:
    """Names of `OpticsSettings` as the command spells them, for a message."""
    spelt = ("outward" if name == "inward" else name.replace("_", "-") for name in sorted(names))
    return ", ".join(f"--{name}" for name in spelt)


@dataclass(frozen=True, kw_only=True)
class SolverChoice:
    """A solver's ``name`` in the registry, and its settings, which `Solver` describes.

    Attributes:
        denoiser: A prior's name, or the path of a trained one.
        weights: A local file of a network's weights.
        any_operator: Let ShiVaNet use weights that were trained for another operator.
        skip: The names of the stages to leave out, with commas between them.
    """

    name: str = "dpir"
    denoiser: str | None = None
    weights: Path | None = None
    any_operator: bool = False
    strength: float = 1.0
    noise: "PoissonGaussian | None" = None
    iterations: int | None = None
    resolution: tuple[float, ...] | None = None
    textbook: bool = False
    skip: str | None = None
    background: float = 0.0
    saturation: float | None = None

    @property
    def input_files(self) -> list[Path]:
        files = [self.weights] if self.weights else []
        if self.denoiser and Path(self.denoiser).is_file():
            files.append(Path(self.denoiser))
        return files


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
