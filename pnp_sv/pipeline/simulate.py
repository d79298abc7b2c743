"""Blur every plane of an image, or every volume if the operator is 3-D, and add noise."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pnp_sv.base.inpainting import inpaint
from pnp_sv.io import Image
from pnp_sv.io.limits import MAX_SIDE
from pnp_sv.physics import BlurOperator
from pnp_sv.physics.checks import format_shape
from pnp_sv.pipeline.blocks.assembly import Assembly
from pnp_sv.pipeline.blocks.block import Block, whole_box
from pnp_sv.pipeline.blocks.inputs import Part
from pnp_sv.pipeline.channels import channel_of
from pnp_sv.pipeline.history import image_with_history
from pnp_sv.pipeline.image_source import view_for_operator
from pnp_sv.sensor import PoissonGaussian, simulate


def blur_image(
    image: Image,
    physics: BlurOperator,
    *,
    noise: PoissonGaussian | None = None,
    seed: int | Sequence[int] = 0,
    linearize: bool | None = None,
    folder: Path | None = None,
    record: dict[str, Any] | None = None,
) -> Image:
    """Simulate a measurement of each plane or, if the operator is 3-D, of each volume.

    NaN and transparent pixels keep their values, and do not spread into their neighbours.

    Args:
        linearize: Whether the values are sRGB. By default the file says how they encode light.
        folder: Where a large result waits, in a temporary file.
        record: What the result's history should say besides the noise and the seed.
    """
    if image.metadata.mosaic:
        raise ValueError("a colour mosaic is a measurement, and not a scene; give a colour image")
    image = view_for_operator(image, physics)
    if math.prod(image.shape) > MAX_SIDE**2:
        raise ValueError(
            f"got a volume of {format_shape(image.shape)}; at most 2²⁸ voxels can be simulated"
        )

    @cache
    def operator_for(channel: int) -> BlurOperator:
        return physics if image.colours == 3 else physics.channel(channel)

    whole_frame = Block.without_halo(image.shape, whole_box(image.shape))
    assembly = Assembly(image, [whole_frame], linearize, folder)
    rng = np.random.default_rng(seed)
    for plane in image.indices():
        light = image.light(plane, linearize=linearize).astype(float)
        known = np.isfinite(light) & image.measured_mask(plane)
        scene = torch.from_numpy(inpaint(light, known))[None]
        blur = operator_for(channel_of(image, plane))
        _, y = simulate(blur, scene, noise or PoissonGaussian(0), rng)
        assembly.add(Part(plane, 0), whole_frame, np.where(known, y[0].numpy(), light))
    settings = {**(record or {}), "noise": noise, "seed": seed}
    return image_with_history(assembly, "simulate", settings)
