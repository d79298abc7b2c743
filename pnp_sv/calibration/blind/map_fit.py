"""Maximum a posteriori estimation of a `PSFModel`'s parameters, by Levenberg-Marquardt steps.

The cost is the sum of the spectral likelihood's, the patch likelihood's, and that of a standard
normal prior on all unknowns. Each block's local unknowns are eliminated inside the first of those.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from pnp_sv.calibration.blind.patch_likelihood import PATCH_WEIGHT, PatchLikelihood
from pnp_sv.calibration.blind.psf_model import PSFModel
from pnp_sv.calibration.blind.samples import ImageSamples
from pnp_sv.calibration.blind.spectral_likelihood import ReducedSystem, SpectralLikelihood
from pnp_sv.calibration.blind.spectrum_prior import SpectrumPrior
from pnp_sv.calibration.blind.transfer import BlockMTF

# Blocks overlap, and neighbours show the same things, so each block's likelihood has this weight.
_BLOCK_WEIGHT = 0.2
# A robust fit treats each block's score as Student-distributed, with these degrees of freedom.
_ROBUST_DEGREES_OF_FREEDOM = 5
# Derivatives of the PSFs are forward differences over this many prior standard deviations.
_DIFFERENCE_STEP = 0.01
# The damping starts at the first value. After a failed step it is at least the second.
_INITIAL_DAMPING = 0.003
_MIN_DAMPING_AFTER_FAILURE = 0.05
# A fit ends after this many failed steps in a row, or after one that gains less than this cost.
_MAX_FAILURES = 4
_COST_TOLERANCE = 0.1


@dataclass(frozen=True, kw_only=True)
class MAPFit:
    """The state of a fit: values of all unknowns, and the likelihoods at those values.

    Attributes:
        psfs: The ``model``'s PSFs at the ``parameters``.
        spectra: The spectral likelihood, which holds the unknowns of the scene and the noise.
        block_weights: How much each block's spectrum counts.
        patches: The patch likelihood, which a volume lacks.
        softness: The patch likelihood's unknowns, which describe the scene.
        precision: The approximate Hessian of the cost in all `unknowns`, as of the last step.
    """

    model: PSFModel
    parameters: Tensor
    psfs: Tensor
    mtf: BlockMTF
    spectra: SpectralLikelihood
    block_weights: Tensor
    patches: PatchLikelihood | None
    softness: Tensor
    precision: Tensor | None = None

    @classmethod
    def start(cls, samples: ImageSamples, model: PSFModel, parameters: Tensor) -> Self:
        """Begin at these ``parameters``, with the scene and the noise fitted to them."""
        psfs = model.psfs(parameters)
        channel_count = psfs.shape[1]
        periodograms = samples.periodograms
        mtf = BlockMTF.for_nodes(periodograms, model.nodes, channel_count)
        prior = SpectrumPrior.for_blocks(periodograms, samples.voxel_aspect)
        patches = PatchLikelihood.for_nodes(samples, model.nodes, channel_count)
        fit = cls(
            model=model,
            parameters=parameters,
            psfs=psfs,
            mtf=mtf,
            spectra=SpectralLikelihood.start(periodograms, prior, mtf.squared(psfs)),
            block_weights=_BLOCK_WEIGHT * periodograms.weights,
            patches=patches,
            softness=torch.zeros(len(patches.design) if patches else 0),
        )
        return fit.optimise(2, fix_psfs=True)

    @property
    def unknowns(self) -> Tensor:
        """The PSFs' parameters, the unknowns that all spectra share, and the softness, in turn."""
        return torch.cat([self.parameters, self.spectra.shared, self.softness])

    @property
    def covariance(self) -> Tensor:
        """The marginal posterior covariance of the PSFs' parameters, by Laplace's approximation."""
        assert self.precision is not None
        count = len(self.parameters)
        return self.precision.double().inverse()[:count, :count].float()

    @cached_property
    def cost(self) -> float:
        """The negative log posterior, up to a constant."""
        cost = self.spectra.costs @ self.block_weights.double() + self.unknowns.square().sum() / 2
        if self.patches:
            cost += self.patches.cost(self.patches.otfs(self.psfs), self.softness)
        return float(cost)

    def jump_to(self, parameters: Tensor, model: PSFModel | None = None) -> Self:
        """The fit at other ``parameters``, which may be of another ``model`` on the same nodes."""
        model = model or self.model
        psfs = model.psfs(parameters)
        spectra = self.spectra.with_mtf(self.mtf.squared(psfs))
        return replace(self, model=model, parameters=parameters, psfs=psfs, spectra=spectra)

    def optimise(self, steps: int, *, fix_psfs: bool = False, robust: bool = False) -> Self:
        """The fit after up to so many Levenberg-Marquardt ``steps``.

        Args:
            fix_psfs: Fit only the scene and the noise.
            robust: Down-weight the blocks that are outliers, anew at each step. The cost can then
                no longer be compared with another fit's.
        """
        fit = self
        damping = _INITIAL_DAMPING
        for _ in range(steps):
            fit, score, system = fit._linearise(fix_psfs, robust)
            assert fit.precision is not None
            # Marquardt's scaling has a floor, so that weakly constrained unknowns are damped too.
            scaling = (fit.precision.diag() + 10).diag()
            for _ in range(_MAX_FAILURES):
                step = torch.linalg.solve(fit.precision + damping * scaling, score)
                trial = fit._take_step(step, system, fix_psfs)
                if trial.cost < fit.cost:
                    break
                damping = max(10 * damping, _MIN_DAMPING_AFTER_FAILURE)
            else:
                return fit
            if fit.cost - trial.cost < _COST_TOLERANCE:
                return trial
            fit = trial
            damping /= 5
        return fit

    def _linearise(self, fix_psfs: bool, robust: bool) -> tuple[Self, Tensor, ReducedSystem]:
        """Expand the cost to second order about this point.

        Returns this fit with its ``precision`` and weights brought up to date, the score (minus
        the cost's gradient), and the blocks' system, which says how their unknowns follow a step.
        """
        count = len(self.parameters)
        offsets = _DIFFERENCE_STEP * torch.eye(0 if fix_psfs else count)
        perturbed_psfs = [self.model.psfs(self.parameters + offset) for offset in offsets]

        # The prior comes first. Each likelihood then adds to the entries of the unknowns it uses.
        precision = torch.eye(len(self.unknowns))
        score = -self.unknowns

        system = self.spectra.reduced_system(self._mtf_jacobian(perturbed_psfs))
        weights = self.block_weights
        if robust:
            weights = _robust_weights(system, count, self.spectra.periodograms.weights)
        spectral = slice(system.score.shape[1])
        precision[spectral, spectral] += torch.tensordot(weights, system.curvature, 1)
        score[spectral] += weights @ system.score

        if self.patches:
            patch_scores = self._patch_scores(self.patches, perturbed_psfs)
            indices = torch.cat([torch.arange(count), torch.arange(-len(self.softness), 0)])
            # The outer product of the scores estimates Fisher's information (the BHHH method).
            # Each score includes the patch's weight, which the product must hold only once.
            precision[indices[:, None], indices] += patch_scores.T @ patch_scores / PATCH_WEIGHT
            score[indices] += patch_scores.sum(0)

        if fix_psfs:
            score[:count] = 0
        return replace(self, block_weights=weights, precision=precision), score, system

    def _mtf_jacobian(self, perturbed_psfs: list[Tensor]) -> Tensor:
        """The ``(n, parameters, m)`` derivatives of |H|², which are 0 if the PSFs are fixed."""
        squared_mtf = self.spectra.squared_mtf
        jacobian = torch.zeros(len(squared_mtf), len(self.parameters), squared_mtf.shape[1])
        for index, psfs in enumerate(perturbed_psfs):
            jacobian[:, index] = (self.mtf.squared(psfs) - squared_mtf) / _DIFFERENCE_STEP
        return jacobian

    def _patch_scores(self, patches: PatchLikelihood, perturbed_psfs: list[Tensor]) -> Tensor:
        """Each patch's score for the PSFs' parameters and then for the softness."""
        otfs = patches.otfs(self.psfs)
        jacobian = torch.zeros(len(self.parameters), *otfs.shape)
        for index, psfs in enumerate(perturbed_psfs):
            jacobian[index] = (patches.otfs(psfs) - otfs) / _DIFFERENCE_STEP
        return patches.scores(otfs, self.softness, jacobian)

    def _take_step(self, step: Tensor, system: ReducedSystem, fix_psfs: bool) -> Self:
        parameters = self.parameters + step[: len(self.parameters)]
        if fix_psfs:
            psfs, squared_mtf = self.psfs, self.spectra.squared_mtf
        else:
            psfs = self.model.psfs(parameters)
            squared_mtf = self.mtf.squared(psfs)
        spectral_count = len(step) - len(self.softness)
        return replace(
            self,
            parameters=parameters,
            psfs=psfs,
            spectra=self.spectra.take_step(squared_mtf, step[:spectral_count], system),
            softness=self.softness + step[spectral_count:],
        )


def _robust_weights(system: ReducedSystem, count: int, sample_sizes: Tensor) -> Tensor:
    """Student's weight for each block, from its score for the ``count`` parameters of the PSFs.

    Under the model, a score's covariance is the block's curvature. Part of the mean curvature is
    added, so that a block with little information is not taken for an outlier too readily.
    """
    curvature, score = system.curvature[:, :count, :count], system.score[:, :count]
    covariance = curvature + 0.3 * curvature.mean(0) + 1e-3 * torch.eye(count)
    chi_squared = (score * torch.linalg.solve(covariance, score)).sum(1).abs()
    return _BLOCK_WEIGHT * sample_sizes / (1 + chi_squared / _ROBUST_DEGREES_OF_FREEDOM)
