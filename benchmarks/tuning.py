"""Fit the table in pnp_sv/solvers/tuning.py: python benchmarks/tuning.py ROW [ENTRY ...]

ROW is image, mosaic or volume. One entry at a time is multiplied by a few factors, with the others
held fixed, and simulated measurements are restored for each noise level and PSF width. A power law
in the noise and the PSF's area is then fitted to the best factors. Multiplying the entry by the
printed law gives its new formula, and the gain printed beside it is measured on a second noise seed
with that law in place.

The scenes are training images and generated volumes, never those on which results are reported.
Repeat until no entry gains, and confirm on the real pairs before you change the table: a simulation
has an exact PSF, and rewards bolder settings than real data do.
"""

import argparse
import logging
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from unittest import mock

import numpy as np
import torch

import pnp_sv as ps
from pnp_sv.evaluation import catalogue, phantom, psnr
from pnp_sv.solvers import tuning

#: The solver whose result each entry of the table decides. Counts of iterations are left out, since
#: they trade time for quality and have no optimum.
SOLVERS = {
    "deblurring_error": partial(ps.FISTA, denoiser="unet"),
    "hqs_sigmas": ps.HQSplitting,
    "dpir_sigmas": ps.DPIR,
    "trade_off": partial(ps.HQSplitting, denoiser="tv"),
    "momentum": ps.DPIR,
    "red_sigma": ps.RED,
    "red_trade_off": ps.RED,
    "tv_weight": ps.FISTA,
    "wiener_rho": ps.Wiener,
}
FACTORS = 2.0 ** np.array([-1, -0.5, 0, 0.5, 1])
NOISES = 0.003, 0.01, 0.03
PSF_SIGMAS = 0.8, 1.4, 2.5
SIDE, STACK, VOXEL = 96, (16, 48, 48), (0.25, 0.1, 0.1)
# The fitted law is stated relative to these values.
USUAL_NOISE, USUAL_AREA = 0.01, 25


def gaussian(sigmas):
    profiles = [np.exp(-((np.arange(-8, 9) / sigma) ** 2) / 2) for sigma in sigmas]
    return np.prod(np.meshgrid(*profiles, indexing="ij"), 0)


def simulations(row, noise, psf_sigma, seed):
    """Yield an operator, a measurement and its true scene for each of a few scenes."""
    if row == "volume":
        psf = gaussian([1.2 * psf_sigma, psf_sigma, psf_sigma])
        blur = ps.ShiftVaryingBlur(psf, STACK, voxel_size=VOXEL)
        scenes = [phantom(blur.sharp_shape, VOXEL, number) for number in (100, 101)]
    else:
        blur = ps.ShiftVaryingBlur(gaussian([psf_sigma] * 2), (SIDE, SIDE))
        channels = 3 if row == "mosaic" else 1
        images = catalogue.built_in_images(catalogue.TRAINING_IMAGES).values()
        scenes = [catalogue.centre_crop(image, blur.sharp_shape, channels) for image in images]
    rng = np.random.default_rng(seed)
    for scene in scenes:
        scene = torch.as_tensor(scene, dtype=torch.float32).reshape(1, -1, *blur.sharp_shape)
        physics, y = blur, blur.observe(scene).numpy()
        if row == "mosaic":
            physics = ps.Mosaic(blur, "RGGB")
            y = np.choose(np.tile([[0, 1], [1, 2]], (SIDE // 2, SIDE // 2)), y[0])[None, None]
        yield physics, y + rng.normal(0, noise, y.shape), blur.margin.crop(scene).numpy()


@contextmanager
def scaled_entry(row, entry, law):
    """Multiply one entry of the table by ``law(noise, psf_area)`` while the context lasts."""
    original = getattr(tuning, f"for_{row}")

    def scaled_row(noise, contrast, psf_area):
        values = original(noise, contrast, psf_area)
        scaled = np.multiply(getattr(values, entry), law(noise, psf_area))
        return replace(values, **{entry: scaled.tolist()})

    with mock.patch(f"pnp_sv.solvers.problems.{row}.for_{row}", scaled_row):
        yield


def mean_psnr(row, entry, law, cases):
    with scaled_entry(row, entry, law):
        scores = [psnr(SOLVERS[entry](physics).reconstruct(y)[0], x[0]) for physics, y, x in cases]
    return np.mean(scores)


def best_factor(row, entry, cases):
    """Return the peak of a parabola through the PSNR at each factor, within their range."""
    scores = [mean_psnr(row, entry, lambda *_, factor=factor: factor, cases) for factor in FACTORS]
    candidates = np.geomspace(FACTORS[0], FACTORS[-1], 101)
    parabola = np.polyfit(np.log(FACTORS), np.subtract(scores, scores[2]), 2)
    return candidates[np.polyval(parabola, np.log(candidates)).argmax()], np.ptp(scores)


def regressors(noise, psf_area):
    return np.array([1, np.log(noise / USUAL_NOISE), np.log(psf_area / USUAL_AREA)])


def fit(row, entry):
    rows, log_factors, sensitivity = [], [], 0.0
    for noise, psf_sigma in product(NOISES, PSF_SIGMAS):
        cases = list(simulations(row, noise, psf_sigma, seed=0))
        factor, psnr_range = best_factor(row, entry, cases)
        # The table sees the noise as a share of each scene's own range.
        problems = [next(ps.DPIR(op).inputs(y).measurements()).problem for op, y, _ in cases]
        rows.append(np.mean([regressors(p.sigma, p.model.psf_area) for p in problems], 0))
        log_factors.append(np.log(factor))
        sensitivity = max(sensitivity, psnr_range)
    if sensitivity == 0:
        return f"{entry}: has no effect on this row"
    coefficients = np.linalg.lstsq(np.array(rows), np.array(log_factors))[0]

    def law(noise, psf_area):
        return np.exp(regressors(noise, psf_area) @ coefficients)

    settings = product(NOISES, PSF_SIGMAS)
    cases = [case for setting in settings for case in simulations(row, *setting, seed=1)]
    gain = mean_psnr(row, entry, law, cases) - mean_psnr(row, entry, lambda *_: 1, cases)
    log_factor, noise_exponent, area_exponent = coefficients
    return (
        f"{entry}: × {np.exp(log_factor):.2f} · (noise / {USUAL_NOISE}) ** {noise_exponent:.2f}"
        f" · (psf_area / {USUAL_AREA}) ** {area_exponent:.2f} gains {gain:+.2f} dB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("row", choices=["image", "mosaic", "volume"])
    parser.add_argument("entries", nargs="*", default=list(SOLVERS), metavar="entry")
    arguments = parser.parse_args()
    if unknown := set(arguments.entries) - SOLVERS.keys():
        parser.error(f"got {min(unknown)}; name any of {', '.join(SOLVERS)}")
    logging.disable(logging.WARNING)
    for name in arguments.entries:
        print(fit(arguments.row, name), flush=True)
