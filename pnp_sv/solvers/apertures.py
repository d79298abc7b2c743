"""The light of faint sources, which a prior cannot tell from noise and leaves in the residual.

No estimate keeps the light of a source near the noise without keeping the noise of its aperture.
The residual is therefore put back at that scale where the measurement shows sources: around each
one that stands clear of the noise, and everywhere if faint ones are more common than chance allows.
"""

import math
from functools import partial, reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.base.filters import FWHM, smooth
from pnp_sv.base.gradients import self_adjoint, without_gradient
from pnp_sv.solvers.problem import Problem, local_mean

# Each pair holds the value at which something does not count, and that at which it counts in full.
# The height of a source in standard deviations of a matched filter: alone, and in a population.
_CLEAR, _FAINT = (3.8, 4.8), (2.5, 4.2)
# How far it falls on two opposite sides. Along an edge it does not.
_FALL = 0.55, 0.75
_COMPACT = 0.8  # About the share of a faint source's high pixels that fall so.
# The excess of bright places over dark ones in its standard deviations.
_EXCESS = 1.25, 2.5
# Bright points make faint ones this likely, even if the excess does not show them.
_BESIDE_POINTS = 0.75
# Noise makes up to this share of an image count as dark. Any more is texture.
_BY_CHANCE = 0.002
# Without sources, bright and dark differ by these shares of the dark: in photon noise, in texture.
_SKEW, _TEXTURE = 0.08, 0.4
# The light comes back in a Gaussian so many times as wide as the PSF, and at least so many pixels.
_WIDER, _NARROWEST = 1.1, 1.1
# A prior draws a point this many times as wide as the PSF, up to a height from which it is sharp.
_DRAWN, _SHARP = 0.7, (14, 28)
# The residual is deblurred where the PSF passes more than this share of the power, or that.
_RHO, _LEAST_RHO = 0.03, 0.005
# A residual beyond so many standard deviations is a misfit, and no faint source.
_LARGEST = 5
# A pixel with this share of its usual weight gives back all its light.
_TRUSTED = 0.5


def with_faint_light(problem: Problem, x: Tensor, has_points: bool, resolution: float) -> Tensor:
    """A 2-D ``x``, with what its residual holds in apertures. The problem is without the points.

    The result will be seen through a Gaussian whose FWHM is the ``resolution``.
    """
    model = problem.model
    spread = round(without_gradient(model.spot_radius), 1) / 2  # The σ of a Gaussian PSF.
    heights = _heights(problem, max(round(8 * spread), 5))
    peaks, dips = _compact(heights, max(4 * spread, 3))

    core = min(model.core_width, spread)
    evidence = _ramp(_excess(heights, peaks, dips, core), *_EXCESS)
    population = evidence.clamp_min(_BESIDE_POINTS * has_points)
    # Gathering the light of a PSF's halo brings much more noise, so it takes evidence.
    sure = round(without_gradient(evidence), 1)
    size, rho = spread + sure * (core - spread), _RHO * (_LEAST_RHO / _RHO) ** sure
    width, drawn = max(_WIDER * size, _NARROWEST), _DRAWN * size
    width = max(width**2 - (resolution / FWHM) ** 2, width**2 / 2) ** 0.5

    limit = _LARGEST * problem.sigma * problem.weights.clamp_min(1e-6).rsqrt()
    residual = problem.residual(x).clamp(-limit, limit) / _sites(problem)
    share = (population + _around(peaks * _ramp(heights, *_CLEAR), width)).clamp_max(1)
    light = share * _deblurred(problem, residual, math.hypot(width, drawn), rho)
    if population > 0:
        # A point that is drawn too wide leaves a core and a dark ring in the residual, which would
        # raise a small aperture's sum. This term cancels them.
        faint = 1 - _around(_ramp(heights.abs(), *_SHARP), width)
        light = light + population * faint * _smooth(_smooth(x, drawn) - x, width)
    return problem.project(x + light)


