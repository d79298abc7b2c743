"""Estimate a lens from edges and texture, and keep the blur that the scene cannot explain."""

from collections.abc import Callable

import numpy as np
import torch
from skimage.measure import block_reduce
from torch import Tensor

from pnp_sv.calibration.blind.coma_sign import orientation_probability
from pnp_sv.calibration.blind.fast_psfs import PSF_SIZE
from pnp_sv.calibration.blind.lens_model import (
    COMA,
    SEIDEL_COUNT,
    lens_model,
    lens_nodes,
    lens_psfs,
)
from pnp_sv.calibration.blind.lens_search import search_lens
from pnp_sv.calibration.blind.map_fit import MAPFit
from pnp_sv.calibration.blind.samples import ImageSamples
from pnp_sv.calibration.blind.scorer import OTF_FREQUENCIES, PATCH_SIDE, sample_otf
from pnp_sv.calibration.blind.uncertainty import psf_uncertainty
from pnp_sv.calibration.result import EstimateReport
from pnp_sv.physics import ShiftVaryingBlur

# A photograph in perfect focus can seem to have this `_attenuation`, as a Gaussian of σ = 0.63 has.
_SCENE_ATTENUATION = 0.18
# No camera has less attenuation than this, a quarter of a perfect lens's at λN = 0.7 pixels. With
# less, a solver's denoiser takes more detail from such a lens's image than deblurring gives back.
_MIN_ATTENUATION = 0.03
# An image is oversampled if the SNR exceeds 1 at under this fraction of the frequencies above the
# second number, in cycles a pixel.
_MIN_SIGNAL_FRACTION = 0.05
_HIGH_FREQUENCY = 0.2
# Such an image is binned by up to this factor, as long as it stays over three patches wide.
_MAX_BINNING = 4
_MIN_BINNED_SIDE = 3 * PATCH_SIDE
# The PSFs' box keeps this fraction of the widest one's light.
_ENCLOSED_ENERGY = 0.995


def estimate_from_texture(
    images: np.ndarray, samples: ImageSamples, progress: Callable[[float], object]
) -> ShiftVaryingBlur:
    """The operator for ``(B, C, H, W)`` images with NaN at bad pixels, given their ``samples``."""
    frame = images.shape[2:]
    samples, binning = _bin_if_oversampled(images, samples)
    fit = search_lens(samples, progress)

    # Coma is given its expected value, so that less is corrected where its sign is in doubt.
    crop_sets = [crops for crops in (samples.blocks, samples.patches) if crops]
    noise = fit.spectra.noise_variance
    probability = orientation_probability(fit.psfs, fit.model.nodes, crop_sets, noise)
    parameters = fit.parameters.clone()
    parameters[COMA] *= 2 * probability - 1

    # The PSFs are drawn on the unbinned image's pixels, and mixed with a unit impulse.
    fraction = _fraction_to_correct(fit.psfs)
    positions = lens_nodes(frame).positions
    size = (PSF_SIZE + 1) * binning - 1
    psfs = fraction * lens_psfs(positions, frame, size, binning)(parameters)
    psfs[..., size // 2, size // 2] += 1 - fraction

    uncertainty = psf_uncertainty(fit, pixel_steps=np.ones(2))
    estimate = EstimateReport(
        evidence="texture",
        blocks=len(samples.blocks),
        doubt=uncertainty.relative_error,
        corrected=fraction,
    )
    return ShiftVaryingBlur(
        _trim_box(psfs),
        frame,
        positions=positions,
        error=fraction * uncertainty.model_error,
        report={"estimate": estimate},
        pedestal=0,
    )


def _bin_if_oversampled(images: np.ndarray, samples: ImageSamples) -> tuple[ImageSamples, int]:
    """The samples of the images after binning, and the factor. A wide PSF then fits its box."""
    binning = 1
    while binning < _MAX_BINNING:
        factor = 2 * binning
        if min(images.shape[2:]) <= factor * _MIN_BINNED_SIDE or not _is_oversampled(samples):
            break
        binned = block_reduce(images, (1, 1, factor, factor), np.mean, cval=np.nan)
        binned_samples = ImageSamples.from_images(binned)
        if binned_samples is None:
            break
        samples, binning = binned_samples, factor
    return samples, binning


def _is_oversampled(samples: ImageSamples) -> bool:
    """Whether even the sharpest tenth of the blocks show only noise at high frequencies."""
    model = lens_model(samples.frame, SEIDEL_COUNT)
    spectra = MAPFit.start(samples, model, torch.zeros(SEIDEL_COUNT)).spectra
    high = samples.periodograms.frequency.norm(dim=1) > _HIGH_FREQUENCY
    signal_fractions = (spectra.signal_power() > spectra.noise_power)[:, high].float().mean(1)
    return float(signal_fractions.quantile(0.9)) < _MIN_SIGNAL_FRACTION


def _fraction_to_correct(psfs: Tensor) -> float:
    """How much of the fitted blur the operator should hold.

    Too narrow a PSF leaves some blur, but too wide a one draws halos. So a blur that a scene could
    have by itself is hardly corrected, and a slightly stronger one is corrected in part.
    """
    attenuation = max(_attenuation(psfs), _MIN_ATTENUATION)
    return max(1 - (_SCENE_ATTENUATION / attenuation) ** 4, _MIN_ATTENUATION / attenuation)


def _attenuation(psfs: Tensor) -> float:
    """The mean of −log MTF over the field, from 0.08 to 0.21 cycles a pixel."""
    real, imaginary = sample_otf(psfs).chunk(2, -1)
    radius = OTF_FREQUENCIES.norm(dim=1)
    in_band = (radius > 0.075) & (radius < 0.215)
    # The floor keeps the MTF's zeros from ruling the mean.
    return float(-(real**2 + imaginary**2 + 0.01)[..., in_band].log().mean() / 2)


def _trim_box(psfs: Tensor) -> Tensor:
    """Crop ``(n, C, k, k)`` PSFs to the smallest box that holds nearly all the light of each."""
    centre = psfs.shape[2] // 2
    for radius in range(1, centre):
        box = slice(centre - radius, centre + radius + 1)
        if psfs[..., box, box].sum((2, 3)).min() > _ENCLOSED_ENERGY:
            return psfs[..., box, box]
    return psfs
