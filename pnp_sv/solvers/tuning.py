"""The table of the algorithms' defaults, with one row for each kind of problem.

A row is a function of the noise's standard deviation and the scene's contrast, both as shares of
the intensity range, and of the number of pixels over which the PSF spreads its light. Unless a
paper is named, its numbers were chosen on simulated measurements of photographs or of generated
volumes. ``benchmarks/tuning.py`` fits them again.
"""

import math
from dataclasses import dataclass, replace

from pnp_sv.base.gradients import piecewise_linear, without_gradient


@dataclass(frozen=True, kw_only=True)
class Tuning:
    #: The rms error that deblurring leaves, which is the σ for methods that keep one throughout.
    deblurring_error: float
    #: The first and the last σ of splitting, and its number of iterations. An "unrolled" prior is
    #: one that was trained inside DPIR, and a "conditioned" one adapts to each iteration too.
    hqs_sigmas: tuple[float, float]
    hqs_iterations: int
    dpir_sigmas: tuple[float, float]
    dpir_iterations: int
    unrolled_iterations: int
    conditioned_iterations: int
    #: The λ in the penalty ρ = λ σₙ² / σ², and the least ρ of the first iteration.
    trade_off: float
    least_rho: float
    #: How far splitting extrapolates each estimate, as a share of its last step.
    momentum: float
    #: RED's σ and λ, and the σ of each splitting step that starts it, as a multiple of its own.
    red_sigma: float
    red_trade_off: float
    red_warm_up: tuple[float, ...]
    #: The weight of total variation, and the length of FISTA's steps relative to an image's.
    tv_weight: float
    fista_step_length: float
    #: Whether Richardson-Lucy starts from the measurement and not from a uniform scene, and
    #: whether its stopping rule counts the roughness of the margin.
    rl_starts_from_measurement: bool
    rl_counts_margin: bool
    #: The noise's power over the scene's in Wiener's filter.
    wiener_rho: float


def for_image(noise: float, contrast: float, psf_area: float) -> Tuning:
    error = 0.4 * (noise * contrast) ** 0.5
    hqs_sigmas = max(0.25, 3 * noise), 1.5 * noise
    # Zhang et al. go from 49/255 to the noise level, with λ = 0.23.
    dpir_sigmas = max(49 / 255, 4 * noise), noise
    trade_off = piecewise_linear(noise, [0.012, 0.05, 0.2], [0.185, 0.23, 0.33])
    return Tuning(
        deblurring_error=error,
        hqs_sigmas=hqs_sigmas,
        # Low noise needs more iterations, or σ would fall too fast for the data steps.
        hqs_iterations=max(8, math.ceil(2.5 * _log_ratio(*hqs_sigmas))),
        dpir_sigmas=dpir_sigmas,
        dpir_iterations=max(8, math.ceil(2.5 * _log_ratio(*dpir_sigmas))),
        unrolled_iterations=max(5, math.ceil(1 + 0.36 * _log_ratio(*dpir_sigmas) ** 2)),
        conditioned_iterations=max(3, math.ceil(0.3 * _log_ratio(*dpir_sigmas) ** 2)),
        trade_off=trade_off,
        least_rho=3e-4,
        momentum=0.0,
        red_sigma=0.75 * error,
        # A narrow PSF passes more of the noise, which only a heavier prior removes.
        red_trade_off=0.24 * (1 + 13 / psf_area),
        red_warm_up=(6, 3.5, 2),
        # The second term is for slight blur, where the best weight is about the noise itself.
        tv_weight=5.5e-4 * (noise / 0.01) ** 1.5 / contrast**0.5 + 0.75 * noise / psf_area,
        fista_step_length=1.0,
        rl_starts_from_measurement=False,
        rl_counts_margin=True,
        wiener_rho=0.14 * (noise / contrast / 0.01) ** 1.65,
    )


def for_mosaic(noise: float, contrast: float, psf_area: float) -> Tuning:
    image = for_image(noise, contrast, psf_area)
    # A prior needs so many further iterations to fill in the missing colours. A conditioned one was
    # trained on mosaics, and needs fewer.
    demosaicing, learned_demosaicing = 7, 2
    return replace(
        image,
        hqs_iterations=image.hqs_iterations + demosaicing,
        dpir_iterations=image.dpir_iterations + demosaicing,
        unrolled_iterations=image.unrolled_iterations + demosaicing,
        conditioned_iterations=image.conditioned_iterations + learned_demosaicing,
        # Under a narrow PSF, no update reaches a colour between the pixels that record it.
        rl_starts_from_measurement=True,
    )


def for_volume(noise: float, contrast: float, psf_area: float) -> Tuning:
    image = for_image(noise, contrast, psf_area)
    error = 0.17 * (noise / 0.03) ** 0.425 * (psf_area / 500) ** 0.15
    return replace(
        image,
        deblurring_error=error,
        hqs_sigmas=(1.5 * error, error),
        hqs_iterations=8,
        dpir_sigmas=(1.5 * error, error),
        dpir_iterations=6,
        unrolled_iterations=6,
        conditioned_iterations=4,
        trade_off=0.35,
        least_rho=0.0,
        momentum=0.4,  # Extrapolation speeds up the filling of the missing cone.
        red_sigma=0.75 * error,
        red_warm_up=(4 / 3,) * 5,  # These steps also settle the prior scale.
        tv_weight=20 * noise**1.5 / psf_area**0.75,
        fista_step_length=min(5 / psf_area**0.5, 1),
        rl_starts_from_measurement=True,  # Iterations are expensive.
        rl_counts_margin=False,  # Most of the scene is margin, which the data hardly shape.
        # The wider the PSF, the more of the scene's power the measurement hides.
        wiener_rho=image.wiener_rho / max(psf_area**0.5 / 2, 1),
    )


def _log_ratio(first: float, last: float) -> float:
    return math.log(without_gradient(first / last))
