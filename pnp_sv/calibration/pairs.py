"""An operator from sharp and blurred images of the same scenes."""

import math
import time
from dataclasses import replace
from itertools import count
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.calibration.least_squares import NodeModel, Pairs
from pnp_sv.calibration.search import Fit, Progress, search
from pnp_sv.channels import channels_last
from pnp_sv.physics import ShiftVaryingBlur, ShiftVaryingNeuralOperator
from pnp_sv.physics.boundary import Margin
from pnp_sv.physics.checks import real_tensor
from pnp_sv.physics.neural import upsample

# The preconditioner is a dense matrix over a PSF's taps: 0.8 GB at this size.
MAX_PSF_SIZE = 101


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
    seconds: float = 60,
    steps: int | None = None,
    seed: int = 0,
    progress: Progress = lambda fraction: None,
) -> ShiftVaryingNeuralOperator:
    """Fit ``blurred ≈ A sharp + offset`` to ``(N, H, W)`` or ``(N, C, H, W)`` pairs.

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
            16 unless one is given.
    """
    x, y = _checked(sharp, blurred, psf_size)
    if method not in ("structured", "adam") or (method == "structured" and layers != 1):
        raise ValueError(
            f"got method={method!r} and layers={layers}; use 'structured' or, for several "
            "layers, 'adam'"
        )
    if (rank is not None and rank < 1) or max_parameters < psf_size**2 + 5:
        raise ValueError(
            f"got rank={rank} and max_parameters={max_parameters}; allow at least one term"
        )
    # Unit scale, for single precision's sake.
    x_unit, y_unit = (values.abs().amax((0, 2, 3), keepdim=True) for values in (x, y))
    x, y = (x / x_unit).float(), (y / y_unit).float()
    rng = np.random.default_rng(seed)
    used, held = _split(_mirrored(x, y, psf_size), rng)
    margin = used.margin

    if method == "adam":
        start = ShiftVaryingNeuralOperator.untrained(
            margin.frame,
            psf_size=psf_size,
            rank=rank or 16,
            layers=layers,
            downsample=downsample,
            channels=x.shape[1],
            seed=seed,
        )
        arguments = _adam(start, used, seconds, steps, rng, progress).arguments()
        scored = held.weights
    else:
        fits: list[Fit] = []

        def report(share: float) -> None:
            progress((len(fits) + share) / x.shape[1])

        for c in range(x.shape[1]):
            fits.append(search(used.channel(c), held.channel(c), rank, max_parameters, report))
        arguments, scored = _joined(fits) | {"shape": margin.frame}, held.weights * fits[0].trust

    physics = ShiftVaryingNeuralOperator.rebuild(arguments)
    offset = torch.tensor(physics.offset)
    residual = held.frames - physics.A(margin.crop(held.scenes)) - offset.view(-1, 1, 1)
    mse = (scored * residual**2).sum((0, 2, 3)) / scored.sum()
    noise = torch.tensor([_noise_variance(plane, scored) for plane in residual.unbind(1)])
    spread = y.amax((0, 2, 3)) - y.amin((0, 2, 3))
    arguments["kernels"][0] *= (y_unit / x_unit).float()
    arguments["offset"] = (offset * y_unit.flatten()).tolist()
    arguments["error"] = min(float(((mse - noise).clamp_min(0) / spread**2).mean().sqrt()), 0.5)
    arguments["report"] = {
        "pairs": len(x),
        "held_out_mse": float((mse * y_unit.flatten() ** 2).mean()),
        "noise_variance": float((noise * y_unit.flatten() ** 2).mean()),
        "rank": physics.kernels.shape[1],
        "parameters": physics.parameter_count,
    }
    return ShiftVaryingNeuralOperator.rebuild(arguments)


def best_single_psf(sharp: Any, blurred: Any, psf_size: int = 25) -> ShiftVaryingBlur:
    """The one PSF that explains the pairs best, as a baseline for `learn_operator`."""
    x, y = (part.float().flatten(0, 1)[:, None] for part in _checked(sharp, blurred, psf_size))
    model = NodeModel(_mirrored(x, y, psf_size), (1, 1))
    psf = model.improve(torch.zeros(1, psf_size, psf_size), 20)
    return ShiftVaryingBlur.rebuild({"psfs": psf, "shape": x.shape[2:], "normalize": False})


