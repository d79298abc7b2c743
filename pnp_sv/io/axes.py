"""The letters that name the axes of an image, and how to find them if a file has none."""

from collections.abc import Iterable, Sequence

from pnp_sv.base.channels import channels_last

AXES = {
    "T": "time",
    "Z": "depth",
    "C": "channel",
    "Y": "rows",
    "X": "columns",
    "S": "colour samples: RGB, with or without alpha",
    "Q": "any other stack",
}


def gray_stack_axes(ndim: int) -> str:
    """Return the axes of a stack of gray planes whose leading axes have no known meaning."""
    return "Q" * (ndim - 2) + "YX"


def guess_axes(shape: Sequence[int]) -> str:
    """Name the axes of a bare array. A short last axis is RGB if it has 3 entries, or channels."""
    if channels_last(shape[-3:]):
        return gray_stack_axes(len(shape) - 1) + ("S" if shape[-1] == 3 else "C")
    return gray_stack_axes(len(shape))


def axes_from_names(names: Iterable[str]) -> str:
    """Convert another library's letters for axes. Any that is not in `AXES` becomes Q."""
    return "".join(name if name in AXES else "Q" for name in names)


def stamps_shape(axes: str, shape: Sequence[int]) -> list[int]:
    """Return ``shape`` with 1 for Y, X and S, so that it has one entry for each recorded plane."""
    return [1 if axis in "SYX" else length for axis, length in zip(axes, shape, strict=True)]
