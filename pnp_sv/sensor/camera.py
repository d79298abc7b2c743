"""What belongs to the instrument and not to the scene: its noise, offset and PSFs' error."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pnp_sv.filters import ramp, space
from pnp_sv.sensor import colours, defects, operator_error, patterns
from pnp_sv.sensor.likelihood import INDEPENDENT, Fit, Terms, first_guess, fit_spectra
from pnp_sv.sensor.noise import PoissonGaussian
from pnp_sv.sensor.offset import fit_offset
from pnp_sv.sensor.sample import Sample
from pnp_sv.sensor.spectra import Spectra, spectra_of

logger = logging.getLogger("pnp_sv")

# Small blocks find the flat places that show noise. Large ones resolve the zeros of a PSF's
# spectrum, which a wrong PSF has in the wrong places.
_NOISE_SIDE, _ERROR_SIDE = 16, 64
# The blocks' scenes explain part of the noise, and more if it is smooth like them. A solver
# does best, in simulations, if the fit is taken to keep these shares of it at these decays.
_DECAYS, _KEPT = (4, 20), (0.98, 0.45)
# For a lower bound on the noise: the share of a measured variance that is certain, and how many
# times its mean power a scene may have in its finest detail.
_CERTAIN, _BLUEST = 0.92, 2.5


@dataclass(frozen=True, kw_only=True)
class Camera:
    """What all frames from one instrument share. Levels are in the units of y.

    Attributes:
        noise: The white noise that does as much harm as the real one.
        smoothing: The real noise is white noise under a Gaussian of this width, in pixels.
        stripes: For each axis, the standard deviation of an offset that each line across it has.
        offset: The part of every value that did not come through the optics.
        darkness: No scene gives a value below this.
        saturation: The level at which values are clipped, or infinity.
        operator_error: The rms error of A x, over the rms detail of the image around it.
        full_weight: The user's weight of a pixel that has just this noise.
    """

    noise: PoissonGaussian
    smoothing: float = 0.0
    stripes: tuple[float, ...] = ()
    offset: float = 0.0
    darkness: float = 0.0
    saturation: float = np.inf
    operator_error: float = 0.0
    full_weight: float = 1.0


def fit_camera(
    samples: Sequence[Sample],
    noise: PoissonGaussian | None,
    screen: bool,
    full_weight: float | None = None,
) -> Camera:
    """Without ``screen``, only the noise is sought, and one that is given is used as given."""
    given = noise or PoissonGaussian(0)
    stripes = tuple(
        patterns.stripe_deviation([colours.lines(s.y, s.model, axis) for s in samples], axis)
        for axis in space(samples[0].y)
        if screen
    )
    weights = np.concatenate([sample.weights[sample.weights > 0] for sample in samples])
    camera = Camera(
        noise=given,
        stripes=stripes,
        offset=given.offset,
        darkness=given.offset,
        saturation=min(sample.saturation for sample in samples),
        operator_error=operator_error.stated(samples) if screen or noise is None else 0.0,
        full_weight=full_weight or float(np.median(weights)),
    )
    if noise is not None and not screen:
        return camera

    images = [sample.without_stripes(stripes) for sample in samples]
    model = samples[0].model
    darkest = min(float(sample.level[sample.measured].min()) for sample in samples)
    seek_offset = screen and not (given.gain or given.offset)
    if (blocks := spectra_of(samples, images, _NOISE_SIDE, darkest)) is None:
        # An even image lacks the flat field's pattern altogether, so all of its level is offset.
        offset = darkest if seek_offset and not any(map(np.ptp, images)) else given.offset
        noise = noise or PoissonGaussian(
            0, max(defects.grain(colours.gray(y, model)) for y in images)
        )
        return replace(camera, noise=noise, offset=offset)

    if noise is None:
        rounding = max(defects.quantum(sample.y[sample.measured]) for sample in samples) ** 2 / 12
        terms = first_guess(blocks)
        if model.tile is None:
            fit = fit_spectra(blocks, terms, ("floor", "gain", "decay"), rounding)
        else:  # Nothing has smoothed the noise of a raw frame.
            fit = fit_spectra(blocks, terms._replace(decay=0), ("floor", "gain"), rounding)
        white = max(rounding, float(np.median([sample.blocking for sample in samples])) ** 2)
        camera = _with_noise(camera, fit, darkest, float(blocks.levels.mean()), white)
    else:
        # Pixels of little weight are known to be noisier.
        noisiest = camera.full_weight / float(np.quantile(weights, 0.1))
        if excess := _unexplained(blocks, noisiest * noise.variance(darkest + blocks.levels)):
            noise = replace(noise, read_noise=(noise.read_noise**2 + excess / noisiest) ** 0.5)
            logger.warning("the image has more noise than was given, by at least %.3g", excess**0.5)
            camera = replace(camera, noise=noise)
        terms = Terms(noisiest * float(noise.variance(np.array(darkest))), noisiest * noise.gain)
        fit, white = fit_spectra(blocks, terms, ()), 0.0
    if seek_offset:
        # The flat field has lines too, and taking out stripes may have weakened them.
        expected = fit.expected + _NOISE_SIDE**2 * np.square(stripes).sum()
        flat = np.concatenate([sample.model.gain * sample.flat.ravel() for sample in samples])
        camera = replace(camera, offset=fit_offset(blocks, expected, darkest, flat))
    if screen and (blocks := spectra_of(samples, images, _ERROR_SIDE, darkest)) is not None:
        error = operator_error.fitted(blocks, fit.terms, white, model)
        camera = replace(camera, operator_error=max(error, camera.operator_error))
    return camera


def _unexplained(blocks: Spectra, variances: np.ndarray) -> float:
    """The least white variance that the blocks have beyond their ``variances``.

    It shows at the frequencies that the PSF passes least. No scene puts much more there than a
    white one of the block's whole power does.
    """
    passed = blocks.passed * blocks.squared_frequency
    scene = _BLUEST * passed * (blocks.power.sum(1) / (passed.sum(1) + 1e-300))[:, None]
    quiet = passed <= np.quantile(passed, 0.25, 1)[:, None]
    # A periodogram's median is ln 2 of its mean. This quantile is three standard errors below it.
    sure = max(0.5 - 1.5 / (INDEPENDENT * quiet.sum()) ** 0.5, 0)
    excess = _CERTAIN * blocks.power / np.log(2) - scene - variances[:, None]
    return max(float(np.quantile(excess[quiet], sure)), 0.0)


def _with_noise(camera: Camera, fit: Fit, darkest: float, level: float, white: float) -> Camera:
    """``level`` is the blocks' mean above the ``darkest``, and ``white`` a further variance."""
    # A solver takes whatever stands above its white noise for the scene. Smoothed noise therefore
    # counts at its full power, which it has at low frequencies.
    share = 1 / float(np.interp(fit.terms.decay, _DECAYS, _KEPT))
    floor, gain = share * fit.terms.floor + white, share * fit.terms.gain
    covariance = np.linalg.inv(INDEPENDENT * fit.information[:2, :2] + 1e-3 * np.eye(2))
    errors = np.sqrt(abs(covariance.diagonal()))  # Those of log floor and log gain.

    # Photon noise grows from zero at the offset, so the level at which the variance would vanish is
    # below it. Three standard errors, and a fifth for what the model lacks, make sure of that.
    vanishing = darkest - floor / gain * np.exp(min(3 * errors.sum() + 0.2, 30))
    # Where the scene hides the noise, too high a guess erases texture and too low a one does little
    # harm. The variance is therefore taken a standard error below its estimate.
    shares = np.array([floor, gain * level]) / (floor + gain * level)
    caution = np.exp(-min(abs(shares @ covariance @ shares) ** 0.5, 1))
    floor, gain = white + caution * (floor - white), caution * gain
    # A gain that does not stand clear of its standard error is counted as even noise.
    clear = ramp(1 / errors[1], 2, 4)
    floor, gain = float(floor + (1 - clear) * gain * level), float(clear * gain)
    return replace(
        camera,
        noise=PoissonGaussian(gain, floor**0.5, darkest if gain else 0.0),
        smoothing=max(fit.terms.decay, 0) ** 0.5 / (2 * np.pi),
        darkness=max(float(vanishing), 0.0),
    )
