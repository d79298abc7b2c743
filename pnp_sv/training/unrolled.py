"""Training a prior on what DPIR really shows it, by running DPIR.

DPIR's iterates carry blur and coloured noise, not the white noise that a denoiser has learned.
On a patch with one PSF and a circular boundary, the data step is a division of spectra, so the
whole loop is cheap to differentiate. Zhang, Van Gool and Timofte, "Deep Unfolding Network for Image
Super-Resolution", train through such a loop too.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor
from torch.fft import fft, fftfreq, ifft, irfft2, rfft2, rfftfreq

from pnp_sv.base.devices import has_double, tensor_like, white_noise
from pnp_sv.denoisers.networks.network import Trainable
from pnp_sv.denoisers.prior import Denoiser
from pnp_sv.optics import SeidelLens
from pnp_sv.physics import motion_kernel
from pnp_sv.physics.lineage import LinearPhysics
from pnp_sv.solvers.algorithms.dpir import DPIR, Augmented, few_iterations
from pnp_sv.solvers.problem import Fit, Problem
from pnp_sv.training.demosaicing import demosaiced

# Gradients flow through only so many of the last iterations, which bounds the memory.
_REMEMBERED = 5
_BORDER = 4
_PSF_SIZE = 41
# Spans of the noise, and multiples of the usual number of iterations, with their odds.
_NOISE, _NOISE_ODDS = [(1e-4, 2e-3), (2e-3, 0.1), (5e-3, 0.03)], [0.06, 0.54, 0.4]
_LONGER, _LONGER_ODDS = [0.75, 1, 1.25, 1.5, 3], [0.1, 0.45, 0.33, 0.09, 0.03]


@dataclass(frozen=True)
class Periodic:
    """A batch of problems, each with one PSF and a circular boundary, as splitting sees them.

    So many rows at the top and at the bottom, the ``margin``, are not measured, as at a frame's
    edge. The data step leaves out the ``grain``, as the last one of a real problem nearly does.
    """

    start: Tensor
    transfer: Tensor
    sigma: float
    lower: float
    grain: Tensor | None
    margin: int = 0
    aspect: None = None
    momentum: float = 0.0

    denoised, evened, around = Problem.denoised, Problem.evened, Problem.around

    def applied(self, prior: Denoiser, x: Tensor, sigma: float) -> Tensor:
        """Training has the memory to keep a prior's inner values, which is faster."""
        return prior(x, sigma)

    def residual(self, x: Tensor) -> None:
        """No step needs it."""

    def fit(self, z: Tensor, rho: float, **hints: Any) -> Fit:
        """z + H̄ Q (y − H z), with Q = 1 / (|H|² + ρ)."""
        misfit, inverse = self._data - self.transfer * rfft2(z), 1 / (self._power + rho)
        if self.margin:
            misfit = misfit - self._explained(misfit, inverse)
        return Fit(z + irfft2(self.transfer.conj() * inverse * misfit, z.shape[2:]))

    def project(self, x: Tensor) -> Tensor:
        return x.clamp_min(self.lower)

    def spread(self, power: float) -> Tensor | None:
        return None if self.grain is None else self.grain**power

    @cached_property
    def margin_mask(self) -> Tensor:
        return torch.zeros_like(self.start).index_fill(2, self._unseen, 1)

    def _explained(self, misfit: Tensor, inverse: Tensor) -> Tensor:
        """The spectrum of the u in the margin that minimises (misfit − u)ᴴ Q (misfit − u).

        That is one small Toeplitz system for each horizontal frequency. A tiny ρ needs doubles.
        """
        where = misfit.device if has_double(misfit.device) else "cpu"
        rows, inverse = self._unseen.to(where), inverse.to(where).double()
        spectrum = misfit.to(where).to(torch.complex128)
        system = ifft(inverse.mT)[..., (rows[:, None] - rows) % len(inverse[0, 0])]
        u = torch.linalg.solve_ex(system, ifft((inverse * spectrum).mT)[..., rows, None]).result
        return fft(torch.zeros_like(spectrum.mT).index_copy(3, rows, u[..., 0])).mT.to(misfit)

    @property
    def _unseen(self) -> Tensor:
        rows = torch.arange(-self.margin, self.margin, device=self.start.device)
        return rows % self.start.shape[2]

    @cached_property
    def _data(self) -> Tensor:
        return rfft2(self.start)

    @cached_property
    def _power(self) -> Tensor:
        return self.transfer.abs().square()


