"""The likeliest numbers of a field, and how sure they are, from both kinds of evidence."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from pnp_sv.calibration.blind.blocks import Blocks
from pnp_sv.calibration.blind.field import Field, Passing
from pnp_sv.calibration.blind.scene import Scene
from pnp_sv.calibration.blind.shapes import SHARE, Shapes
from pnp_sv.calibration.blind.spectral import Spectra

# Blocks overlap, and neighbours show the same things, so each counts for this share of itself.
_BLOCK_SHARE = 0.2
# Student's degrees of freedom, for how hard a block pulls on the field.
_PULL_TAIL = 5
# The step of the numerical derivatives, and the gain in log likelihood at which a fit ends.
_STEP, _SETTLED = 0.01, 0.1


@dataclass(frozen=True, kw_only=True)
class Fit:
    """A point of the search.

    Attributes:
        shapes: The judge's evidence, which a volume lacks.
        softness: The scene's unknowns in that evidence.
        weights: How much each block's spectrum counts.
        precision: That of all `unknowns`, as of the last step.
    """

    field: Field
    numbers: Tensor
    psfs: Tensor
    passing: Passing
    spectra: Spectra
    weights: Tensor
    shapes: Shapes | None
    softness: Tensor
    precision: Tensor | None = None

    @classmethod
    def at(
        cls,
        field: Field,
        numbers: Tensor,
        psfs: Tensor,
        blocks: Blocks,
        shapes: Shapes | None,
        aspect: float,
    ) -> Self:
        """At these ``numbers`` and their ``psfs``, with the scene fitted to them."""
        passing = Passing.of(blocks, field.nodes, psfs.shape[1])
        return cls(
            field=field,
            numbers=numbers,
            psfs=psfs,
            passing=passing,
            spectra=Spectra.of(blocks, Scene.of(blocks, aspect), passing(psfs)),
            weights=_BLOCK_SHARE * blocks.weights,
            shapes=shapes,
            softness=torch.zeros(len(shapes.design) if shapes else 0),
        ).descended(2, hold=True)

    @property
    def unknowns(self) -> Tensor:
        """The field's numbers, the spectra's common ones, and the softness."""
        return torch.cat([self.numbers, self.spectra.common, self.softness])

    @property
    def covariance(self) -> Tensor:
        """That of the field's numbers."""
        assert self.precision is not None
        return self.precision.double().inverse()[: len(self.numbers), : len(self.numbers)].float()

    @cached_property
    def cost(self) -> float:
        """The negative log posterior."""
        cost = self.spectra.costs @ self.weights.double() + self.unknowns.square().sum() / 2
        if self.shapes:
            cost += self.shapes.cost(self.shapes.samples(self.psfs), self.softness)
        return float(cost)

    def moved(self, numbers: Tensor, field: Field | None = None) -> Self:
        """At other numbers, or at those of another ``field`` on the same nodes."""
        psfs = (field := field or self.field).psfs(numbers)
        spectra = self.spectra.under(self.passing(psfs))
        return replace(self, field=field, numbers=numbers, psfs=psfs, spectra=spectra)

    def descended(self, steps: int, *, hold: bool = False, robust: bool = False) -> Self:
        """After up to so many Levenberg-Marquardt steps. To ``hold`` leaves the field as it is.

        A ``robust`` fit lets a block count for less if it pulls the field far harder than chance
        would. Its cost cannot then be compared with another's.
        """
        fit, damping = self, 0.003
        for _ in range(steps):
            fit, gradient, response = fit._linearised(hold, robust)
            assert fit.precision is not None
            for _ in range(4):
                damped = fit.precision + damping * (fit.precision.diag() + 10).diag()
                trial = fit._stepped(torch.linalg.solve(damped, gradient), response, hold)
                if trial.cost < fit.cost:
                    break
                damping = max(10 * damping, 0.05)
            else:
                return fit
            if fit.cost - trial.cost < _SETTLED:
                return trial
            fit, damping = trial, damping / 5
        return fit

    def _linearised(self, hold: bool, robust: bool) -> tuple[Self, Tensor, Tensor]:
        """With the precision here; the descent direction of the cost; and the blocks' response."""
        count, spectra = len(self.numbers), self.spectra
        nudges = _STEP * torch.eye(0 if hold else count)
        nudged = [self.field.psfs(self.numbers + nudge) for nudge in nudges]
        changes = torch.zeros(len(spectra.passed), count, spectra.passed.shape[1])
        for i, psfs in enumerate(nudged):
            changes[:, i] = (self.passing(psfs) - spectra.passed) / _STEP
        curvature, pull, response = spectra.eliminated(changes)
        weights = self.weights
        if robust:
            weights = _trust(curvature[:, :count, :count], pull[:, :count], spectra)

        precision, gradient = torch.eye(len(self.unknowns)), -self.unknowns
        first = slice(pull.shape[1])
        precision[first, first] += torch.tensordot(weights, curvature, 1)
        gradient[first] += weights @ pull
        if self.shapes:
            samples = self.shapes.samples(self.psfs)
            changes = torch.zeros(count, *samples.shape)
            for i, psfs in enumerate(nudged):
                changes[i] = (self.shapes.samples(psfs) - samples) / _STEP
            pulls = self.shapes.slopes(samples, self.softness, changes)
            which = torch.cat([torch.arange(count), torch.arange(-len(self.softness), 0)])
            # The scatter of a likelihood's slopes is its curvature.
            precision[which[:, None], which] += pulls.T @ pulls / SHARE
            gradient[which] += pulls.sum(0)
        gradient[: count * hold] = 0
        return replace(self, weights=weights, precision=precision), gradient, response

    def _stepped(self, step: Tensor, response: Tensor, hold: bool) -> Self:
        numbers, last = self.numbers + step[: len(self.numbers)], len(step) - len(self.softness)
        psfs = self.psfs if hold else self.field.psfs(numbers)
        passed = self.spectra.passed if hold else self.passing(psfs)
        spectra = self.spectra.moved(passed, step[:last], response)
        softness = self.softness + step[last:]
        return replace(self, numbers=numbers, psfs=psfs, spectra=spectra, softness=softness)


def _trust(curvature: Tensor, pull: Tensor, spectra: Spectra) -> Tensor:
    """Student's weights. A block is allowed some of the mean curvature besides its own."""
    chance = curvature + 0.3 * curvature.mean(0) + 1e-3 * torch.eye(pull.shape[1])
    surprise = (pull * torch.linalg.solve(chance, pull)).sum(1).abs()
    return _BLOCK_SHARE * spectra.blocks.weights / (1 + surprise / _PULL_TAIL)
