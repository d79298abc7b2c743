"""The solver that the options of `deblur` describe, at work on images."""

from pathlib import Path
from typing import Any

import numpy as np
import typer

import pnp_sv as ps
from pnp_sv.atomic import beside
from pnp_sv.cli import options as o
from pnp_sv.cli.messages import progress_bar
from pnp_sv.io.lazy import part
from pnp_sv.pipeline.batch import Job
from pnp_sv.pipeline.blocks import in_bytes
from pnp_sv.pipeline.estimation import Pixels
from pnp_sv.pipeline.workers import Workers
from pnp_sv.registry import SOLVERS, make_solver, solver_class


class Restoring:
    """One solver, and so one denoiser, serves every image.

    Attributes:
        inputs: The files that these options name.
        pixels: How an image's values are taken, for an estimate of its blur.
    """

    def __init__(self, ctx: typer.Context) -> None:
        self.given = given = ctx.params
        self.inputs = {name: given[name] and Path(given[name]) for name in ("mask", "weights")}
        if given["denoiser"] and Path(given["denoiser"]).is_file():
            self.inputs["denoiser"] = Path(given["denoiser"])
        mask, weights = self.inputs["mask"], self.inputs["weights"]
        recorded = o.values(ctx, "background", "resolution")
        self.record = {"weights": weights and weights.name, **recorded}
        self.settings = o.values(ctx, "denoiser", "strength", "iterations", "saturation", "device")
        self.settings |= {"weights": weights, "noise": o.noise_model(given["noise"]), **recorded}
        self.settings |= {"any_operator": given["any_operator"] or None}
        self._solver: ps.Solver | None = None
        # Settings are checked now, since an operator may take minutes. A network needs its own.
        if solver_class(given["solver"]) in SOLVERS.values():
            self._built(ps.ShiftVaryingBlur(np.ones((1, 1)), (8, 8)))
        if given["memory"] is not None:
            in_bytes(given["memory"])
        used = mask and ps.read_image(mask, large=True)
        self.pixels = Pixels(used, given["linearize"], given["saturation"])

    def restore(
        self, workers: Workers, job: Job, image: Any, physics: Any, record: dict[str, Any]
    ) -> ps.Image:
        """With lists of images and operators, the frames are fused."""
        solver = self._solver = (
            self._solver.through(physics) if self._solver else self._built(physics)
        )
        with progress_bar(job.source.name) as progress:
            result = ps.pipeline.deblur_image(
                image,
                solver,
                weights=self.pixels.weights,
                linearize=self.pixels.linearize,
                memory=self.given["memory"],
                workers=workers,
                checkpoint=beside(job.target, "blocks"),
                record=record | self.record,
                progress=progress,
                name=str(job.source),
            )
        for preview in job.extras:
            first = image[0] if isinstance(image, list) else image
            _preview(first, result, solver.physics, preview)
        return result

    def _built(self, physics: Any) -> ps.Solver:
        return make_solver(self.given["solver"], physics, **self.settings)


def _preview(before: ps.Image, after: ps.Image, physics: Any, path: Path) -> None:
    """Draw the middle plane of an image, or views of its middle volume, in green if it is RGB."""
    from pnp_sv.reports.figures import comparison_figure, save_figure, views_figure

    if len(physics.shape) == 3:
        before, after = before.as_volumes(), after.as_volumes()
    middle = tuple(n // 2 for n in before.stack_shape)
    shown = {"Before": before.plane(middle), "After": after.plane(middle)}
    if not before.depth:
        return save_figure(comparison_figure(shown), path)
    volumes = {name: part(values, [before.colours // 2]) for name, values in shown.items()}
    return save_figure(views_figure(volumes, physics.voxel_size, same_scale=False), path)