def _stack(images: Any, name: str) -> Tensor:
    if isinstance(images, list | tuple):
        if len(shapes := {tuple(np.shape(image)) for image in images}) > 1:
            raise ValueError(f"got {name} of shapes {sorted(shapes)}; all must have one size")
        images = np.array([np.asarray(image) for image in images])
    stack = real_tensor(images, name).detach().cpu().double()
    if stack.ndim not in (2, 3, 4):
        raise ValueError(
            f"got {name} of shape {tuple(stack.shape)}; give (N, H, W) or (N, C, H, W)"
        )
    if channels_last(stack.shape[1:]):
        stack = stack.movedim(3, 1)
    return stack if stack.ndim == 4 else stack.reshape(-1, 1, *stack.shape[-2:])


def _checked(sharp: Any, blurred: Any, psf_size: int) -> tuple[Tensor, Tensor]:
    x, y = _stack(sharp, "sharp images"), _stack(blurred, "blurred images")
    if x.shape != y.shape:
        raise ValueError(
            f"got sharp images of shape {tuple(x.shape)} and blurred ones of "
            f"{tuple(y.shape)}; they must match"
        )
    largest = min(MAX_PSF_SIZE, min(x.shape[2:]) * 2 // 3)
    if not 1 <= psf_size <= largest:
        raise ValueError(f"got psf_size={psf_size}; for these images give 1 to {largest}")
    if min(values.std((2, 3)).amax(0).min() for values in (x, y)) == 0:
        raise ValueError("a channel of the images is blank, so it shows nothing of the blur")
    return x, y


def _mirrored(x: Tensor, y: Tensor, psf_size: int) -> Pairs:
    margin = Margin((x.shape[2], x.shape[3]), (psf_size, psf_size))
    return Pairs(margin.extend(x, "reflect"), y, torch.ones_like(y[:, :1]), margin)


def _split(pairs: Pairs, rng: np.random.Generator) -> tuple[Pairs, Pairs]:
    """Hold out one pair in eight or, where pairs are too few, scattered pixels of each."""
    if (total := len(pairs.frames)) >= 6:
        order, kept = rng.permutation(total).tolist(), math.ceil(total / 8)
        return pairs[order[kept:]], pairs[order[:kept]]
    held = torch.from_numpy(rng.random(pairs.weights.shape) < 0.06).float()
    return replace(pairs, weights=1 - held), replace(pairs, weights=held)


def _adam(
    physics: ShiftVaryingNeuralOperator,
    pairs: Pairs,
    seconds: float,
    steps: int | None,
    rng: np.random.Generator,
    progress: Progress,
) -> ShiftVaryingNeuralOperator:
    """The learning rates fall linearly over the time given. Kernel taps are small, so theirs is."""
    physics.requires_grad_()
    rates = {"kernels": 0.5 * float(physics.kernels.detach().mean()), "before": 0.02, "after": 0.02}
    optimiser = torch.optim.Adam([{"params": [getattr(physics, name)]} for name in rates])
    started = time.perf_counter()
    for step in count():
        if (spent := step / steps if steps else (time.perf_counter() - started) / seconds) >= 1:
            break
        for group, rate in zip(optimiser.param_groups, rates.values(), strict=True):
            group["lr"] = rate * (1 - spent)
        batch = pairs[rng.integers(len(pairs.frames), size=1).tolist()]
        optimiser.zero_grad()
        batch.error(physics.A(pairs.margin.crop(batch.scenes)), 0).backward()
        optimiser.step()
        progress(spent)
    return physics.requires_grad_(False)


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
    finest, inner = residual.diff(2, 1).diff(2, 2), weights[:, 0, 1:-1, 1:-1]
    return float((inner * finest**2).sum() / inner.sum().clamp_min(1e-30)) / 6**2
