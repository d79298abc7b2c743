"""Volumes: time beside the peers, a large stack, and the bars of Griffa, Garin and Sage.

Usage: python benchmarks/volumes.py DATA [SECTION ...]

DATA is a folder with volumes/bars. The sections are peers, large, bars and picture. Run it on an
idle Linux machine.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from measuring import WITH_PEAK, timed
from scipy import fft
from skimage import restoration

import pnp_sv as ps
from pnp_sv.evaluation import phantom
from pnp_sv.pipeline.blocks.cut import cut_frame
from pnp_sv.reports.figures import save_figure
from pnp_sv.reports.previews import views_figure

VOXEL = 0.25, 0.1, 0.1
WIDE_FIELD = ps.Microscope(na=1.2, wavelength=0.52, voxel_size=VOXEL, immersion=1.33)
BOX = 43, 143, 143  # Of the wide-field PSF. Some peers take none that is larger than the stack.
CONFOCAL = ps.Microscope(
    na=0.9, wavelength=0.52, excitation=0.488, pinhole=1, voxel_size=VOXEL, immersion=1.33
)


def score(x, truth):
    """PSNR after fitting a scale, which some peers do not keep. The peak is the truth's range."""
    x = x * (np.vdot(x.astype(float), truth) / np.vdot(x.astype(float), x))
    return 10 * np.log10(np.ptp(truth) ** 2 / np.mean((x - truth) ** 2))


def measured(scope, shape):
    """Cells that go on beyond the stack, with 1,000 photons in the brightest voxel."""
    physics = ps.ShiftVaryingBlur.from_lens(scope, shape, psf_size=None if scope.pinhole else BOX)
    scene = torch.from_numpy(phantom(physics.margin.scene, VOXEL, 0))[None, None]
    light = physics.observe(scene)[0, 0].numpy()
    gain = 1000 / light.max()
    y = np.random.default_rng(0).poisson(gain * light + 2).astype(np.float32)
    return physics, gain * physics.margin.crop(scene)[0, 0].numpy() + 2, y


def red_lionfish(y, psf, iterations):
    from RedLionfishDeconv import doRLDeconvolutionFromNpArrays

    return doRLDeconvolutionFromNpArrays(y, psf, niter=iterations, method="cpu")


