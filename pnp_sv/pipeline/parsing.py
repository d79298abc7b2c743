"""The text of a setting, from a command line or a form, as the typed value that a job holds.

Each parser returns None for a setting that was not given. Where it takes an ``option``, that is the
setting's name without the dashes, for the error message.
"""

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Literal

import pnp_sv as ps

_SEPARATOR = r"\s*[xX×, ]\s*"


def parse_psf(text: str | None) -> Path | Literal["auto"] | None:
    """A PSF's file, or the word ``auto``. A file of that name must be given as ``./auto``."""
    if text is None:
        return None
    return "auto" if text == "auto" else Path(text)


def parse_pair(option: str, text: str | None) -> tuple[int, int] | None:
    """Two whole numbers, from ``3x4`` or ``3,4``."""
    if text is None:
        return None
    match = re.fullmatch(rf"\s*(\d+){_SEPARATOR}(\d+)\s*", text)
    if not match:
        raise ValueError(f"got --{option} {text}; give two whole numbers, rows first, such as 3x4")
    return int(match[1]), int(match[2])


def parse_sides(option: str, text: str | None) -> tuple[int, ...] | None:
    """Two whole numbers for a plane or three for a volume, from ``3x4`` or ``2,3,4``."""
    volume = re.fullmatch(rf"\s*(\d+){_SEPARATOR}(\d+\D+\d+)\s*", text or "")
    if not volume:
        return parse_pair(option, text)
    return int(volume[1]), *(parse_pair(option, volume[2]) or ())


def parse_numbers(option: str, text: str | None) -> tuple[float, ...] | None:
    """Finite numbers that are not negative, from ``0.3,0.1,0.1``."""
    if text is None:
        return None
    with suppress(ValueError):
        numbers = tuple(map(float, re.split(r"\s*[xX×,]\s*|\s+", text.strip())))
        if all(0 <= number < math.inf for number in numbers):
            return numbers
    raise ValueError(f"got --{option} {text}; give positive numbers with commas between them")


def parse_psf_size(text: str | None) -> tuple[int, ...] | None:
    """One, two or three sides of a PSF, in pixels."""
    sides = parse_numbers("psf-size", text)
    if sides is None:
        return None
    if len(sides) > 3 or not all(side >= 1 and side.is_integer() for side in sides):
        raise ValueError(f"got --psf-size {text}; give whole numbers of pixels, such as 63,101,101")
    return tuple(map(int, sides))


def parse_voxel_size(voxel: str | None, pixel: str | None = None) -> tuple[float, ...] | None:
    """(z, y, x) in µm from ``--voxel-size``, or (y, x) if either option gives a pixel's side."""
    if pixel is None:
        sides = parse_numbers("voxel-size", voxel)
        if sides and (len(sides) not in (1, 3) or min(sides) == 0):
            raise ValueError(
                f"got --voxel-size {voxel}; give Z,Y,X in µm, such as 0.3,0.1,0.1, or a pixel's "
                "one side"
            )
    elif voxel is None:
        sides = parse_numbers("pixel-size", pixel)
        if not sides or len(sides) != 1 or sides[0] == 0:
            raise ValueError(
                f"got --pixel-size {pixel}; give a pixel's one side in µm, such as 3.9"
            )
    else:
        raise ValueError("got both --voxel-size and --pixel-size; give one or the other")
    return sides * 2 if sides and len(sides) == 1 else sides


def parse_stack_voxel_size(text: str | None) -> tuple[float, ...] | None:
    """(z, y, x) in µm, where a pixel's side alone would not do."""
    sides = parse_voxel_size(text)
    if sides and len(sides) != 3:
        raise ValueError(f"got --voxel-size {text}; give Z,Y,X in µm, such as 0.3,0.1,0.1")
    return sides


def parse_seidel(text: str | None) -> dict[str, float] | None:
    """Seidel coefficients by name, from ``spherical=1.5,coma=-0.4``."""
    if text is None:
        return None
    try:
        return _named_numbers(text)
    except ValueError:
        raise ValueError(
            f"got --seidel {text}; give each name once, as in spherical=1.5,coma=-0.4"
        ) from None


def parse_noise(text: str | None) -> "ps.PoissonGaussian | None":
    """A noise model, from a standard deviation or from ``gain=2,read_noise=1.5,offset=100``."""
    if text is None or text == "auto":
        return None
    try:
        if "=" not in text:
            return ps.PoissonGaussian(0, float(text))
        return ps.PoissonGaussian(**_named_numbers(text))
    except (TypeError, ValueError):
        raise ValueError(
            f"got --noise {text}; give a standard deviation such as 2.5, or a sensor such as "
            "gain=2,read_noise=1.5,offset=100"
        ) from None


def _named_numbers(text: str) -> dict[str, float]:
    """The numbers of ``gain=2,read-noise=1.5`` by name. Any other text raises a ValueError."""
    pairs = [assignment.split("=") for assignment in text.split(",")]
    numbers = {name.strip().replace("-", "_"): float(number) for name, number in pairs}
    if len(numbers) < len(pairs):
        raise ValueError("a name is given twice")
    return numbers
