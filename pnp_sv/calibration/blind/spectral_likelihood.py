"""The marginal Whittle likelihood of the blocks' periodograms, for unknown PSFs.

The power of block b at frequency f is expected to be

    scene_b(f) · |H_b(f)|²  +  noise_b · exp(−decay · f²) · (the power of white noise's gradients).

Each block's scene and noise level are its local unknowns, which Laplace's approximation integrates
out. If they were only maximised over, the likeliest PSFs would be those that leave the scenes the
most freedom to imitate the noise.

Throughout, there are n blocks, m frequencies, and k functions in the basis of a scene's spectrum.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from pnp_sv.calibration.blind.periodograms import Periodograms
from pnp_sv.calibration.blind.spectrum_prior import SpectrumPrior
from pnp_sv.kernels.pointwise import pointwise
from pnp_sv.sensor.whittle import whittle_cost, whittle_score

# The taper leaves about this fraction of a periodogram's values independent.
_INDEPENDENT_FRACTION = 0.5
# This is the Fisher information of one value about the log of its expectation. The likelihood's
# heavy tail leaves about three quarters of the information of an exponential distribution.
_INFORMATION = _INDEPENDENT_FRACTION * 0.75
# The prior of a block's scene, and that of its noise, is Student's with these degrees of freedom.
_DEGREES_OF_FREEDOM = 20.0, 5.0
# The decay has this prior standard deviation, in pixels². Demosaicing gives four times as much.
_DECAY_STD = 2.0
# The decay leaves the noise's power unchanged at this frequency, in cycles a pixel.
_DECAY_PIVOT = 0.4
# This ridge keeps a block's Hessian positive definite, and no local unknown moves further at once.
_RIDGE = 0.2
_MAX_LOCAL_STEP = 1.5


class ReducedSystem(NamedTuple):
    """Each block's Newton system, after its local unknowns are eliminated by a Schur complement.

    The j unknowns that remain are the PSFs' parameters, followed by the shared unknowns.

    Attributes:
        curvature: ``(n, j, j)``, the expected Hessian of the block's cost.
        score: ``(n, j)``, minus its gradient.
        local_step, local_response: ``(n, k + 1)`` and ``(n, k + 1, j)``. A step s of the j
            unknowns goes with a step of ``local_step − local_response @ s`` in the local ones.
    """

    curvature: Tensor
    score: Tensor
    local_step: Tensor
    local_response: Tensor


class _Scores(NamedTuple):
    """The derivatives of the log marginal likelihood.

    Attributes:
        log_signal, log_noise: ``(n, m)``, with respect to the log of each of the two powers.
        local: ``(n, k + 1, 1)``, with respect to the local unknowns, and including their prior.
    """

    log_signal: Tensor
    log_noise: Tensor
    local: Tensor


@dataclass(frozen=True, kw_only=True)
class SpectralLikelihood:
    """The likelihood at one set of PSFs, with the present estimates of its other unknowns.

    Attributes:
        squared_mtf: ``(n, m)``, the |H|² of each block.
        shared: The noise's decay, and then the hyperparameters of the ``prior``. Each has a
            standard normal prior.
        local: ``(n, k + 1)``, each block's k coefficients, and the log of its noise variance.
    """

    periodograms: Periodograms
    prior: SpectrumPrior
    squared_mtf: Tensor
    shared: Tensor
    local: Tensor

    @classmethod
    def start(cls, periodograms: Periodograms, prior: SpectrumPrior, squared_mtf: Tensor) -> Self:
        """Fit the local unknowns under this MTF, with the shared ones at their prior means."""
        # Each scene starts as the mean one, scaled to match the block's lowest frequencies.
        radius = periodograms.frequency.norm(dim=1)
        lowest = radius <= radius.quantile(0.05)
        mean_signal = squared_mtf * (prior.baseline + prior.basis @ prior.mean[:-1]).exp()
        local = prior.mean.repeat(len(squared_mtf), 1)
        local[:, 0] = (periodograms.power[:, lowest].mean(1) / mean_signal[:, lowest].mean(1)).log()
        likelihood = cls(
            periodograms=periodograms,
            prior=prior,
            squared_mtf=squared_mtf,
            shared=torch.zeros(1 + prior.design.shape[2]),
            local=local,
        )
        for _ in range(3):
            likelihood = likelihood._update_local()
        return likelihood

    def signal_power(self) -> Tensor:
        """A new ``(n, m)`` tensor with the power of each block's blurred scene."""
        log_scene = torch.addmm(self.prior.baseline, self.local[:, :-1], self.prior.basis.T)
        return log_scene.clamp_(-30, 20).exp_().mul_(self.squared_mtf)

    @cached_property
    def noise_power(self) -> Tensor:
        falloff = (self.shared[0] * self._decay_basis).exp()
        return self.local[:, -1:].exp() * (self.periodograms.white_noise_power * falloff)

    @property
    def noise_variance(self) -> float:
        """The median of the blocks' noise variances, in the units of the crops' pixels."""
        return float(self.local[:, -1].median().exp())

    @cached_property
    def costs(self) -> Tensor:
        """Each block's negative log marginal likelihood, up to a constant."""
        data_cost = whittle_cost(self.periodograms.power, self._expected_power).sum(1).double()
        prior_cost = self._student_factors.log() @ torch.tensor(_DEGREES_OF_FREEDOM) / 2
        half_log_determinant = self._hessian_factor.diagonal(0, 1, 2).log().sum(1)
        return _INDEPENDENT_FRACTION * data_cost + prior_cost + half_log_determinant

    def with_mtf(self, squared_mtf: Tensor) -> Self:
        """The likelihood under quite different PSFs.

        Each scene's height first cancels the MTF's change where the signal exceeds the noise.
        """
        signal_fraction = 1 - self._noise_fraction
        log_change = (squared_mtf / self.squared_mtf).log()
        local = self.local.clone()
        local[:, 0] -= (log_change * signal_fraction).sum(1) / (signal_fraction.sum(1) + 1e-6)
        return replace(self, squared_mtf=squared_mtf, local=local)._update_local()

    def take_step(self, squared_mtf: Tensor, step: Tensor, system: ReducedSystem) -> Self:
        """The likelihood after a ``step`` of the ``system``'s unknowns, which gave this MTF."""
        local = self.local + _limit_steps(system.local_step - system.local_response @ step)
        shared = self.shared + step[-len(self.shared) :]
        return replace(self, squared_mtf=squared_mtf, shared=shared, local=local)._update_local()

    def reduced_system(self, mtf_jacobian: Tensor) -> ReducedSystem:
        """Linearise, given the ``(n, parameters, m)`` derivatives of ``squared_mtf``."""
        scores, noise_fraction, design = self._scores, self._noise_fraction, self.prior.design
        # The PSFs' parameters and the decay act on the expected power, through this Jacobian of
        # its logarithm. The hyperparameters act only on the local unknowns' prior.
        log_mtf_jacobian = mtf_jacobian / self.squared_mtf[:, None]
        psf_rows = log_mtf_jacobian * (1 - noise_fraction[:, None])
        decay_row = (noise_fraction * self._decay_basis)[:, None]
        jacobian = torch.cat([psf_rows, decay_row], 1)
        count = jacobian.shape[1]
        weighted_design = design.mT @ self._prior_precision

        # One solve serves the Hessian's off-diagonal block and, as a last column, the local score.
        data_coupling = _INFORMATION * self._times_local_jacobian(jacobian)
        coupling = torch.cat([data_coupling, -weighted_design], 1)
        right_sides = torch.cat([coupling.mT, scores.local], 2)
        solved = self._local_covariance @ right_sides
        schur = -coupling @ solved

        curvature = schur[..., :-1]
        curvature[:, :count, :count] += _INFORMATION * jacobian @ jacobian.mT
        curvature[:, count:, count:] += weighted_design @ design
        psf_score = (log_mtf_jacobian * scores.log_signal[:, None]).sum(2, keepdim=True)
        decay_score = (scores.log_noise @ self._decay_basis).view(-1, 1, 1)
        hyperparameter_score = weighted_design @ self._deviation[..., None]
        score = torch.cat([psf_score, decay_score, hyperparameter_score], 1)[..., 0]
        return ReducedSystem(curvature, schur[..., -1] + score, solved[..., -1], solved[..., :-1])

    def _update_local(self) -> Self:
        """The likelihood after one step of Fisher scoring in each block's local unknowns."""
        steps = (self._local_covariance * self._scores.local).sum(1)
        return replace(self, local=self.local + _limit_steps(steps))

    @cached_property
    def _decay_basis(self) -> Tensor:
        """The ``(m,)`` derivative of the log noise power with respect to the decay."""
        return _DECAY_STD * (_DECAY_PIVOT**2 - self.periodograms.frequency.square().sum(1))

    @cached_property
    def _expected_power(self) -> Tensor:
        return self.signal_power().add_(self.noise_power)

    @cached_property
    def _noise_fraction(self) -> Tensor:
        return self.noise_power / self._expected_power

    @cached_property
    def _deviation(self) -> Tensor:
        """How far each block's local unknowns are from their prior means in this image."""
        return self.local - self.prior.mean - self.prior.design @ self.shared[1:]

    @cached_property
    def _student_factors(self) -> Tensor:
        """``(n, 2)`` values of 1 + d²/ν, for the Mahalanobis distances d of scene and noise."""
        terms = self._deviation @ self.prior.precision * self._deviation
        squared_distances = torch.stack([terms[:, :-1].sum(1), terms[:, -1]], 1)
        return 1 + squared_distances / torch.tensor(_DEGREES_OF_FREEDOM)

    @property
    def _prior_precision(self) -> Tensor:
        """Each block's reweighted prior precision. Student's tail lowers it for an outlier."""
        scene_count = self.local.shape[1] - 1
        factor_of_row = [0] * scene_count + [1]
        return self.prior.precision / self._student_factors[:, factor_of_row, None]

    @cached_property
    def _hessian_factor(self) -> Tensor:
        """The Cholesky factor of each block's expected Hessian in its local unknowns."""
        size = self.local.shape[1]
        scene_part = (1 - self._noise_fraction) ** 2 @ self.prior.basis_products
        noise_row = self._times_local_jacobian(self._noise_fraction[:, None])[:, 0]
        gram = torch.empty(len(self.local), size, size)
        first, second = self.prior.pairs
        gram[:, first, second] = gram[:, second, first] = scene_part
        gram[:, -1] = gram[:, :, -1] = noise_row
        regulariser = self.prior.precision + _RIDGE * torch.eye(size)
        return torch.linalg.cholesky(_INFORMATION * gram + regulariser)

    @cached_property
    def _local_covariance(self) -> Tensor:
        """The inverse of that Hessian."""
        return torch.cholesky_inverse(self._hessian_factor)

    @cached_property
    def _scores(self) -> _Scores:
        # A higher SNR narrows the scene's posterior, and so raises Laplace's log determinant.
        # Its derivative is in proportion to the posterior variance of the log of the scene.
        first, second = self.prior.pairs
        covariances = self._local_covariance[:, first, second] * (1 + (first != second))
        variance = covariances @ self.prior.basis_products.T
        log_signal, log_noise = _log_power_scores(
            self.periodograms.power, self._expected_power, self._noise_fraction, variance
        )

        from_data = torch.cat([log_signal @ self.prior.basis, log_noise.sum(1, keepdim=True)], 1)
        local = from_data[..., None] - self._prior_precision @ self._deviation[..., None]
        return _Scores(log_signal, log_noise, local)

    def _times_local_jacobian(self, rows: Tensor) -> Tensor:
        """Multiply ``(n, j, m)`` rows by d log(expected power) / d local, for ``(n, j, k + 1)``."""
        of_noise = rows * self._noise_fraction[:, None]
        scene_columns = (rows - of_noise) @ self.prior.basis
        return torch.cat([scene_columns, of_noise.sum(2, keepdim=True)], 2)


@pointwise
def _log_power_scores(
    power: Tensor, expected: Tensor, noise_fraction: Tensor, variance: Tensor
) -> tuple[Tensor, Tensor]:
    """Split the score between signal and noise, given the ``variance`` of the log of the scene."""
    score = _INDEPENDENT_FRACTION * whittle_score(power / expected)
    signal_fraction = 1 - noise_fraction
    determinant_slope = _INFORMATION * variance * signal_fraction.square() * noise_fraction
    return score * signal_fraction - determinant_slope, score * noise_fraction + determinant_slope


def _limit_steps(steps: Tensor) -> Tensor:
    """Shorten each block's step until none of its entries exceeds the limit."""
    return steps / (steps.abs().amax(1, keepdim=True) / _MAX_LOCAL_STEP).clamp_min(1)
