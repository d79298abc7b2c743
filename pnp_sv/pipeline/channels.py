"""The operators of an image's channels, taken apart and put together."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pnp_sv.io import Image
from pnp_sv.io.microscopy import TRANSMITTED
from pnp_sv.physics import BlurOperator, ShiftVaryingBlur


def channel_count(image: Image) -> int:
    """How many channels an operator of the image may have, if it has more than one."""
    return 3 if image.metadata.mosaic else max(image.size("C"), image.colours)


def each_channel(image: Image, name: str, value: Any) -> tuple[Any, ...] | None:
    """The value of the option ``name``, which is one for all channels or one for each."""
    if value is None:
        return None
    values, count = tuple(np.ravel(value).tolist()), channel_count(image)
    if len(values) not in (1, count):
        raise ValueError(
            f"got {len(values)} values of --{name} for {count} channel{'s' * (count > 1)}; "
            "give one, or one for each channel"
        )
    return values


def joined(parts: Sequence[Any]) -> ShiftVaryingBlur:
    """One `ShiftVaryingBlur` from those of single channels, on all their nodes, in the widest box.

    Its report lists theirs as ``"parts"``.
    """
    first = parts[0]
    if len(parts) == 1:
        return first
    places = np.unique(np.concatenate([part.positions for part in parts]), axis=0)
    box, psfs = np.max([part.psf_shape for part in parts], 0), []
    for part in parts:
        before = box // 2 - np.array(part.psf_shape) // 2
        widths = zip(before, box - part.psf_shape - before, strict=True)
        psfs.append(np.pad(part.psfs_at(places).numpy(), [(0, 0), (0, 0), *widths]))
    changes = {
        "psfs": np.concatenate(psfs, 1),
        "positions": places,
        "normalize": False,
        "error": max(part.error for part in parts),
        "offset": [part.offset[0] for part in parts],
        "report": {"parts": [part.report for part in parts]},
    }
    return ShiftVaryingBlur.rebuild(first.arguments() | changes)


def part(physics: BlurOperator, channel: int) -> BlurOperator:
    """The operator of one channel, whose report describes that channel's optics alone."""
    if physics.channels == 1:
        return physics
    report = physics.report["parts"][channel] if "parts" in physics.report else physics.report
    if scope := report.get("microscope"):
        lights = {name: np.ravel(scope[name]) for name in ("wavelength", "excitation", "pinhole")}
        own = {name: values.tolist()[channel % len(values)] for name, values in lights.items()}
        report = report | {"microscope": scope | own}
    return physics.channel(channel).changed(report=report)


def unblurred_channels(physics: Any) -> set[int]:
    """The channels for which a microscope has no emission wavelength."""
    reports = getattr(physics, "report", {})
    lights = [
        light
        for report in reports.get("parts", [reports])
        for light in np.ravel(report.get("microscope", {}).get("wavelength", 1))
    ]
    return {channel for channel, light in enumerate(lights) if light is None}


def passed_through(image: Image, physics: Any) -> set[int]:
    """The channels that stay as they are, since the blur is not theirs.

    One PSF for several channels is that of the fluorescent ones, and not of transmitted light.
    """
    modes = image.metadata.modes or ()
    transmitted = {channel for channel, mode in enumerate(modes) if mode == TRANSMITTED}
    if physics.channels == 1 and 0 < len(transmitted) < len(modes):
        return transmitted
    return unblurred_channels(physics)
