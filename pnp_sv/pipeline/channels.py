"""The operators of an image's channels: splitting them, joining them, and which have none."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pnp_sv.io import Image
from pnp_sv.io.image import Index
from pnp_sv.io.microscopy import TRANSMITTED
from pnp_sv.physics import BlurOperator, ShiftVaryingBlur


def channel_count(image: Image) -> int:
    """The number of channels of an operator that gives each of the image's channels a blur."""
    return 3 if image.metadata.mosaic else max(image.size("C"), image.colours)


def channel_of(image: Image, plane: Index) -> int:
    """Return a plane's position along the image's C axis, or 0 if it has none."""
    return plane[image.stack_axes.index("C")] if "C" in image.stack_axes else 0


def per_channel(image: Image, option: str, setting: Any) -> tuple[Any, ...] | None:
    """An option's ``setting`` as a tuple, which must have one value or one for each channel."""
    if setting is None:
        return None
    values = tuple(np.ravel(setting).tolist())
    count = channel_count(image)
    if len(values) not in (1, count):
        channels = "1 channel" if count == 1 else f"{count} channels"
        raise ValueError(
            f"got {len(values)} values of --{option} for {channels}; give one, or one for each "
            "channel"
        )
    return values


def join_channels(operators: Sequence[Any]) -> ShiftVaryingBlur:
    """One `ShiftVaryingBlur` from those of single channels.

    It has PSFs at all of their positions, padded to the largest size. Its report lists their
    reports under ``"parts"``.
    """
    if len(operators) == 1:
        return operators[0]
    positions = np.unique(np.concatenate([blur.positions for blur in operators]), axis=0)
    largest = np.max([blur.psf_shape for blur in operators], axis=0)
    psfs = []
    for blur in operators:
        before = largest // 2 - np.array(blur.psf_shape) // 2
        after = largest - blur.psf_shape - before
        padding = [(0, 0), (0, 0), *zip(before, after, strict=True)]
        psfs.append(np.pad(blur.psfs_at(positions).numpy(), padding))
    changes = {
        "psfs": np.concatenate(psfs, axis=1),
        "positions": positions,
        "normalize": False,
        "error": max(blur.error for blur in operators),
        "offset": [blur.offset[0] for blur in operators],
        "report": {"parts": [blur.report for blur in operators]},
    }
    return ShiftVaryingBlur.rebuild(operators[0].arguments() | changes)


def channel_operator(physics: BlurOperator, channel: int) -> BlurOperator:
    """The operator of one channel, with a report that describes that channel's optics alone."""
    if physics.channels == 1:
        return physics
    report = physics.report["parts"][channel] if "parts" in physics.report else physics.report
    if report.get("microscope"):
        microscope = dict(report["microscope"])
        for name in "wavelength", "excitation", "pinhole":
            values = np.ravel(microscope[name]).tolist()
            microscope[name] = values[channel % len(values)]  # A single value serves every channel.
        report = report | {"microscope": microscope}
    return physics.channel(channel).changed(report=report)


def unblurred_channels(physics: Any) -> set[int]:
    """The channels that the operator's microscope does not blur, for lack of an emission."""
    report = getattr(physics, "report", {})
    emits: list[bool] = []
    for part in report.get("parts", [report]):
        if "wavelength" in part.get("microscope", {}):
            emits += [length is not None for length in np.ravel(part["microscope"]["wavelength"])]
        else:
            emits.append(True)
    return {channel for channel, is_blurred in enumerate(emits) if not is_blurred}


def channels_left_unchanged(image: Image, physics: Any) -> set[int]:
    """The channels that are to be left as they are, since the operator's blur is not theirs.

    A single PSF for several channels is taken to describe fluorescence, not transmitted light.
    """
    modes = image.metadata.modes or ()
    transmitted = {channel for channel, mode in enumerate(modes) if mode == TRANSMITTED}
    if physics.channels == 1 and 0 < len(transmitted) < len(modes):
        return transmitted
    return unblurred_channels(physics)
