"""One image's inverse problem in standard units, which is all that an algorithm sees."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fft import fftfreq, irfft2, rfft2, rfftfreq

from pnp_sv.base.devices import tensor_like, white_noise
from pnp_sv.base.gradients import piecewise_linear, recomputed, refuse_gradient, scalar
from pnp_sv.denoisers.prior import Denoiser
from pnp_sv.physics.data_step import Solution, conjugate_gradients, safe_ratio
from pnp_sv.physics.model import ForwardModel
from pnp_sv.physics.power import Linear
from pnp_sv.solvers.covariance import CorrelatedNoise, Stripes

_MOST_STEPS = 60
_MOST_PLAIN_STEPS = 200
_LEAST_WEIGHT = 1e-4  # No simulated pixel is noisier than this weight says.
# Fitted on CID22's photographs: the variance of brightness, the share of it that colour has in the
# finest detail, and the frequency, in cycles a pixel, at which that share is halfway to 1.
_BRIGHTNESS, _FINE_COLOUR, _COLOUR_CORNER = 0.8, 0.15, 0.13
# Between these noise levels, the error in x turns from missing detail to noise, which no two
# colours share.
_LOOSENING = 0.008, 0.04


class Fit(NamedTuple):
    """A data step's result. ``dual`` speeds up the next step."""

    x: Tensor
    dual: Tensor | None = None
    accurate: bool = True


