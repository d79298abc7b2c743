"""What `estimate_blur` found, in words."""

import math

from pnp_sv.physics import ShiftVaryingBlur
from pnp_sv.reports.wording import describe_aberrations, describe_model_error, describe_psf_sizes

# The summary only mentions a partial correction if it leaves over a twentieth of the blur.
_NEARLY_FULL_CORRECTION = 0.95


def summary(physics: ShiftVaryingBlur) -> list[str]:
    """Return lines that say what the estimate rests on, and how far it can be trusted."""
    report = physics.report
    estimate = report["estimate"]
    if estimate["evidence"] == "none":
        return ["blur: not estimated, since the image has no detail"]
    relative_error = estimate["doubt"]
    if estimate["evidence"] == "points":
        percent = max(math.ceil(100 * relative_error), 1)
        lines = [
            f"blur: from {estimate['points']} stars or beads, whose shapes agree to within "
            f"{percent}%"
        ]
    else:
        lines = [
            f"blur: from the edges and texture in {estimate['blocks']} blocks; estimated PSF "
            f"error: about {relative_error:.0%}"
        ]
    corrected = estimate.get("corrected", 1)
    if corrected < _NEARLY_FULL_CORRECTION:
        lines.append(f"the scene may be soft itself, so {corrected:.0%} of it is corrected")
    if "changed" in estimate:
        lines.append(f"the PSFs changed by {estimate['changed']:.0%}")
    if "lens" in report:
        lines.append(describe_aberrations(report["lens"]))
    if microscope := report.get("microscope"):
        lines.append(f"sample index {microscope['sample']:.3f}, depth {microscope['depth']:.1f} µm")
    lines.append(f"PSFs: {describe_psf_sizes(physics, physics.channels // 2)}")
    return [*lines, describe_model_error(physics)]
