"""Blur or restore every plane of an image."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import chain
from operator import call
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pnp_sv.filters import fill
from pnp_sv.io import Image
from pnp_sv.io.image import Index
from pnp_sv.io.lazy import shape_of
from pnp_sv.physics import BlurOperator, Mosaic
from pnp_sv.pipeline.assembly import Assembly, outline
from pnp_sv.pipeline.blocks import DEFAULT_MEMORY, Block, cut_frame, needed_bytes
from pnp_sv.pipeline.masks import map_over
from pnp_sv.pipeline.survey import Plan
from pnp_sv.pipeline.tasks import Shared, Task
from pnp_sv.pipeline.workers import Workers
from pnp_sv.sensor import NoDataError, PoissonGaussian, simulate
from pnp_sv.solvers import Solver

logger = logging.getLogger("pnp_sv")


def deblur_image(
    image: Image,
    solver: Solver,
    *,
    weights: Any = None,
    linearize: bool | None = None,
    memory: int | str = DEFAULT_MEMORY,
    workers: Workers | None = None,
    checkpoint: Path | None = None,
    record: dict[str, Any] | None = None,
    progress: Callable[[float], object] = lambda fraction: None,
) -> Image:
    """Restore each plane in 2-D. The planes of a channel's time or depth series share a camera.

    Args:
        weights: As for `Solver.solve`, in the shape of a plane or of the data, or a mask `Image`.
        linearize: Whether the values are sRGB. By default the file says how they encode light.
        memory: A plane that would take more than this is solved in blocks.
        checkpoint: A folder in which finished planes and blocks are kept. A large result is read
            from there, so write it before you delete the folder.
        record: What the result's history should say besides the solver's settings.
    """
    if image.metadata.mosaic and not isinstance(solver.physics, Mosaic):
        solver = solver.through(Mosaic(solver.physics, image.metadata.mosaic))
    solver.layout(np.broadcast_to(0, (1, image.colours, *image.shape)))
    trust = map_over(image, 1.0 if weights is None else weights, "weights")
    background = map_over(image, solver.background, "background")
    colours = outline(image).colours

    def read(index: Index, shared: Shared, block: Block) -> Task:
        y = block.pixels(lambda box: image.light(index, box, linearize))
        own = block.pixels(lambda box: trust(index, box) * image.opaque(index, box), _joined)
        ground = block.pixels(partial(background, index), _joined)
        return Task(block, _channel(image, index), y, own, ground, shared)

    def restored(blocks: Sequence[Block]) -> Image:
        plan = Plan(
            solver, blocks, lambda index, shared: partial(read, index, shared), call, solver
        )
        tasks = chain.from_iterable(map(plan.tasks, series := _series(image)))
        assembly = Assembly(image, blocks, linearize, checkpoint and checkpoint.parent)
        total, done = sum(map(len, series)) * len(blocks), 0
        chosen: dict[int, dict[str, Any]] = {}
        for (index, block), result in (workers or Workers()).run(
            solver,
            (((index, block), task) for index, block, task in tasks),
            colours=colours,
            folder=checkpoint if total > 1 else None,
            callback=lambda step: progress((done + step.fraction) / total),
        ):
            assembly.add(index, block, result.image)
            if result.settings is not None:
                channel = _channel(image, index)
                chosen[channel] = _merged(chosen.get(channel, result.settings), result.settings)
            progress((done := done + 1) / total)
        if not chosen:
            raise NoDataError
        settings = {"solver": type(solver).__name__, **(record or {}), "blocks": len(blocks)}
        return assembly.result(
            "deblur", settings | {"channels": [chosen[c] for c in sorted(chosen)]}
        )

    blocks = cut_frame(solver, image.shape, colours, memory)
    while True:
        try:
            return restored(blocks)
        except torch.OutOfMemoryError:
            # What a GPU has free depends on its other users, so it can only be found by trying.
            half = max(needed_bytes(solver, shape_of(b.solved), colours) for b in blocks) / 2
        smaller = cut_frame(solver, image.shape, colours, max(int(half), 10**5))
        if len(smaller) <= len(blocks):
            raise MemoryError("the GPU has no room for the smallest block; give --device cpu")
        logger.warning("the GPU ran out of memory; going on in %d blocks", len(blocks := smaller))


def _joined(parts: list[list[Any]]) -> Any:
    """A map that is one number stays that where a block wraps round."""
    return np.block(parts) if np.ndim(parts[0][0]) else parts[0][0]


def _channel(image: Image, index: Index) -> int:
    return index[image.stack_axes.index("C")] if "C" in image.stack_axes else 0


def _series(image: Image) -> list[list[Index]]:
    """The planes that one camera took: those that differ only in time and depth."""
    groups = defaultdict(list)
    for index in image.indices():
        places = zip(index, image.stack_axes, strict=True)
        groups[tuple(i for i, axis in places if axis not in "TZ")].append(index)
    return list(groups.values())


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """The record of the worse of two planes or blocks."""
    return max(first, second, key=lambda s: (not s["converged"], sum(s["left_out"].values())))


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
    """Simulate a measurement of each plane. NaN and transparent pixels stay, and do not spread.

    A large result waits in a temporary file in ``folder``.
    """
    if image.metadata.mosaic:
        raise ValueError("a colour mosaic is a measurement, and not a scene; give a colour image")
    frame = tuple(slice(0, n) for n in image.shape)
    whole = Block(image.shape, frame, frame)
    assembly = Assembly(image, [whole], linearize, folder)
    operator = cache(lambda channel: physics if image.colours == 3 else physics.channel(channel))
    rng = np.random.default_rng(seed)
    for index in image.indices():
        plane = image.light(index, linearize=linearize).astype(float)
        known = np.isfinite(plane) & image.opaque(index)
        scene = torch.from_numpy(fill(plane, known))[None]
        _, y = simulate(operator(_channel(image, index)), scene, noise or PoissonGaussian(0), rng)
        assembly.add(index, whole, np.where(known, y[0].numpy(), plane))
    return assembly.result("simulate", {**(record or {}), "noise": noise, "seed": seed})
