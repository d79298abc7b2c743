"""What the form asks for, as a job to run and as the equivalent commands. It has no widgets."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pnp_sv.io import Image
from pnp_sv.io.formats import FITS, FORMATS, extension
from pnp_sv.pipeline import parsing
from pnp_sv.pipeline.job import CalibrateJob, DeblurJob
from pnp_sv.pipeline.settings import (
    BlurSettings,
    OpticsSettings,
    OutputSettings,
    ReadSettings,
    SolverChoice,
)

if TYPE_CHECKING:
    from pnp_sv.pipeline.runners.in_memory import InMemoryJob

# The commands that are shown pass a calibration's operator on in this file.
_OPERATOR_FILE = "blur.safetensors"


class LayerInput(NamedTuple):
    """A layer's image, the file that a command would name, and the fields that the layer fills."""

    image: Image
    file: str
    texts: Mapping[str, str]


@dataclass(frozen=True)
class Request:
    """The state of the form. Fields go by their option's name, with underscores for its dashes.

    Attributes:
        blurred: The layer to restore.
        texts: The text fields that are filled in.
        flags: The boxes that are ticked.
        blur_layer: A layer that shows PSFs or, if there is a ``target``, what to calibrate from.
        target: As for `CalibrateJob`.
    """

    blurred: LayerInput
    texts: Mapping[str, str]
    flags: tuple[str, ...]
    blur_layer: LayerInput | None = None
    target: str | None = None

    def job(self) -> "InMemoryJob":
        """The job to run. A field whose text is not valid raises a ValueError."""
        # This imports the solvers, which is slow, and must not happen before `load_triton`.
        from pnp_sv.pipeline.runners.in_memory import InMemoryJob

        blur_image = self.blur_layer.image if self.blur_layer else None
        return InMemoryJob(
            self._deblur_job(), self.blurred.image, blur_image, self._calibrate_job()
        )

    def commands(self) -> str:
        """The shell commands that build the same job. They are shown even if a field is invalid."""
        commands = []
        if self.blur_layer and self.target:
            options = _as_options(self._calibrate_texts(self.blur_layer))
            commands.append(["calibrate", self.blur_layer.file, *options, "-o", _OPERATOR_FILE])
        options = _as_options(self._deblur_texts()) + [_flag(name) for name in self.flags]
        commands.append(["deblur", self.blurred.file, *options, "-o", self._output_file()])
        return "\n".join(shlex.join(["pnp-sv", *words]) for words in commands)

    def _deblur_texts(self) -> dict[str, str]:
        """The fields that the layers fill, overridden by those that the user has typed."""
        texts = dict(self.blurred.texts)
        if "voxel_size" in self.texts:
            texts.pop("pixel_size", None)
        if self.blur_layer:
            texts["psf"] = _OPERATOR_FILE if self.target else self.blur_layer.file
        return texts | dict(self.texts)

    def _calibrate_texts(self, layer: LayerInput) -> dict[str, str]:
        texts = dict(layer.texts)
        texts.pop("pixel_size", None)  # To `calibrate`, a pixel size would ask for a lens's fit.
        if self.target == "edges":
            texts["target"] = self.target
        return texts

    def _output_file(self) -> str:
        is_fits = FORMATS.get(extension(Path(self.blurred.file)) or "") is FITS
        return "sharp.fits" if is_fits else "sharp.tif"

    def _deblur_job(self) -> DeblurJob:
        texts = self._deblur_texts()
        voxel_size = parsing.parse_voxel_size(texts.get("voxel_size"), texts.get("pixel_size"))
        strength = _number(texts, "strength")
        return DeblurJob(
            images=(Path(self.blurred.file),),
            output=OutputSettings(path=Path(self._output_file())),
            blurs=(self._blur_settings(texts),),
            reading=ReadSettings(axes=texts.get("axes"), voxel_size=voxel_size),
            solver=SolverChoice(
                name=texts.get("solver", SolverChoice.name),
                strength=SolverChoice.strength if strength is None else strength,
                resolution=parsing.parse_numbers("resolution", texts.get("resolution")),
            ),
            uncertainty="uncertainty" in self.flags,
        )

    def _blur_settings(self, texts: Mapping[str, str]) -> BlurSettings:
        optics = OpticsSettings(
            f_number=_number(texts, "f_number"),
            seidel=parsing.parse_seidel(texts.get("seidel")),
            wavelength=parsing.parse_numbers("wavelength", texts.get("wavelength")),
            na=_number(texts, "na"),
            immersion=_number(texts, "immersion"),
            sample=_number(texts, "sample"),
            pinhole=parsing.parse_numbers("pinhole", texts.get("pinhole")),
            depth=_number(texts, "depth"),
        )
        return BlurSettings(
            psf=parsing.parse_psf(texts.get("psf")),
            fwhm=parsing.parse_numbers("fwhm", texts.get("fwhm")),
            optics=optics,
            refine="refine" in self.flags,
            planes="planes" in self.flags,
            positions=Path(texts["positions"]) if "positions" in texts else None,
            grid=parsing.parse_sides("grid", texts.get("grid")),
            psf_axes=texts.get("psf_axes"),
            centre_psf="centre_psf" in self.flags,
            offset=parsing.parse_sides("offset", texts.get("offset")),
            binning=_binning(texts.get("binning", "1")),
        )

    def _calibrate_job(self) -> CalibrateJob | None:
        if not (self.blur_layer and self.target):
            return None
        texts = self._calibrate_texts(self.blur_layer)
        voxel_size = parsing.parse_stack_voxel_size(texts.get("voxel_size"))
        return CalibrateJob(
            images=(Path(self.blur_layer.file),),
            output=Path(_OPERATOR_FILE),
            reading=ReadSettings(axes=texts.get("axes"), voxel_size=voxel_size),
            target=self.target,
        )


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _as_options(texts: Mapping[str, str]) -> list[str]:
    return [f"{_flag(name)}={text}" for name, text in texts.items()]


def _number(texts: Mapping[str, str], name: str) -> float | None:
    """The number in a field, or None if the field is empty."""
    if name not in texts:
        return None
    try:
        return float(texts[name])
    except ValueError:
        raise ValueError(
            f"Invalid value for '{_flag(name)}': {texts[name]!r} is not a number."
        ) from None


def _binning(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"Invalid value for '--binning': {text!r} is not a whole number over 0.")
    return int(text)
