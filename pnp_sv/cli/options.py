"""Options that several commands share, and the reading of their values."""

import inspect
import math
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

import pnp_sv as ps

Command = TypeVar("Command", bound=Callable[..., None])


def option(text: str, *names: str, **settings: Any) -> Any:
    """An option whose help is ``text``. Without ``names``, it is named after its parameter."""
    return typer.Option(*names, help=text, **settings)


def output(text: str) -> Any:
    return option(text, "--output", "-o")


def argument(text: str) -> Any:
    return typer.Argument(help=text, show_default=False)


# Options that --help lists under a heading of their own.
blur = partial(option, rich_help_panel="The blur")
files = partial(option, rich_help_panel="Files")

Images = Annotated[list[Path], argument("Image files, or folders of them.")]
Output = Annotated[Path, output("A file, or a folder for several images.")]
OutputFile = Annotated[Path, output("The file to write.")]
Overwrite = Annotated[bool, option("Replace outputs that exist.", "--overwrite")]
Seed = Annotated[int, option("Seed of the random numbers.", min=0)]
Device = Annotated[str, option("Where to compute: auto, cpu, cuda, cuda:1, …")]

Positions = Annotated[
    Path | None, blur("A table of each PSF's x and y, and z if it is 3-D, in pixels.")
]
Grid = Annotated[
    str | None,
    blur("The stack's rows and columns, if not square, after any depths.", metavar="RxC|DxRxC"),
]
PsfAxes = Annotated[
    str | None, blur("The PSF file's axes, such as ZYX or CZYX, if it is wrong or silent.")
]
Shape = Annotated[
    str | None,
    blur("The frame of a PSF stack. By default one that holds its positions.", metavar="HxW|DxHxW"),
]
Boundary = Annotated[
    str | None, blur("Outside the frame: open (the default), zero, reflect or circular.")
]

Axes = Annotated[
    str | None, files("The image's axes, such as TYX or ZCYX, if its file is wrong or silent.")
]
Mosaic = Annotated[
    str | None,
    files(
        "The colour filters, such as RGGB or none, if the file is wrong or silent.",
        metavar="PATTERN",
    ),
]
Dtype = Annotated[
    str | None,
    files("The output's type, such as uint16. By default float32 where the format has it."),
]
Suffix = Annotated[
    str | None,
    files("The extension of the outputs in a folder. By default each input's.", "--format"),
]
_LINEARIZE = "Whether values are sRGB, to be worked on in linear light. By default the file says."
Linearize = Annotated[bool | None, files(_LINEARIZE, show_default=False)]


def including(group: Callable[..., None]) -> Callable[[Command], Command]:
    """Give a command the parameters of ``group`` too, as options. It takes them as ``**_``."""

    def extend(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        added = inspect.signature(group).parameters.values()
        vars(command)["__signature__"] = inspect.Signature([*own, *added])
        return command

    return extend


def values(ctx: typer.Context, *names: str) -> dict[str, Any]:
    """These options of the running command, to pass on as keywords of the same names."""
    return {name: ctx.params[name] for name in names}


def pair(name: str, text: str | None) -> tuple[int, int] | None:
    """``3x4`` or ``3,4``."""
    if text is None:
        return None
    if not (match := re.fullmatch(r"\s*(\d+)\s*[xX×, ]\s*(\d+)\s*", text)):
        raise ValueError(f"got --{name} {text}; give two whole numbers, rows first, such as 3x4")
    return int(match[1]), int(match[2])


def sides(name: str, text: str | None) -> tuple[int, ...] | None:
    """A `pair`, or three numbers for a volume."""
    if text and (match := re.fullmatch(r"\s*(\d+)\s*[xX×, ]\s*(\d+\D+\d+)\s*", text)):
        return int(match[1]), *(pair(name, match[2]) or ())
    return pair(name, text)


def numbers(name: str, text: str | None) -> tuple[float, ...] | None:
    """``0.3,0.1,0.1``."""
    if text is None:
        return None
    with suppress(ValueError):
        found = tuple(map(float, re.split(r"\s*[xX×,]\s*|\s+", text.strip())))
        if all(0 <= value < math.inf for value in found):
            return found
    raise ValueError(f"got --{name} {text}; give positive numbers with commas between them")


def voxel(text: str | None) -> tuple[float, ...] | None:
    """``--voxel-size`` as (z, y, x), or as (y, x) if it is a pixel's one side."""
    sides = numbers("voxel-size", text)
    if sides and (len(sides) not in (1, 3) or min(sides) == 0):
        raise ValueError(
            f"got --voxel-size {text}; give Z,Y,X in µm, such as 0.3,0.1,0.1, or a pixel's one side"
        )
    return sides and (sides * 2 if len(sides) == 1 else sides)


def named_numbers(text: str) -> dict[str, float]:
    """``gain=2,read-noise=1.5``. Anything else raises a ValueError."""
    parts = [part.split("=") for part in text.split(",")]
    found = {name.strip().replace("-", "_"): float(value) for name, value in parts}
    if len(found) < len(parts):
        raise ValueError("a name is given twice")
    return found


def noise_model(text: str | None) -> "ps.PoissonGaussian | None":
    """``0.5``, or ``gain=2,read_noise=1.5,offset=100``."""
    if text is None or text == "auto":
        return None
    try:
        if "=" not in text:
            return ps.PoissonGaussian(0, float(text))
        return ps.PoissonGaussian(**named_numbers(text))
    except (TypeError, ValueError):
        raise ValueError(
            f"got --noise {text}; give a standard deviation such as 2.5, or a sensor such as "
            "gain=2,read_noise=1.5,offset=100"
        ) from None
