"""The resolution that the optics and the noise of a measurement support.

Wiener's filter keeps the share T(f) = |H|² S / (|H|² S + N) of each frequency of a scene whose
spectrum is S. Whatever a prior draws beyond that band is a guess. The band's mean squared frequency
along an axis gives the width of the spot that the filter makes of a point, and the result is shown
through a Gaussian in proportion to that. The flatter the scene's spectrum, the more of it is
guessed, and the wider the Gaussian. Magain, Courbin and Sohy, "Deconvolution with Correct
Sampling", explain why a result needs a spot of its own.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from scipy import fft

from pnp_sv.base.filters import FWHM, ramp, smooth
from pnp_sv.sensor.operator_error import detail, detail_width
from pnp_sv.sensor.reading import Reading
from pnp_sv.sensor.sample import Sample

# The power of a field of points falls as 1 / f to the exponent 0, that of lines to 1, and that of
# edges to 2 or 3. A scene counts as extended from this exponent on.
_EXTENDED = 1.25
# The Gaussian's width as a share of the Wiener filter's spot, for an extended scene and for points.
# A volume's is less, since its bound at darkness recovers some detail beyond the band. It is at
# most a share of the PSF's own width.
_OF_THE_BAND, _OF_A_VOLUMES_BAND, _OF_THE_PSF = (0.55, 0.9), 0.5, 0.65
# The σ of a spot that one pixel samples well enough for it to be round, wherever it lies.
_WELL_SAMPLED = 0.5
# Rows and columns share one width if their own differ from it by less than this factor.
_ROUNDNESS = 1.25
# The spectra are sampled at this many frequencies along each axis at least, in 2-D and in 3-D.
_FREQUENCIES = {2: 64, 3: 32}
# The spectrum of the scene is taken as a power law from this frequency up, in cycles a pixel.
_CORNER = 0.01


def supported_widths(sample: Sample, reading: Reading) -> np.ndarray:
    """The FWHM along each axis, in pixels. It is 0 where the data hold the finest detail."""
    model, axes = sample.model, sample.y.ndim - 1
    if not model.is_camera or model.crop(model.ones).shape[2:] != sample.y.shape[1:]:
        return np.zeros(axes)
    psfs = model.psfs.reshape(-1, *model.psfs.shape[-axes:])
    psfs = psfs[np.linspace(0, len(psfs) - 1, min(len(psfs), 9 if axes == 2 else 2)).astype(int)]
    size = [fft.next_fast_len(max(n, _FREQUENCIES[axes]), True) for n in psfs.shape[1:]]
    passed = abs(fft.fftn(psfs.astype(np.float32), size, range(1, axes + 1))) ** 2
    squares = (fft.fftfreq(n).astype(np.float32) ** 2 for n in size)
    along = np.meshgrid(*squares, indexing="ij", sparse=True)
    steps = (model.aspect, 1, 1)[-axes:]
    radial = reduce(np.add, (f2 / step**2 for f2, step in zip(along, steps, strict=True)))
    radial = radial + _CORNER**2
    signal = passed / radial ** (axes / 2)

    # The height of the scene's spectrum is that which gives the measurement its detail.
    light, used = sample.y - sample.background, sample.measured
    power, noise = np.square(detail(light, model))[used].mean(), reading.noise[used].mean()
    highpass = np.expm1(-2 * (np.pi * detail_width(model)) ** 2 * sum(along)) ** 2
    height = max(power - noise, 1e-3 * power) / (signal * highpass).mean()
    # Where the user's weights are uneven, the pixels that were measured best decide.
    trust = np.broadcast_to(sample.usual_weight, used.shape)[used]
    variance = np.average(reading.variance[used], weights=trust) / model.sampling.sites.mean()
    snr = signal * np.float32(height / (variance + 1e-12 * height + 1e-300))

    flatness = 0.0
    if axes == 2:  # Only there are points fitted, and drawn as sharp as their pixels.
        scene = _with_balanced_points(sample, noise)
        flatness = _flatness(scene, noise, model.core_width, passed.mean(0), radial)
    band, optics = _spot(snr / (snr + 1), along), _spot(np.sqrt(passed), along)
    share = np.interp(flatness, (0, 1), _OF_THE_BAND) if axes == 2 else _OF_A_VOLUMES_BAND
    widths = np.minimum(share * band, _OF_THE_PSF * optics)
    # Each colour of a mosaic has its pixels further apart. No point gets wider than it was.
    pitch = model.sampling.sites.mean() ** -0.5
    widths = np.minimum(np.hypot(widths, flatness * _WELL_SAMPLED * pitch), optics * pitch)
    common = np.sqrt(widths[-2:].prod())
    widths[-2:] = np.clip(common, widths[-2:] / _ROUNDNESS, widths[-2:] * _ROUNDNESS)
    return FWHM * widths


def _with_balanced_points(sample: Sample, noise: float) -> np.ndarray:
    """The light, without the share of its points that the extended detail outweighs by area.

    A few bright points hold most of the power, and must not blur a scene that fills the frame.
    """
    light = sample.y - sample.background
    if sample.points is None:
        return light
    stars = sample.point_light
    rest = np.square(smooth(detail(light - stars, sample.model), 1))
    lit = stars**2 > np.maximum(rest, noise)
    # Smoothing leaves a twelfth of white noise's variance, so this is over three deviations.
    filled = (rest > noise) & ~lit
    return light - stars * ramp(filled.sum() / (lit.sum() + 1), 1, 3)


def _flatness(
    light: np.ndarray, noise: float, core: float, passed: np.ndarray, radial: np.ndarray
) -> float:
    """0 for an extended scene, and 1 for one whose spectrum is as flat as that of points.

    It compares the power in two octaves: at the PSF's ``core``, and four times as coarse.
    ``radial`` holds the squared frequencies of ``passed``.
    """
    planes, core = light.astype(np.float32), max(core, 0.7)
    measured, expected = [], []
    for width in (core, 4 * core):
        gaussian = np.exp(-2 * (np.pi * width) ** 2 * (radial - _CORNER**2))
        octave, smoothed = (gaussian - gaussian**4) ** 2, smooth(planes, width)
        power = np.square(smoothed - smooth(smoothed, 3**0.5 * width), dtype=float).mean()
        measured.append(max(power - noise * octave.mean(), 1e-3 * power) + 1e-300)
        scenes = 1.0, radial ** (-_EXTENDED / 2)
        expected.append([(octave * passed * scene).mean() + 1e-30 for scene in scenes])
    ends = np.log(np.divide(expected[1], expected[0]))
    return float(np.interp(np.log(measured[1] / measured[0]), ends, (1, 0)))


def _spot(transfer: np.ndarray, along: Sequence[np.ndarray]) -> np.ndarray:
    """The σ of the Gaussian whose peak is as curved as that of the spot of ``(n, *f)`` transfers.

    That of a single pixel is taken off in quadrature.
    """
    mean = transfer.mean(0, dtype=float) + 1e-300
    variances = [mean.sum() / (mean * f2).sum() - 1 / f2.mean() for f2 in along]
    return np.sqrt(np.maximum(variances, 0)) / (2 * np.pi)
