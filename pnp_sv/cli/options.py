"""The options that several commands share, and helpers for declaring options."""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

Command = TypeVar("Command", bound=Callable[..., None])


def option(text: str, *names: str, **settings: Any) -> Any:
    """An option whose help is ``text``. Without ``names``, it is named after its parameter."""
    return typer.Option(*names, help=text, **settings)


def output(text: str) -> Any:
    return option(text, "--output", "-o")


def argument(text: str) -> Any:
    return typer.Argument(help=text, show_default=False)


# These declare options that --help lists under a separate heading.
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


def including(group: Callable[..., object]) -> Callable[[Command], Command]:
    """Add the parameters of ``group`` to a command's options.

    The command's last parameter must be ``**keywords``, in which it receives their values.
    """

    def extend(command: Command) -> Command:
        *declared, _keywords = inspect.signature(command).parameters.values()
        added = inspect.signature(group).parameters.values()
        command.__signature__ = inspect.Signature([*declared, *added])  # type: ignore[attr-defined]
        return command

    return extend
