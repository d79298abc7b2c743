"""Time and memory beside the peers. Usage: python benchmarks/speed.py DATA [SECTION ...]

DATA is a folder with test/set12, test/set3c and weights/ffdnet_*.pth. The sections are operators,
solves, colour, denoisers, start, scale, large, others, gradients and cuda. Run it in a clone,
on an idle Linux machine.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import ducc0
import numpy as np
import peers
import torch
import volumes
from measuring import WITH_PEAK, timed, unpack_release

import pnp_sv as ps
from pnp_sv.evaluation import problem, psnr
from pnp_sv.kernels.compiler import torch_only
from pnp_sv.physics.engines import strips

LENS = ps.SeidelLens.zemax_f5()
CASES = [(256, 41), (512, 15), (512, 41), (512, 129), (1024, 41), (2048, 41), (4096, 41)]
# Past these, a peer needs minutes or many gigabytes: pixels × taps, and pixels.
LIMITS = {"PyLops": lambda n, k: (n * k) ** 2 < 2e9, "deepinv low rank": lambda n, k: n <= 1024}
# The rms by which a blur of a photograph may differ from ours. A low rank aims at half of this.
AGREEMENT = 0.002
DUCC = {
    "rfft": ducc0.fft.r2c,
    "fft": ducc0.fft.c2c,
    "ifft": partial(ducc0.fft.c2c, forward=False),
    "irfft": partial(ducc0.fft.c2r, forward=False),
}
RELEASES = {"0.2.0": "764fbb8"}
# Run in a process of its own, on whichever release is in its path.
SOLVING = """
import sys, time, numpy as np, pnp_sv as ps
physics, ys = ps.evaluation.problem("quarter-f5").physics, np.load(sys.argv[1])
ps.DPIR(physics).reconstruct(ys[0])
results, started = [], time.perf_counter()
for y in ys:
    results.append(ps.DPIR(physics).reconstruct(y))
np.savez(sys.argv[2], results=results, seconds=(time.perf_counter() - started) / len(ys))
"""


def best_time(function, *arguments):
    """The median over a second of calls, after one that warms the caches."""
    function(*arguments)
    times = []
    while sum(times) < 1:
        times.append(timed(function, *arguments)[1])
    return np.median(times)


def memory(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 2**10


@contextmanager
def peak_memory():
    """Yields a function that gives the MiB by which the resident peak has grown."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = memory("VmRSS")
    yield lambda: memory("VmHWM") - before


def bare_transforms(function, x):
    """The seconds that torch and ducc0 take for the FFTs of ``function`` alone, in cache."""
    calls = Counter()

    def recorded(name, lines, n=None):
        calls[name, lines.shape, lines.dtype, n] += 1
        return getattr(torch.fft, name)(lines, n)

    with patch.multiple(strips, **{name: partial(recorded, name) for name in DUCC}):
        function(x)
    seconds = np.zeros(2)
    for (name, shape, dtype, n), count in calls.items():
        lines, last = torch.rand(shape, dtype=dtype), {"lastsize": n} if n else {}
        by_ducc = partial(DUCC[name], axes=[-1], nthreads=torch.get_num_threads(), **last)
        both = partial(getattr(torch.fft, name), lines, n), partial(by_ducc, lines.numpy())
        seconds += [count * min(timed(one)[1] for _ in range(10)) for one in both]
    return seconds


