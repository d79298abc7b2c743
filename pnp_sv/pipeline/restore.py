"""Blur or restore every plane of an image, or every volume if the operator is 3-D."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, product
from operator import call
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pnp_sv.base.filters import inpaint
from pnp_sv.base.notes import Topic, collected_notes
from pnp_sv.base.resources import DeviceMemoryError, memory_errors
from pnp_sv.io import Image
from pnp_sv.io.image import MAX_SIDE, Index
from pnp_sv.io.lazy import shape_of
from pnp_sv.io.metadata import positive
from pnp_sv.physics import BlurOperator, Mosaic
from pnp_sv.physics.checks import format_shape
from pnp_sv.physics.model import operator_info
from pnp_sv.pipeline.blocks.assembly import Assembly
from pnp_sv.pipeline.blocks.cut import Block, cut_frame, needed_bytes
from pnp_sv.pipeline.blocks.executors import Workers
from pnp_sv.pipeline.blocks.fusion import check_images, fused_tasks
from pnp_sv.pipeline.blocks.survey import Plan
from pnp_sv.pipeline.blocks.tasks import Shared, Task
from pnp_sv.pipeline.channels import passed_through, unblurred_channels
from pnp_sv.pipeline.errors import with_stated_errors
from pnp_sv.pipeline.levels import with_stated_levels
from pnp_sv.pipeline.masks import map_over
from pnp_sv.sensor import NoDataError, PoissonGaussian, simulate
from pnp_sv.sensor.stages import STAGES
from pnp_sv.solvers import Solver
from pnp_sv.solvers.diagnosis import diagnoses
from pnp_sv.solvers.frames import per_frame
from pnp_sv.solvers.inputs import channels_per_part

logger = logging.getLogger("pnp_sv")

#: A plane or a volume, and the first of its colours that are solved together.
Part = tuple[Index, int]


def deblur_image(
    image: Image | Sequence[Image],
    solver: Solver,
    *,
    weights: Any = None,
    uncertainty: bool = False,
    residual: Callable[[Image], object] | None = None,
    linearize: bool | None = None,
    memory: int | str | None = None,
    workers: Workers | None = None,
    checkpoint: Path | None = None,
    record: dict[str, Any] | None = None,
    progress: Callable[[float], object] = lambda fraction: None,
    name: str | None = None,
) -> Image:
    """Restore each plane or, if the solver's operator is 3-D, each volume along Z.

    Those of a channel's time or depth series share a camera. A list of images of one scene, for a
    solver with an operator for each, is fused into one with the geometry and metadata of the first.

    Args:
        weights: As for `Solver.solve`, shaped as a plane, a volume or the data, or a mask `Image`.
            Several images have one for all, or a list. An image's own ``uncertainty`` gives the
            noise and further weights.
        uncertainty: Give the result the standard deviations of `Solver.uncertainty`.
        residual: Is called with `Result.residual` of all planes, as an image like the first input.
        linearize: Whether the values are sRGB. By default the file says how they encode light.
        memory: A plane or volume that would take more than this is solved in blocks.
        checkpoint: A folder in which finished planes and blocks are kept. A large result is read
            from there, so write it before you delete the folder.
        record: What the result's history should say besides the solver's settings.
        name: What notes call the image.
    """
    singles = [solver.for_frames([frame]) for frame in solver.frames]
    images = [image] if isinstance(image, Image) else image
    if len(images) != len(singles):
        raise ValueError(
            f"got {len(images)} images for {len(singles)} operators; give one for each"
        )
    images = [
        _for_operator(own, single.physics) for own, single in zip(images, singles, strict=True)
    ]
    check_images(images)
    masks = per_frame(weights, len(images), "weights") if solver.takes_lists else [weights]
    image, solver = images[0], solver if len(solver.frames) > 1 else singles[0]
    if image.metadata.mosaic and not isinstance(solver.physics, Mosaic):
        singles = [solver := solver.through(Mosaic(solver.physics, image.metadata.mosaic))]
    together = channels_per_part(solver, solver.physics, 3) if image.colours == 3 else 1
    colours = 3 if image.metadata.mosaic else together
    frames = (
        _reader(*own, together, linearize) for own in zip(images, singles, masks, strict=True)
    )
    singles, readers = map(list, zip(*frames, strict=True))
    maps = ("uncertainty",) * uncertainty + ("residual",) * bool(residual)
    flagged = sum(own.flagged_count() for own in images)
    if flagged:
        logger.warning(
            "%s: %d pixels that the file flags are left out", name or "the image", flagged
        )
    physics = operator_info(solver.physics)
    if kept := sorted(passed_through(image, physics) - unblurred_channels(physics)):
        channels = ", ".join(map(str, kept))
        logger.warning("channel %s is in transmitted light, and is left as it is", channels)
    sensor = replace(image, metadata=replace(image.metadata, mosaic=None))

    def restored(blocks: Sequence[Block]) -> Image:
        plans, series = [], _series(image, together)
        for own, single, read in zip(images, singles, readers, strict=True):
            same = own.shape == image.shape
            cut = blocks if same else cut_frame(solver, own.shape, colours, memory)
            plans.append(Plan(single, cut, read, call, single))
        alone = chain.from_iterable(map(plans[0].tasks, series))
        tasks = fused_tasks(plans, series) if len(solver.frames) > 1 else alone
        layouts = {
            "image": (image, linearize),
            "uncertainty": (image, False),
            "residual": (sensor, False),
        }
        folder = checkpoint and checkpoint.parent
        whole = {k: Assembly(own, blocks, curve, folder) for k, (own, curve) in layouts.items()}
        total, done = sum(map(len, series)) * len(blocks), 0
        chosen: dict[int, dict[str, Any]] = {}
        parts: list[dict[str, Any]] = []
        for ((index, first), block), result in (workers or Workers()).run(
            solver,
            (((part, block), replace(task, maps=maps)) for part, block, task in tasks),
            colours=colours,
            folder=checkpoint if total > 1 else None,
            callback=lambda step: progress((done + step.fraction) / total),
        ):
            for kind, values in result.maps.items():
                whole[kind].add(index, block, values, first)
            if result.settings is not None:
                channel = _channel(image, index) * image.colours + first
                chosen[channel] = _merged(chosen.get(channel, result.settings), result.settings)
                parts.append(result.settings)
            progress((done := done + 1) / total)
        if not chosen:
            raise NoDataError
        for text in diagnoses(parts, overlapping=len(blocks) > 1):
            logger.warning("%s: %s", name or "the image", text)
        settings = {"solver": type(solver).__name__, **(record or {}), "blocks": len(blocks)}
        settings |= {"volumes": True} if image.depth else {}
        settings |= {"flagged": flagged} if flagged else {}
        from_file = singles[0].frames[0].assumptions.full_weight is not None
        settings["noise_from"] = (
            "file" if from_file else "user" if solver.frames[0].assumptions.noise else "image"
        )
        settings["channels"] = [chosen[c] for c in sorted(chosen)]
        if residual:
            residual(Image(whole["residual"].values(), image.axes))
        return whole["image"].result(
            "deblur", settings, whole["uncertainty"] if uncertainty else None
        )

    blocks = cut_frame(solver, image.shape, colours, memory)
    while True:
        try:
            with (
                memory_errors(),
                collected_notes(Topic.DIAGNOSIS),
                collected_notes(Topic.FRAME) as notes,
            ):
                result = restored(blocks)
            for held in dict.fromkeys(notes):
                held.log()
            return result
        except MemoryError as error:
            # What is free depends on a machine's other users, so it can only be found by trying.
            on_gpu = isinstance(error, DeviceMemoryError)
        half = max(needed_bytes(solver, shape_of(b.solved), colours) for b in blocks) / 2
        smaller = cut_frame(solver, image.shape, colours, max(int(half), 10**5))
        where, advice = ("GPU", "give --device cpu") if on_gpu else ("machine", "crop the image")
        if len(smaller) <= len(blocks):
            raise MemoryError(f"the {where} has no memory for the smallest block; {advice}")
        blocks = smaller
        logger.warning("the %s ran out of memory; going on in %d blocks", where, len(blocks))


def _reader(
    image: Image, solver: Solver, weights: Any, together: int, linearize: bool | None
) -> tuple[Solver, Callable[[Part, Shared], Callable[[Block], Task]]]:
    """The solver and the ``read`` of a `Plan`, for parts of so many colours ``together``."""
    solver.frames[0].layout(np.broadcast_to(0, (1, image.colours, *image.shape)))
    trust = map_over(image, 1.0 if weights is None else weights, "weights")
    solver, trust = with_stated_errors(image, with_stated_levels(image, solver, linearize), trust)
    untouched = passed_through(image, operator_info(solver.physics))
    background = map_over(image, solver.background, "background")

    def read(part: Part, shared: Shared, block: Block) -> Task:
        index, first = part
        y = block.pixels(lambda box: image.light(index, box, linearize))
        own = block.pixels(lambda box: trust(index, box) * image.trust(index, box), _joined)
        own = own * (_channel(image, index) not in untouched)  # Without weights, it stays as it is.
        ground = block.pixels(partial(background, index), _joined)
        y, own, ground = (
            values[first : first + together] if np.shape(values) == y.shape else values
            for values in (y, own, ground)
        )
        return Task(block, _channel(image, index) + first, y, own, ground, shared)

    return solver, lambda part, shared: partial(read, part, shared)


def _for_operator(image: Image, physics: Any) -> Image:
    """The view whose planes or volumes are the operator's frames."""
    if len(operator_info(physics).shape or ()) < 3:
        return replace(image, depth="")
    meta, voxel = image.metadata, operator_info(physics).voxel_size
    if voxel and meta.pixel_size and not meta.z_step:  # The result has the step that was assumed.
        meta = replace(meta, z_step=positive(meta.pixel_size[1] * voxel[0] / voxel[2]))
    return replace(image, metadata=meta).as_volumes()


