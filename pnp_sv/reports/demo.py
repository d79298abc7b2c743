"""The figure of the ``demo`` command: what a field of PSFs gains over the central PSF alone."""

from collections.abc import Callable

import numpy as np
import skimage
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from pnp_sv.evaluation.metrics import psnr
from pnp_sv.evaluation.problems import problem
from pnp_sv.physics import ShiftVaryingBlur
from pnp_sv.physics.export import without_deepinv
from pnp_sv.reports.figures import draw_image, panel_grid
from pnp_sv.reports.psfs import draw_field
from pnp_sv.solvers import DPIR

# The magnified square lies at the edge of the frame, far from the central PSF.
_DETAIL_TOP, _DETAIL_LEFT, _DETAIL_SIDE = 300, 0, 170


def demo(progress: Callable[[float], object]) -> tuple[Figure, dict[str, float]]:
    """Blur a photograph through a lens, and restore it with the central PSF and with all PSFs.

    The result is the figure, and each image's PSNR by its title. ``progress`` receives the
    fraction of the work that is done.
    """
    case = without_deepinv(problem)("quarter-f5")
    physics = case.physics
    sharp, y = case.measure(np.moveaxis(skimage.data.astronaut(), -1, 0) / 255)
    central_psf = physics.psf_at(*np.array(physics.shape) / 2)
    invariant_blur = ShiftVaryingBlur(central_psf, physics.shape, pedestal=0)
    invariant = DPIR(invariant_blur).solve(y, callback=lambda step: progress(step.fraction / 2))
    varying = DPIR(physics).solve(y, callback=lambda step: progress(0.5 + step.fraction / 2))
    images = {"Measurement": y, "Centre PSF only": invariant.image, "pnp-sv": varying.image}
    scores = {name: psnr(image, sharp) for name, image in images.items()}

    figure, panels = panel_grid(2, 4, 3.4)
    top, left, side = _DETAIL_TOP, _DETAIL_LEFT, _DETAIL_SIDE
    detail = np.s_[:, top : top + side, left : left + side]
    draw_field(panels[0, 0], physics, "PSFs across the field", 5)
    draw_image(panels[1, 0], sharp[detail], "Original")
    for (upper, lower), (name, image) in zip(panels.T[1:], images.items(), strict=True):
        draw_image(upper, image, f"{name}: {scores[name]:.1f} dB")
        upper.add_patch(Rectangle((left, top), side, side, fill=False, edgecolor="white"))
        draw_image(lower, image[detail], name)
    return figure, scores