def _heights(problem: Problem, reach: int) -> Tensor:
    """A matched filter over the scene, in its standard deviations, above a ground of that reach."""
    model, detail = problem.model, problem.y - local_mean(problem.y, reach)
    response = model.At(detail * problem.weights).sum(1, keepdim=True)
    precision = (problem.weights * _sites(problem)).sum(1, keepdim=True)
    if precision.numel() > 1:
        precision = model.to_scene(precision.expand_as(detail))[:, :1].clamp_min(0.1)
    passed = model.white_power.to(response)
    passed = F.interpolate(passed, response.shape[2:], mode="bilinear", align_corners=True)
    return response / (passed * precision).clamp_min(1e-12).sqrt() / problem.sigma


def _sites(problem: Problem) -> Tensor:
    """The share of the pixels that each channel has."""
    return problem.y.new_tensor(problem.model.sampling.sites.mean((1, 2))).view(1, -1, 1, 1)


def _compact(heights: Tensor, reach: float) -> tuple[Tensor, Tensor]:
    """How far each place is higher than all sides at that ``reach``, and how far lower."""
    straight, slanted = round(reach), round(reach / 2**0.5)
    steps = (straight, 0), (0, straight), (slanted, slanted), (slanted, -slanted)
    sides = [heights.roll((a, b), (2, 3)) + heights.roll((-a, -b), (2, 3)) for a, b in steps]
    size = 2 * heights.abs().clamp_min(_FAINT[0])
    highest, lowest = (reduce(pick, sides) / size for pick in (torch.maximum, torch.minimum))
    return _ramp(1 - highest, *_FALL), _ramp(1 + lowest, *_FALL)


def _excess(heights: Tensor, peaks: Tensor, dips: Tensor, core: float) -> Tensor:
    """That of peaks over dips, in standard deviations. Noise and texture have as many of each."""
    high, low = _ramp(heights, *_FAINT), _ramp(-heights, *_FAINT)
    # It must hold for all places, and for the compact ones alone.
    excess = (high - low).sum().minimum((peaks * high - dips * low).sum() / _COMPACT)
    dark = low.sum()
    top = math.pi * core**2 / 4  # The pixels at the top of a chance peak.
    texture = (dark - _BY_CHANCE * heights.numel()).clamp_min(0)
    chance = (2 * (dark + top) * top).sqrt() + _SKEW * dark + _TEXTURE * texture
    return excess / chance


def _deblurred(problem: Problem, residual: Tensor, width: float, rho: float) -> Tensor:
    """The scene of a residual, to a Gaussian of this ``width``. Frames share it by weight."""
    model = problem.model
    trust = problem.trust.expand_as(residual).unflatten(1, (problem.frames, -1))
    residual = residual * (trust / trust.sum(1, keepdim=True).clamp_min(_TRUSTED)).flatten(1, 2)
    # The filter would ring where the residual ends, so that fades towards the rim.
    rows, cols = (torch.arange(n).to(residual) for n in residual.shape[2:])
    rows, cols = (_ramp(at.minimum(at.flip(0)), -1, 2 * width) for at in (rows, cols))
    residual = _smooth(residual * rows[:, None] * cols, width)
    # A mosaic's own preconditioner is for a residual with holes, and this one has none left.
    invert = model.power.inverse if model.power else model.preconditioner
    inverse = invert(residual.new_tensor(rho))
    return model.to_scene(residual) if inverse is None else (1 + rho) * model.At(inverse(residual))


def _around(share: Tensor, width: float) -> Tensor:
    """About 1 in the aperture around a few pixels of ``share``, and fading beyond."""
    return (15 * width**2 * _smooth(share, 1.5 * width)).clamp_max(1)


def _smooth(image: Tensor, width: float) -> Tensor:
    return self_adjoint(partial(smooth, width=width), image[0])[None]


def _ramp(values: Tensor, start: float, end: float) -> Tensor:
    return torch.clamp((values - start) / (end - start), 0, 1)