def _joined(parts: list[Any]) -> Any:
    """A map that is one number stays that where a block wraps round."""
    first = parts
    while isinstance(first, list):
        first = first[0]
    return np.block(parts) if np.ndim(first) else first


def _channel(image: Image, index: Index) -> int:
    return index[image.stack_axes.index("C")] if "C" in image.stack_axes else 0


def _series(image: Image, together: int) -> list[list[Part]]:
    """The planes that one camera took: those that differ only in time and depth."""
    groups = defaultdict(list)
    for index, first in product(image.indices(), range(0, image.colours, together)):
        places = zip(index, image.stack_axes, strict=True)
        groups[*(i for i, axis in places if axis not in "TZ"), first].append((index, first))
    return list(groups.values())


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """The record of the worse of two planes or blocks, with the stages of both."""
    worse = max(first, second, key=lambda s: (not s["converged"], sum(s["left_out"].values())))
    return worse | {
        "stages": [name for name in STAGES if name in (*first["stages"], *second["stages"])],
        "resolution": np.maximum(first["resolution"], second["resolution"]).tolist(),
        **{key: max(first[key], second[key]) for key in ("residual", "misfit", "shrinkage")},
    }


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

    NaN and transparent pixels stay, and do not spread. A large result waits in a temporary file in
    ``folder``.
    """
    if image.metadata.mosaic:
        raise ValueError("a colour mosaic is a measurement, and not a scene; give a colour image")
    image = _for_operator(image, physics)
    if math.prod(image.shape) > MAX_SIDE**2:
        raise ValueError(
            f"got a volume of {format_shape(image.shape)}; at most 2²⁸ voxels can be simulated"
        )
    frame = tuple(slice(0, n) for n in image.shape)
    whole = Block(image.shape, frame, frame)
    assembly = Assembly(image, [whole], linearize, folder)
    operator = cache(lambda channel: physics if image.colours == 3 else physics.channel(channel))
    rng = np.random.default_rng(seed)
    for index in image.indices():
        plane = image.light(index, linearize=linearize).astype(float)
        known = np.isfinite(plane) & image.measured(index)
        scene = torch.from_numpy(inpaint(plane, known))[None]
        _, y = simulate(operator(_channel(image, index)), scene, noise or PoissonGaussian(0), rng)
        assembly.add(index, whole, np.where(known, y[0].numpy(), plane))
    return assembly.result("simulate", {**(record or {}), "noise": noise, "seed": seed})