@dataclass(frozen=True, eq=False)
class Problem:
    """y = A x + noise, with A at unit gain and x within about [0, 1]. Tensors are (1, C, *space).

    Where gradients are wanted, a number that depends on y or on A is a tensor of no axes.

    Attributes:
        sigma: The typical standard deviation of the noise.
        weights: σ² over each pixel's variance: about 1, and 0 where a pixel is left out. A single
            1 if all pixels are alike.
        grain: The standard deviation of the noise over σ, where that follows the brightness.
        clipped: Pixels at which y is only a lower bound, if there are any.
        start: The measurement carried to the scene, as a first guess.
        lower: The scene is nowhere below this.
        background: Light that is already taken off y, but still brings its photon noise.
        contrast: About the range of x without any even slope across the frame.
        frames: How many y holds, one after another along its channels.
        correlation: That of the noise between pixels, whose power is at most what the weights say.
        stripes: The offsets of whole lines, which no residual holds.
        reweighted: Whether outliers were found, and given less weight.
    """

    #: How far splitting carries each estimate on, as a share of its last step.
    momentum: ClassVar = 0.0

    model: ForwardModel
    y: Tensor
    sigma: float
    weights: Tensor
    grain: Tensor | None
    clipped: Tensor | None
    start: Tensor
    lower: Tensor
    background: Tensor | float = 0.0
    contrast: float = 1.0
    frames: int = 1
    correlation: CorrelatedNoise | None = None
    stripes: Stripes | None = None
    reweighted: bool = False

    @property
    def trust(self) -> Tensor:
        """The ``weights`` without their part that only follows the `grain`."""
        return self.weights if self.grain is None else self.weights * self.grain**2

    def residual(self, x: Tensor) -> Tensor:
        """y − A x, `censored`."""
        return self.censored(self.y - self.model.A(x))

    def censored(self, residual: Tensor) -> Tensor:
        """Without the stripes. A clipped pixel that gets at least its value has no residual."""
        if self.stripes is not None:
            weights = self.weights if self.clipped is None else self.weights * ~self.clipped
            residual = self.stripes.removed(residual, weights)
        return residual if self.clipped is None else residual * ~(self.clipped & (residual < 0))

    def drawn(self, x: Tensor, sigma: float, rng: np.random.Generator) -> Self:
        """The problem of another measurement of the scene ``x``, with a typical noise of ``sigma``.

        Pixels that are left out or clipped stay as they are.
        """
        model, used = self.model, (self.weights > 0).expand_as(self.y)
        used = used if self.clipped is None else used & ~self.clipped
        noise = sigma * white_noise(rng, self.y) * self.weights.clamp_min(_LEAST_WEIGHT).rsqrt()
        change = used * (model.A(x) + noise - self.y)
        # The first guess is smooth where the pixels have little weight, and stays so.
        shown = model.array(change * self.trust.clamp_max(1) / model.flat.clamp_min(0.05))
        return replace(
            self, y=self.y + change, start=self.started(model.sampling.interpolated(shown))
        )

    def started(self, change: np.ndarray) -> Tensor:
        """The first guess for a measurement that differs by this map over the sensor."""
        return self.start + self.model.to_scene(self.model.tensor(change))

    def weights_at(self, residual: Tensor) -> Tensor:
        """The ``weights``, without the clipped pixels that a `censored` residual satisfies."""
        if self.clipped is None:
            return self.weights
        return self.weights * ~(self.clipped & (residual == 0))

    def damped(self, u: Tensor, damping: Tensor) -> Tensor:
        """ρ V u for the covariance V of the noise, given the ``damping`` ρ / weights."""
        if self.correlation is None:
            return damping * u
        root = (damping + 1e-30).sqrt()
        return root * self.correlation(root * u)

    def data_term(self, residual: Tensor) -> float:
        """½ ‖A x − y‖², weighted."""
        precision = torch.float64 if residual.is_cpu else None
        return float((self.weights * residual**2).detach().sum(dtype=precision)) / 2

    def gradient(self, residual: Tensor) -> Tensor:
        """The gradient of `data_term`."""
        return self.model.At(-self.weights * residual)

    @cached_property
    def lipschitz(self) -> float:
        """An upper bound on the curvature of `data_term`."""
        return self.model.squared_norm(self.weights)

    @property
    def aspect(self) -> float | None:
        """Of a volume, a voxel's depth over its width."""
        return self.model.aspect if self.start.ndim == 5 else None

    @cached_property
    def margin_mask(self) -> Tensor:
        """1 in the scene's margin, and 0 within the frame."""
        margin = torch.ones_like(self.start[:, :1])
        self.model.crop(margin).zero_()
        return margin.expand_as(self.start)

    def around(self, z: Tensor) -> Self:
        """The problem as it is near the estimate z, if its `spread` follows that."""
        return self

    def denoised(self, prior: Denoiser, x: Tensor, sigma: float, power: float = 1.0) -> Tensor:
        """Remove noise of ``sigma`` times `spread`, with a denoiser that takes one σ.

        The denoiser sees x over the map, in which the noise is even. For photon noise that is the
        square root, as in Anscombe's transform, but linear about the measured brightness.
        """
        s = self.spread(power) if power else None
        return self.applied(prior, x, sigma) if s is None else s * self.applied(prior, x / s, sigma)

    def applied(self, prior: Denoiser, x: Tensor, sigma: float) -> Tensor:
        """A prior's result. Its inner values are not kept for a backward pass, but made again."""
        result = recomputed(prior, x, scalar(sigma))
        if not result.requires_grad:
            refuse_gradient(x)
        return result

    def evened(self, x: Tensor, power: float) -> Tensor:
        """x over its `spread`, as a prior sees it."""
        s = self.spread(power)
        return x if s is None else x / s

    def spread(self, power: float = 1.0) -> Tensor | None:
        """`grain` over the scene, to a ``power``: how a prior's σ should vary."""
        return None if self.grain is None else self._spread**power

    @cached_property
    def _spread(self) -> Tensor:
        assert self.grain is not None
        return self.model.to_scene(self.grain)

    def project(self, x: Tensor) -> Tensor:
        """Raise x to the lower bound, and take the light that this adds from its surroundings."""
        light = x - self.lower
        if not light.min() < 0:
            return x
        kept = light.clamp_min(0)
        added, held = (local_mean(part, self.model.reach) for part in (kept - light, kept))
        return x.maximum(self.lower) - kept * safe_ratio(added, held).clamp_max(1)

    def fit(
        self,
        z: Tensor,
        rho: float,
        *,
        accuracy: float,
        power: float = 1.0,
        residual: Tensor | None = None,
        after: Fit | None = None,
        tied: bool = False,
    ) -> Fit:
        """argmin ‖A x − y‖²_weights + ρ ‖(x − z) / s‖², where s is ``spread(power)``.

        With ``tied``, a mosaic's colours are weighed by their covariance, `shared_detail`.
        ``accuracy`` is about the rms error in x / s. The ``residual`` of z, and the step that this
        one comes ``after``, save work.
        """
        residual = self.residual(z) if residual is None else residual
        uneven: dict[str, Any] = {}
        if self.grain is not None:
            uneven = {"covariance": (self._spread ** (2 * power)).mul, "size": self.grain**power}
        if tied and self.model.sampling.tile is not None:
            s = 1 if self.grain is None else self._spread**power
            loose = tensor_like(piecewise_linear(self.sigma, _LOOSENING, (0, 1)), z)
            uneven["covariance"] = lambda x: s * shared_detail(s * x).lerp(s * x, loose)
        step = self.correction(residual, rho, accuracy=accuracy, after=after, **uneven)
        return step._replace(x=z + step.x)

    def correction(
        self,
        residual: Tensor,
        rho: float,
        *,
        accuracy: float,
        covariance: Linear = lambda x: x,
        spectrum: Linear | None = None,
        size: Tensor | None = None,
        after: Fit | None = None,
    ) -> Fit:
        """C Aᵀ (A C Aᵀ + ρ V)⁻¹ residual, without the clipped pixels that are satisfied.

        To precondition it, ``spectrum`` gives that of C from f², and ``size`` is the local standard
        deviation of C, as a map over the sensor.
        """
        model, weights = self.model, self.weights_at(residual)
        used, damping = weights > 0, over(rho, weights)
        finite = torch.where(used, damping, 0)

        def system(u: Tensor) -> Tensor:
            return model.A(covariance(model.At(u))).add_(self.damped(u, finite))

        scale = 1.0 if size is None else size

        def solve(residual: Tensor, start: Tensor | None) -> Solution:
            local = model.preconditioner(damping / scale**2, spectrum)
            return conjugate_gradients(
                system,
                residual,
                lambda r: local(r / scale) / scale if local else r * weights / rho,
                accuracy=accuracy * (self.frames * self.start.numel()) ** 0.5,
                steps=self.frames * (_MOST_PLAIN_STEPS if model.power is None else _MOST_STEPS),
                start=start,
            )

        start = None if after is None or after.dual is None else after.dual * used
        solution = recomputed(solve, residual, start)
        model.tally["inner_steps"] += solution.steps
        return Fit(covariance(model.At(solution.u)), solution.u, solution.converged)