def sdeconv(y, psf, iterations):
    from sdeconv.deconv import SRichardsonLucy

    widths = [
        (n // 2 - k // 2, n - n // 2 - (k - k // 2))
        for n, k in zip(y.shape, psf.shape, strict=True)
    ]
    solver = SRichardsonLucy(torch.from_numpy(np.pad(psf, widths)), niter=iterations)
    return solver(torch.from_numpy(y)).numpy()


def scikit_image(y, psf, iterations):
    return restoration.richardson_lucy(y, psf, iterations, clip=False)


def at_its_best(peer, y, psf, truth):
    """Its best score and the seconds for that, and the seconds for 50 iterations without padding.

    It gets the stack as it is and mirrored outward, and ever more iterations while they help.
    """
    _, fifty = timed(peer, y, psf, 50)
    best = -np.inf, 0, ""
    for pad in (0, 0, 0), (8, 16, 16):
        padded, last = np.pad(y, np.transpose([pad, pad]), "reflect"), -np.inf
        box = tuple(map(slice, pad, np.add(pad, y.shape)))
        for iterations in 3, 6, 12, 25, 50, 100, 200, 400, 800:
            x, seconds = timed(peer, padded, psf, iterations)
            if (quality := score(x[box], truth)) < last + 0.02:
                break
            best, last = (
                max(best, (quality, seconds, f"{iterations} iterations, pad {pad}")),
                quality,
            )
    return *best, fifty


def beside_the_peers(name, scope):
    physics, truth, y = measured(scope, (48, 192, 192))
    psf = physics.psf_at(0, 0, 0).float().numpy()
    print(f"{name}, PSF {psf.shape}: input {score(y, truth):.2f} dB")
    rows = []
    for peer in red_lionfish, sdeconv, scikit_image:
        with fft.set_workers(torch.get_num_threads()):
            rows.append(at_its_best(peer, y, psf, truth))
        line = "  {}: {:.2f} dB in {:.1f} s ({}); 50 iterations take {:.1f} s"
        print(line.format(peer.__name__, *rows[-1]), flush=True)
    (target, theirs, *_), fastest = max(rows), min(row[-1] for row in rows)

    def ours(solver, **settings):
        fresh = ps.ShiftVaryingBlur(psf, y.shape, voxel_size=VOXEL)
        return solver(fresh, **settings).reconstruct(y)

    for iterations in 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48:
        x, seconds = timed(lambda n=iterations: ours(ps.RichardsonLucy, iterations=n))
        if score(x, truth) >= target:
            print(
                f"  RichardsonLucy passes that in {iterations} iterations and {seconds:.1f} s,",
                end=" ",
            )
            print(f"{theirs / seconds:.1f} times sooner")
            break
    for solver in ps.RichardsonLucy, ps.DPIR:
        x, seconds = timed(ours, solver)
        print(
            f"  {solver.__name__}, nothing set: {score(x, truth):.2f} dB in {seconds:.1f} s,",
            end=" ",
        )
        print(f"{seconds / fastest:.1f} times the fastest 50 iterations", flush=True)


def peers(data):
    beside_the_peers("wide-field", WIDE_FIELD)
    beside_the_peers("confocal", CONFOCAL)


def large(data):
    """The command itself, in a process of its own. A seam would raise the error along the cuts."""
    physics, truth, y = measured(WIDE_FIELD, (64, 1024, 1024))
    blocks = cut_frame(ps.DPIR(physics), y.shape, 1)
    with tempfile.TemporaryDirectory() as folder:
        physics.save(f"{folder}/scope.safetensors")
        ps.write_image(f"{folder}/y.tif", ps.Image(y.astype(np.uint16), "ZYX"))
        command = [sys.executable, "-c", WITH_PEAK, "deblur", "y.tif", "--psf", "scope.safetensors"]
        _, seconds = timed(
            lambda: subprocess.run([*command, "-o", "x.tif"], cwd=folder, check=True)
        )
        x = np.array(ps.read_image(f"{folder}/x.tif").data)
    print(f"64×1024×1024: {score(y, truth):.2f} to {score(x, truth):.2f} dB in {seconds:.0f} s")
    errors, joined = ((x - truth) ** 2).mean(0), np.zeros(y.shape[1:], int)
    for block in blocks:
        joined[block.kept[1:]] += 1
    at, away = (
        errors[where].mean() / truth.var((0,))[where].mean() for where in (joined > 1, joined == 1)
    )
    print(f"{len(blocks)} blocks; relative squared error {at:.3f} at the cuts, {away:.3f} off them")
    return x, truth


def bars(data):
    y, psf, truth = (
        ps.read_image(data / f"volumes/bars/{name}.tif").data.astype(float)
        for name in ("data", "kernel", "actual")
    )
    physics = ps.ShiftVaryingBlur(psf, y.shape, boundary="circular")
    print(f"bars: input {score(y, truth):.2f} dB")
    for solver in ps.DPIR, ps.HQSplitting, ps.RED, ps.RichardsonLucy:
        print(f"  {solver.__name__}: {score(solver(physics).reconstruct(y), truth):.2f} dB")


def picture(data):
    """The one in docs/volumes.md."""
    physics, truth, y = measured(WIDE_FIELD, (48, 192, 192))
    views = {"Measured": y, "Restored": ps.DPIR(physics).reconstruct(y), "Truth": truth}
    figure = views_figure(views, VOXEL, at=(24, 96), same_scale=False, gamma=0.7)
    save_figure(figure, Path(__file__).parents[1] / "docs/images/volume.webp")


if __name__ == "__main__":
    sections = {f.__name__: f for f in (peers, large, bars, picture)}
    print(f"{torch.get_num_threads()} threads")
    with torch.no_grad():
        for name in sys.argv[2:] or sections:
            sections[name](Path(sys.argv[1]))
