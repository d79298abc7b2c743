"""What a suite can name: images, and kinds of true operator."""

from collections.abc import Callable, Iterator, Mapping
from itertools import count, islice
from typing import Any

import numpy as np
import skimage
from scipy import ndimage

from pnp_sv.evaluation.phantoms import phantom
from pnp_sv.optics import Microscope, SeidelLens, ZernikeLens
from pnp_sv.physics import BlurOperator, ProductConvolution, RingConvolution, ShiftVaryingBlur
from pnp_sv.physics.motion import MaskedMotionBlur, motion_kernel
from pnp_sv.physics.nodes import grid_positions
from pnp_sv.physics.resampling import resample_psfs
from pnp_sv.training.scenes import dead_leaves

#: Images by name, each ``(1 or 3, *space)`` with values from 0 to 1.
Images = Mapping[str, np.ndarray]
# These photographs ship inside scikit-image, so none is downloaded.
TEST_IMAGES = (
    *("camera", "astronaut", "coffee", "chelsea", "stereo_motorcycle", "moon", "text", "cell"),
    *("hubble_deep_field", "retina", "clock", "microaneurysms"),
)
TRAINING_IMAGES = ("rocket", "brick", "grass", "gravel", "coins", "immunohistochemistry", "page")
TEST_VOLUMES = ("cells 1", "cells 2")


def built_in_images(names: tuple[str, ...]) -> dict[str, np.ndarray]:
    """Load scikit-image's photographs of these names."""
    images = {}
    for name in names:
        image = getattr(skimage.data, name)()
        if isinstance(image, tuple):  # The first picture of a stereo pair is taken.
            image = image[0]
        images[name] = np.moveaxis(np.atleast_3d(image), -1, 0) / 255
    return images


def built_in_volumes(names: tuple[str, ...], physics: BlurOperator) -> dict[str, np.ndarray]:
    """A different phantom for each name, of the size of the operator's scene."""
    shape, voxel = physics.sharp_shape, physics.voxel_size or (1, 1, 1)
    return {name: phantom(shape, voxel, seed)[None] for seed, name in enumerate(names)}


