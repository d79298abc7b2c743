"""The figures of uncertainty.md, photometry.md and report.md in docs/.

Usage: python benchmarks/trust.py DATA [SECTION ...]

DATA is a folder with test/bsd68 and train/fluorescence. The network behind the uncertainty has seen
neither BSD68 nor every third image of the cells. Blur and noise are simulated with SciPy and NumPy.
"""

import logging
import sys
import warnings
from itertools import product
from pathlib import Path

import numpy as np
from measuring import timed
from scipy import ndimage, signal

import pnp_sv as ps
from pnp_sv.evaluation.phantoms import phantom
from pnp_sv.registry import SOLVERS
from pnp_sv.reports.residuals import check_residual

TAPS, SIDE, CASES = 25, 160, 20


def moffat(fwhm, beta, shift=(0, 0), stretch=1):
    """A profile of unit sum, centred so far off the middle pixel. A large β is a Gaussian."""
    rows, cols = np.indices((TAPS, TAPS)) - TAPS // 2 - np.reshape(shift, (2, 1, 1))
    radius = np.hypot(rows, cols / stretch) / (fwhm / 2)
    psf = (1 + (2 ** (1 / beta) - 1) * radius**2) ** -beta
    return psf / psf.sum()


def crop(rng, path):
    image = ps.read_image(path).planes.mean(0)
    top, left = rng.integers(np.array(image.shape) - SIDE - TAPS + 2)
    return image[top : top + SIDE + TAPS - 1, left : left + SIDE + TAPS - 1] / image.max()


def photograph(data, rng):
    return crop(rng, rng.choice(sorted((data / "test/bsd68").iterdir())))


def cells(data, rng):
    return crop(rng, rng.choice(sorted((data / "train/fluorescence").iterdir())[::3]))


def stars(data, rng):
    side, count = SIDE + TAPS - 1, rng.integers(30, 300)
    scene = np.zeros((side, side))
    scene[*rng.integers(side, size=(2, count))] = 10 ** rng.uniform(-2, 0, count)
    return scene + rng.uniform(0.0005, 0.01)


def tissue(data, rng):
    return phantom((38, 88, 88), (2.5, 1, 1), int(rng.integers(1000))).astype(float)


