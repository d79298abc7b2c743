"""The groups of settings that jobs are made of, such as those of the blur and of the output.

Like `pnp_sv.pipeline.job`, this module reads no file, and imports neither NumPy nor torch.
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
