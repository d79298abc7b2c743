"""The solver that the options of `deblur` describe, at work on images."""

import threading
from pathlib import Path
from typing import Any

import numpy as np
import typer

import pnp_sv as ps
from pnp_sv.base.atomic import beside
from pnp_sv.base.notes import collected_notes
from pnp_sv.cli import options as o
from pnp_sv.cli.messages import progress_bar
from pnp_sv.io.formats import FORMATS, extension
from pnp_sv.io.lazy import part
from pnp_sv.pipeline.batch import Job
from pnp_sv.pipeline.blocks.cut import in_bytes
from pnp_sv.pipeline.blocks.executors import Workers
from pnp_sv.pipeline.estimation import Pixels, summary
from pnp_sv.pipeline.outputs import side_files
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
        recorded = o.values(ctx, "background")
        self.record = {"weights": weights and weights.name, **recorded}
        self.settings = o.values(ctx, "denoiser", "strength", "iterations", "saturation", "device")
        self.settings |= {"weights": weights, "noise": o.noise_model(given["noise"]), **recorded}
        self.settings |= {"any_operator": given["any_operator"] or None, "skip": given["skip"]}
        self.settings |= {"textbook": given["textbook"] or None}
        self.settings |= {"resolution": o.numbers("resolution", given["resolution"])}
        self._drawing = threading.Lock()  # Matplotlib is not safe in several threads.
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
        residuals: list[ps.Image] = []
        with progress_bar(job.source.name) as progress, collected_notes(log=True) as notes:
            result = self.deblur(
                image,
                physics,
                record,
                residual=residuals.append if "report" in job.extras else None,
                workers=workers,
                checkpoint=beside(job.target, "blocks"),
                progress=progress,
                name=str(job.source),
            )
        first, blur = (own[0] if isinstance(own, list) else own for own in (image, physics))
        with self._drawing:
            if path := job.extras.get("preview"):
                _preview(first, result, blur, path)
            if path := job.extras.get("report"):
                # A page is passed around, so it names the file and not its folders.
                told = [text.replace(str(job.source), job.source.name) for text in notes]
                told = self.found(blur, record) + told
                shown = first, result, residuals[0], blur
                ps.pipeline.write_report(path, *shown, name=job.source.name, notes=told)
        return result

    def deblur(self, image: Any, physics: Any, record: dict[str, Any], **more: Any) -> ps.Image:
        """``more`` are further arguments of `deblur_image`."""
        solver = self._solver = (
            self._solver.through(physics) if self._solver else self._built(physics)
        )
        settings = {name: self.given[name] for name in ("uncertainty", "memory", "linearize")}
        settings |= {"weights": self.pixels.weights, "record": record | self.record}
        return ps.pipeline.deblur_image(image, solver, **settings | more)

    def found(self, physics: Any, record: dict[str, Any]) -> list[str]:
        """What an estimate of the blur found, if there was one."""
        return summary(physics) if record.get("refined") or record.get("psf") == "auto" else []

    def extras(self, target: Path) -> dict[str, Path]:
        """The further outputs that were asked for, and that the result's own file cannot hold."""
        held = FORMATS[ending].keeps if (ending := extension(target)) else frozenset()
        sides = side_files(target) if ending else {}
        return {name: path for name, path in sides.items() if self.given[name] and name not in held}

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