def centre_crop(image: np.ndarray, shape: tuple[int, ...], channels: int) -> np.ndarray:
    """Convert a ``(1 or 3, *space)`` image to ``(channels, *shape)``, by cutting out its middle.

    An image that is too small is enlarged first. A volume is mirrored outward instead, since its
    PSF's margin is often as large as the volume.
    """
    if len(image) == 3 and channels == 1:
        image = skimage.color.rgb2gray(image, channel_axis=0)[None]
    elif len(image) != channels:
        image = image.repeat(3, 0)
    if len(shape) == 3:
        lacking = np.subtract(shape, image.shape[1:]).clip(0)
        image = np.pad(image, [(0, 0), *((n // 2, n - n // 2) for n in lacking)], "reflect")
    elif (scale := max(np.divide(shape, image.shape[1:]))) > 1:
        larger = np.ceil(scale * np.array(image.shape[1:]))
        image = skimage.transform.resize(image, (channels, *larger), order=3)
    corner = np.subtract(image.shape[1:], shape) // 2
    return image[:, *map(slice, corner, corner + shape)].astype(np.float32)


def training_scenes(
    images: Images | None, shape: tuple[int, ...], channels: int, number: int, seed: int
) -> np.ndarray:
    """Make ``(number, channels, *shape)`` scenes from random crops of the ``images``.

    Without images, crops of the built-in photographs alternate with dead-leaves scenes.
    """
    rng = np.random.default_rng(seed)
    pool = list((images or built_in_images(TRAINING_IMAGES)).values())

    def crops() -> Iterator[np.ndarray]:
        order = rng.permutation(len(pool))
        for i in count():
            passes, index = divmod(i, len(pool))
            image = np.rot90(pool[order[index]], passes, (1, 2))  # Each pass turns the images.
            last_corner = np.maximum(np.subtract(image.shape[1:], shape), 0)
            top, left = rng.integers(last_corner + 1)
            yield image[:, top : top + shape[0], left : left + shape[1]]
            if not images:
                yield dead_leaves(rng, max(shape))

    return np.stack([centre_crop(crop, shape, channels) for crop in islice(crops(), number)])


def _seidel(size: int, *, scale: float = 0.15, psf_size: int = 25, nodes: int = 13) -> BlurOperator:
    """The f/5 lens on a grid of PSFs, with its aberrations multiplied by ``scale``."""
    lens = SeidelLens.zemax_f5().scaled(scale)
    return ShiftVaryingBlur.from_lens(lens, (size, size), psf_size=psf_size, grid=(nodes, nodes))


def _ring(size: int, *, scale: float = 0.15, psf_size: int = 25) -> BlurOperator:
    """The f/5 lens as a rotationally symmetric operator."""
    lens = SeidelLens.zemax_f5(pixel_size=2.75).scaled(scale)
    return RingConvolution.from_lens(lens, (size, size), psf_size=psf_size)


def _motion(
    size: int, *, length: float = 15, angle: float = 30, feather: float = 2
) -> BlurOperator:
    """A moving disc and a moving bar, with edges softened by a Gaussian of ``feather`` pixels."""
    rows, cols = np.indices((size, size)) / size
    disc = np.hypot(rows - 0.38, cols - 0.42) < 0.24
    bar = (abs(rows - 0.78) < 0.12) & (cols > 0.58)
    mask = ndimage.gaussian_filter(1.0 * (disc | bar), feather).clip(0, 1)
    return MaskedMotionBlur(motion_kernel(length, angle), mask)


def _wide_field(
    size: int,
    *,
    psfs: np.ndarray | None = None,
    shrink: float = 1,
    rank: int = 81,
    psf_size: int = 25,
    rms: float = 0.3,
) -> BlurOperator:
    """A truncated SVD of a square grid of ``psfs``, by default 81 of an irregular lens.

    Nodes lie at the centres of equal cells, and so not on the grids that learning tries.
    """
    side = 9 if psfs is None else round(len(psfs) ** 0.5)
    positions = grid_positions(*[(np.arange(side) + 0.5) * size / side - 0.5] * 2)
    if psfs is None:
        lens, centre = ZernikeLens.irregular(rms), (size - 1) / 2
        field_points = (positions - centre) / centre / 2**0.5  # The corners have a radius of 1.
        psfs = np.stack([lens.psf(tuple(point), psf_size) for point in field_points])
    psfs = resample_psfs(psfs, (shrink, shrink))
    blur = ShiftVaryingBlur(psfs, (size, size), positions=positions)
    low_rank = ProductConvolution.from_blur(blur, rank=rank)
    # The truncated operator is the truth here, so it has no error.
    return low_rank.rebuild(low_rank.arguments() | {"error": 0.0})


def _microscope(size: int, *, planes: int = 0, psf_size: Any = None, **optics: Any) -> BlurOperator:
    """A microscope that records a stack of ``planes``, or with 0 only the plane in focus."""
    shape = (planes, size, size) if planes else (size, size)
    return ShiftVaryingBlur.from_lens(Microscope(**optics), shape, psf_size=psf_size)


#: Each function takes the side of the square frame, and the settings of a suite's entry.
KINDS: dict[str, Callable[..., BlurOperator]] = {
    "seidel": _seidel,
    "ring": _ring,
    "motion": _motion,
    "wide-field": _wide_field,
    "microscope": _microscope,
}


def true_operator(kind: str, size: int, **settings: Any) -> BlurOperator:
    """Build an operator of one of the `KINDS`. An unknown setting raises a ValueError."""
    try:
        return KINDS[kind](size, **settings)
    except TypeError as error:
        raise ValueError(f"the {kind} operator does not take {settings} ({error})") from error
