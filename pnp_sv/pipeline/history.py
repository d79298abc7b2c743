"""The line that a result's history gains, which says how it was made."""

from collections.abc import Iterable
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np

from pnp_sv.io import Image
from pnp_sv.io.colour import LINEAR
from pnp_sv.pipeline.blocks.assembly import Assembly
from pnp_sv.pipeline.blocks.tasks import to_json
from pnp_sv.sensor.stages import STAGES


def image_with_history(
    assembly: Assembly, action: str, settings: dict[str, Any], deviations: Assembly | None = None
) -> Image:
    """Return the assembled image, with the ``action`` and its ``settings`` added to its history.

    ``deviations`` holds the standard deviations of its light, if it is to have an uncertainty.
    """
    template = assembly.template
    record = to_json(settings | {"linearized": assembly.curve is not LINEAR})
    line = f"pnp-sv {version('pnp-sv')} {action} {record}"
    metadata = replace(template.metadata, history=(*template.metadata.history, line))
    uncertainty = None if deviations is None else assembly.uncertainty(deviations)
    return Image(assembly.values(), template.axes, metadata, uncertainty=uncertainty)


def settings_by_channel(solves: Iterable[tuple[int, dict[str, Any]]]) -> list[dict[str, Any]]:
    """Summarise the `Result.settings` of many planes and blocks, given with their channels."""
    summaries: dict[int, dict[str, Any]] = {}
    for channel, settings in solves:
        summaries[channel] = _merge(summaries.get(channel, settings), settings)
    return [summaries[channel] for channel in sorted(summaries)]


def _merge(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of the worse solve, with the stages and the worst figures of both."""

    def badness(settings: dict[str, Any]) -> tuple[bool, int]:
        return not settings["converged"], sum(settings["left_out"].values())

    stages = {*first["stages"], *second["stages"]}
    return max(first, second, key=badness) | {
        "stages": [name for name in STAGES if name in stages],
        "resolution": np.maximum(first["resolution"], second["resolution"]).tolist(),
        **{name: max(first[name], second[name]) for name in ("residual", "misfit", "shrinkage")},
    }
