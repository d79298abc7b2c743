"""Blur or restore every plane of an image."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import version
from itertools import chain
from operator import call
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pnp_sv.filters import fill
from pnp_sv.io import Image
from pnp_sv.io.colour import decode_srgb, encode_srgb
from pnp_sv.io.image import scratch
from pnp_sv.physics import BlurOperator
from pnp_sv.pipeline.blocks import DEFAULT_MEMORY, Block, Box, cut_frame
from pnp_sv.pipeline.survey import Plan
from pnp_sv.pipeline.tasks import Shared, Task, as_json
from pnp_sv.pipeline.workers import Workers
from pnp_sv.sensor import NoDataError, PoissonGaussian, simulate
from pnp_sv.solvers import Solver

Index = tuple[int, ...]
_ALL = slice(None), slice(None)


class Planes:
    """An image's planes as ``(1 or 3, H, W)`` floats, in linear light, and a place for results."""

    def __init__(self, image: Image, linearize: bool | None) -> None:
        self.image, self.indices = image, list(image.indices())
        self.srgb = image.metadata.srgb if linearize is None else linearize
        exact = np.can_cast(image.data.dtype, np.float32)
        output = scratch(image.data.shape, np.float32 if exact else np.float64)
        self.output = Image(output, image.axes, replace(image.metadata, white=image.white))

    def channel(self, index: Index) -> int:
        axes = self.image.stack_axes
        return index[axes.index("C")] if "C" in axes else 0

    def series(self) -> list[list[Index]]:
        """The planes that one camera took: those that differ only in time and depth."""
        groups = defaultdict(list)
        for index in self.indices:
            places = zip(index, self.image.stack_axes, strict=True)
            groups[tuple(i for i, axis in places if axis not in "TZ")].append(index)
        return list(groups.values())

    def read(self, index: Index, box: Box = _ALL) -> np.ndarray:
        pixels = np.asarray(self.image.stack[index][: self.image.colours, *box])
        return linear_light(pixels, self.image, self.srgb)

    def fitted(self, name: str, values: Any) -> Any:
        """A number as it is, and a map in the shape of a plane."""
        shape = self.image.colours, *self.image.shape
        try:
            return np.broadcast_to(values, shape) if np.ndim(values) else values
        except ValueError:
            raise ValueError(f"got {name} of shape {np.shape(values)} for y of {shape}") from None

    def add(self, index: Index, plane: np.ndarray, box: Box = _ALL, share: Any = 1) -> None:
        white, colours, output = self.image.white, self.image.colours, self.output.stack[index]
        output[:colours, *box] += share * (
            white * encode_srgb(plane / white) if self.srgb else plane
        )
        output[colours:, *box] = self.image.stack[index][colours:, *box]  # Alpha.

    def result(self, action: str, settings: dict[str, Any]) -> Image:
        record = as_json(settings | {"linearized": self.srgb})
        history = *self.image.metadata.history, f"pnp-sv {version('pnp-sv')} {action} {record}"
        return replace(self.output, metadata=replace(self.output.metadata, history=history))


def linear_light(pixels: np.ndarray, image: Image, linearize: bool | None) -> np.ndarray:
    """Pixels of ``image`` as floats, decoded if they are sRGB. White keeps its value."""
    srgb = image.metadata.srgb if linearize is None else linearize
    return image.white * decode_srgb(pixels / image.white) if srgb else pixels.astype(np.float64)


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

    ``linearize`` says whether the values are sRGB; by default the file does. A plane that would
    take more than ``memory`` is solved in blocks. Finished planes and blocks are kept in the folder
    ``checkpoint``. The settings, with ``record``, join the result's history.
    """
    solver.layout(image.stack[(0,) * len(image.stack_axes)][None])
    planes, blocks = Planes(image, linearize), cut_frame(solver, image.shape, image.colours, memory)
    total, done = len(planes.indices) * len(blocks), 0
    trust = planes.fitted("weights", 1.0 if weights is None else weights)
    background = planes.fitted("background", solver.background)

    def read(index: Index, shared: Shared, block: Block) -> Task:
        def cut(values: Any) -> Any:
            return block.pixels(lambda box: np.asarray(values[..., *box]))

        own, ground = (cut(m) if np.ndim(m) else m for m in (trust, background))
        y, alpha = block.pixels(partial(planes.read, index)), image.stack[index][image.colours :]
        if len(alpha):  # A transparent pixel was not measured.
            own = own * (cut(alpha[0]) != 0)
        return Task(block, planes.channel(index), y, own, ground, shared)

    plan = Plan(solver, blocks, lambda index, shared: partial(read, index, shared), call, solver)
    tasks = chain.from_iterable(map(plan.tasks, planes.series()))
    chosen: dict[int, dict[str, Any]] = {}
    for (index, block), result in (workers or Workers()).run(
        solver,
        (((index, block), task) for index, block, task in tasks),
        colours=image.colours,
        folder=checkpoint if total > 1 else None,
        callback=lambda step: progress((done + step.fraction) / total),
    ):
        planes.add(index, result.image, block.kept, block.fade())
        if result.settings is not None:
            channel = planes.channel(index)
            chosen[channel] = _merged(chosen.get(channel, result.settings), result.settings)
        progress((done := done + 1) / total)
    if not chosen:
        raise NoDataError
    record = {"solver": type(solver).__name__, **(record or {}), "blocks": len(blocks)}
    return planes.result("deblur", record | {"channels": [chosen[c] for c in sorted(chosen)]})


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """The record of the worse of two planes or blocks."""
    return max(first, second, key=lambda s: (not s["converged"], sum(s["left_out"].values())))


def blur_image(
    image: Image,
    physics: BlurOperator,
    *,
    noise: PoissonGaussian | None = None,
    seed: int = 0,
    linearize: bool | None = None,
    record: dict[str, Any] | None = None,
) -> Image:
    """Simulate a measurement of each plane. NaN pixels stay NaN, and do not spread."""
    planes = Planes(image, linearize)
    operator = cache(lambda channel: physics if image.colours == 3 else physics.channel(channel))
    rng = np.random.default_rng(seed)
    for index in planes.indices:
        plane, own = planes.read(index), operator(planes.channel(index))
        known = np.isfinite(plane)
        scene = torch.from_numpy(fill(plane, known))[None]
        _, y = simulate(own, scene, noise or PoissonGaussian(0), rng)
        planes.add(index, np.where(known, y[0].numpy(), plane))
    return planes.result("simulate", {**(record or {}), "noise": noise, "seed": seed})