class Unrolled:
    """Blurs patches of ``size`` by one of so many ``psfs``, and scores DPIR on them."""

    def __init__(self, size: int, psfs: int, device: torch.device) -> None:
        if size < _PSF_SIZE:
            raise ValueError(f"got patches of {size} pixels; the PSFs need at least {_PSF_SIZE}")
        rng, self.shape = np.random.default_rng(0), (size, size)
        kernels = torch.tensor(np.stack([random_psf(rng) for _ in range(psfs)])).float()[:, None]
        kernels = F.pad(kernels, (0, size - _PSF_SIZE) * 2).roll((-(_PSF_SIZE // 2),) * 2, (2, 3))
        self.transfers = rfft2(kernels).to(device)
        self.squared_frequency = (fftfreq(size)[:, None] ** 2 + rfftfreq(size) ** 2).to(device)

    def loss(self, network: Trainable, rng: Generator, clean: Tensor) -> Tensor:
        """The mean log error. Most noise levels lie between 0.002 and 0.1, and some far below."""
        span = _NOISE[rng.choice(len(_NOISE), p=_NOISE_ODDS)]
        level = float(np.exp(rng.uniform(*np.log(span))))
        transfer = self.transfers[rng.integers(len(self.transfers), size=len(clean))]
        clean = self._roughened(rng, clean)
        # Now and then the PSF is a little wrong, as in real data.
        wrong = transfer.abs().clamp_min(0.02) ** _sometimes(rng, 0.1, clean, rng.normal, 0, 0.1)
        y = self._filtered(clean, transfer * wrong)
        noise, grain = level * self._noise(rng, y), None
        if rng.random() < 0.25:  # Photon noise, whose level a solver reads from the measurement.
            dark = rng.uniform(0.02, 0.3)
            noise = noise * _grain(y, y, dark)
            grain = _grain(F.avg_pool2d(y + noise, 5, 1, 2, count_include_pad=False), y, dark)
        y = y + noise
        if y.shape[1] == 3:  # Many colour images come from a mosaic.
            hardness = _sometimes(rng, 0.25, y, rng.exponential, 5)
            shared = _sometimes(rng, 0.65, y, rng.random).sign()
            y = torch.where(hardness > 0, demosaiced(y, shared * hardness, shared), y)
        # Users also set the number of iterations.
        count = round(few_iterations(level) * rng.choice(_LONGER, p=_LONGER_ODDS))
        lower = min(rng.choice([0, -np.inf]), float(clean.min()))
        margin = int(rng.integers(6, 13)) * (rng.random() < 0.5)
        frame = y[:, :, margin : y.shape[2] - margin]
        start = F.pad(frame, (0, 0, margin, margin), "replicate")
        problem: Any = Periodic(start, transfer, level, lower, grain, margin)
        # A frame also has edges at its sides, and an untied network must learn those apart.
        prior = Augmented(network, int(rng.integers(8)))
        iterates = DPIR(LinearPhysics(), prior, iterations=count).iterate(problem)
        for remaining in range(count, 0, -1):
            with torch.set_grad_enabled(torch.is_grad_enabled() and remaining <= _REMEMBERED):
                restored = next(iterates).x
        rim = margin or _BORDER
        error = (restored - clean)[..., rim:-rim, _BORDER:-_BORDER]
        # The floor keeps blank patches from ruling the loss.
        return (error.square().mean((1, 2, 3)) + 0.02 * level + 0.1 * level**2).log().mean()

    def _roughened(self, rng: Generator, clean: Tensor) -> Tensor:
        """Now and then the scene has a random texture, as sand, grass and film do."""
        falloff = (self.squared_frequency + 0.01) ** -_sometimes(rng, 1, clean, rng.uniform, 0, 0.8)
        texture = self._filtered(white_noise(rng, clean[:, :1]), falloff)
        depth = _sometimes(rng, 0.1, clean, lambda size: 0.01 * 25 ** rng.random(size))
        return clean * torch.exp(depth * texture / texture.std((2, 3), keepdim=True))

    def _noise(self, rng: Generator, like: Tensor) -> Tensor:
        """In units of the level that the solver is told, which is only ever an estimate.

        Now and then it is partly shared between the colours, or smoothed, or far weaker than the
        estimate, as when that has taken the scene's finest texture for noise.
        """
        noise = white_noise(rng, like)
        if like.shape[1] > 1:
            shared = _sometimes(rng, 0.2, like, rng.random)
            noise = (1 - shared).sqrt() * noise + shared.sqrt() * white_noise(rng, like[:, :1])
        width = _sometimes(rng, 0.1, like, rng.uniform, 1, 16)
        passed = torch.exp(-width * self.squared_frequency) * (1 + 0.1 * width.sign())
        error = _sometimes(rng, 1, like, rng.normal, 0.02, 0.07)
        error = error - _sometimes(rng, 0.08, like, rng.uniform, 0, 0.7)
        return self._filtered(noise, passed) * error.exp()

    def _filtered(self, x: Tensor, transfer: Tensor) -> Tensor:
        return irfft2(rfft2(x) * transfer, self.shape)


def _sometimes(rng: Generator, odds: float, batch: Tensor, draw: Any, *law: float) -> Tensor:
    """For each patch of a ``batch``, a random value with these ``odds``, and otherwise zero."""
    shape = len(batch), 1, 1, 1
    return tensor_like(draw(*law, size=shape) * (rng.random(shape) < odds), batch)


def _grain(light: Tensor, typical: Tensor, dark: float) -> Tensor:
    """The photon noise of ``light``, over that of the mean of ``typical``."""
    usual = typical.mean((1, 2, 3), keepdim=True).clamp_min(0)
    return ((light.clamp_min(0) + dark) / (usual + dark)).sqrt()


def random_psf(rng: Generator) -> np.ndarray:
    """``(41, 41)`` with unit sum: an aberrated lens, a spot with wings, or motion."""
    psf = (_lens, _spot, _motion)[rng.choice(3, p=[0.62, 0.3, 0.08])](rng)
    return psf / psf.sum()


def _lens(rng: Generator) -> np.ndarray:
    waves = rng.normal(0, rng.uniform(0.1, 2.6), 4)
    f_number = 5 * np.exp(rng.uniform(-0.3, 1.3))
    waves *= min(1, 8 / f_number)  # Keeps the spot within its box.
    names = "defocus", "spherical", "coma", "astigmatism"
    lens = SeidelLens(f_number=f_number, **dict(zip(names, waves.tolist(), strict=True)))
    turn = rng.uniform(0, 2 * np.pi)
    return lens.psf((np.sin(turn), np.cos(turn)), _PSF_SIZE, centred=True).numpy()


def _spot(rng: Generator) -> np.ndarray:
    """Moffat's profile, from wide wings to nearly a Gaussian."""
    rows, cols = np.indices((_PSF_SIZE, _PSF_SIZE)) - _PSF_SIZE // 2
    place = (rows + 1j * cols) * np.exp(1j * rng.uniform(0, np.pi)) / np.exp(rng.uniform(-1.2, 1.2))
    beta = np.exp(rng.uniform(0.5, 4))
    return (1 + (place.real**2 + (place.imag / rng.uniform(1, 1.6)) ** 2) / (2 * beta)) ** -beta


def _motion(rng: Generator) -> np.ndarray:
    kernel = np.asarray(motion_kernel(rng.uniform(3, 19), rng.uniform(0, 180)))
    return np.pad(kernel, [((_PSF_SIZE - n + 1) // 2, (_PSF_SIZE - n) // 2) for n in kernel.shape])
