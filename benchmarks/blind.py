"""The blur from the image alone: python benchmarks/blind.py DATA [lenses] [sharp] [thesis] [speed]

`lenses` also runs Polyblur, if it is installed.
"""

import logging
import sys
import time
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import numpy as np
import skimage
from scipy import ndimage

import pnp_sv as ps
from pnp_sv.evaluation import psnr
from pnp_sv.evaluation.problems import PROBLEMS, ReferenceProblem

FRAME, BOX = (288, 288), 33
# The range of each coefficient, in waves.
RANGES = {
    "defocus": (-0.4, 0.5),
    "spherical": (0, 0.7),
    "coma": (-1, 1),
    "astigmatism": (-1, 1),
    "field_curvature": (0, 1),
}
POLYBLUR = [
    {"n_iter": n, "alpha": alpha, "beta": beta}
    for n, (alpha, beta) in product((1, 2, 3), ((2, 3), (6, 1)))
]


def pictures(folder, step):
    return [ps.read_image(file).data / 255 for file in sorted(folder.iterdir())[::step]]


def gain(x, y, truth):
    return psnr(x, truth) - psnr(y, truth)


def operator(waves):
    """Its report is dropped, so that it is mended as measured PSFs would be."""
    lens = ps.SeidelLens(**dict(zip(RANGES, waves, strict=True)))
    return ps.ShiftVaryingBlur.from_lens(lens, FRAME, psf_size=BOX, centred=True).changed(report={})


def lenses(data):
    """Random lenses on every seventh picture of BSD68. The wrong ones are 20% off in each term."""
    rng, ours, peer = np.random.default_rng(0), [], []
    for picture in pictures(data / "test/bsd68", 7):
        waves = rng.uniform(*np.transpose(list(RANGES.values())))
        true, wrong = operator(waves), operator(waves * rng.choice([0.8, 1.2], len(waves)))
        truth, y = ReferenceProblem(true, noise=0.005).measure(picture[:320, :320])
        fields = true, ps.estimate_blur(y), wrong, ps.estimate_blur(y, wrong)
        ours.append([gain(ps.DPIR(physics).reconstruct(y), y, truth) for physics in fields])
        if find_spec("polyblur"):
            from polyblur import polyblur_deblurring

            peer.append(
                [gain(polyblur_deblurring(y, **settings), y, truth) for settings in POLYBLUR]
            )
    for name, gains in zip(("true", "blind", "wrong", "mended"), np.transpose(ours), strict=True):
        print(f"{name}: mean gain {gains.mean():.1f} dB, least {gains.min():.1f}")
    if peer:
        gains = np.array(peer)[:, (best := np.mean(peer, 0).argmax())]
        print(f"Polyblur, {POLYBLUR[best]}: mean {gains.mean():.1f} dB, least {gains.min():.1f}")


def sharp(data):
    """Pictures with noise and no blur."""
    for picture in pictures(data / "test/bsd68", 14):
        truth = picture[: FRAME[0], : FRAME[1]]
        y = np.random.default_rng(0).normal(truth, 0.005)
        x = ps.DPIR(ps.estimate_blur(y)).reconstruct(y)
        print(f"sharp: {psnr(y, truth):.1f} dB in, {psnr(x, truth):.1f} dB out")


def thesis(data):
    """thesis-f5, from a lens whose coefficients are all 10% too large."""
    problem, wrong, scores = PROBLEMS["thesis-f5"](), PROBLEMS["thesis-f5"](1.1).physics, []
    for picture in pictures(data / "test/set12", 1)[:7]:
        truth, y = problem.measure(picture)
        scores.append(psnr(ps.DPIR(ps.estimate_blur(y, wrong)).reconstruct(y), truth))
    print(f"thesis-f5, mended: {np.mean(scores):.1f} dB, least {min(scores):.1f}")


def speed(data):
    """A colour photograph, repeated to fill 3000×4000 pixels."""
    tile = ndimage.gaussian_filter(skimage.data.astronaut() / 255, 1.2, axes=(0, 1))
    y = np.random.default_rng(0).normal(np.tile(tile, (6, 8, 1))[:3000, :4000], 0.004)
    began = time.perf_counter()
    ps.estimate_blur(y.astype(np.float32))
    print(f"12 megapixels: {time.perf_counter() - began:.0f} s")


if __name__ == "__main__":
    logging.getLogger("pnp_sv").setLevel(logging.ERROR)
    parts = {part.__name__: part for part in (lenses, sharp, thesis, speed)}
    for name in sys.argv[2:] or parts:
        parts[name](Path(sys.argv[1]))
