"""Training a prior on what DPIR really shows it, by running DPIR.

DPIR's iterates carry blur and coloured noise, not the white noise that a denoiser has learned.
On a patch with one PSF and a circular boundary, the data step is a division of spectra, so the
whole loop is cheap to differentiate. Zhang, Van Gool and Timofte, "Deep Unfolding Network for Image
Super-Resolution", train through such a loop too.

The ranges and probabilities in this module are heuristics, meant to cover real measurements.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor
from torch.fft import fftfreq, irfft2, rfft2, rfftfreq

from pnp_sv.base.devices import tensor_like, white_noise
from pnp_sv.denoisers.networks.network import Trainable
from pnp_sv.physics.linear import FunctionOperator
from pnp_sv.solvers.algorithms.dpir import DPIR, Augmented
from pnp_sv.solvers.tuning import for_image
from pnp_sv.training.demosaicing import simulate_demosaicing
from pnp_sv.training.draws import choose, log_uniform
from pnp_sv.training.periodic import PeriodicProblem
from pnp_sv.training.random_psfs import PSF_SIZE, random_psf

# Gradients flow through only so many of the last iterations, which bounds the memory.
_DIFFERENTIATED_ITERATIONS = 5
_BORDER = 4  # The loss leaves out so many pixels at each side of a patch.
# The noise level is drawn from one of these ranges, each with its probability.
_NOISE_RANGES = {(1e-4, 2e-3): 0.06, (2e-3, 0.1): 0.54, (5e-3, 0.03): 0.4}
# Users also set the number of iterations, so the usual one is multiplied by one of these factors.
_ITERATION_FACTORS = {0.75: 0.1, 1: 0.45, 1.25: 0.33, 1.5: 0.09, 3: 0.03}
# A solver needs an operator, but `iterate` reaches the blur only through the problem.
_UNUSED_OPERATOR = FunctionOperator(torch.clone, torch.clone)


class Unrolled:
    """The loss of DPIR on patches of ``size``, each blurred by one of so many random ``psfs``."""

    def __init__(self, size: int, psfs: int, device: torch.device) -> None:
        if size < PSF_SIZE:
            raise ValueError(f"got patches of {size} pixels; the PSFs need at least {PSF_SIZE}")
        self.shape = size, size
        rng = np.random.default_rng(0)
        kernels = torch.tensor(np.stack([random_psf(rng) for _ in range(psfs)])).float()[:, None]
        kernels = F.pad(kernels, (0, size - PSF_SIZE) * 2).roll((-(PSF_SIZE // 2),) * 2, (2, 3))
        self.transfers = rfft2(kernels).to(device)
        self.squared_frequency = (fftfreq(size)[:, None] ** 2 + rfftfreq(size) ** 2).to(device)

    def loss(self, network: Trainable, rng: Generator, clean: Tensor) -> Tensor:
        """Restore a batch of simulated measurements, and return the mean log of their errors."""
        sigma = log_uniform(rng, *choose(rng, _NOISE_RANGES))
        transfer = self.transfers[rng.integers(len(self.transfers), size=len(clean))]
        clean = self._with_texture(rng, clean)
        y, noise_map = self._measure(rng, clean, transfer, sigma)
        usual_iterations = for_image(sigma, contrast=1.0, psf_area=1.0).unrolled_iterations
        iterations = round(usual_iterations * choose(rng, _ITERATION_FACTORS))
        lower_bound = min(rng.choice([0, -np.inf]), float(clean.min()))
        margin = int(rng.integers(6, 13))
        if rng.random() >= 0.5:
            margin = 0
        measured_rows = y[:, :, margin : y.shape[2] - margin]
        y = F.pad(measured_rows, (0, 0, margin, margin), "replicate")
        problem = PeriodicProblem.of(y, transfer, sigma, lower_bound, noise_map, margin)

        # A real frame has edges at its sides too, which the network sees in a rotated view.
        prior = Augmented(network, int(rng.integers(8)))
        steps = DPIR(_UNUSED_OPERATOR, prior, iterations=iterations).iterate(problem)
        for remaining in range(iterations, 0, -1):
            differentiated = torch.is_grad_enabled() and remaining <= _DIFFERENTIATED_ITERATIONS
            with torch.set_grad_enabled(differentiated):
                restored = next(steps).x
        rim = margin or _BORDER
        error = (restored - clean)[..., rim:-rim, _BORDER:-_BORDER]
        # The terms in σ are a floor, which keeps blank patches from dominating the loss.
        return (error.square().mean((1, 2, 3)) + 0.02 * sigma + 0.1 * sigma**2).log().mean()

    def _measure(
        self, rng: Generator, clean: Tensor, transfer: Tensor, sigma: float
    ) -> tuple[Tensor, Tensor | None]:
        """Return a measurement, with the noise map that a solver would estimate from it, if any."""
        # Now and then the PSF is a little wrong, as in real data.
        exponent = _sometimes(rng, 0.1, clean, rng.normal, 0, 0.1)
        y = self._filter(clean, transfer * transfer.abs().clamp_min(0.02) ** exponent)
        noise = sigma * self._noise(rng, y)
        noise_map = None
        if rng.random() < 0.25:  # A solver reads the level of photon noise from the measurement.
            dark = rng.uniform(0.02, 0.3)
            noise = noise * _photon_noise_map(y, y, dark)
            smoothed = F.avg_pool2d(y + noise, 5, 1, 2, count_include_pad=False)
            noise_map = _photon_noise_map(smoothed, y, dark)
        y = y + noise
        if y.shape[1] == 3:  # Many colour images come from a mosaic.
            edge_sensitivity = _sometimes(rng, 0.25, y, rng.exponential, 5)
            coupling = _sometimes(rng, 0.65, y, rng.random).sign()
            demosaiced = simulate_demosaicing(y, coupling * edge_sensitivity, coupling)
            y = torch.where(edge_sensitivity > 0, demosaiced, y)
        return y, noise_map

    def _with_texture(self, rng: Generator, clean: Tensor) -> Tensor:
        """Give some scenes a random texture, as sand, grass and film have."""
        slope = _sometimes(rng, 1, clean, rng.uniform, 0, 0.8)
        spectrum = (self.squared_frequency + 0.01) ** -slope
        texture = self._filter(white_noise(rng, clean[:, :1]), spectrum)
        contrast = _sometimes(rng, 0.1, clean, lambda size: 0.01 * 25 ** rng.random(size))
        return clean * torch.exp(contrast * texture / texture.std((2, 3), keepdim=True))

    def _noise(self, rng: Generator, like: Tensor) -> Tensor:
        """Draw noise in units of the level that the solver is given, which is only an estimate.

        Now and then it is partly shared between the colours, or smoothed, or far weaker than the
        estimate, as when that has taken the scene's finest texture for noise.
        """
        noise = white_noise(rng, like)
        if like.shape[1] > 1:
            shared = _sometimes(rng, 0.2, like, rng.random)
            noise = (1 - shared).sqrt() * noise + shared.sqrt() * white_noise(rng, like[:, :1])
        smoothing = _sometimes(rng, 0.1, like, rng.uniform, 1, 16)
        spectrum = torch.exp(-smoothing * self.squared_frequency) * (1 + 0.1 * smoothing.sign())
        log_level = _sometimes(rng, 1, like, rng.normal, 0.02, 0.07)
        log_level = log_level - _sometimes(rng, 0.08, like, rng.uniform, 0, 0.7)
        return self._filter(noise, spectrum) * log_level.exp()

    def _filter(self, x: Tensor, transfer: Tensor) -> Tensor:
        return irfft2(rfft2(x) * transfer, self.shape)


def _sometimes(
    rng: Generator, probability: float, batch: Tensor, draw: Any, *parameters: float
) -> Tensor:
    """For each patch of a batch, return ``draw(*parameters)`` with this probability, or else 0."""
    shape = len(batch), 1, 1, 1
    return tensor_like(draw(*parameters, size=shape) * (rng.random(shape) < probability), batch)


def _photon_noise_map(light: Tensor, reference: Tensor, dark: float) -> Tensor:
    """Return the photon noise of ``light``, over the photon noise of the ``reference``'s mean."""
    mean = reference.mean((1, 2, 3), keepdim=True).clamp_min(0)
    return ((light.clamp_min(0) + dark) / (mean + dark)).sqrt()
