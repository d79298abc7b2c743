"""The solver and the operators that a `DeblurJob` describes, at work on images in memory."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import pnp_sv as ps
from pnp_sv.io import Image, read_image
from pnp_sv.physics import BlurOperator, ShiftVaryingBlur
from pnp_sv.pipeline.blocks.executors import Workers
from pnp_sv.pipeline.blocks.memory import in_bytes
from pnp_sv.pipeline.estimation import PixelSelection, estimate_summary
from pnp_sv.pipeline.job import DeblurJob
from pnp_sv.pipeline.operators import OperatorSource
from pnp_sv.pipeline.settings import BlurSettings
from pnp_sv.registry import SOLVERS, make_solver, solver_class
from pnp_sv.solvers import Solver


class Deblurrer:
    """Restores a job's images with one solver, so that its denoiser is loaded only once."""

    def __init__(self, job: DeblurJob) -> None:
        self.job = job
        self._solver: Solver | None = None
        # The real operator may take minutes to estimate, so the settings are checked at once on a
        # trivial one. A network cannot be checked so, since it belongs to one operator.
        if solver_class(job.solver.name) in SOLVERS.values():
            self._new_solver(ShiftVaryingBlur(np.ones((1, 1)), (8, 8)))
        if job.compute.memory is not None:
            in_bytes(job.compute.memory)
        self._mask = read_image(job.mask, large=True) if job.mask else None

    def operator_source(self, blur: BlurSettings) -> OperatorSource:
        """The source of one blur's operators. An estimate sees the pixels that the solver will."""
        job = self.job
        pixels = PixelSelection(self._mask, job.reading.linearize, job.solver.saturation)
        return OperatorSource(
            blur, voxel_size=job.reading.voxel_size, memory=job.compute.memory, pixels=pixels
        )

    def deblur(
        self,
        image: Image | list[Image],
        physics: BlurOperator | list[BlurOperator],
        *,
        record: dict[str, Any],
        name: str,
        progress: Callable[[float], object],
        weights: Any = None,
        residual: Callable[[Image], object] | None = None,
        workers: Workers | None = None,
        checkpoint: Path | None = None,
    ) -> Image:
        """Restore an image, or fuse a list of them, as `deblur_image` does.

        ``record`` is what the history says of the blur. Any ``weights`` replace the job's mask.
        """
        solver = self._solver_for(physics)
        choice = self.job.solver
        weights_name = choice.weights.name if choice.weights else None
        return ps.pipeline.deblur_image(
            image,
            solver,
            weights=self._mask if weights is None else weights,
            uncertainty=self.job.uncertainty,
            residual=residual,
            linearize=self.job.reading.linearize,
            memory=self.job.compute.memory,
            workers=workers,
            checkpoint=checkpoint,
            record=record | {"weights": weights_name, "background": choice.background},
            progress=progress,
            name=name,
        )

    def _solver_for(self, physics: Any) -> Solver:
        previous = self._solver
        solver = self._new_solver(physics) if previous is None else previous.through(physics)
        self._solver = solver
        return solver

    def _new_solver(self, physics: Any) -> Solver:
        choice = self.job.solver
        # `make_solver` leaves a setting at the solver's default if it is None, but not if False.
        return make_solver(
            choice.name,
            physics,
            denoiser=choice.denoiser,
            weights=choice.weights,
            any_operator=choice.any_operator or None,
            strength=choice.strength,
            noise=choice.noise,
            iterations=choice.iterations,
            resolution=choice.resolution,
            textbook=choice.textbook or None,
            skip=choice.skip,
            background=choice.background,
            saturation=choice.saturation,
            device=self.job.compute.device,
        )


def estimate_findings(physics: BlurOperator, record: dict[str, Any]) -> list[str]:
    """Lines of text on the estimate of a blur, if the history's ``record`` shows there was one."""
    estimated = record.get("refined") or record.get("psf") == "auto"
    return estimate_summary(physics) if estimated else []
