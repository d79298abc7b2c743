"""Training a prior on what DPIR really shows it, by running DPIR.

DPIR's iterates carry blur and coloured noise, not the white noise that a denoiser has learned.
On a patch with one PSF and a circular boundary, the data step is a division of spectra, so the
whole loop is cheap to differentiate. Zhang, Van Gool and Timofte, "Deep Unfolding Network for Image
Super-Resolution", train through such a loop too.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from deepinv.physics import Denoising
from numpy.random import Generator
from torch import Tensor, nn
from torch.fft import fftfreq, irfft2, rfft2, rfftfreq

from pnp_sv.denoisers.prior import Denoiser
from pnp_sv.optics import SeidelLens
from pnp_sv.physics import motion_kernel
from pnp_sv.solvers.dpir import DPIR, sigma_range
from pnp_sv.solvers.problem import Fit

# Gradients flow through only so many of the last iterations, which bounds the memory.
_REMEMBERED = 6
_BORDER = 4
_PSF_SIZE = 41


@dataclass(frozen=True)
class Periodic:
    """A batch of problems, each with one PSF and a circular boundary, as splitting sees them."""

    start: Tensor
    transfer: Tensor
    sigma: float
    lower: float
    aspect: None = None
    momentum: float = 0.0

    def residual(self, x: Tensor) -> Tensor:
        return self.start - irfft2(self.transfer * rfft2(x), x.shape[2:])

    def fit(self, z: Tensor, rho: float, **hints: Any) -> Fit:
        data, power = self.transfer.conj() * rfft2(self.start), self.transfer.abs().square()
        return Fit(irfft2((data + rho * rfft2(z)) / (power + rho), z.shape[2:]))

    def project(self, x: Tensor) -> Tensor:
        return x.clamp_min(self.lower)

    def around(self, z: Tensor) -> Self:
        return self

    def denoised(self, prior: Denoiser, x: Tensor, sigma: float, power: float) -> Tensor:
        return prior(x, sigma)


class Unrolled:
    """Blurs patches of ``size`` by one of so many ``psfs``, and scores DPIR on them."""

    def __init__(self, size: int, psfs: int) -> None:
        if size < _PSF_SIZE:
            raise ValueError(f"got patches of {size} pixels; the PSFs need at least {_PSF_SIZE}")
        rng, self.shape = np.random.default_rng(0), (size, size)
        kernels = torch.tensor(np.stack([random_psf(rng) for _ in range(psfs)])).float()[:, None]
        kernels = F.pad(kernels, (0, size - _PSF_SIZE) * 2).roll((-(_PSF_SIZE // 2),) * 2, (2, 3))
        self.transfers = rfft2(kernels)
        self.squared_frequency = fftfreq(size)[:, None] ** 2 + rfftfreq(size) ** 2

    def loss(self, network: nn.Module, rng: Generator, clean: Tensor) -> Tensor:
        """The mean log error. Most noise levels lie between 0.002 and 0.06, and some far below."""
        level = np.exp(rng.uniform(*np.log((2e-4, 2e-3) if rng.random() < 0.12 else (2e-3, 0.06))))
        transfer = self.transfers[rng.integers(len(self.transfers), size=len(clean))]
        patches = zip(clean, transfer, strict=True)
        y = torch.cat([self._measure(rng, *patch, level) for patch in patches])
        # Users also set the number of iterations, and the noise is only ever estimated.
        usual = max(4, np.ceil(1.45 * np.log(sigma_range(level)[0] / level)))
        count = round(usual * rng.choice([0.8, 1, 1, 1, 1.2, 1.6, 3]))
        noise = level * np.exp(rng.normal(0.03, 0.08))
        device, lower = next(network.parameters()).device, rng.choice([0, -np.inf])
        problem: Any = Periodic(y.to(device), transfer.to(device), noise, lower)
        iterates = DPIR(Denoising(), network, iterations=count).iterate(problem)
        for remaining in range(count, 0, -1):
            with torch.set_grad_enabled(torch.is_grad_enabled() and remaining <= _REMEMBERED):
                restored = next(iterates).x
        error = (restored.cpu() - clean)[..., _BORDER:-_BORDER, _BORDER:-_BORDER]
        # The floor keeps blank patches from ruling the loss.
        return (error.square().mean((1, 2, 3)) + 0.003 * level + 0.1 * level**2).log().mean()

    def _measure(self, rng: Generator, clean: Tensor, transfer: Tensor, noise: float) -> Tensor:
        """Now and then the PSF is a little wrong, or the noise is smoothed, as in real data."""
        grain = rfft2(torch.from_numpy(rng.standard_normal(clean.shape, dtype=np.float32)))
        if rng.random() < 0.25:
            transfer = transfer * transfer.abs().clamp_min(0.02) ** rng.normal(0, 0.1)
        if rng.random() < 0.2:
            grain = grain * torch.exp(-rng.uniform(1, 16) * self.squared_frequency) * 1.1
        return irfft2(rfft2(clean) * transfer + noise * grain, self.shape)[None]


def random_psf(rng: Generator) -> np.ndarray:
    """``(41, 41)`` with unit sum: an aberrated lens, a spot with wings, or motion."""
    psf = (_lens, _spot, _motion)[rng.choice(3, p=[0.55, 0.35, 0.1])](rng)
    return psf / psf.sum()


def _lens(rng: Generator) -> np.ndarray:
    waves = rng.normal(0, rng.uniform(0.1, 1.2), 4)
    f_number = 5 * np.exp(rng.uniform(-0.2, 1.3))
    waves *= min(1, 8 / f_number)  # Keeps the spot within its box.
    names = "defocus", "spherical", "coma", "astigmatism"
    lens = SeidelLens(f_number=f_number, **dict(zip(names, waves.tolist(), strict=True)))
    turn = rng.uniform(0, 2 * np.pi)
    return lens.psf((np.sin(turn), np.cos(turn)), _PSF_SIZE, centred=True).numpy()


def _spot(rng: Generator) -> np.ndarray:
    """Moffat's profile, from wide wings to nearly a Gaussian."""
    rows, cols = np.indices((_PSF_SIZE, _PSF_SIZE)) - _PSF_SIZE // 2
    place = (rows + 1j * cols) * np.exp(1j * rng.uniform(0, np.pi)) / np.exp(rng.uniform(-0.5, 1.1))
    beta = np.exp(rng.uniform(0.5, 4))
    return (1 + (place.real**2 + (place.imag / rng.uniform(1, 1.6)) ** 2) / (2 * beta)) ** -beta


def _motion(rng: Generator) -> np.ndarray:
    kernel = np.asarray(motion_kernel(rng.uniform(3, 19), rng.uniform(0, 180)))
    return np.pad(kernel, [((_PSF_SIZE - n + 1) // 2, (_PSF_SIZE - n) // 2) for n in kernel.shape])
