"""What a second frame gains over the better frame alone: python benchmarks/fusion.py

The frames are blurred and shifted by SciPy, from scenes that are larger than they are.
"""

import logging
from itertools import product

import numpy as np
import skimage
from scipy import ndimage, signal

import pnp_sv as ps
from pnp_sv.evaluation import psnr

SIDE, REACH, SPARE, NOISE = 160, 16, 32, 0.005
BOX = (slice(SPARE, -SPARE),) * 2


def scenes():
    whole = SIDE + 2 * SPARE
    for name in "camera", "astronaut", "chelsea", "coffee", "immunohistochemistry":
        image = getattr(skimage.data, name)() / 255
        image = image.mean(2) if image.ndim == 3 else image
        yield skimage.transform.resize(image[:, : len(image)], (whole, whole))


def gaussian(down, across):
    rows, cols = np.ogrid[-REACH : REACH + 1, -REACH : REACH + 1]
    return np.exp(-((rows / down) ** 2 + (cols / across) ** 2) / 2)[None, None]


def disc(radius):
    taps = 2 * REACH + 1
    fine = (np.arange(5 * taps) - 5 * REACH - 2) / 5
    inside = np.hypot(fine[:, None], fine) <= radius
    return inside.reshape(taps, 5, taps, 5).mean((1, 3))[None, None]


def lens(**waves):
    settings = {"grid": (5, 5), "psf_size": 2 * REACH + 1}
    physics = ps.ShiftVaryingBlur.from_lens(ps.SeidelLens(**waves), (SIDE, SIDE), **settings)
    return physics.psf_grid((5, 5))[:, :, 0].numpy()


def shot(scene, psfs, noise, rng, shift=(0, 0)):
    """Through a square grid of PSFs from corner to corner."""
    scene, count = ndimage.shift(scene, shift, order=5, mode="mirror"), len(psfs)
    pixels, nodes = np.arange(len(scene)) - SPARE, np.linspace(0, SIDE - 1, count)
    hats = [np.interp(pixels, nodes, unit) for unit in np.eye(count)]
    y = sum(
        signal.fftconvolve(
            scene * np.outer(hats[i], hats[j]), psfs[i, j] / psfs[i, j].sum(), "same"
        )
        for i, j in np.ndindex(count, count)
    )
    return y[BOX] + rng.normal(0, noise, (SIDE, SIDE))


def compare(scene, psfs, noise, moved, rng):
    """The dB gained, and the errors of the shift and of the gain. ``noise`` is the second's."""
    shift, gain = (rng.uniform(-4, 4, 2), rng.uniform(0.3, 3)) if moved else (np.zeros(2), 1)
    physics = [ps.ShiftVaryingBlur(grid, (SIDE, SIDE)) for grid in psfs]
    ys = shot(scene, psfs[0], NOISE, rng), shot(scene, psfs[1], noise, rng)
    alone = [psnr(ps.DPIR(A).reconstruct(y), scene[BOX]) for A, y in zip(physics, ys, strict=True)]
    second = gain * shot(scene, psfs[1], noise, rng, shift) + 0.1 * moved
    result = ps.DPIR(physics).solve([ys[0], second])
    found = result.settings
    errors = abs(found["shifts"][1] - shift).max(), abs(found["gains"][1] / gain - 1)
    return psnr(result.image, scene[BOX]) - max(alone), *errors


def main():
    logging.getLogger("pnp_sv").setLevel(logging.ERROR)
    crossed = gaussian(1, 3), gaussian(3, 1)
    pairs = {
        "crossed Gaussians": (crossed, NOISE),
        "discs": ((disc(3), disc(4.5)), NOISE),
        "a curved field": ([lens(field_curvature=1.5, defocus=d) for d in (0, -1.5)], NOISE),
        "twice the noise": (crossed, 2 * NOISE),
        "a much worse frame": ((crossed[0], gaussian(5, 5)), 10 * NOISE),
    }
    for (name, (psfs, noise)), moved in product(pairs.items(), (False, True)):
        rng = np.random.default_rng(0)
        gains, shifts, exposures = np.transpose(
            [compare(x, psfs, noise, moved, rng) for x in scenes()]
        )
        print(
            f"{name}{', moved' * moved}: {gains.mean():+.2f} dB, at least {gains.min():+.2f}; "
            f"shift within {shifts.max():.2f} pixels, gain within {exposures.max():.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
