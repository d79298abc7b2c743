"""`learn_operator`: check the pairs, fit an operator, and measure its error on held-out data."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.calibration.model_error import MAX_MODEL_ERROR
from pnp_sv.calibration.pairs.adam import AdamRecipe
from pnp_sv.calibration.pairs.image_pairs import ImagePairs, store_on_disk
from pnp_sv.calibration.pairs.least_squares import PSFRegression
from pnp_sv.calibration.pairs.structured import StructuredFit, fit_structured
from pnp_sv.calibration.result import PairsReport
from pnp_sv.physics import ShiftVaryingBlur, ShiftVaryingNeuralOperator
from pnp_sv.physics.boundary import Margin
from pnp_sv.physics.export import returns_linear_physics
from pnp_sv.physics.neural import upsample

# The preconditioner decomposes a dense matrix of up to 17 times this side, which limits it.
_MAX_PSF_SIZE = 257
# From this many pairs on, one in eight is held out. With fewer, a fraction of the pixels is.
# All three numbers are heuristics.
_MIN_PAIRS_TO_SPLIT = 6
_PAIRS_PER_HELD_OUT = 8
_HELD_OUT_PIXELS = 0.06


@returns_linear_physics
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
    progress: Callable[[float], object] = lambda fraction: None,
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
        max_parameters: The most parameters to store for each channel.
        method: ``"structured"`` solves for PSFs on a grid, takes their SVD and refines that.
            ``"adam"`` is the paper's recipe, from a random start. It runs for ``seconds``, or
            repeatably for ``steps``, and takes ``layers`` and ``downsample``. Its ``rank`` is
            4 unless one is given.
        progress: A function that is called with the fraction of the work that is done.
    """
    if method not in ("structured", "adam") or (method == "structured" and layers != 1):
        raise ValueError(
            f"got method={method!r} and layers={layers}; use 'structured' or, for several "
            "layers, 'adam'"
        )
    # The smallest term has a kernel, a 2×2 map on one side and a constant on the other.
    if (rank is not None and rank < 1) or max_parameters < psf_size**2 + 5:
        raise ValueError(
            f"got rank={rank} and max_parameters={max_parameters}; allow at least one term"
        )
    pairs, sharp_peak, blurred_peak = prepare_pairs(sharp, blurred, psf_size)
    training, held_out = _hold_out(pairs, seed)
    channels = pairs.sharp.shape[1]

    if method == "adam":
        recipe = AdamRecipe(rank=rank or AdamRecipe.rank, layers=layers, downsample=downsample)
        trained = recipe.fit(training, seconds=seconds, steps=steps, seed=seed, progress=progress)
        arguments = trained.arguments()
    else:

        def fit_channel(index: int) -> StructuredFit:
            return fit_structured(
                training.channel(index),
                held_out.channel(index),
                rank,
                max_parameters,
                progress=lambda fraction: progress((index + fraction) / channels),
            )

        fits = [fit_channel(index) for index in range(channels)]
        arguments = _stack_channels(fits) | {"shape": pairs.margin.frame}
        held_out = replace(held_out, weights=held_out.weights * fits[0].border_weights)

    physics = ShiftVaryingNeuralOperator.rebuild(arguments)
    mse, noise_variance = _held_out_errors(physics, held_out)
    data_range = pairs.blurred.amax((0, 2, 3)) - pairs.blurred.amin((0, 2, 3))
    model_error = float(((mse - noise_variance) / data_range**2).mean().sqrt())

    # The fit was made at peaks of 1. The first layer's kernels take up the user's units.
    arguments["kernels"][0] *= blurred_peak / sharp_peak
    unit = blurred_peak.flatten()
    arguments["offset"] = (torch.tensor(physics.offset) * unit).tolist()
    arguments["error"] = min(model_error, MAX_MODEL_ERROR)
    arguments["report"] = PairsReport(
        pairs=len(pairs),
        held_out_mse=float((mse * unit**2).mean()),
        noise_variance=float((noise_variance * unit**2).mean()),
        rank=physics.kernels.shape[1],
        parameters=physics.parameter_count,
    )
    return ShiftVaryingNeuralOperator.rebuild(arguments)


def best_single_psf(sharp: Any, blurred: Any, psf_size: int = 25) -> ShiftVaryingBlur:
    """The shift-invariant blur that fits the pairs best, as a baseline for `learn_operator`."""
    pairs, sharp_peak, blurred_peak = prepare_pairs(sharp, blurred, psf_size)

    def as_gray_images(images: Tensor, peak: Tensor) -> Tensor:
        # All channels share the PSF, so they need a common unit.
        return images.mul_(peak / peak.max()).flatten(0, 1)[:, None]

    x = as_gray_images(pairs.sharp, sharp_peak)
    y = as_gray_images(pairs.blurred, blurred_peak)
    gray_pairs = replace(pairs, sharp=x, blurred=y, indices=list(range(len(x))))
    psf = PSFRegression(gray_pairs, (1, 1)).solve(torch.zeros(1, psf_size, psf_size), steps=40)
    psf = psf * blurred_peak.max() / sharp_peak.max()
    return ShiftVaryingBlur.rebuild({"psfs": psf, "shape": x.shape[2:], "normalize": False})


