"""A picture and a few lines that say how far to trust a bead calibration."""

import numpy as np
from matplotlib.figure import Figure

from pnp_sv.calibration.beads import Calibration, ChannelFit
from pnp_sv.calibration.seidel_fit import FITTED
from pnp_sv.calibration.sources import Verdict
from pnp_sv.evaluation.metrics import spot_shapes
from pnp_sv.reports.figures import draw_field, draw_psfs, label, panels

_COLOURS = ("lime", "red", "orange", "magenta", "deepskyblue", "yellow")  # One for each Verdict.


def summary(calibration: Calibration) -> list[str]:
    lines, physics = [], calibration.physics
    for index, channel in enumerate(calibration.channels):
        found = channel.summary
        width, _ = spot_shapes(physics.kernels[:, index].numpy())
        counts = [f"{found['sources'][v]} {v}" for v in Verdict if v in found["sources"]]
        size = f"{found['psf_size']} pixels across, FWHM {width.min():.1f} to {width.max():.1f}"
        own = ["sources: " + ", ".join(counts), f"PSFs: {size}"]
        if found["model"] == "seidel":
            own.append("waves: " + ", ".join(f"{name} {found[name]:.2f}" for name in FITTED))
            own.append("optical centre: row {:.1f}, col {:.1f}".format(*found["centre"]))
            own.append(f"residual: {found['residual']:.1%} of a source, noise included")
        else:
            own.append(f"model: {found['rank']} eigen-PSFs; {found['uncovered']:.0%} extrapolated")
            own.append(f"held-out residual: {found['residual']:.1%} of a source, noise included")
        lines += [f"channel {index} {line}" if physics.channels > 1 else line for line in own]
    return [*lines, f"operator error: {physics.error:.2%} of an image's range"]


def figure(calibration: Calibration) -> Figure:
    """For each channel: the sources, the PSF field, examples, and maps of width and ellipticity."""
    physics = calibration.physics
    result, axes = panels(2 * physics.channels, 3, 5)
    extent = -0.5, physics.shape[1] - 0.5, physics.shape[0] - 0.5, -0.5
    for index, channel in enumerate(calibration.channels):
        sources, field, examples = axes[2 * index]
        *maps, coverage = axes[2 * index + 1]
        top = np.quantile(channel.picture, 0.999)
        sources.imshow(np.sqrt(channel.picture.clip(0, top)), "gray")
        for verdict, colour in zip(Verdict, _COLOURS, strict=True):
            if places := [s.place[::-1] for s in channel.sources if s.verdict == verdict]:
                (x, y), name = np.transpose(places), f"{len(places)} {verdict}"
                sources.scatter(x, y, 70, "none", edgecolors=colour, linewidths=0.7, label=name)
        below = {"loc": "upper center", "bbox_to_anchor": (0.5, 0)}
        sources.legend(ncols=3, fontsize=8, frameon=False, **below)
        label(sources, "Sources" + f", channel {index}" * (physics.channels > 1))
        draw_field(field, physics, "Fitted PSFs", channel=index)
        draw_psfs(examples, _examples(channel), "Measured, and under each its model")

        shapes = spot_shapes(physics.psf_grid((17, 17))[:, :, index].flatten(0, 1).numpy())
        for panel, values, title in zip(maps, shapes, ("FWHM, pixels", "Ellipticity"), strict=True):
            shown = panel.imshow(values.reshape(17, 17), extent=extent, interpolation="bilinear")
            result.colorbar(shown, shrink=0.7)
            label(panel, title)

        left = np.linalg.norm(channel.stamps.images - channel.modelled, axis=(1, 2))
        share = 100 * left / np.linalg.norm(channel.stamps.images, axis=(1, 2))
        coverage.imshow(channel.uncovered, "Reds", vmin=0, vmax=4, extent=extent)
        result.colorbar(coverage.scatter(*channel.stamps.places.T[::-1], 25, share), shrink=0.7)
        label(coverage, "Residual, %. Red: far from any source")
    return result


def _examples(channel: ChannelFit) -> np.ndarray:
    """Two rows of six sources, from the centre outward, each over its model."""
    radius = np.linalg.norm(channel.stamps.places - np.array(channel.picture.shape) / 2, axis=1)
    chosen = radius.argsort()[np.linspace(0, len(radius) - 1, 12).astype(int)].reshape(2, 6)
    both = channel.stamps.images, channel.modelled
    return np.stack([images[row] for row in chosen for images in both])
