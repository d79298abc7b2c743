"""An operator from sharp and blurred images of the same scenes."""

import math
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.calibration.pairs.adam import Recipe
from pnp_sv.calibration.pairs.least_squares import NodeModel
from pnp_sv.calibration.pairs.search import Fit, Progress, search
from pnp_sv.calibration.pairs.stored import Pairs, stored
from pnp_sv.physics import ShiftVaryingBlur, ShiftVaryingNeuralOperator
from pnp_sv.physics.boundary import Margin
from pnp_sv.physics.neural import upsample

# The preconditioner decomposes a dense matrix of up to 17 times this side.
MAX_PSF_SIZE = 257


def learn_operator(
    sharp: Any,
    blurred: Any,
    psf_size: int = 25,
    *,
    rank: int | None = None,
    max_parameters: int = 2_000_000,
    method: Literal["structured", "adam"] = "structured",
    layers: int = 1,
    downsample: int = 16,
    seconds: float = 120,
    steps: int | None = None,
    seed: int = 0,
    progress: Progress = lambda fraction: None,
) -> ShiftVaryingNeuralOperator:
    """Fit ``blurred ≈ A sharp + offset`` to ``(N, H, W)`` or ``(N, C, H, W)`` pairs.

    Each set may be any iterable of images, such as a generator, or an array that is on disk. It is
    read once, into a temporary file, so the pairs need not fit in memory.

    Any gain between the two sets stays in the operator, so restored images come out in the units
    of ``sharp``. The result's ``report`` gives its error on pairs that were held out.

    Args:
        psf_size: The side of the box that holds the PSFs.
        rank: The number of terms. By default it is chosen on the held-out pairs, as is the
            resolution of the maps.
        max_parameters: The most numbers to store for each channel.
        method: ``"structured"`` solves for PSFs on a grid, takes their SVD and refines that.
            ``"adam"`` is the paper's recipe, from a random start. It runs for ``seconds``, or
            repeatably for ``steps``, and takes ``layers`` and ``downsample``. Its ``rank`` is
            4 unless one is given.
    """
    if method not in ("structured", "adam") or (method == "structured" and layers != 1):
        raise ValueError(
            f"got method={method!r} and layers={layers}; use 'structured' or, for several "
            "layers, 'adam'"
        )
    if (rank is not None and rank < 1) or max_parameters < psf_size**2 + 5:
        raise ValueError(
            f"got rank={rank} and max_parameters={max_parameters}; allow at least one term"
        )
    pairs, x_unit, y_unit = checked_pairs(sharp, blurred, psf_size)
    (used, held), margin = split(pairs, seed), pairs.margin
    channels = pairs.sharp.shape[1]

    if method == "adam":
        recipe = Recipe(rank=rank or Recipe.rank, layers=layers, downsample=downsample)
        fitted = recipe.fit(used, seconds=seconds, steps=steps, seed=seed, progress=progress)
        arguments = fitted.arguments()
    else:
        fits: list[Fit] = []

        def report(share: float) -> None:
            progress((len(fits) + share) / channels)

        for c in range(channels):
            fits.append(search(used.channel(c), held.channel(c), rank, max_parameters, report))
        arguments = _joined(fits) | {"shape": margin.frame}
        held = replace(held, weights=held.weights * fits[0].trust)

    physics = ShiftVaryingNeuralOperator.rebuild(arguments)
    offset = torch.tensor(physics.offset)
    residual = held.frames - physics.A(held.sharp[held.chosen]) - offset.view(-1, 1, 1)
    mse = torch.stack([held.mean(plane**2) for plane in residual.unbind(1)])
    noise = torch.tensor([_noise_variance(plane, held.weights) for plane in residual.unbind(1)])
    noise = noise.minimum(mse)
    spread = pairs.blurred.amax((0, 2, 3)) - pairs.blurred.amin((0, 2, 3))
    arguments["kernels"][0] *= y_unit / x_unit
    arguments["offset"] = (offset * y_unit.flatten()).tolist()
    arguments["error"] = min(float(((mse - noise) / spread**2).mean().sqrt()), 0.5)
    arguments["report"] = {
        "pairs": len(pairs),
        "held_out_mse": float((mse * y_unit.flatten() ** 2).mean()),
        "noise_variance": float((noise * y_unit.flatten() ** 2).mean()),
        "rank": physics.kernels.shape[1],
        "parameters": physics.parameter_count,
    }
    return ShiftVaryingNeuralOperator.rebuild(arguments)


