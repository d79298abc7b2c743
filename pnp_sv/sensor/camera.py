"""What belongs to the instrument and not to the scene: its noise, offset and PSFs' error."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pnp_sv.base.filters import ramp, spatial_axes
from pnp_sv.base.notes import note
from pnp_sv.sensor import colours, defects, operator_error, patterns
from pnp_sv.sensor.correlation import Correlation
from pnp_sv.sensor.likelihood import INDEPENDENT, Fit, first_guess, fit_spectra
from pnp_sv.sensor.noise import PoissonGaussian
from pnp_sv.sensor.offset import fit_offset
from pnp_sv.sensor.sample import Sample
from pnp_sv.sensor.spectra import Spectra, spectra_of
from pnp_sv.sensor.stages import SCREENING

# Small blocks find the flat places that show noise. Large ones resolve the zeros of a PSF's
# spectrum, which a wrong PSF has in the wrong places.
_NOISE_SIDE, _ERROR_SIDE = 16, 64
# For a lower bound on the noise: the share of a measured variance that is certain, and how many
# times its mean power a scene may have in its finest detail.
_CERTAIN, _BLUEST = 0.92, 2.5
# An estimate of the noise is uncertain by about a tenth, and so is a correlation that rests on it.
_CLEAR_CORRELATION = 0.1, 0.2


@dataclass(frozen=True, kw_only=True)
class Camera:
    """What all frames from one instrument share. Levels are in the units of y.

    Attributes:
        noise: That of one pixel.
        correlation: How it is related to the noise of other pixels.
        offset: The part of every value that did not come through the optics.
        darkness: No scene gives a value below this.
        saturation: The level at which values are clipped, or infinity.
        operator_error: The rms error of A x, over the rms detail of the image around it.
        full_weight: The user's weight of a pixel that has just this noise.
    """

    noise: PoissonGaussian
    correlation: Correlation = field(default_factory=Correlation)
    offset: float = 0.0
    darkness: float = 0.0
    saturation: float = np.inf
    operator_error: float = 0.0
    full_weight: float = 1.0


def fit_camera(
    samples: Sequence[Sample],
    noise: PoissonGaussian | None,
    stages: Collection[str],
    full_weight: float | None = None,
    black: float | None = None,
) -> Camera:
    """Without any ``stages``, only white noise is sought, and only if none is given.

    A ``black`` level is the offset and the darkness, unless the ``noise`` has an offset.
    """
    camera = _fitted(samples, noise, stages, full_weight)
    if black is None or (noise and noise.offset):
        return camera
    return replace(camera, offset=black, darkness=black)


def _fitted(
    samples: Sequence[Sample],
    noise: PoissonGaussian | None,
    stages: Collection[str],
    full_weight: float | None,
) -> Camera:
    given, model = noise or PoissonGaussian(0), samples[0].model
    weights = np.concatenate([sample.weights[sample.weights > 0] for sample in samples])
    camera = Camera(
        noise=given,
        offset=given.offset,
        darkness=given.offset,
        saturation=min(sample.saturation for sample in samples),
        operator_error=operator_error.stated_error(samples) if "operator_error" in stages else 0.0,
        full_weight=full_weight or float(np.median(weights)),
    )
    screening = not SCREENING.isdisjoint(stages)
    if noise is not None and not screening:
        return camera

    darkest = min(float(sample.level[sample.measured].min()) for sample in samples)
    seek_offset = "offset" in stages and not (given.gain or given.offset)
    if (blocks := spectra_of(samples, _NOISE_SIDE, darkest)) is None:
        images = [sample.y for sample in samples]
        # An even image lacks the flat field's pattern altogether, so all of its level is offset.
        offset = darkest if seek_offset and not any(map(np.ptp, images)) else given.offset
        noise = noise or PoissonGaussian(
            0, max(defects.grain(colours.gray(y, model)) for y in images)
        )
        return replace(camera, noise=noise, offset=offset)

    correlated = "noise_correlation" in stages
    stripes = _stripes(samples) if correlated else np.zeros(len(blocks.stripes))
    rounding = max(defects.quantum(sample.y[sample.measured]) for sample in samples) ** 2 / 12
    white = max(rounding, float(np.median([sample.blocking for sample in samples])) ** 2)
    # Nothing has smoothed the noise of a raw frame, and its colours do not share pixels.
    processed = model.sampling.tile is None
    start = first_guess(blocks) if processed else first_guess(blocks)._replace(decays=())
    fit = fit_spectra(
        blocks, start, ("floor", "gain", "decays"), rounding + stripes**2 @ blocks.stripes
    )
    correlation = Correlation(_significant(fit), stripes=tuple(stripes.tolist()))
    if correlated and processed and len(samples[0].y) == 3:
        correlation = replace(correlation, colours=_between_colours(blocks, fit), channels=3)
    estimated = _with_noise(camera, fit, darkest, float(blocks.levels.mean()), white)

    if noise is None:
        # The fit finds the power at low frequencies. White noise of that power does as much harm.
        noise = estimated.noise.scaled(1 / correlation.spatial_peak if correlated else 1)
        camera = replace(estimated, noise=noise)
    else:
        # Pixels of little weight are known to be noisier.
        noisiest = camera.full_weight / float(np.quantile(weights, 0.1))
        variances = noisiest * noise.variance(darkest + blocks.levels)
        if "misfit" in stages and (excess := _unexplained(blocks, variances)):
            noise = replace(noise, read_noise=(noise.read_noise**2 + excess / noisiest) ** 0.5)
            note(f"the image has more noise than was given, by at least {excess**0.5:.3g}")
            camera = replace(camera, noise=noise)
        power = estimated.noise.variance(darkest + blocks.levels).mean()
        correlation = _limited(correlation, power / max(variances.mean(), 1e-300))
    camera = replace(camera, correlation=correlation) if correlated else camera

    if seek_offset:
        flat = np.concatenate([sample.model.gain * sample.flat.ravel() for sample in samples])
        camera = replace(camera, offset=fit_offset(blocks, fit.expected, darkest, flat))
    seek_error = screening and "operator_error" in stages
    if seek_error and (blocks := spectra_of(samples, _ERROR_SIDE, darkest)) is not None:
        error = operator_error.fitted(blocks, fit.terms, white + stripes**2 @ blocks.stripes, model)
        camera = replace(camera, operator_error=max(error, camera.operator_error))
    return camera


def _stripes(samples: Sequence[Sample]) -> np.ndarray:
    """The standard deviation of the offsets of the lines across each axis."""
    axes, psfs = spatial_axes(samples[0].y), samples[0].model.psfs
    psfs = psfs.reshape(-1, *psfs.shape[-len(axes) :])
    lines = ([colours.lines(s.y, s.model, axis) for s in samples] for axis in axes)
    return np.array(
        [patterns.stripe_deviation(own, psfs, axis) for own, axis in zip(lines, axes, strict=True)]
    )


def _significant(fit: Fit) -> tuple[float, ...]:
    """The fit's decays, or none if they change the spectrum by less than it can be measured."""
    decays = fit.terms.decays
    return decays if Correlation(decays).spatial_peak > 1 + _CLEAR_CORRELATION[0] else ()


