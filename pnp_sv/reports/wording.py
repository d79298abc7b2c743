"""The phrases and measures that the summaries of all calibrations share."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pnp_sv.calibration.lens_fit import FITTED_COEFFICIENTS
from pnp_sv.calibration.stamps import fwhm
from pnp_sv.evaluation.metrics import spot_shapes
from pnp_sv.physics import ShiftVaryingBlur
from pnp_sv.physics.checks import format_shape
from pnp_sv.reports.methods import format_range


def describe_psf_sizes(physics: ShiftVaryingBlur, channel: int) -> str:
    """State the size of one channel's PSFs, and the range of their widths."""
    kernels = physics.kernels[:, channel].numpy()
    if len(physics.shape) == 2:
        widths = spot_shapes(kernels)[0]
        return f"{kernels.shape[1]} pixels across, FWHM {format_range(widths, 1)}"
    axial, lateral = axial_and_lateral_fwhm(kernels, physics)
    return (
        f"{format_shape(physics.psf_shape)} voxels, FWHM {format_range(lateral, 2)} across and "
        f"{format_range(axial, 2)} along Z, in {length_unit(physics)}"
    )


def describe_model_error(physics: ShiftVaryingBlur) -> str:
    return f"PSF model error: {physics.error:.2%} of an image's range"


def describe_aberrations(coefficients: Mapping[str, Any]) -> str:
    """List the Seidel coefficients that a lens fit adjusts, in waves."""
    return "waves: " + ", ".join(f"{name} {coefficients[name]:.2f}" for name in FITTED_COEFFICIENTS)


def axial_and_lateral_fwhm(
    psfs: np.ndarray, physics: ShiftVaryingBlur
) -> tuple[np.ndarray, np.ndarray]:
    """Return each 3-D PSF's FWHM along Z, and the geometric mean of its FWHM along Y and X."""
    widths = np.array([fwhm(psf) for psf in psfs]) * (physics.voxel_size or 1)
    return widths[:, 0], np.sqrt(widths[:, 1:].prod(1))


def length_unit(physics: ShiftVaryingBlur) -> str:
    return "µm" if physics.voxel_size else "voxels"
