"""The resolution that the optics and the noise of a measurement support.

A Wiener filter restores the fraction T(f) = |H|² S / (|H|² S + N) of each frequency of a scene of
spectrum S, under noise of power N. Whatever a prior draws beyond that band is a guess. The mean
squared frequency of T along an axis gives the width of the spot that the filter makes of a point,
and the result is shown through a Gaussian in proportion to that. The flatter the scene's spectrum,
the more of it is guessed, and the wider the Gaussian. Magain, Courbin and Sohy, "Deconvolution with
Correct Sampling", explain why a result needs a PSF of its own.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from scipy import fft

from pnp_sv.base.filters import FWHM_PER_SIGMA, ramp
from pnp_sv.kernels.smoothing import smooth
from pnp_sv.physics.model import ForwardModel
from pnp_sv.sensor.correction import CorrectedImage
from pnp_sv.sensor.operator_error import detail, detail_power_response
from pnp_sv.sensor.sample import Sample

# These numbers are heuristics.
# The Gaussian's width is this fraction of the Wiener filter's spot, for an extended scene and for
# points. A volume's is less, since its lower bound recovers some detail beyond the band.
_EXTENDED_FRACTION, _POINTS_FRACTION = 0.55, 0.9
_VOLUME_FRACTION = 0.5
_MAX_FRACTION_OF_PSF = 0.65
# The power of a field of points falls as 1 / f to the exponent 0, that of lines to 1, and that of
# edges to 2 or 3. A scene counts as extended from this exponent on.
_EXTENDED_EXPONENT = 1.25
# Pixels sample a spot of this σ well enough for it to be round, wherever it lies.
_WELL_SAMPLED_SIGMA = 0.5
# Rows and columns get one width, unless that would change either by more than this factor.
_ROUNDING_FACTOR = 1.25
# The scene's spectrum is a power law from this frequency up, in cycles per pixel.
_CORNER_FREQUENCY = 0.01
# In 2-D and in 3-D, the spectra have at least so many frequencies along each axis, and come from at
# most so many PSFs.
_MIN_FREQUENCIES = {2: 64, 3: 32}
_MAX_PSFS = {2: 9, 3: 2}


def supported_widths(sample: Sample, corrected: CorrectedImage) -> np.ndarray:
    """The result's FWHM along each axis, in pixels. It is 0 if the data hold the finest detail."""
    model, axes = sample.model, sample.y.ndim - 1
    if not model.is_camera or model.crop(model.unit_scene).shape[2:] != sample.y.shape[1:]:
        return np.zeros(axes)
    mtf_squared = _squared_mtfs(model, axes)
    squares = [fft.fftfreq(n).astype(np.float32) ** 2 for n in mtf_squared.shape[1:]]
    f2_by_axis = np.meshgrid(*squares, indexing="ij", sparse=True)
    # The scene is isotropic in space, where a volume's voxels are not cubes.
    voxel = (model.aspect, 1, 1)[-axes:]
    radial_f2 = reduce(np.add, [f2 / side**2 for f2, side in zip(f2_by_axis, voxel, strict=True)])
    radial_f2 = radial_f2 + _CORNER_FREQUENCY**2

    noise_variance = sample.at_sampled_pixels(corrected.noise_variance).mean()
    blurred_scene = mtf_squared / radial_f2 ** (axes / 2)
    amplitude = _scene_amplitude(sample, noise_variance, blurred_scene, reduce(np.add, f2_by_axis))
    noise_power = _noise_power(sample, corrected) + 1e-12 * amplitude + 1e-300
    snr = blurred_scene * np.float32(amplitude / noise_power)
    wiener_sigmas = _spot_sigmas(snr / (snr + 1), f2_by_axis)
    psf_sigmas = _spot_sigmas(np.sqrt(mtf_squared), f2_by_axis)

    flatness, fraction = 0.0, _VOLUME_FRACTION
    if axes == 2:  # Points are fitted only in 2-D, and would be drawn as sharp as their pixels.
        light = _without_outweighed_points(sample, noise_variance)
        mean_mtf_squared = mtf_squared.mean(0)
        flatness = _flatness(light, noise_variance, model.core_width, mean_mtf_squared, radial_f2)
        fraction = np.interp(flatness, (0, 1), (_EXTENDED_FRACTION, _POINTS_FRACTION))
    sigmas = np.minimum(fraction * wiener_sigmas, _MAX_FRACTION_OF_PSF * psf_sigmas)

    # Points must be well sampled by the pixels of one colour, but get no wider than they were.
    pitch = model.sampling.density**-0.5
    sigmas = np.hypot(sigmas, flatness * _WELL_SAMPLED_SIGMA * pitch)
    sigmas = np.minimum(sigmas, psf_sigmas * pitch)
    lateral = sigmas[-2:]
    round_sigma = np.sqrt(lateral.prod())
    sigmas[-2:] = np.clip(round_sigma, lateral / _ROUNDING_FACTOR, lateral * _ROUNDING_FACTOR)
    return FWHM_PER_SIGMA * sigmas


