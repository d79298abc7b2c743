"""What `estimate_blur` found, in words."""

from pnp_sv.calibration.lens_fit import FITTED
from pnp_sv.physics import ShiftVaryingBlur
from pnp_sv.reports.calibration import psf_sizes


def summary(physics: ShiftVaryingBlur) -> list[str]:
    found, report = physics.report["estimate"], physics.report
    if found["evidence"] == "none":
        return ["blur: not estimated, since the image has no detail"]
    if found["evidence"] == "points":
        lines = [f"blur: from {found['points']} stars or beads, alike to {found['doubt']:.0%}"]
    else:
        sure = f"sure to about {found['doubt']:.0%} of its effect"
        lines = [f"blur: from the edges and texture in {found['blocks']} blocks; {sure}"]
    if found.get("corrected", 1) < 0.95:
        lines.append(
            f"the scene may be soft itself, so {found['corrected']:.0%} of it is corrected"
        )
    if "changed" in found:
        lines.append(f"the PSFs changed by {found['changed']:.0%}")
    if "lens" in report:
        lines.append("waves: " + ", ".join(f"{name} {report['lens'][name]:.2f}" for name in FITTED))
    if scope := report.get("microscope"):
        lines.append(f"sample index {scope['sample']:.3f}, depth {scope['depth']:.1f} µm")
    lines.append(f"PSFs: {psf_sizes(physics, physics.channels // 2)}")
    return [*lines, f"operator error: {physics.error:.2%} of an image's range"]
