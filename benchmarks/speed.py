"""Time beside deepinv, in one run. Usage: python benchmarks/speed.py DATA [SCENES]

DATA is a folder with test/set12 and weights/ffdnet_gray.pth. Run it on an idle machine.
"""

import sys
import time
from pathlib import Path

import deepinv
import numpy as np
import torch

import pnp_sv as ps
from pnp_sv.evaluation import problem, psnr


def timed(function, *arguments):
    started = time.perf_counter()
    return function(*arguments), time.perf_counter() - started


def deepinv_dpir(physics, weights):
    """At its best: FFTs, 32 eigen-PSFs, the true noise, and a start from the padded measurement."""
    eigen = ps.ProductConvolution.from_blur(physics, rank=32)
    parts = (part.float().transpose(0, 1)[None] for part in (eigen.kernels, eigen.weights))
    theirs = deepinv.physics.SpaceVaryingBlur(*parts, padding="valid", use_fft=True)
    ffdnet = deepinv.models.FFDNet(pretrained=None).eval()
    ffdnet.load_state_dict(torch.load(weights, weights_only=True))
    model = deepinv.optim.DPIR(sigma=0.01, denoiser=ffdnet)

    def restore(y):
        y = torch.from_numpy(y)[None, None]
        start = physics.margin.extend(y, "edge")
        return physics.margin.crop(model(y, theirs, init=(start, start)))[0, 0].numpy()

    return restore


@torch.no_grad()
def main(data, count):
    case = problem("quarter-f5")
    files = ps.io.find_images([data / "test/set12"])[7:][:count]
    pairs = [case.measure(ps.read_image(file).data / 255, seed=i) for i, file in enumerate(files)]
    methods = {
        "pnp-sv, nothing set": lambda y: ps.DPIR(case.physics).reconstruct(y),
        "deepinv": deepinv_dpir(case.physics, data / "weights/ffdnet_gray.pth"),
    }
    print(f"quarter-f5, {len(pairs)} scenes, {torch.get_num_threads()} threads")
    for name, restore in methods.items():
        results, seconds = zip(*(timed(restore, y) for _, y in pairs), strict=True)
        quality = np.mean([psnr(result, x) for result, (x, _) in zip(results, pairs, strict=True)])
        print(f"{name}: {quality:.2f} dB, {np.mean(seconds):.1f} s an image")

    lens = ps.SeidelLens.zemax_f5().scaled(0.25)
    ring, x = (
        ps.RingConvolution.from_lens(lens, (512, 512), psf_size=41),
        torch.rand(1, 1, 512, 512),
    )
    times = [timed(ring.A, x)[1] for _ in range(6)]
    print(f"ring convolution, 512²: {times[0]:.1f} s to set up, then {np.median(times[1:]):.3f} s")
    beads = ps.calibration.simulate_beads(lens, (2048, 2048), 1000)
    print(f"calibration, 2048² with 1000 beads: {timed(ps.calibrate, beads)[1]:.0f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 5)
