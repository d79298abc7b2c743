"""Richardson-Lucy deconvolution."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from pnp_sv.base.gradients import overwritable, scalar, without_gradient
from pnp_sv.denoisers.classical.proximal import TotalVariation
from pnp_sv.physics.data_step import dot, safe_ratio
from pnp_sv.solvers.algorithms.fista import edge_weight
from pnp_sv.solvers.plug_and_play import PlugAndPlay
from pnp_sv.solvers.problem import Problem
from pnp_sv.solvers.results import Step


@dataclass(eq=False, kw_only=True)
class RichardsonLucy(PlugAndPlay):
    """x ← x · Aᵀ(y / (A x + b)) / Aᵀ1, the likeliest scene under photon noise.

    b is the ``background`` if one is given, with any camera offset that is found.

    Run to the end, it fits the noise too. It therefore stops when an iteration no longer pays for
    the roughness that it adds: when ½ ‖A x − y‖² + λ Σ |∇x| turns upward. Given ``iterations``, it
    runs exactly that many.

    Args:
        denoiser: An optional prior, applied lightly after each iteration.
        accelerate: Extrapolate between iterations, which needs about ten times fewer. By default it
            is on, except with ``textbook``.

    See `Solver` and `PlugAndPlay` for the other settings.
    """

    default_denoiser, stops_early = None, True

    accelerate: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.accelerate = not self.textbook if self.accelerate is None else self.accelerate
        # The update is a product, so even the published algorithm keeps the scene above zero.
        self.nonnegative = True if self.nonnegative is None else self.nonnegative

    def budget(self, problem: Problem) -> int:
        return 60 if self.denoiser else 300 if self.accelerate else 2000

    def iterate(self, problem: Problem) -> Iterator[Step]:
        if not problem.model.carries_light:
            raise ValueError("Richardson-Lucy needs an operator without negative entries")
        weight = edge_weight(problem)

        def prior(x: Tensor) -> Tensor:
            return self.nudge(x, problem, weight)

        steps = _updates(problem, bool(self.accelerate), prior if self.denoiser else None)
        costs: list[float] = []
        roughness, variation = 0.0, TotalVariation(aspect=problem.aspect or 1)
        for x, residual in steps:
            costs.append(problem.data_term(residual) + without_gradient(weight) * roughness)
            # Most of a volume's scene is margin, which the data hardly shape.
            roughness = without_gradient(
                variation.penalty(problem.model.crop(x) if problem.aspect else x)
            )
            stalled = len(costs) > 2 and costs[-1] > (1 - 1e-3) * max(costs[-3:-1])
            converged = len(costs) == self.iterations if self.iterations else stalled
            yield Step(x, converged, residual, costs[-1])


def _updates(
    problem: Problem, accelerate: bool, prior: Callable[[Tensor], Tensor] | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """x ← x · Aᵀ(w · counts / (A x + shift)) / Aᵀw on the light above the lower bound, without end.

    Yields each scene, with the residual at the point from which it stepped. Acceleration
    extrapolates along the last step, by how well the last two steps agree: Biggs and Andrews,
    "Acceleration of Iterative Image Restoration Algorithms".
    """
    model, ground = problem.model, problem.lower
    light = problem.y - ground * model.flat
    # The ratio already allows for photon noise, so w is only the rest of the data term's weights.
    weights = problem.trust.expand_as(light)
    # Read noise and negative lobes go below the ground. Raising both sides of the ratio keeps
    # them counts.
    deepest = ((-light - problem.background) * (weights > 0.1)).clamp_min(0).max()
    shift = problem.background + 2 * deepest + 5 * model.undershoot()
    counts = (light + shift).clamp_min(0)

    # Scene pixels that the sensor barely sees would be divided by almost nothing: slow them down.
    seen = model.At(weights)
    divisor = seen.clamp_min(max(1e-3 * seen.max(), -30 * seen.min()))
    tiny = 1e-7 * without_gradient(counts.max()) + 1e-30
    x = torch.ones_like(problem.start) * ((weights * light).sum() / weights.sum()).clamp_min(1e-3)
    # Under a narrow PSF no step reaches a colour between its pixels, and a volume's steps are dear.
    if model.sampling.tile is not None or problem.aspect:
        x = (problem.start - ground).maximum(1e-2 * x)
    # Scenes are changed in place, as a volume is slow to allocate.
    ahead, last_step = x.clone(), None
    while True:
        expected = (model.A(ahead) + shift).clamp_min(tiny)
        residual = problem.censored(counts - expected)
        step = model.At(weights * residual / expected).div_(divisor).clamp_min_(-1).mul_(ahead)
        previous, x = x, overwritable(ahead).add_(step)
        if prior is not None:
            cleaned = (prior(x + ground) - ground).clamp_min(1e-6)
            step, x = step + cleaned - x, cleaned
        yield x + ground, residual

        momentum = 0.0
        if accelerate and last_step is not None:
            momentum = scalar(safe_ratio(dot(step, last_step), dot(last_step, last_step)))
        # Never more than halfway to zero, from where a multiplicative update could not return.
        ahead = overwritable(previous).lerp_(x, 1 + min(max(momentum, 0), 0.97))
        ahead = ahead.mul_(2).clamp_min_(x).div_(2)
        last_step = step
