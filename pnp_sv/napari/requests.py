"""What the form asks for, as commands to show and as work for a thread. It has no widgets."""

import shlex
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pnp_sv.base.notes import collected_notes
from pnp_sv.cli import blur, command
from pnp_sv.digest import digest
from pnp_sv.io import Image, write_image
from pnp_sv.io.files import files_of
from pnp_sv.io.formats import FITS, FORMATS, extension
from pnp_sv.io.lazy import Box

Progress = Callable[[str, float], object]

# These options leave the blur as it is, so that a slow estimate serves for several tries.
_OF_THE_SOLVER = "--solver", "--strength", "--uncertainty"
_FILES = "--psf", "--positions"


class Input(NamedTuple):
    """A layer's image, the file that a command would name, and the options that describe it."""

    image: Image
    file: str
    options: tuple[str, ...] = ()


class Blur(NamedTuple):
    """It is that of the array ``data``, and of all else that went into the ``key``.

    ``table`` lists a calibration's sources.
    """

    data: Any
    key: str
    physics: Any
    record: dict[str, Any]
    table: dict[str, list] | None


class Outcome(NamedTuple):
    """``corner`` is the index in the input at which the result begins."""

    result: Image
    corner: tuple[int, ...]
    blur: Blur
    notes: list[str]


@dataclass(frozen=True)
class Request:
    """``source`` shows PSFs or, if there is a ``target``, what to calibrate from."""

    given: Input
    options: tuple[str, ...]
    source: Input | None = None
    target: str | None = None

    def commands(self) -> str:
        """The same work in a shell."""
        lines, psf = [], self.source and self.source.file
        if self.source and self.target:
            psf = "blur.safetensors"
            lines.append(["calibrate", *self._calibrating(self.source.file, psf)])
        lines.append(["deblur", *self._deblurring(psf)])
        return "\n".join(shlex.join(["pnp-sv", *line]) for line in lines)

    def run(
        self, progress: Progress, region: Box | None = None, known: Blur | None = None
    ) -> Outcome:
        """Restore the image, or a ``region`` of its array. A ``known`` blur serves if it fits."""
        from pnp_sv.cli.restoring import Restoring
        from pnp_sv.cli.running import described
        from pnp_sv.pipeline.regions import restored_region

        context, image = _context("deblur", self._deblurring(None)), self.given.image
        image = replace(image, axes=(context.params["axes"] or image.axes).upper())
        with collected_notes() as notes:
            restoring, image = Restoring(context), described(context, image)
            if known is None or known.data is not image.data or known.key != self._key():
                known = self._blur(image, restoring.pixels, partial(progress, "Finding the blur"))
            told: dict[str, Any] = {
                "progress": partial(progress, "Restoring"),
                "name": Path(self.given.file).name,
            }
            restore: Callable[..., Image] = partial(restoring.deblur, record=known.record, **told)
            if region is None:
                result, corner = restore(image, known.physics), (0,) * image.data.ndim
            else:
                result, corner = restored_region(image, known.physics, region, restore)
        said = [*restoring.found(known.physics, known.record), *notes]
        return Outcome(result, corner, known, list(dict.fromkeys(said)))

    def _key(self) -> str:
        words = [word for word in self._deblurring(None) if not word.startswith(_OF_THE_SOLVER)]
        named = (word.partition("=") for word in words)
        files = [file for flag, _, name in named if flag in _FILES for file in files_of(name)]
        source = self.source and (np.asarray(self.source.image.data), self.source.options)
        return digest(words, [file for file in files if file.exists()], source, self.target)

    def _blur(self, image: Image, pixels: Any, progress: Callable[[float], object]) -> Blur:
        """A layer goes through a file, as it would for the command."""
        from pnp_sv.cli.operators import calibrated
        from pnp_sv.pipeline.keeping import save_operator

        key, psf, table = self._key(), None, None
        with tempfile.TemporaryDirectory() as folder:
            picture, operator = Path(folder, "layer.tif"), Path(folder, "blur.safetensors")
            if self.source:
                write_image(psf := str(picture), replace(self.source.image, uncertainty=None))
            if self.target:
                context = _context(
                    "calibrate", self._calibrating(str(picture), psf := str(operator))
                )
                fit, frames = calibrated(context, [picture], progress)
                save_operator(fit.physics, operator, frames.metadata)
                table = fit.table() if self.target == "points" else None
            context = _context("deblur", self._deblurring(psf))
            (name,) = context.params["psf"] or [None]
            source = blur.source(context, name, refine=context.params["refine"], pixels=pixels)
            physics = source.operator(image, progress=progress)
            return Blur(image.data, key, physics, source.record(image), table)

    def _deblurring(self, psf: str | None) -> list[str]:
        # What the user typed takes the place of what the layer says.
        typed = {word.partition("=")[0] for word in self.options}
        typed |= {"--pixel-size"} if "--voxel-size" in typed else set()
        described = [word for word in self.given.options if word.partition("=")[0] not in typed]
        options = [*described, *[f"--psf={psf}"] * bool(psf), *self.options]
        fits = FORMATS.get(extension(Path(self.given.file)) or "") is FITS
        return [self.given.file, *options, "-o", "sharp.fits" if fits else "sharp.tif"]

    def _calibrating(self, picture: str, output: str) -> list[str]:
        assert self.source is not None
        described = [word for word in self.source.options if not word.startswith("--pixel-size")]
        return [picture, *described, *["--target=edges"] * (self.target == "edges"), "-o", output]


def _context(name: str, arguments: list[str]) -> Any:
    return command(name).make_context(name, arguments)