def _squared_mtfs(model: ForwardModel, axes: int) -> np.ndarray:
    """|H|² of a few PSFs from across the field, as ``(n, *frequencies)``."""
    psfs = model.psfs.reshape(-1, *model.psfs.shape[-axes:])
    chosen = np.linspace(0, len(psfs) - 1, min(len(psfs), _MAX_PSFS[axes])).astype(int)
    size = [fft.next_fast_len(max(n, _MIN_FREQUENCIES[axes]), real=True) for n in psfs.shape[1:]]
    return abs(fft.fftn(psfs[chosen].astype(np.float32), size, range(1, axes + 1))) ** 2


def _scene_amplitude(
    sample: Sample, noise_variance: float, blurred_scene: np.ndarray, f2: np.ndarray
) -> float:
    """The factor on the spectrum ``blurred_scene`` that gives it the detail of the measurement."""
    power = np.square(detail(sample.y - sample.background, sample.model))[sample.measured].mean()
    modelled_power = (blurred_scene * detail_power_response(f2, sample.model)).mean()
    return max(power - noise_variance, 1e-3 * power) / modelled_power


def _noise_power(sample: Sample, corrected: CorrectedImage) -> float:
    """The power N of all errors. Where the user's weights are uneven, the best pixels decide."""
    variances, weights = map(sample.at_sampled_pixels, (corrected.variance, sample.local_weight))
    return np.average(variances, weights=weights) / sample.model.sampling.density


def _without_outweighed_points(sample: Sample, noise_variance: float) -> np.ndarray:
    """The light, with its points faded out as extended detail covers one to three times their area.

    A few bright points hold most of the power, but must not blur a scene that fills the frame.
    """
    light = sample.y - sample.background
    if sample.points is None:
        return light
    point_light = sample.point_light
    detail_power = np.square(smooth(detail(light - point_light, sample.model), 1))
    of_points = point_light**2 > np.maximum(detail_power, noise_variance)
    # The smoothing leaves a twelfth of white noise's variance, so this threshold is over 3 σ.
    of_detail = (detail_power > noise_variance) & ~of_points
    return light - point_light * ramp(of_detail.sum() / (of_points.sum() + 1), 1, 3)


def _flatness(
    light: np.ndarray,
    noise_variance: float,
    core_width: float,
    mtf_squared: np.ndarray,
    radial_f2: np.ndarray,
) -> float:
    """The flatness of the scene's spectrum, from 0 for an extended scene to 1 for points.

    The ratio of the power in two octaves, at the PSF's core and four times as coarse, is placed
    between the ratios that those two kinds of scene would have.
    """
    light, core_width = light.astype(np.float32), max(core_width, 0.7)
    model_scenes = 1.0, radial_f2 ** (-_EXTENDED_EXPONENT / 2)
    measured, modelled = [], []
    for width in (core_width, 4 * core_width):
        # The octave is the difference of Gaussians of σ = width and σ = 2 · width.
        gaussian = np.exp(-2 * (np.pi * width) ** 2 * (radial_f2 - _CORNER_FREQUENCY**2))
        octave = (gaussian - gaussian**4) ** 2
        smoothed = smooth(light, width)
        power = np.square(smoothed - smooth(smoothed, 3**0.5 * width), dtype=float).mean()
        measured.append(max(power - noise_variance * octave.mean(), 1e-3 * power) + 1e-300)
        modelled.append([(octave * mtf_squared * scene).mean() + 1e-30 for scene in model_scenes])
    modelled_log_ratios = np.log(np.divide(modelled[1], modelled[0]))
    return float(np.interp(np.log(measured[1] / measured[0]), modelled_log_ratios, (1, 0)))


def _spot_sigmas(transfers: np.ndarray, f2_by_axis: Sequence[np.ndarray]) -> np.ndarray:
    """The σ along each axis of the spot whose transfer function is the mean of the ``transfers``.

    It is the σ of the Gaussian with the same curvature at its peak, less that of a single pixel in
    quadrature.
    """
    transfer = transfers.mean(0, dtype=float) + 1e-300
    variances = [transfer.sum() / (transfer * f2).sum() - 1 / f2.mean() for f2 in f2_by_axis]
    return np.sqrt(np.maximum(variances, 0)) / (2 * np.pi)
