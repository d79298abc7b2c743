"""The ``faint_light`` stage: sources that a prior cannot tell from noise get their light back.

No estimate keeps the light of a source near the noise without keeping the noise of its aperture.
The residual is therefore added back, smoothed to that aperture, where the measurement shows
sources: around each one that a matched filter detects, and everywhere if faint ones are more common
than chance allows. The constants of this module are heuristics.
"""

import math
from functools import reduce
from operator import add
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.base.filters import FWHM_PER_SIGMA
from pnp_sv.base.gradients import without_gradient
from pnp_sv.kernels.pointwise import pointwise
from pnp_sv.kernels.smoothing import smooth
from pnp_sv.solvers.averages import local_mean
from pnp_sv.solvers.problems.image import ImageProblem

if TYPE_CHECKING:
    from pnp_sv.solvers.measurement import FrameMeasurement

# Each pair is a soft threshold: a value begins to count at the first, and counts in full at the
# second. These two are for a source's SNR, when it is detected alone and as one of a population.
_DETECTION_SNR = 3.8, 4.8
_POPULATION_SNR = 2.5, 4.2
# A compact source falls by this share of its height on two opposite sides. An edge does not.
_COMPACT_FALL = 0.55, 0.75
# Peaks must outnumber dips by so many standard deviations to show a population.
_POPULATION_SIGNIFICANCE = 1.25, 2.5
# From this SNR on, a prior draws a point sharply.
_SHARP_SNR = 14, 28

# About this share of a faint source's high pixels pass the test of compactness.
_COMPACT_SHARE = 0.8
# Bright points make a faint population this likely, even if the count of peaks does not show it.
_POPULATION_BESIDE_POINTS = 0.75
# Noise makes dips of up to this share of an image. Any more dips are texture.
_DIPS_BY_CHANCE = 0.002
# Without sources, peaks and dips still differ by these shares of the dips.
_PHOTON_NOISE_SKEW, _TEXTURE_SKEW = 0.08, 0.4
# The aperture is a Gaussian this many times as wide as the PSF, with at least this σ in pixels.
_APERTURE_WIDTHS, _LEAST_APERTURE = 1.1, 1.1
# A prior draws a faint point this many times as wide as the PSF.
_FAINT_POINT_WIDTHS = 0.7
# The residual is deblurred with this regularisation, and with the second for a certain population.
_RHO, _POPULATION_RHO = 0.03, 0.005
# A residual beyond so many standard deviations is a misfit, and no faint source.
_LARGEST_RESIDUAL = 5
# A pixel with at least this share of its usual weight gives back all of its light.
_FULL_RELIABILITY = 0.5


def with_faint_light(
    frame: "FrameMeasurement", problem: ImageProblem, x: Tensor, has_points: bool
) -> Tensor:
    """Add to a 2-D x what its residual holds in the apertures of faint sources."""
    if "faint_light" not in frame.assumptions.stages or x.ndim != 4:
        return x
    model = problem.model
    psf_sigma = round(without_gradient(model.psf_radius), 1) / 2
    snr = _matched_filter_snr(problem, background_reach=max(round(8 * psf_sigma), 5))
    peaks, dips = _compactness(snr, distance=max(4 * psf_sigma, 3))
    core_sigma = min(model.core_width, psf_sigma)
    evidence = _ramp(_excess_of_peaks(snr, peaks, dips, core_sigma), *_POPULATION_SIGNIFICANCE)
    population = evidence.clamp_min(_POPULATION_BESIDE_POINTS if has_points else 0.0)

    # Gathering a PSF's halo into its core brings much more noise, so it takes evidence.
    certainty = round(without_gradient(evidence), 1)
    source_sigma = psf_sigma + certainty * (core_sigma - psf_sigma)
    rho = _RHO * (_POPULATION_RHO / _RHO) ** certainty
    drawn_sigma = _FAINT_POINT_WIDTHS * source_sigma
    # The result's resolution will smooth it too, and so provides up to half of the aperture's area.
    aperture = max(_APERTURE_WIDTHS * source_sigma, _LEAST_APERTURE)
    resolution_sigma = frame.resolution[-1] / frame.binning[-1] / FWHM_PER_SIGMA
    aperture = max(aperture**2 - resolution_sigma**2, aperture**2 / 2) ** 0.5

    limit = _LARGEST_RESIDUAL * problem.sigma * problem.weights.clamp_min(1e-6).rsqrt()
    residual = problem.residual(x).clamp(-limit, limit) / _recorded_share(problem)
    detections = _dilate(peaks * _ramp(snr, *_DETECTION_SNR), aperture)
    share = (population + detections).clamp_max(1)
    light = share * _deblur(problem, residual, math.hypot(aperture, drawn_sigma), rho)
    if population > 0:
        # A point that is drawn too wide leaves a core and a dark ring in the residual, which would
        # raise a small aperture's sum. This term cancels them.
        is_faint = 1 - _dilate(_ramp(snr.abs(), *_SHARP_SNR), aperture)
        light = light + population * is_faint * _smooth(_smooth(x, drawn_sigma) - x, aperture)
    return problem.project(x + light)


