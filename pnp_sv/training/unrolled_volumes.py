"""Training a prior for volumes on what DPIR really shows it, by running DPIR.

The operators are the product's own, with an open boundary, since light from above and below a
stack is much of what a prior must tell from the sample.
"""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from pnp_sv.denoisers.volume_net import VolumeNet
from pnp_sv.denoisers.volumes import VolumeDenoiser
from pnp_sv.physics import PSFWarning, ShiftVaryingBlur
from pnp_sv.physics.model import BlurModel
from pnp_sv.sensor import Camera, Given, PoissonGaussian, Sample, estimate
from pnp_sv.sensor.operator_error import detail
from pnp_sv.solvers import DPIR
from pnp_sv.solvers.measurement import Measurement
from pnp_sv.training.stacks import Stacks, random_psfs
from pnp_sv.training.volumes import log_uniform

_FRAMES = (20, 40, 40), (20, 48, 48), (28, 40, 40)
# Gradients flow through only so many of the last iterations, which bounds the memory.
_REMEMBERED = 4


class _Linear(torch.autograd.Function):
    """A linear map whose gradient is its known transpose, which is faster than autograd's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, apply: Callable, transpose: Callable) -> Tensor:
        ctx.transpose = transpose
        return apply(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(*gradients), None, None


class _Model(BlurModel):
    def A(self, x: Tensor) -> Tensor:
        return _Linear.apply(x, super().A, super().At)

    def At(self, y: Tensor) -> Tensor:
        return _Linear.apply(y, super().At, super().A)


class Microscopes:
    """Blurs patches by one of so many random microscopes, and scores DPIR on them."""

    def __init__(self, count: int) -> None:
        rng, self.pairs = np.random.default_rng(0), []
        for _ in range(count):
            depth, width = rng.choice([13, 19, 25]), rng.choice([17, 25, 33])
            frame = _FRAMES[rng.integers(len(_FRAMES))]
            with warnings.catch_warnings(action="ignore", category=PSFWarning):
                psfs = random_psfs(rng, (depth, width, width))
                self.pairs.append([ShiftVaryingBlur(psf, frame) for psf in psfs])

    def loss(self, network: VolumeNet, stacks: Stacks, rng: Generator) -> Tensor:
        """The log error of the last iterates, in the light, its square root and its local sums.

        The first is a PSNR, the second keeps faint structure beside bright, and the third keeps the
        light of a spot whose exact place is in doubt.
        """
        physics, wrong = self.pairs[rng.integers(len(self.pairs))]
        scene, aspect = stacks.draw(rng, physics.margin.scene)
        while physics.margin.crop(scene).max() < 0.05:
            scene, aspect = stacks.draw(rng, physics.margin.scene)
        exact = rng.random() < 0.72
        scene, y, noise = _measure(rng, physics if exact else wrong, scene)

        model = _Model(physics, torch.ones(1, *y.shape).to(next(network.parameters())))
        model.aspect = aspect if rng.random() < 0.5 else model.aspect
        sample = Sample.of(model, y, np.ones(y.shape), np.zeros(y.shape), screen=False)
        doubt = 0.0
        if not exact and rng.random() < 0.7:  # The error is not always found, and never exactly.
            assumed, true = (own.observe(scene)[0].numpy() for own in (physics, wrong))
            share = detail(assumed - true, model).std() / detail(true, model).std()
            doubt = min(float(share) * log_uniform(rng, 0.2, 1), 0.2)
        conditions = estimate([sample], Given(camera=Camera(noise=noise, operator_error=doubt)))
        measurement = Measurement(sample, conditions, screen=False)
        problem = measurement.problem
        clean = (model.crop(scene).to(model.like) - conditions.scale.low) / measurement.span

        def root(x: Tensor) -> Tensor:
            return (x - problem.lower + 0.05).clamp_min(1e-3).sqrt()

        def error(x: Tensor) -> Tensor:
            floor = 5e-4 * clean.var() + 0.01 * problem.sigma**2  # Keeps easy patches from ruling.
            linear = (x - clean).square().mean() + floor
            rooted = (root(x) - root(clean)).square().mean() + floor / root(clean).mean() ** 2 / 4
            summed = F.avg_pool3d(x - clean, (4, 6, 6), 2).square().mean() + floor / 30
            return 0.55 * linear.log() + 0.25 * rooted.log() + 0.2 * summed.log()

        solver = DPIR(physics, VolumeDenoiser(network, unrolled=True))
        count = int(
            rng.choice([4, 5, 6, 9, 15], p=[0.12, 0.2, 0.6, 0.05, 0.03])
        )  # Users set it too.
        iterates, errors = solver.changed(iterations=count).iterate(problem), []
        # Now and then the iterations that count are the first, so that those learn too.
        last = count if rng.random() < 0.75 or not network.training else min(_REMEMBERED, count)
        for remaining in range(last, 0, -1):
            with torch.set_grad_enabled(torch.is_grad_enabled() and remaining <= _REMEMBERED):
                errors.append(error(model.crop(next(iterates).x)))
        return 0.75 * errors[-1] + 0.15 * errors[-2] + 0.1 * errors[-3]


def _measure(
    rng: Generator, physics: ShiftVaryingBlur, scene: Tensor
) -> tuple[Tensor, np.ndarray, PoissonGaussian]:
    """The scene in photons, its ``(1, *frame)`` measurement, and the noise as it is estimated.

    An offset cannot be told from an even glow, and so counts as part of the scene.
    """
    light, photons = physics.observe(scene)[0].numpy().clip(0), log_uniform(rng, 6, 1.5e4)
    gain = photons / float(light.max())
    glow = (
        log_uniform(rng, 0.01, 5) if rng.random() < 0.7 else photons * log_uniform(rng, 3e-3, 0.5)
    )
    read = (
        log_uniform(rng, 0.3, 3)
        if rng.random() < 0.85
        else photons**0.5 * log_uniform(rng, 0.2, 1.5)
    )
    offset = rng.choice([0, photons * log_uniform(rng, 3e-3, 0.3)])
    y = PoissonGaussian(1, read, offset).sample(gain * light.astype(float) + glow, rng)
    doubt = np.exp(rng.normal(0, 0.08))
    return gain * scene + glow + offset, y, PoissonGaussian(doubt**2, doubt * read, offset)