def prepare_pairs(sharp: Any, blurred: Any, psf_size: int) -> tuple[ImagePairs, Tensor, Tensor]:
    """Check and store the user's images, and scale each channel to a peak of 1.

    That scale suits single precision and the fits' thresholds. The two tensors that are returned
    with the pairs are the ``(C, 1, 1)`` peaks of the sharp set and of the blurred one.
    """
    x, y = store_on_disk(sharp, blurred)
    sharp_peak, blurred_peak = _channel_peaks(x), _channel_peaks(y)
    frame = x.shape[2], x.shape[3]
    largest = min(_MAX_PSF_SIZE, min(frame) * 2 // 3)
    if not 1 <= psf_size <= largest:
        raise ValueError(f"got psf_size={psf_size}; for these images give 1 to {largest}")
    pairs = ImagePairs(
        sharp=x.div_(sharp_peak),
        blurred=y.div_(blurred_peak),
        indices=list(range(len(x))),
        weights=torch.ones(frame),
        margin=Margin(frame, (psf_size, psf_size)),
    )
    return pairs, sharp_peak, blurred_peak


def _channel_peaks(images: Tensor) -> Tensor:
    """The largest magnitude in each channel of ``(N, C, H, W)`` images, as ``(C, 1, 1)``."""
    low, high = images.amin((2, 3)), images.amax((2, 3))
    if not (high > low).any(0).all():
        raise ValueError("a channel of the images is blank, so it shows nothing of the blur")
    return high.maximum(-low).amax(0).view(-1, 1, 1)


def _hold_out(pairs: ImagePairs, seed: int) -> tuple[ImagePairs, ImagePairs]:
    """Split the data at random into a training part, and a held-out part that fits in memory."""
    rng = np.random.default_rng(seed)
    if len(pairs) >= _MIN_PAIRS_TO_SPLIT:
        pairs = replace(pairs, indices=rng.permutation(len(pairs)).tolist())
        held_out = pairs[: math.ceil(len(pairs) / _PAIRS_PER_HELD_OUT)].subset()
        return pairs[len(held_out) :], held_out
    mask = torch.from_numpy(rng.random(pairs.margin.frame) < _HELD_OUT_PIXELS).float()
    return replace(pairs, weights=1 - mask), replace(pairs, weights=mask)


def _stack_channels(fits: list[StructuredFit]) -> dict[str, Any]:
    """The arguments of a one-layer operator, with each factor as ``(1, R, C, rows, cols)``.

    All channels are brought to the finest resolution, and padded with zeros to the highest rank.
    """
    rank = max(fit.terms.rank for fit in fits)
    arguments = {}
    for name in "kernels", "before", "after":
        factors = [getattr(fit.terms, name) for fit in fits]
        finest = max(factor.shape[1:] for factor in factors)
        factors = [upsample(factor, finest) for factor in factors]
        factors = [F.pad(factor, (0, 0, 0, 0, 0, rank - len(factor))) for factor in factors]
        arguments[name] = torch.stack(factors, 1)[None]
    return arguments | {"offset": [fit.offset for fit in fits], "boundary": fits[0].boundary}


def _held_out_errors(
    physics: ShiftVaryingNeuralOperator, held_out: ImagePairs
) -> tuple[Tensor, Tensor]:
    """Each channel's MSE, and the part of it that is white noise. The rest is model error."""
    predicted = physics.A(held_out.sharp[held_out.indices])
    residual = held_out.frames - predicted - torch.tensor(physics.offset).view(-1, 1, 1)
    channels = residual.unbind(1)
    mse = torch.stack([held_out.weighted_mean(channel**2) for channel in channels])
    noise = torch.tensor([_white_variance(channel, held_out.weights) for channel in channels])
    return mse, noise.minimum(mse)


def _white_variance(residual: Tensor, weights: Tensor) -> float:
    """The variance of the white noise in ``(N, H, W)`` images that are otherwise smooth."""
    # A second difference along each axis gives white noise 6² times its variance, and removes
    # nearly all else.
    differences = residual.diff(2, 1).diff(2, 2)
    weights = weights[1:-1, 1:-1]
    return float((weights * differences**2).mean() / weights.mean().clamp_min(1e-30)) / 6**2