def measured(scene, rng):
    """The solver's operator, the truth and the measurement, under a random PSF and camera."""
    if scene.ndim == 3:
        voxel, pinhole = (0.25, 0.1, 0.1), rng.choice([None, 1.0])
        scope = ps.Microscope(
            na=rng.uniform(0.9, 1.3), wavelength=0.52, voxel_size=voxel, pinhole=pinhole
        )
        psf = scope.psf((15, TAPS, TAPS))[0].double().numpy()
    else:
        psf = moffat(rng.uniform(2, 5), rng.choice([2.5, 4, 100]), stretch=rng.uniform(1, 1.4))
    light = signal.fftconvolve(scene, psf, "valid").clip(0)
    scale = 10 ** rng.uniform(2, 4.3 - 0.7 * (scene.ndim == 3)) / light.max()
    y = rng.poisson(scale * light) + rng.normal(100, 2, light.shape)
    truth = 100 + scale * scene[*(slice(k // 2, -(k // 2)) for k in psf.shape)]
    return ps.ShiftVaryingBlur(psf, y.shape), truth, y


def covered(data, make, solver, count):
    """For each case, the share of errors within 2σ in flat parts and at edges, and the cost."""
    for seed in range(count):
        rng = np.random.default_rng([2027, seed])
        physics, truth, y = measured(make(data, rng), rng)
        restorer = solver(physics)
        restorer.reconstruct(y)  # The operator's spectra are made on first use.
        (result, once), (spread, longer) = timed(restorer.solve, y), timed(restorer.uncertainty, y)
        x, widths = result.image, np.divide(result.settings["resolution"], 2.355)
        slope = ndimage.gaussian_gradient_magnitude(truth, 1).round(6)
        places = slope <= np.median(slope), slope > np.quantile(slope, 0.9)
        truth = ndimage.gaussian_filter(truth, widths)  # The result states this resolution.
        yield (
            *(100 * np.mean((abs(x - truth) < 2 * spread)[where]) for where in places),
            longer / once,
        )


def coverage(data):
    for make in photograph, cells, stars, tissue:
        count = CASES // 2 if make is tissue else CASES
        *shares, costs = np.transpose(list(covered(data, make, ps.DPIR, count)))
        for name, share in zip(("flat", "edges"), shares, strict=True):
            within = np.sum((share >= 90) & (share <= 99))
            span = f"{share.min():.1f} to {share.max():.1f}"
            print(
                f"{make.__name__}, {name}: {share.mean():.1f}% ({span}), {within} of {count} within"
            )
        print(f"{make.__name__}: {costs.mean():.1f} solves, at most {costs.max():.1f}")


def solvers(data):
    for name, solver in SOLVERS.items():
        rows = [
            np.mean(list(covered(data, make, solver, 4)), 0) for make in (photograph, cells, stars)
        ]
        print(name, np.round(rows, 1).tolist())


def star(fwhm, beta, shift=(0, 0)):
    """Without a β, it is a lens's: a core, and a halo that has most of the light."""
    if beta:
        return moffat(fwhm, beta, shift)
    return 0.3 * moffat(0.9 * fwhm, 100, shift) + 0.7 * moffat(3 * fwhm, 4, shift)


def star_field(rng, fwhm, beta, ratios, **settings):
    """Stars anywhere in their pixels, of these ratios of signal to noise for a matched filter."""
    side, sky, psf = 400, 200, star(fwhm, beta)
    pixels = np.mgrid[20 : side - 20 : 26, 20 : side - 20 : 26].reshape(2, -1).T
    shifts, ratios = rng.uniform(-0.5, 0.5, pixels.shape), np.resize(ratios, len(pixels))
    fluxes, light = ratios * np.sqrt(sky / np.sum(psf**2)), np.zeros((side, side))
    for (row, col), shift, flux in zip(pixels - TAPS // 2, shifts, fluxes, strict=True):
        light[row : row + TAPS, col : col + TAPS] += flux * star(fwhm, beta, shift)
    y = rng.poisson(light + sky)
    x = ps.DPIR(ps.ShiftVaryingBlur(psf, y.shape), **settings).reconstruct(y)
    return (y - sky, x - sky), pixels, shifts, ratios, fluxes


def aperture(image, pixel, fwhm):
    """The light within two FWHM, and two centroids: in a Gaussian window, and in 5×5 pixels."""
    offsets = np.indices((TAPS, TAPS)) - TAPS // 2
    stamp, centre = image[*(pixel[:, None, None] + offsets)], np.zeros((2, 1, 1))

    def mean(window):
        return np.sum(offsets * window * stamp, (1, 2)) / max(np.sum(window * stamp), 1e-9)

    for _ in range(10):
        window = np.exp(-np.sum((offsets - centre) ** 2, 0) / 2 / (fwhm / 2.355) ** 2)
        centre = mean(window).clip(-fwhm, fwhm)[:, None, None]
    return (
        stamp[np.hypot(*offsets) <= 2 * fwhm].sum(),
        *centre.flat,
        *mean(abs(offsets).max(0) <= 2),
    )


def photometry(data):
    """Each image gets the centroid that is better for it at that ratio."""
    mixed = [3, 5, 10, 30, 100]
    for (fwhm, beta), ratios in product(
        [(2, 100), (3.5, 100), (3.5, 3), (3, None)], [mixed, [3], [5]]
    ):
        found = []
        for seed in range(8 * len(ratios)):
            rng = np.random.default_rng([2027, seed])
            images, pixels, shifts, snrs, fluxes = star_field(rng, fwhm, beta, ratios)
            sums = np.array([[aperture(image, at, fwhm) for at in pixels] for image in images])
            misses = [np.linalg.norm(sums[..., k : k + 2] - shifts, axis=-1) for k in (1, 3)]
            found.append(np.vstack([snrs, sums[..., 0] / fluxes, *misses]))
        found = np.hstack(found)
        print(f"FWHM {fwhm}, beta {beta}, ratios {ratios}: input / result")
        for ratio in ratios:
            _, before, after, *misses = found[:, found[0] == ratio]
            best = np.median(misses, 1).reshape(2, 2).min(0)
            print(
                f"  {ratio}: light {before.mean():.3f} / {after.mean():.3f} "
                f"± {after.std() / len(after) ** 0.5:.3f} of {len(after)}, "
                f"scatter {before.std():.2f} / {after.std():.2f}, "
                f"median centroid error {best[0]:.3f} / {best[1]:.3f}"
            )


def stages(data):
    """What is lost without each of the stages that the real pairs cannot judge."""
    ratios = [3, 5, 10, 100, 3000]
    for skip in "", "points", "faint_light", "lost_light", "reweighting":
        found = []
        for seed in range(8):
            rng = np.random.default_rng([2028, seed])
            (_, x), pixels, _, snrs, fluxes = star_field(rng, 3.5, 3, ratios, skip=skip)
            light = np.array([aperture(x, at, 3.5)[0] for at in pixels]) / fluxes
            ring = ndimage.minimum_filter(x, 15)[*pixels[snrs == ratios[-1]].T] / 200**0.5
            found.append([*(light[snrs == ratio].mean() for ratio in ratios), ring.mean()])
        *shares, ring = np.mean(found, 0)
        print(f"without {skip or 'nothing'}: light {np.round(shares, 3)} at ratios {ratios}")
        print(f"  the darkest pixel near a bright star is {ring:.1f} times the noise")
        cases = (with_rays(data, np.random.default_rng([2028, k]), skip) for k in range(CASES))
        flux, error = np.mean(list(cases), 0)
        print(f"  cells with weak cosmic rays: {error:.2f} dB, flux off by {flux:.2%}", flush=True)


def with_rays(data, rng, skip):
    """The relative error of the flux, and the PSNR, with 40 short tracks of 5 to 15 σ."""
    physics, truth, y = measured(cells(data, rng), rng)
    for row, col in rng.integers(SIDE - 3, size=(40, 2)):
        y[row, col : col + 3] += rng.uniform(5, 15) * np.sqrt(max(y[row, col] - 96, 4))
    x = ps.DPIR(physics, skip=skip).reconstruct(y)
    error = 20 * np.log10(np.ptp(truth) / np.sqrt(np.mean((x - truth) ** 2)))
    return abs(np.sum(x - truth) / np.sum(truth - 100)), error


def verdicts(data):
    """How often the report finds a misfit, with the right PSF and with wider ones."""
    for make, wider in product([photograph, cells, stars], [1, 1.25, 1.5, 2]):
        flagged = 0
        for seed in range(CASES):
            rng = np.random.default_rng([2027, seed])
            physics, _, y = measured(make(data, rng), rng)
            middle = (1 - 1 / wider) * (TAPS // 2)
            psf = ndimage.affine_transform(physics.psf_at(0, 0).squeeze(), [1 / wider] * 2, middle)
            residual = ps.DPIR(ps.ShiftVaryingBlur(psf.clip(0), y.shape)).solve(y).residual
            flagged += bool(check_residual(residual[None]).findings)
        print(f"{make.__name__}, {wider} times as wide: {flagged} of {CASES}")


SECTIONS = {part.__name__: part for part in (coverage, solvers, photometry, stages, verdicts)}

if __name__ == "__main__":
    logging.getLogger("pnp_sv").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", ps.physics.PSFWarning)
    for name in sys.argv[2:] or SECTIONS:
        SECTIONS[name](Path(sys.argv[1]))