def lens_field(side, k):
    """9×9 PSFs of ``k`` pixels, from corner to corner of a scene of ``side``."""
    whole = ps.ShiftVaryingBlur.from_lens(LENS.scaled(0.25 * k / 41), (side, side), psf_size=k)
    return whole.cropped((k // 2, k // 2), (side - k + 1,) * 2)


def operators(data):
    print("scene, PSF, library: rms from ours, A ms, AᵀA ms, times ours, peak MiB")
    for side, k in CASES:
        x, seconds = torch.tensor(patchwork(data, side)).float()[None, None], {}
        with torch_only():
            plain = normal(peers.ours(lens_field(side, k)))
            whole, floors = best_time(plain, x), bare_transforms(plain, x)
        del plain
        for name, build in peers.OPERATORS.items():
            if not LIMITS.get(name, lambda n, k: True)(side, k):
                continue
            physics = lens_field(side, k)
            with peak_memory() as peak:
                blur = build(physics)
                result, _, used = torch.as_tensor(blur.A(x)).flatten(), normal(blur)(x), peak()
            with torch_only():
                error = float((result - blur.ours(x).flatten()).square().mean().sqrt())
            if not error < AGREEMENT:
                raise RuntimeError(f"{name} differs from our blur by {error:.2g}")
            seconds[name], forward = best_time(normal(blur), x), best_time(blur.A, x)
            line = f"{error:.0e}, {1e3 * forward:.1f}, {1e3 * seconds[name]:.1f}"
            line += f", {seconds[name] / seconds['pnp-sv']:.1f}, {used:.0f}"
            if name == "pnp-sv":
                line += f"; by torch {1e3 * whole:.1f} ms; FFTs {(1e3 * floors).round(1)} ms"
                line += f"; {seconds[name] / floors.min():.2f} times the faster"
            print(f"{side}, {k}, {name}: {line}", flush=True)
            del blur, physics


def normal(blur):
    return lambda x: blur.A_adjoint(blur.A(x))


def pictures(folder):
    return [ps.read_image(file).planes / 255 for file in ps.io.find_images([folder])]


def scenes(data):
    return [picture[0] for picture in pictures(data / "test/set12")[7:]]


def patchwork(data, side):
    tiles, count = scenes(data), side // 512 + 1
    scene = np.block([[tiles[(2 * i + j) % 5] for j in range(count)] for i in range(count)])
    return scene[:side, :side]


def solves(data):
    case, weights = problem("quarter-f5"), data / "weights/ffdnet_gray.pth"
    physics, pairs = case.physics, [case.measure(s, seed=i) for i, s in enumerate(scenes(data))]
    (xs, ys), times = zip(*pairs, strict=True), []

    def report(name, results, seconds, more=""):
        times.append(seconds)
        quality, ratio = np.mean(list(map(psnr, results, xs))), seconds / times[0]
        print(
            f"{name}: {quality:.2f} dB, {seconds:.2f} s, {ratio:.1f} times ours{more}", flush=True
        )

    methods = {
        "pnp-sv, nothing set": lambda y: ps.DPIR(physics).reconstruct(y),
        "pnp-sv, plain denoiser": lambda y: ps.DPIR(physics, "unet").reconstruct(y),
        "deepinv low rank": peers.deepinv_dpir(
            physics, peers.deepinv_low_rank(physics, 32), weights
        ),
    }
    for name, restore in methods.items():
        with peak_memory() as peak:
            restore(ys[0])
            results, seconds = zip(*(timed(restore, y) for y in ys), strict=True)
        report(name, results, np.mean(seconds), f", {peak():.0f} MiB")
    for name, commit in RELEASES.items():
        with tempfile.TemporaryDirectory() as folder:
            unpack_release(commit, folder)
            np.save(f"{folder}/y.npy", ys)
            subprocess.run([sys.executable, "-c", SOLVING, "y.npy", "x"], cwd=folder, check=True)
            with np.load(f"{folder}/x.npz") as done:
                report(f"pnp-sv {name}", done["results"], done["seconds"])


def colour(data):
    """Set3C through the same lens, on scenes of 256²."""
    case = ps.evaluation.problems.ReferenceProblem(physics := lens_field(256, 41), 0.01)
    pairs = [case.measure(s, seed=i) for i, s in enumerate(pictures(data / "test/set3c"))]
    theirs = peers.deepinv_low_rank(physics, 32), data / "weights/ffdnet_color.pth"
    methods = {
        "pnp-sv": ps.DPIR(physics).reconstruct,
        "deepinv": peers.deepinv_dpir(physics, *theirs),
    }
    for name, restore in methods.items():
        restore(pairs[0][1])
        results, seconds = zip(*(timed(restore, y) for _, y in pairs), strict=True)
        quality = np.mean([psnr(result, x) for result, (x, _) in zip(results, pairs, strict=True)])
        print(f"colour, {name}: {quality:.2f} dB, {np.mean(seconds):.2f} s", flush=True)


def denoisers(data):
    """The plain denoiser beside FFDNet, at σ = 25/255."""
    for folder, channels, file in [("set12", 1, "gray"), ("set3c", 3, "color")]:
        torch.manual_seed(0)
        clean = [torch.tensor(x).float()[None] for x in pictures(data / "test" / folder)]
        noisy = [x + 25 / 255 * torch.randn_like(x) for x in clean]
        ffdnet = ps.get_denoiser("ffdnet", channels, weights=data / f"weights/ffdnet_{file}.pth")
        # Its convolutions are fastest with the channels last.
        ffdnet.to(memory_format=torch.channels_last)
        times = []
        for name, denoise in [("FFDNet", ffdnet), ("unet", ps.get_denoiser("unet", channels))]:

            def results(denoise=denoise, noisy=noisy):
                return [denoise(y, 25 / 255) for y in noisy]

            times.append(best_time(results))
            line = f"{np.mean(list(map(psnr, results(), clean))):.2f} dB, {times[-1]:.3f} s"
            print(f"{folder}, {name}: {line}, {times[-1] / times[0]:.2f} of FFDNet's time")


def start(data):
    """The command on a small image, beside the import of torch. Its first run compiles."""
    with tempfile.TemporaryDirectory() as folder:
        physics, _, y = mosaic(data, 256)
        physics.save(f"{folder}/lens.safetensors"), ps.write_image(f"{folder}/y.tif", y)
        settings = {"cwd": folder, "env": os.environ | {"XDG_CACHE_HOME": folder}}

        def run(*arguments):
            return timed(lambda: subprocess.check_output([sys.executable, *arguments], **settings))[
                1
            ]

        deblur = "-m", "pnp_sv", "deblur", "y.tif", "--psf", "lens.safetensors", "--overwrite"
        first = run(*deblur, "-o", "x.tif")
        pairs = [(run("-c", "import torch"), run(*deblur, "-o", "x.tif")) for _ in range(5)]
        bare, whole = np.median(pairs, 0)
    print(f"deblur, 256²: {first:.1f} s at first, then {whole:.2f} s, {whole / bare:.2f} imports")


def mosaic(data, side):
    """The quarter-f5 lens over a large frame of the test scenes: the operator, x and y."""
    physics = lens_field(side + 40, 41)
    case = ps.evaluation.problems.ReferenceProblem(physics, 0.01)
    return physics, *case.measure(patchwork(data, side + 40))


def scale(data):
    for side, budget in [(1024, "1.5GiB"), (1024, "130MB"), (4096, "1.5GiB")]:
        physics, x, y = mosaic(data, side)
        lazy = ps.reconstruct_blocks(
            ps.DPIR(physics.rebuild(physics.arguments())), y, memory=budget
        )
        result, seconds = timed(lazy.compute)
        rate, blocks = 1e6 * seconds / side**2, lazy.npartitions
        print(f"{side}², {blocks} blocks: {psnr(result, x):.3f} dB, {rate:.2f} µs a pixel")


def large(data):
    """The command itself, from one TIFF to another, in a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        physics, x, y = mosaic(data, 8192)
        physics.save(f"{folder}/lens.safetensors"), ps.write_image(f"{folder}/y.tif", y)
        del physics
        command = [sys.executable, "-c", WITH_PEAK, "deblur", "y.tif", "--psf", "lens.safetensors"]
        _, seconds = timed(
            lambda: subprocess.run([*command, "-o", "x.tif"], cwd=folder, check=True)
        )
        after = psnr(ps.read_image(f"{folder}/x.tif").data, x)
        print(f"8192²: {psnr(y, x):.2f} to {after:.2f} dB in {seconds:.0f} s")


def others(data):
    lens, x = LENS.scaled(0.25), torch.rand(1, 1, 512, 512)
    with peak_memory() as peak:
        ring = ps.RingConvolution.from_lens(lens, (512, 512), psf_size=41)
        first, later = timed(ring.A, x)[1], best_time(ring.A, x)
    print(f"ring convolution, 512²: {first:.1f} s to set up, then {later:.3f} s, {peak():.0f} MiB")
    beads = ps.calibration.simulate_beads(lens, (2048, 2048), 1000)
    print(f"calibration, 2048² with 1000 beads: {timed(ps.calibrate, beads)[1]:.0f} s")


def gradients(data):
    """A solve and its backward pass, to y and to the PSFs."""
    case = problem("quarter-f5")
    y = torch.from_numpy(case.measure(scenes(data)[0])[1]).requires_grad_()
    physics = case.physics.changed(psfs=case.physics.psfs.clone().requires_grad_())
    for iterations in 5, 5, 20:  # The first warms up.
        solver = ps.DPIR(physics, noise=case.noise, iterations=iterations)
        plain = best_time(solver.reconstruct, y)
        with torch.enable_grad(), peak_memory() as peak:
            seconds = timed(lambda s: s.reconstruct(y).square().sum().backward(), solver)[1]
        print(f"{iterations} iterations: {seconds:.1f} s, {peak():.0f} MiB; {plain:.2f} s without")


def cuda(data):
    if not torch.cuda.is_available():
        print("no CUDA device")
        return
    print(torch.cuda.get_device_name())
    cases = [partial(mosaic, data, side) for side in (512, 1024, 2048, 4096)]
    cases.insert(1, partial(volumes.measured, volumes.WIDE_FIELD, (64, 256, 256)))
    for case in cases:
        physics, x, y = case()
        restore = ps.DPIR(physics, device="cuda").reconstruct
        result, first = timed(restore, y)
        quality, later = psnr(result / np.ptp(x), x / np.ptp(x)), timed(restore, y)[1]
        print(f"{y.shape}: {quality:.2f} dB in {later:.2f} s, and {first:.2f} s at first")


if __name__ == "__main__":
    everything = operators, solves, colour, denoisers, start, scale, large, others, gradients, cuda
    sections = {f.__name__: f for f in everything}
    print(f"{torch.get_num_threads()} threads")
    with torch.no_grad():
        for name in sys.argv[2:] or sections:
            sections[name](Path(sys.argv[1]))
