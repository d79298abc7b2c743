"""Time and memory beside the peers. Usage: python benchmarks/speed.py DATA [SECTION ...]

DATA is a folder with test/set12 and weights/ffdnet_gray.pth. The sections are operators, solves,
scale, large, others and cuda. Run it on an idle Linux machine.
"""

import ctypes
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import peers
import torch
from measuring import WITH_PEAK, timed
from torch.profiler import profile

import pnp_sv as ps
from pnp_sv.evaluation import problem, psnr

LENS = ps.SeidelLens.zemax_f5()
CASES = [(256, 41), (512, 15), (512, 41), (512, 129), (1024, 41), (2048, 41), (4096, 41)]
# Past these, a peer needs minutes or many gigabytes: pixels × taps, and pixels.
LIMITS = {"PyLops": lambda n, k: (n * k) ** 2 < 2e9, "deepinv low rank": lambda n, k: n <= 1024}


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


def bare_seconds(function, *arguments, names=("aten::_fft",)):
    """The time spent inside those of torch's own kernels: the floor for this algorithm."""
    with profile() as run:
        function(*arguments)
    events = (event for event in run.key_averages() if event.key.startswith(names))
    return sum(event.self_cpu_time_total for event in events) / 1e6


def lens_field(side, k):
    """9×9 PSFs of ``k`` pixels, from corner to corner of a scene of ``side``."""
    whole = ps.ShiftVaryingBlur.from_lens(LENS.scaled(0.25 * k / 41), (side, side), psf_size=k)
    return whole.cropped((k // 2, k // 2), (side - k + 1,) * 2)


def operators(data):
    print("scene, PSF, library: A ms, AᵀA ms, times ours, peak MiB")
    for side, k in CASES:
        x, seconds = torch.rand(1, 1, side, side), {}
        for name, build in peers.OPERATORS.items():
            if not LIMITS.get(name, lambda n, k: True)(side, k):
                continue
            with peak_memory() as peak:
                A, At = build(lens_field(side, k))

                def normal(x, A=A, At=At):
                    return At(A(x))

                seconds[name], forward = best_time(normal, x), best_time(A, x)
                line = f"{1e3 * forward:.1f}, {1e3 * seconds[name]:.1f}"
                line += f", {seconds[name] / seconds['pnp-sv']:.1f}, {peak():.0f}"
            if name == "pnp-sv":
                floor = np.median([bare_seconds(normal, x) for _ in range(3)])
                line += f"; floor {1e3 * floor:.1f} ms, {seconds[name] / floor:.2f} times"
            print(f"{side}, {k}, {name}: {line}", flush=True)
            del A, At, normal


def scenes(data):
    return [ps.read_image(file).data / 255 for file in ps.io.find_images([data / "test/set12"])[7:]]


def solves(data):
    case, weights = problem("quarter-f5"), data / "weights/ffdnet_gray.pth"
    physics, pairs = case.physics, [case.measure(s, seed=i) for i, s in enumerate(scenes(data))]
    methods = {
        "pnp-sv, nothing set": lambda y: ps.DPIR(physics).reconstruct(y),
        "pnp-sv, plain denoiser": lambda y: ps.DPIR(physics, "unet").reconstruct(y),
        "deepinv low rank": peers.deepinv_dpir(
            physics, peers.deepinv_low_rank(physics, 32), weights
        ),
    }
    for name, restore in methods.items():
        with peak_memory() as peak:
            results, seconds = zip(*(timed(restore, y) for _, y in pairs), strict=True)
        quality = np.mean([psnr(result, x) for result, (x, _) in zip(results, pairs, strict=True)])
        print(f"{name}: {quality:.2f} dB, {np.mean(seconds):.2f} s, {peak():.0f} MiB", flush=True)
    kernels = "aten::_fft", "aten::mkldnn_convolution", "aten::_slow_conv", "aten::slow_conv"
    floor = bare_seconds(methods["pnp-sv, nothing set"], pairs[0][1], names=kernels)
    print(f"floor, of bare FFTs and convolutions: {floor:.2f} s")


def mosaic(data, side):
    """The quarter-f5 lens over a large frame of the test scenes: the operator, x and y."""
    physics, count = lens_field(side + 40, 41), side // 512 + 1
    tiles = scenes(data)
    scene = np.block([[tiles[(2 * i + j) % 5] for j in range(count)] for i in range(count)])
    case = ps.evaluation.problems.ReferenceProblem(physics, 0.01)
    return physics, *case.measure(scene[: side + 40, : side + 40])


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


def cuda(data):
    if not torch.cuda.is_available():
        print("no CUDA device")
        return
    for side in 512, 2048:
        physics, x, y = mosaic(data, side)
        restore = ps.DPIR(physics, device="cuda").reconstruct
        quality, seconds = psnr(restore(y), x), best_time(restore, y)
        print(f"{torch.cuda.get_device_name()}, {side}²: {quality:.2f} dB, {seconds:.2f} s")


if __name__ == "__main__":
    sections = {f.__name__: f for f in (operators, solves, scale, large, others, cuda)}
    print(f"{torch.get_num_threads()} threads")
    with torch.no_grad():
        for name in sys.argv[2:] or sections:
            sections[name](Path(sys.argv[1]))
