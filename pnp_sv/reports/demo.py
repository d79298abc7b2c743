"""The product in one picture."""

from collections.abc import Callable

import numpy as np
import skimage
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from pnp_sv.evaluation.metrics import psnr
from pnp_sv.evaluation.problems import problem
from pnp_sv.physics import ShiftVaryingBlur
from pnp_sv.reports.figures import draw_field, draw_image, panels
from pnp_sv.solvers import DPIR

_DETAIL = 300, 0, 170  # Top, left and side of the magnified part.


def demo(progress: Callable[[float], object]) -> tuple[Figure, dict[str, float]]:
    """Blur a photograph through a lens and restore it, with the centre's PSF and with all."""
    case = problem("quarter-f5")
    physics = case.physics
    sharp, y = case.measure(np.moveaxis(skimage.data.astronaut(), -1, 0) / 255)
    centre = ShiftVaryingBlur(
        physics.psf_at(*np.array(physics.shape) / 2), physics.shape, pedestal=0
    )
    images = {
        "Measurement": y,
        "Centre PSF only": DPIR(centre).solve(y, callback=lambda p: progress(p.fraction / 2)).image,
        "pnp-sv": DPIR(physics).solve(y, callback=lambda p: progress(0.5 + p.fraction / 2)).image,
    }
    scores = {name: psnr(image, sharp) for name, image in images.items()}

    figure, axes = panels(2, 4, 3.4)
    top, left, side = _DETAIL
    detail = np.s_[:, top : top + side, left : left + side]
    draw_field(axes[0, 0], physics, "PSFs across the field", 5)
    draw_image(axes[1, 0], sharp[detail], "Original")
    for (whole, part), (name, image) in zip(axes.T[1:], images.items(), strict=True):
        draw_image(whole, image, f"{name}: {scores[name]:.1f} dB")
        whole.add_patch(Rectangle((left, top), side, side, fill=False, edgecolor="white"))
        draw_image(part, image[detail], name)
    return figure, scores