def _between_colours(blocks: Spectra, fit: Fit) -> float:
    """The correlation of the noise between colours, from how much less their differences hold.

    The colours of the scene only add to those differences, so this is a lower bound.
    """
    order = np.argsort(blocks.places, kind="stable")
    same = blocks.places[order[1:]] == blocks.places[order[:-1]]
    first, second = order[:-1][same], order[1:][same]
    if not same.any():
        return 0.0
    noise = fit.noise[first] + fit.noise[second]
    share = noise / (fit.expected[first] + fit.expected[second])
    ratios = abs(blocks.values[first] - blocks.values[second]) ** 2 / noise
    # A periodogram's median is ln 2 of its mean.
    found = 1 - np.quantile(ratios, 0.5, weights=share**4, method="inverted_cdf") / np.log(2)
    return float(found * ramp(found, *_CLEAR_CORRELATION))


def _limited(correlation: Correlation, peak: float) -> Correlation:
    """A weaker correlation, if this one would give the noise a higher ``peak`` than was found."""
    if correlation.spatial_peak <= max(peak, 1):
        return correlation
    share = np.log(max(peak, 1)) / np.log(correlation.spatial_peak)
    return replace(correlation, decays=tuple(float(share * decay) for decay in correlation.decays))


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
    floor, gain = fit.terms.floor + white, fit.terms.gain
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
        darkness=max(float(vanishing), 0.0),
    )
