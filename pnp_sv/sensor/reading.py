"""The extended light of one sample, with a variance for each pixel."""

from dataclasses import dataclass

import numpy as np

from pnp_sv.base.filters import inpaint, smooth
from pnp_sv.sensor.camera import Camera
from pnp_sv.sensor.operator_error import detail, detail_width
from pnp_sv.sensor.points import ground_width
from pnp_sv.sensor.sample import Sample

# The light of a point is known to between these shares of it. Its misfit decides where.
_BEST, _WORST = 0.01, 0.3
# A misfit is alike in neighbouring pixels, and so harms as noise of this many times its power.
_COHERENCE = 4


@dataclass(frozen=True, eq=False)
class Reading:
    """All maps are ``(C, *space)``, in the units of y.

    Attributes:
        light: The measurement without its offset, background and points.
        picture: The same as a picture of the scene: flat-fielded, and smooth under the points.
        noise: The variance of the sensor's noise, over the user's weight around the pixel.
        variance: The noise's power at the peak of its spectrum, plus the variance of all that the
            operator gets wrong.
        extended_variance: The ``variance`` that the extended light would have without the points.
    """

    light: np.ndarray
    picture: np.ndarray
    noise: np.ndarray
    variance: np.ndarray
    extended_variance: np.ndarray


def read(sample: Sample, camera: Camera) -> Reading:
    model, stars = sample.model, sample.point_light
    noisiness = camera.full_weight / sample.usual_weight

    def noise_at(level: np.ndarray) -> np.ndarray:
        # Even a pixel that caught no photon may expect a fraction of one.
        return noisiness * np.maximum(camera.noise.variance(level), 0.1 * camera.noise.gain**2)

    light = sample.y - camera.offset - sample.background - stars
    ground = light
    noise, peak = noise_at(sample.level), camera.correlation.peak
    variance = grain = peak * noise
    if sample.points is not None:
        width, level = ground_width(model), sample.level - sample.averaged(stars)
        ground, noise = inpaint(light, sample.measured), noise_at(level + stars)
        glare = _glare(stars, ground, noise, width, camera.operator_error)
        grain, variance = peak * noise_at(level), peak * noise + glare
        # Where the points dominate the variance, the picture continues from around them.
        tiny = 1e-12 * variance.max() + 1e-300
        trust = sample.measured * np.minimum((grain + tiny) / (variance + tiny), 1)
        around = smooth(trust * ground, 2 * width) / smooth(trust, 2 * width).clip(1e-300)
        # Light beyond this limit is real.
        limit = np.where(sample.measured, 3 * np.sqrt(variance), np.inf)
        ground = ground + (around != 0) * (1 - trust) * np.clip(around - ground, -limit, limit)
        ground = model.sampling.interpolated(ground)
    if camera.operator_error:
        power = smooth(detail(ground, model) ** 2 - grain / peak, detail_width(model)).clip(0)
        variance, grain = (part + camera.operator_error**2 * power for part in (variance, grain))

    if model.carries_light:
        picture = inpaint(ground / np.maximum(sample.flat, 0.05), ~model.blind)
    else:
        picture = model.array(model.At(model.tensor(ground)))
    return Reading(light, picture / model.gain, noise, variance, grain)


def _glare(
    stars: np.ndarray, rest: np.ndarray, noise: np.ndarray, width: float, error: float
) -> np.ndarray:
    """The variance of the error in the light of the points, from the detail left in the ``rest``.

    It is at least that of the operator's ``error``, and at most twice the usual one. One point that
    fits far worse than the others is not quite a point, and the prior should see what is left.
    """
    power = smooth(stars**2, width / 2)
    misfit = _COHERENCE * smooth((rest - smooth(rest, width)) ** 2 - noise, width)
    lit = power >= 1e-6 * power.max()
    ratios, weights = misfit[lit] / power[lit].clip(1e-300), np.sqrt(power[lit]) + 1e-300
    usual = np.quantile(ratios, 0.5, weights=weights, method="inverted_cdf")
    least = np.clip(_COHERENCE * error**2, _BEST**2, _WORST**2)
    return np.clip(misfit, least * power, np.clip(2**2 * usual, least, _WORST**2) * power)