def best_single_psf(sharp: Any, blurred: Any, psf_size: int = 25) -> ShiftVaryingBlur:
    """The one PSF that explains the pairs best, as a baseline for `learn_operator`."""
    pairs, x_unit, y_unit = checked_pairs(sharp, blurred, psf_size)
    # All channels share the PSF, and so need one unit.
    x, y = (
        images.mul_(unit / unit.max()).flatten(0, 1)[:, None]
        for images, unit in [(pairs.sharp, x_unit), (pairs.blurred, y_unit)]
    )
    model = NodeModel(replace(pairs, sharp=x, blurred=y, chosen=list(range(len(x)))), (1, 1))
    psf = model.improve(torch.zeros(1, psf_size, psf_size), 40) * y_unit.max() / x_unit.max()
    return ShiftVaryingBlur.rebuild({"psfs": psf, "shape": x.shape[2:], "normalize": False})


def checked_pairs(sharp: Any, blurred: Any, psf_size: int) -> tuple[Pairs, Tensor, Tensor]:
    """The pairs at a peak of 1, for single precision's sake, and the units of the two sets."""
    (x, x_unit), (y, y_unit) = stored(sharp, blurred)
    frame = x.shape[2], x.shape[3]
    largest = min(MAX_PSF_SIZE, min(frame) * 2 // 3)
    if not 1 <= psf_size <= largest:
        raise ValueError(f"got psf_size={psf_size}; for these images give 1 to {largest}")
    margin = Margin(frame, (psf_size, psf_size))
    return Pairs(x, y, list(range(len(x))), torch.ones(frame), margin), x_unit, y_unit


def split(pairs: Pairs, seed: int) -> tuple[Pairs, Pairs]:
    """Hold out one pair in eight, up to a sample. Where pairs are too few, scattered pixels."""
    rng = np.random.default_rng(seed)
    if len(pairs) >= 6:
        pairs = replace(pairs, chosen=rng.permutation(len(pairs)).tolist())
        held = pairs[: math.ceil(len(pairs) / 8)].sample()
        return pairs[len(held) :], held
    hidden = torch.from_numpy(rng.random(pairs.margin.frame) < 0.06).float()
    return replace(pairs, weights=1 - hidden), replace(pairs, weights=hidden)


def _joined(fits: list[Fit]) -> dict[str, Any]:
    """Each channel's factors as ``(1, R, C, ·, ·)``, filled up to one rank and resolution."""
    rank, arguments = max(fit.factors.rank for fit in fits), {}
    for name in ("kernels", "before", "after"):
        parts = [getattr(fit.factors, name) for fit in fits]
        finest = max(part.shape[1:] for part in parts)
        filled = [F.pad(upsample(p, finest), (0, 0, 0, 0, 0, rank - len(p))) for p in parts]
        arguments[name] = torch.stack(filled, 1)[None]
    return arguments | {"offset": [fit.offset for fit in fits], "boundary": fits[0].boundary}


def _noise_variance(residual: Tensor, weights: Tensor) -> float:
    """The white part of ``(N, H, W)`` residuals. The rest is the operator's."""
    # A second difference along each axis leaves white noise 6² times its variance, and little else.
    finest, inner = residual.diff(2, 1).diff(2, 2), weights[1:-1, 1:-1]
    return float((inner * finest**2).mean() / inner.mean().clamp_min(1e-30)) / 6**2
