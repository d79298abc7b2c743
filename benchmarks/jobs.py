"""Users' jobs with nothing set, beside an earlier release and the peers, in one run.

Usage: python benchmarks/jobs.py [WORD ...]

The script runs the jobs whose names hold any of the words. Run it in a clone, on an idle machine.
Each job runs twice in a separate process. The first run loads the code, and the second, which has
a new operator, is timed. A command's time includes starting Python.
"""

import logging
import os
import shlex
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import skimage
from measuring import timed, unpack_release
from scipy import ndimage, signal
from skimage import restoration

import pnp_sv as ps

RELEASE = "5a0bb6a"
PSF = ndimage.gaussian_filter(np.pad([[1.0]], 10), 1.6)
SCOPE = {"na": 1.2, "wavelength": 0.52, "voxel_size": (0.25, 0.1, 0.1), "immersion": 1.33}


def counted(scene, psf=PSF, seed=0):
    """Photon counts of the part of the blurred scene that the scene covers in full."""
    light = signal.fftconvolve(scene, psf[(None,) * (scene.ndim - psf.ndim)], "valid")
    return np.random.default_rng(seed).poisson(light.clip(0)).astype(np.float32)


def scene(side):
    """A patchwork of photographs, with up to 1,000 photons a pixel and room for the PSF."""
    tiles = [skimage.data.camera(), skimage.data.astronaut().mean(2), skimage.data.brick()]
    count = side // 512 + 2
    patchwork = np.block([[tiles[(i + j) % 3] for j in range(count)] for i in range(count)])
    return 1000 / 255 * patchwork[: side + 20, : side + 20]


def photograph(side):
    return counted(scene(side))


def colour():
    picture = np.pad(skimage.data.astronaut(), [(10, 10), (10, 10), (0, 0)], "reflect")
    return counted(1000 / 255 * picture.transpose(2, 0, 1))


def stars():
    rng, sky = np.random.default_rng(0), np.full((788, 788), 100.0)
    np.add.at(sky, tuple(rng.integers(788, size=(2, 1500))), 10 ** rng.uniform(2.7, 5, 1500))
    return counted(sky)


def restoring(solver, y, **settings):
    return partial(solver(ps.ShiftVaryingBlur(PSF, y.shape[-2:]), **settings).reconstruct, y)


def batch():
    return photograph(512)[:256].reshape(4, 64, 8, 64).swapaxes(1, 2).reshape(32, 1, 64, 64)


def bayer():
    y = np.choose(np.tile([[0, 1], [1, 2]], (256, 256)), colour())
    return partial(ps.DPIR(ps.Mosaic(ps.ShiftVaryingBlur(PSF, y.shape), "RGGB")).reconstruct, y)


def stack():
    scope = ps.Microscope(**SCOPE)
    cells = ps.evaluation.phantom((94, 270, 270), SCOPE["voxel_size"], 0)
    y = counted(2 + 3000 * cells, scope.psf((63, 143, 143))[0].numpy())
    return partial(ps.DPIR(ps.ShiftVaryingBlur.from_lens(scope, y.shape)).reconstruct, y)


def fusion():
    psfs = [ndimage.gaussian_filter(np.pad([[1.0]], 10), widths) for widths in [(1, 3), (3, 1)]]
    ys = [counted(scene(512), psf, seed) for seed, psf in enumerate(psfs)]
    return partial(ps.DPIR([ps.ShiftVaryingBlur(psf, (512, 512)) for psf in psfs]).reconstruct, ys)


def uncertainty():
    return partial(ps.DPIR(ps.ShiftVaryingBlur(PSF, (256, 256))).uncertainty, photograph(256))


def blocks():
    y = photograph(1536)
    solver = ps.DPIR(ps.ShiftVaryingBlur(PSF, y.shape))
    return lambda: ps.reconstruct_blocks(solver, y, memory="300MB").compute()


def command(side):
    ps.write_image("y.tif", photograph(side), overwrite=True)
    np.save("psf.npy", PSF)
    words = shlex.split("-m pnp_sv deblur y.tif --psf psf.npy -o x.tif --overwrite")
    return partial(subprocess.run, [sys.executable, *words], check=True, capture_output=True)


