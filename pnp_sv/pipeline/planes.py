"""Blur or restore every plane of an image, one at a time."""

import json
import os
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from pnp_sv.io import Image
from pnp_sv.io.colour import decode_srgb, encode_srgb
from pnp_sv.io.image import scratch
from pnp_sv.physics import BlurOperator, PoissonGaussian
from pnp_sv.solvers import Solver
from pnp_sv.solvers.base import Progress
from pnp_sv.solvers.filters import fill

Index = tuple[int, ...]
_BYTES_A_PIXEL = 300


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

    def read(self, index: Index) -> np.ndarray:
        return linear_light(self.image.stack[index][: self.image.colours], self.image, self.srgb)

    def write(self, index: Index, plane: np.ndarray) -> None:
        white, colours = self.image.white, self.image.colours
        self.output.stack[index][:colours] = (
            white * encode_srgb(plane / white) if self.srgb else plane
        )
        self.output.stack[index][colours:] = self.image.stack[index][colours:]  # Alpha.

    def result(self, action: str, settings: dict[str, Any]) -> Image:
        record = json.dumps(settings | {"linearized": self.srgb}, default=_plain)
        history = *self.image.metadata.history, f"pnp-sv {version('pnp-sv')} {action} {record}"
        return replace(self.output, metadata=replace(self.output.metadata, history=history))


def linear_light(pixels: np.ndarray, image: Image, linearize: bool | None) -> np.ndarray:
    """Pixels of ``image`` as floats, decoded if they are sRGB. White keeps its value."""
    srgb = image.metadata.srgb if linearize is None else linearize
    return image.white * decode_srgb(pixels / image.white) if srgb else pixels.astype(np.float64)


def _plain(value: Any) -> Any:
    return asdict(value) if isinstance(value, PoissonGaussian) else str(value)


def _channel_of(physics: BlurOperator, image: Image) -> Callable[[int], BlurOperator]:
    return cache(lambda channel: physics if image.colours == 3 else physics.channel(channel))


def _check_memory(image: Image) -> None:
    """Refuse a plane that this machine cannot hold while solving it, rather than be killed."""
    if not hasattr(os, "sysconf"):
        return
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    needed = _BYTES_A_PIXEL * image.colours * image.shape[0] * image.shape[1]
    if needed > total:
        raise ValueError(
            f"a {image.shape[0]}×{image.shape[1]} plane needs about {needed / 2**30:.0f} GiB, and "
            f"this machine has {total / 2**30:.0f}; restore crops of it with --offset"
        )


def deblur_image(
    image: Image,
    solver: Solver,
    *,
    weights: Any = None,
    linearize: bool | None = None,
    record: dict[str, Any] | None = None,
    progress: Callable[[float], object] = lambda fraction: None,
) -> Image:
    """Restore each plane in 2-D. The planes of a channel's time or depth series share settings.

    ``linearize`` says whether the values are sRGB; by default the file does. The settings, with
    ``record``, join the result's history.
    """
    _check_memory(image)
    planes, operator = Planes(image, linearize), _channel_of(solver.physics, image)

    @cache
    def solver_for(channel: int) -> Solver:
        own = solver.through(operator(channel))
        if image.size("T") * image.size("Z") == 1:
            return own
        series = [index for index in planes.indices if planes.channel(index) == channel]
        spread = np.unique(np.linspace(0, len(series) - 1, 5).astype(int))
        samples = [plane for i in spread if np.nanstd(plane := planes.read(series[i])) > 0]
        return own.settled(samples) if samples else own

    chosen, done = {}, 0

    def report(step: Progress) -> None:
        progress((done + step.fraction) / len(planes.indices))

    for index in planes.indices:
        channel, plane = planes.channel(index), planes.read(index)
        if np.isfinite(plane).any() or len(planes.indices) == 1:  # A dropped frame stays blank.
            result = solver_for(channel).solve(plane, weights=weights, callback=report)
            plane, chosen[channel] = result.image, result.settings
        planes.write(index, plane)
        done += 1
    kept = (
        "noise",
        "operator_error",
        "strength",
        "data_range",
        "iterations",
        "converged",
        "left_out",
    )
    channels = [{name: settings[name] for name in kept} for settings in chosen.values()]
    return planes.result(
        "deblur", {"solver": type(solver).__name__, **(record or {}), "channels": channels}
    )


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
    planes, operator = Planes(image, linearize), _channel_of(physics, image)
    rng = np.random.default_rng(seed)
    for index in planes.indices:
        plane, own = planes.read(index), operator(planes.channel(index))
        known = np.isfinite(plane)
        light = own.A(torch.from_numpy(fill(plane, known))[None])[0].numpy()
        light = light + np.reshape(own.offset, (-1, 1, 1))
        planes.write(index, np.where(known, noise.sample(light, rng) if noise else light, plane))
    return planes.result("simulate", {**(record or {}), "noise": noise, "seed": seed})
