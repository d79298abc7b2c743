"""The properties of the instrument: its noise, its offset and the error of its PSFs.

`fit_camera` starts from what the user and the operator state, and runs the estimators of
`noise_fit`, `offset` and `operator_error` for the rest.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pnp_sv.base.notes import note
from pnp_sv.sensor.correlation import NoiseCorrelation
from pnp_sv.sensor.noise import PoissonGaussian
from pnp_sv.sensor.noise_fit import NoiseFit, excess_variance, fit_noise, limit_correlation
from pnp_sv.sensor.offset import fit_offset
from pnp_sv.sensor.operator_error import fit_operator_error, stated_error
from pnp_sv.sensor.roughness import noise_lower_bound
from pnp_sv.sensor.sample import Sample
from pnp_sv.sensor.spectra import local_spectra
from pnp_sv.sensor.stages import SCREENING

# Small blocks fit into the flat regions that show the noise. Large ones resolve the zeros of the
# transfer function, which a wrong PSF has at the wrong frequencies.
_NOISE_BLOCK_SIDE = 16
_ERROR_BLOCK_SIDE = 64


@dataclass(frozen=True, kw_only=True)
class Camera:
    """What all frames from one instrument share. Levels are in the units of y.

    Attributes:
        noise: The noise of one pixel.
        correlation: The correlation of that noise between pixels and between colours.
        offset: The part of every value that did not come through the optics.
        dark_level: A lower bound on the value of a pixel that gets no light.
        saturation: The level at which values are clipped, or infinity.
        operator_error: The rms error of A x, over the rms detail of the image around it.
        reference_weight: The user's weight of a pixel that has exactly this noise.
    """

    noise: PoissonGaussian
    correlation: NoiseCorrelation = field(default_factory=NoiseCorrelation)
    offset: float = 0.0
    dark_level: float = 0.0
    saturation: float = np.inf
    operator_error: float = 0.0
    reference_weight: float = 1.0


def fit_camera(
    samples: Sequence[Sample],
    noise: PoissonGaussian | None,
    stages: Collection[str],
    reference_weight: float | None = None,
    black: float | None = None,
) -> Camera:
    """Estimate the camera that took the ``samples``.

    Without any ``stages``, only white noise is estimated, and only if no ``noise`` is given. A
    ``black`` level is both the offset and the dark level, unless the ``noise`` has an offset.
    """
    stated_noise = noise or PoissonGaussian(0)
    camera = Camera(
        noise=stated_noise,
        offset=stated_noise.offset,
        dark_level=stated_noise.offset,
        saturation=min(sample.saturation for sample in samples),
        operator_error=stated_error(samples) if "operator_error" in stages else 0.0,
        reference_weight=reference_weight or float(np.median(_positive_weights(samples))),
    )
    if noise is None or not SCREENING.isdisjoint(stages):
        camera = _with_estimates(camera, samples, stages, noise_is_given=noise is not None)
    if black is not None and not stated_noise.offset:
        camera = replace(camera, offset=black, dark_level=black)
    return camera


def _with_estimates(
    camera: Camera, samples: Sequence[Sample], stages: Collection[str], *, noise_is_given: bool
) -> Camera:
    """Add what the ``samples`` show to a ``camera`` that holds only what was stated."""
    darkest = min(float(sample.level[sample.measured].min()) for sample in samples)
    seek_offset = "offset" in stages and not (camera.noise.gain or camera.noise.offset)
    spectra = local_spectra(samples, _NOISE_BLOCK_SIDE, darkest)
    if spectra is None:
        # A constant image lacks the flat field's pattern altogether, so all its level is offset.
        if seek_offset and not any(np.ptp(sample.y) for sample in samples):
            camera = replace(camera, offset=darkest)
        return camera if noise_is_given else replace(camera, noise=_noise_by_roughness(samples))

    correlated = "noise_correlation" in stages
    noise_fit = fit_noise(samples, spectra, darkest, with_stripes=correlated)
    model = samples[0].model
    if correlated:
        # The colours of a mosaic do not share pixels, so their noise is independent.
        with_colours = len(samples[0].y) == 3 and not model.sampling.is_mosaic
        camera = replace(camera, correlation=noise_fit.correlation(with_colours))
    if noise_is_given:
        camera = _check_given_noise(camera, samples, noise_fit, may_raise="misfit" in stages)
    else:
        # Where the correlation is not modelled, the noise is taken as white at its peak power.
        noise = noise_fit.low_frequency_noise.scaled(1 / camera.correlation.spatial_peak_factor)
        camera = replace(camera, noise=noise, dark_level=noise_fit.dark_level)

    if seek_offset:
        flat = np.concatenate([sample.model.gain * sample.flat_field.ravel() for sample in samples])
        camera = replace(camera, offset=fit_offset(spectra, noise_fit.fit.expected, darkest, flat))

    seek_error = "operator_error" in stages and not SCREENING.isdisjoint(stages)
    large_blocks = local_spectra(samples, _ERROR_BLOCK_SIDE, darkest) if seek_error else None
    if large_blocks is not None:
        known_noise = noise_fit.white_variance + noise_fit.stripes**2 @ large_blocks.stripe_power
        error = fit_operator_error(large_blocks, noise_fit.fit.parameters, known_noise, model)
        camera = replace(camera, operator_error=max(error, camera.operator_error))
    return camera


def _check_given_noise(
    camera: Camera, samples: Sequence[Sample], noise_fit: NoiseFit, *, may_raise: bool
) -> Camera:
    """Reconcile the noise that the user gave with the fit.

    With ``may_raise``, the read noise grows to the least that the image shows. The correlation is
    weakened if it would give the noise more power at low frequencies than the fit found there.
    """
    noise = camera.noise
    # Pixels of low weight are known to be noisier, so the comparison is with those.
    variance_factor = camera.reference_weight / float(np.quantile(_positive_weights(samples), 0.1))
    given_variances = variance_factor * noise.variance(noise_fit.block_levels)
    excess = excess_variance(noise_fit.spectra, given_variances) if may_raise else 0.0
    if excess:
        noise = replace(noise, read_noise=(noise.read_noise**2 + excess / variance_factor) ** 0.5)
        note(f"the image has more noise than was given, by at least {excess**0.5:.3g}")
    fitted_power = noise_fit.low_frequency_noise.variance(noise_fit.block_levels).mean()
    max_factor = fitted_power / max(given_variances.mean(), 1e-300)
    correlation = limit_correlation(camera.correlation, max_factor)
    return replace(camera, noise=noise, correlation=correlation)


def _noise_by_roughness(samples: Sequence[Sample]) -> PoissonGaussian:
    """White Gaussian noise, for samples that have no spectra to fit."""
    images = (sample.model.sampling.without_colour_pattern(sample.y) for sample in samples)
    return PoissonGaussian(0, max(map(noise_lower_bound, images)))


def _positive_weights(samples: Sequence[Sample]) -> np.ndarray:
    return np.concatenate([sample.at_sampled_pixels(sample.weights) for sample in samples])
