"""Files as the arrays that calibration and learning take."""

from pathlib import Path

import numpy as np

from pnp_sv.io import find_images, read_image
from pnp_sv.pipeline.planes import linear_light


def read_frames(
    files: list[Path], *, axes: str | None = None, linearize: bool | None = None, depth: bool = True
) -> np.ndarray:
    """Every frame of the files, as ``(N, C, H, W)`` in linear light. ``depth`` allows Z stacks."""
    stacks: list[np.ndarray] = []
    for file in files:
        image = read_image(file, axes=axes)
        if image.size("Z") > 1 and not depth:
            raise ValueError(
                f"{file} is a stack of {image.size('Z')} depths; give the plane in focus, or "
                "--axes QYX if these are separate pictures"
            )
        channels = image.size("C") * image.colours
        planes = image.arranged("QTZCSYX").planes.reshape(-1, channels, *image.shape)
        stacks.append(linear_light(planes, image, linearize))
        if stacks[-1].shape[1:] != stacks[0].shape[1:]:
            raise ValueError(f"{file} is {_size(stacks[-1])}, but {files[0]} is {_size(stacks[0])}")
    return np.concatenate(stacks)


def read_pairs(
    sharp: Path, blurred: Path, *, axes: str | None = None, linearize: bool | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Two stacks, or two folders whose files are matched by name, whatever their extensions."""
    sides = [find_images([sharp]), find_images([blurred])]
    if sharp.is_dir() or blurred.is_dir():
        named = [{file.stem: file for file in files} for files in sides]
        lonely = [
            file
            for files, own, other in zip(sides, named, named[::-1], strict=True)
            for file in files
            if file.stem not in other or own[file.stem] != file
        ]
        if lonely:
            more = f" and {len(lonely) - 5} more" * (len(lonely) > 5)
            names = ", ".join(map(str, lonely[:5]))
            raise ValueError(f"no single file is named like {names}{more}")
        sides = [[files[stem] for stem in sorted(files)] for files in named]
    x, y = (read_frames(files, axes=axes, linearize=linearize) for files in sides)
    if x.shape != y.shape:
        raise ValueError(
            f"{sides[0][0]} is one of {len(x)} frames of {_size(x)}, "
            f"but {sides[1][0]} one of {len(y)} of {_size(y)}"
        )
    return x, y


def _size(stack: np.ndarray) -> str:
    return "{1}×{2} with {0} channel(s)".format(*stack.shape[1:])