def _matched_filter_snr(problem: ImageProblem, background_reach: int) -> Tensor:
    """Return the SNR of a point at each pixel of the scene, above the local mean of y."""
    model = problem.model
    detail = problem.y - local_mean(problem.y, background_reach)
    response = model.A_adjoint(detail * problem.weights).sum(1, keepdim=True)
    precision = (problem.weights * _recorded_share(problem)).sum(1, keepdim=True)
    if precision.numel() > 1:
        precision = model.to_scene(precision.expand_as(detail))[:, :1].clamp_min(0.1)
    energy = model.psf_energy.to(response)
    energy = F.interpolate(energy, response.shape[2:], mode="bilinear", align_corners=True)
    return response / (energy * precision).clamp_min(1e-12).sqrt() / problem.sigma


def _recorded_share(problem: ImageProblem) -> Tensor:
    """Return the share of the pixels at which each channel is recorded."""
    return problem.y.new_tensor(problem.model.sampling.sites.mean((1, 2))).view(1, -1, 1, 1)


def _compactness(snr: Tensor, distance: float) -> tuple[Tensor, Tensor]:
    """Grade each pixel from 0 to 1 as a compact peak, and as a compact dip.

    It is compared with the pairs of pixels at this ``distance`` on either side, in four directions.
    """
    straight, diagonal = round(distance), round(distance / 2**0.5)
    steps = (straight, 0), (0, straight), (diagonal, diagonal), (diagonal, -diagonal)
    shifts = [(sign * down, sign * right) for down, right in steps for sign in (1, -1)]
    return _compactness_among(snr, *(snr.roll(shift, (2, 3)) for shift in shifts))


@pointwise
def _compactness_among(snr: Tensor, *opposites: Tensor) -> tuple[Tensor, Tensor]:
    pairs = list(map(add, opposites[::2], opposites[1::2]))
    twice_height = 2 * snr.abs().clamp_min(_POPULATION_SNR[0])
    highest = reduce(lambda a, b: a.clamp_min(b), pairs) / twice_height
    lowest = reduce(lambda a, b: a.clamp_max(b), pairs) / twice_height
    return _ramp(1 - highest, *_COMPACT_FALL), _ramp(1 + lowest, *_COMPACT_FALL)


def _excess_of_peaks(snr: Tensor, peaks: Tensor, dips: Tensor, core_sigma: float) -> Tensor:
    """Return by how many standard deviations bright pixels outnumber dark ones.

    Noise and texture have about as many of each.
    """
    dark_count, excess, compact_excess = _counts(snr, peaks, dips)
    # The excess must hold for all pixels, and for the compact ones alone.
    excess = excess.minimum(compact_excess / _COMPACT_SHARE)
    peak_area = math.pi * core_sigma**2 / 4  # So many pixels lie at the top of a chance peak.
    counting_noise = (2 * (dark_count + peak_area) * peak_area).sqrt()
    texture_count = (dark_count - _DIPS_BY_CHANCE * snr.numel()).clamp_min(0)
    by_chance = counting_noise + _PHOTON_NOISE_SKEW * dark_count + _TEXTURE_SKEW * texture_count
    return excess / by_chance


@pointwise
def _counts(snr: Tensor, peaks: Tensor, dips: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Count the dark pixels, and the excess of bright ones among all and among the compact."""
    bright, dark = _ramp(snr, *_POPULATION_SNR), _ramp(-snr, *_POPULATION_SNR)
    return dark.sum(), (bright - dark).sum(), (peaks * bright - dips * dark).sum()


def _deblur(problem: ImageProblem, residual: Tensor, sigma: float, rho: float) -> Tensor:
    """Wiener-filter a residual to a scene that is smoothed by a Gaussian of this ``sigma``."""
    model = problem.model
    # Fused frames share the light by their reliability.
    reliability = problem.reliability.expand_as(residual).unflatten(1, (problem.frame_count, -1))
    shares = reliability / reliability.sum(1, keepdim=True).clamp_min(_FULL_RELIABILITY)
    residual = residual * shares.flatten(1, 2)

    def taper(length: int) -> Tensor:
        """Fade the residual towards the border, where the filter would ring."""
        index = torch.arange(length).to(residual)
        return _ramp(index.minimum(index.flip(0)), -1, 2 * sigma)

    rows, columns = residual.shape[2:]
    residual = _smooth(residual * taper(rows)[:, None] * taper(columns), sigma)
    # A mosaic's own preconditioner is for a residual with holes, and this one has none left.
    inverse_for = model.squared_mtf.inverse if model.squared_mtf else model.preconditioner
    inverse = inverse_for(residual.new_tensor(rho))
    if inverse is None:
        return model.to_scene(residual)
    return (1 + rho) * model.A_adjoint(inverse(residual))


def _dilate(mask: Tensor, aperture: float) -> Tensor:
    """Widen a few pixels of a soft mask to their whole aperture, with a soft edge."""
    return (15 * aperture**2 * _smooth(mask, 1.5 * aperture)).clamp_max(1)


def _smooth(image: Tensor, sigma: float) -> Tensor:
    return smooth(image[0], sigma)[None]


def _ramp(values: Tensor, start: float, end: float) -> Tensor:
    return ((values - start) / (end - start)).clamp(0, 1)
