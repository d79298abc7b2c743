"""What a network that was trained inside DPIR makes of the solver's `Stage`.

The features' scales and limits are heuristics, and saved weights depend on them.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.base.devices import tensor_like
from pnp_sv.base.gradients import Scalar, as_scalar
from pnp_sv.denoisers.prior import Guide, Stage

_STAGE_FEATURES, _STEP_FEATURES, _HIDDEN_WIDTH = 9, 2, 64
# A feature goes no further than this, which is about as far as it went in training.
_FEATURE_LIMIT = 2.5
# The learned factors on ρ and on σ lie between the exponentials of minus and plus this.
_LOG_FACTOR_LIMIT = 2.0


class Conditioning(nn.Module):
    """Two small perceptrons. One sets each data step's penalty, and one adapts a U-Net to it.

    Args:
        widths: The number of channels at each level of the U-Net.
        axes: The number of spatial axes.
    """

    def __init__(self, widths: Sequence[int], axes: int) -> None:
        super().__init__()
        self.widths, self.axes = list(widths), axes
        self.penalty = _perceptron(_STAGE_FEATURES, 1)
        self.biases = _perceptron(_STAGE_FEATURES + _STEP_FEATURES, 1 + sum(widths))

    def penalty_factor(self, stage: Stage) -> Scalar:
        """The factor on the usual ρ. Outside training it is one number, in double precision."""
        noise = stage.noise
        is_batch = isinstance(noise, Tensor) and noise.ndim > 0
        like = noise if is_batch else torch.zeros((), dtype=torch.float64, device="cpu")
        weights = [weight.to(like) for weight in self.penalty.parameters()]
        hidden = F.silu(F.linear(_as_rows(self._features(stage, like), like), *weights[:2]))
        factor = _bounded_factor(F.linear(hidden, *weights[2:])).view(like.shape)
        return factor if is_batch else as_scalar(factor)

    def forward(self, sigma: Tensor, guide: Guide | None) -> tuple[Tensor, list[Tensor]]:
        """The error that the network expects in x, given the solver's σ, and each level's bias."""
        if guide is None:
            return sigma, []
        noise, rho = (tensor_like(value, sigma) for value in (guide.stage.noise, guide.rho))
        step_features = (sigma / noise).log() / 3 - 0.5, (rho / 0.01).log() / 3
        outputs = self.biases(
            _as_rows([*self._features(guide.stage, sigma), *step_features], sigma)
        )
        log_factor, *biases = outputs[..., *[None] * self.axes].split([1, *self.widths], 1)
        return sigma * _bounded_factor(log_factor), biases

    @torch.no_grad()
    def start_linear(self, matrix: Tensor, error_ratio: float) -> None:
        """Begin with a constant factor on σ, and with the first bias that a guided `BandNet` has.

        That is a ``matrix`` times 1, ½ log(σ / noise), ½ log(noise / 0.01) and whether it is last.
        """
        first, _, last = self.biases
        constant, of_sigma, of_noise, of_last = matrix.T
        level = slice(1, 1 + len(matrix))
        last.bias[0] = _LOG_FACTOR_LIMIT * math.atanh(math.log(error_ratio) / _LOG_FACTOR_LIMIT)
        last.bias[level] = constant + 0.75 * of_sigma
        slopes = {_STAGE_FEATURES: 1.5 * of_sigma, 4: of_noise, 2: of_last}
        # Each feature x passes through two hidden units unchanged, as SiLU(x) − SiLU(−x).
        for unit, ((feature, slope), sign) in enumerate(product(slopes.items(), (1, -1))):
            first.weight[unit], first.bias[unit] = 0, 0
            first.weight[unit, feature] = sign
            last.weight[level, unit] = sign * slope

    def _features(self, stage: Stage, like: Tensor) -> list[Any]:
        noise, area, error = (
            tensor_like(value, like) for value in (stage.noise, stage.psf_area, stage.psf_error)
        )
        return [
            2 * stage.iteration / max(stage.iterations - 1, 1) - 1,
            stage.iteration == 0,
            stage.is_last,
            6 / stage.iterations - 1,
            (noise / 0.01).log() / 2,
            area.log() / self.axes - 1.8,
            (error / 0.04).log1p(),
            error > 0,
            2 * (1 - stage.coverage),
        ]


def _as_rows(features: Sequence[Any], like: Tensor) -> Tensor:
    """One row for each image, or a single row if they all have the same features."""
    columns = [tensor_like(feature, like).reshape(-1) for feature in features]
    return torch.stack(torch.broadcast_tensors(*columns), 1).clamp(-_FEATURE_LIMIT, _FEATURE_LIMIT)


def _perceptron(inputs: int, outputs: int) -> Any:
    """Two layers, which begin by giving zeros."""
    last = nn.Linear(_HIDDEN_WIDTH, outputs)
    for weight in last.parameters():
        nn.init.zeros_(weight)
    return nn.Sequential(nn.Linear(inputs, _HIDDEN_WIDTH), nn.SiLU(), last)


def _bounded_factor(logarithm: Tensor) -> Tensor:
    exact = logarithm.to(torch.promote_types(logarithm.dtype, torch.float32))
    return (_LOG_FACTOR_LIMIT * torch.tanh(exact / _LOG_FACTOR_LIMIT)).exp()
