"""Options that several commands share, and the reading of their values."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from pnp_sv.sensor import PoissonGaussian

BLUR, FILES = "The blur", "Files"

Images = Annotated[
    list[Path], Argument(help="Image files, or folders of them.", show_default=False)
]
Output = Annotated[Path, Option("--output", "-o", help="A file, or a folder for several images.")]
OutputFile = Annotated[Path, Option("--output", "-o", help="The file to write.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace outputs that exist.")]
Seed = Annotated[int, Option(help="Seed of the random numbers.", min=0)]
Device = Annotated[str, Option(help="Where to compute: auto, cpu, cuda, cuda:1, …")]

Psf = Annotated[
    Path,
    Option(
        help="One PSF, a stack of them (row by row), or a saved operator.", rich_help_panel=BLUR
    ),
]
Positions = Annotated[
    Path | None, Option(help="A table of each PSF's x and y, in pixels.", rich_help_panel=BLUR)
]
Grid = Annotated[
    str | None,
    Option(
        metavar="RxC", help="The stack's rows and columns, if not square.", rich_help_panel=BLUR
    ),
]
Shape = Annotated[
    str | None,
    Option(
        metavar="HxW",
        help="The frame of a PSF stack. By default one that holds its positions.",
        rich_help_panel=BLUR,
    ),
]
Boundary = Annotated[
    str | None,
    Option(
        help="Outside the frame: open (the default), zero, reflect or circular.",
        rich_help_panel=BLUR,
    ),
]
Normalize = Annotated[
    bool, Option(help="Scale each PSF to unit sum; off keeps vignetting.", rich_help_panel=BLUR)
]
Offset = Annotated[
    str | None,
    Option(
        metavar="ROW,COL", help="Where on the sensor a cropped image begins.", rich_help_panel=BLUR
    ),
]
Binning = Annotated[
    int,
    Option(help="Sensor pixels, each way, in one pixel of the image.", min=1, rich_help_panel=BLUR),
]
PsfBackground = Annotated[float, Option(help="A level to take off the PSFs.", rich_help_panel=BLUR)]

Axes = Annotated[
    str | None,
    Option(
        help="The image's axes, such as TYX or ZCYX, if its file is wrong or silent.",
        rich_help_panel=FILES,
    ),
]
Dtype = Annotated[
    str | None,
    Option(
        help="The output's type, such as uint16. By default float32 where the format has it.",
        rich_help_panel=FILES,
    ),
]
Suffix = Annotated[
    str | None,
    Option(
        "--format",
        help="The extension of the outputs in a folder. By default each input's.",
        rich_help_panel=FILES,
    ),
]
Linearize = Annotated[
    bool | None,
    Option(
        help="Whether values are sRGB, to be worked on in linear light. By default the file says.",
        show_default=False,
        rich_help_panel=FILES,
    ),
]


def pair(name: str, text: str | None) -> tuple[int, int] | None:
    """``3x4`` or ``3,4``."""
    if text is None:
        return None
    if not (match := re.fullmatch(r"\s*(\d+)\s*[xX×, ]\s*(\d+)\s*", text)):
        raise ValueError(f"got --{name} {text}; give two whole numbers, rows first, such as 3x4")
    return int(match[1]), int(match[2])


def noise_model(text: str | None) -> "PoissonGaussian | None":
    """``0.5``, or ``gain=2,read_noise=1.5,offset=100``."""
    from pnp_sv.sensor import PoissonGaussian

    if text is None or text == "auto":
        return None
    try:
        if "=" not in text:
            return PoissonGaussian(0, float(text))
        settings = (part.split("=") for part in text.split(","))
        return PoissonGaussian(
            **{name.strip().replace("-", "_"): float(value) for name, value in settings}
        )
    except (TypeError, ValueError):
        raise ValueError(
            f"got --noise {text}; give a standard deviation such as 2.5, or a sensor such as "
            "gain=2,read_noise=1.5,offset=100"
        ) from None