def over(rho: Tensor | float, weights: Tensor) -> Tensor:
    """ρ / weights. It is infinite where a pixel is left out, and has no gradient there."""
    return torch.where(weights > 0, safe_ratio(tensor_like(rho, weights), weights), torch.inf)


def shared_detail(x: Tensor) -> Tensor:
    """The covariance of R, G and B, by which each pixel of a mosaic tells of all three.

    Brightness varies at every scale, and the differences between the colours mainly at large ones.
    """
    sides, brightness = x.shape[2:], x.mean(1, keepdim=True)
    f2 = (fftfreq(sides[0])[:, None] ** 2 + rfftfreq(sides[1]) ** 2).to(x)
    share = _FINE_COLOUR + (1 - _FINE_COLOUR) / (1 + f2 / _COLOUR_CORNER**2)
    return _BRIGHTNESS * (brightness + irfft2(rfft2(x - brightness) * share, sides))


def rms(x: Tensor) -> float:
    return float(x.detach().square().mean().sqrt())


def local_mean(x: Tensor, reach: int) -> Tensor:
    """A smooth average over about ``reach`` pixels each way, at the same cost for any reach."""
    axes = x.ndim - 2
    coarse = F.interpolate(x, [-(-n // reach) for n in x.shape[2:]], mode="area")
    coarse = F.pad(coarse, (1, 1) * axes, "replicate")
    for axis in range(2, x.ndim):
        coarse = coarse.unfold(axis, 3, 1).mean(-1)
    return F.interpolate(coarse, x.shape[2:], mode=("linear", "bilinear", "trilinear")[axes - 1])