def learning():
    sharp = scene(1024)[10:-10, 10:-10].reshape(4, 256, 4, 256).swapaxes(1, 2).reshape(16, 256, 256)
    blurred = photograph(1024).reshape(4, 256, 4, 256).swapaxes(1, 2).reshape(16, 256, 256)
    return partial(ps.learn_operator, sharp, blurred, psf_size=15)


def wiener():
    y = photograph(1152) / 1000
    physics = ps.ShiftVaryingBlur(PSF, y.shape, boundary="circular")
    return partial(ps.Wiener(physics, textbook=True, noise=0.02).reconstruct, y)


# Each of these builds a job, and returns the call that is timed.
JOBS = {
    "DPIR, 256²": lambda: restoring(ps.DPIR, photograph(256)),
    "DPIR, 1152²": lambda: restoring(ps.DPIR, photograph(1152)),
    "DPIR, 768² with 1,500 stars": lambda: restoring(ps.DPIR, stars()),
    "DPIR, 32 images of 64²": lambda: restoring(ps.DPIR, batch()),
    "DPIR, 512² in colour": lambda: restoring(ps.DPIR, colour()),
    "DPIR, 512² Bayer mosaic": bayer,
    "DPIR, 32×128×128 wide-field stack": stack,
    "DPIR, fusion of two 512² frames": fusion,
    "DPIR, uncertainty of 256²": uncertainty,
    "DPIR, 1536² in blocks": blocks,
    "HQSplitting, 512²": lambda: restoring(ps.HQSplitting, photograph(512)),
    "RED, 512²": lambda: restoring(ps.RED, photograph(512)),
    "FISTA, 512²": lambda: restoring(ps.FISTA, photograph(512)),
    "RichardsonLucy, 30 iterations of 1152²": lambda: restoring(
        ps.RichardsonLucy, photograph(1152), iterations=30
    ),
    "Wiener, 1152²": lambda: restoring(ps.Wiener, photograph(1152)),
    "Wiener, textbook and circular, 1152²": wiener,
    "The command, 256²": partial(command, 256),
    "The command, 1152²": partial(command, 1152),
    "calibrate, 768² with 1,500 stars": lambda: partial(ps.calibrate, stars()),
    "estimate_blur, 768²": lambda: partial(ps.estimate_blur, photograph(768)),
    "learn_operator, 16 pairs of 256²": learning,
}
SCIKIT_IMAGE = {
    "RichardsonLucy, 30 iterations of 1152²": lambda: partial(
        restoration.richardson_lucy, photograph(1152), PSF, 30, clip=False
    ),
    "Wiener, textbook and circular, 1152²": lambda: partial(
        restoration.wiener, photograph(1152) / 1000, PSF, 0.01, clip=False
    ),
}


def seconds_of(job):
    job()()
    return timed(job())[1]


def seconds_in(package, name):
    """Time a job with the pnp_sv that lies in this folder. It is NaN if that lacks the feature."""
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [sys.executable, Path(__file__).resolve(), "--time", name],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(package)},
            capture_output=True,
            text=True,
        )
    if done.returncode:
        print(f"  {package}: {done.stderr.splitlines()[-1]}", file=sys.stderr)
    return np.nan if done.returncode else float(done.stdout)


def compare(names):
    with tempfile.TemporaryDirectory() as release:
        unpack_release(RELEASE, release)
        for name in names:
            ours = seconds_in(Path(__file__).resolve().parents[1], name)
            others = {RELEASE: seconds_in(release, name)}
            if name in SCIKIT_IMAGE:
                others["scikit-image"] = seconds_of(SCIKIT_IMAGE[name])
            ratios = (f"{other} {time / ours:.2f} times that" for other, time in others.items())
            print(f"{name}: {ours:.2f} s; {', '.join(ratios)}", flush=True)


if __name__ == "__main__":
    logging.getLogger("pnp_sv").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", UserWarning)
    words = sys.argv[1:]
    if words[:1] == ["--time"]:
        print(seconds_of(JOBS[words[1]]))
    else:
        compare([name for name in JOBS if any(word in name for word in words or [""])])
