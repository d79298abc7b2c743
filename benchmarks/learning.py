"""The figures for learned operators. Usage: python benchmarks/learning.py DATA [SECTION ...]

DATA is a folder with test/set12, train/cid22 and real/microscope-psf-grid.
"""

import re
import sys
import threading
import time
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from measuring import timed

import pnp_sv as ps
from pnp_sv.calibration.pairs.adam import AdamRecipe
from pnp_sv.calibration.pairs.learn import prepare_pairs
from pnp_sv.evaluation import catalogue, problem, psnr
from pnp_sv.evaluation.problems import ReferenceProblem
from pnp_sv.io.reading import read_planes

# Each setting in turn takes its best value, and the others keep theirs.
FIRST = AdamRecipe(
    rank=4, downsample=32, kernel_rate=0.5, map_rate=0.02, map_std=0.1, border_weight=1
)
CHOICES = [
    ("border_weight", [1, 0.1, 0]),
    ("kernel_rate", [0.015, 0.05, 0.15, 0.5, 3]),
    ("map_rate", [0.002, 0.006, 0.02, 0.1]),
    ("start", ["random", "point"]),
    ("map_std", [0.01, 0.1, 0.5]),
    ("momentum", [0.9, 0.98]),
    ("downsample", [16, 32, 64]),
    ("rank", [2, 4, 8, 16]),
    ("layers", [1, 2]),
]


def pictures(folder):
    return {name: image / 255 for name, image in read_planes([folder]).items()}


def measured(case, scenes, noise=0.0):
    pairs = (case.measure(scene, seed=i, noise=noise) for i, scene in enumerate(scenes))
    return map(np.stack, zip(*pairs, strict=True))


def training_scenes(data, case, count):
    images = pictures(data / "train/cid22")
    return catalogue.training_scenes(images, case.scene_shape, 1, count, 0)


def tests(data, case, which):
    images = list(pictures(data / "test/set12").values())[which]
    return [catalogue.centre_crop(image, case.scene_shape, 1) for image in images]


def error_of(physics, case, scenes):
    """The MSE of the measurements, with each scene's real margin."""
    x = torch.from_numpy(scenes)
    wider = torch.nn.functional.pad(x, [(physics.margin.scene[0] - x.shape[2]) // 2] * 4, "reflect")
    return float((physics.observe(wider) - case.physics.observe(x)).square().mean())


def searched(data, best, choices, work, kind="seidel"):
    """Each trial has the same ``work``, in terms × steps. Eight further scenes judge it."""
    case, errors = ReferenceProblem(catalogue.true_operator(kind, 256), 0), {}
    scenes = training_scenes(data, case, 40)
    used, x_unit, y_unit = prepare_pairs(*measured(case, scenes[:32]), case.physics.psf_shape[0])
    for name, values in choices:
        trials = [replace(best, **{name: value}) for value in values]
        for recipe in trials:
            if recipe not in errors:
                steps = work // recipe.rank // recipe.layers
                fitted = recipe.fit(used, seconds=0, steps=steps, seed=0)
                fitted.kernels[0] *= y_unit / x_unit
                errors[recipe] = error_of(fitted, case, scenes[32:])
        cells = (f"{value}: {errors[one]:.1e}" for value, one in zip(values, trials, strict=True))
        print(name, ", ".join(cells), flush=True)
        best = min(trials, key=errors.get)
    print(best)


def search(data):
    searched(data, FIRST, CHOICES, 6400)


def longer(data):
    searched(data, AdamRecipe(), [("rank", [2, 4, 8])], 51200)


def mask(data):
    """A mask's edge needs finer maps than a lens does."""
    choices = [
        ("downsample", [2, 4, 8]),
        ("kernel_rate", [0.05, 0.3, 2]),
        ("map_rate", [0.02, 0.1]),
    ]
    searched(data, AdamRecipe(rank=2), [*choices, ("map_std", [0.01, 0.3])], 6400, "motion")


def curves(data):
    """The paper's three operators. It writes learning.png."""
    stack = ps.read_image(data / "real/microscope-psf-grid/psf_all9x9.tif").planes
    settings = {"psfs": stack.reshape(81, *stack.shape[-2:]), "shrink": 3, "rank": 24}
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    columns = figure.subplots(2, 3, sharey=True, sharex="row").T
    for (top, bottom), kind in zip(columns, ["motion", "ring", "wide-field"], strict=True):
        physics = catalogue.true_operator(kind, 256, **settings if kind == "wide-field" else {})
        case, side = ReferenceProblem(physics, 0), max(physics.psf_shape)
        sharp, blurred = measured(case, training_scenes(data, case, 128))
        unseen = np.stack(tests(data, case, slice(7, 12)))

        def point(count, **options):
            learned = ps.learn_operator(sharp[:count], blurred[:count], side, **options)  # noqa: B023
            return learned.parameter_count, count, error_of(learned, case, unseen)  # noqa: B023

        recipe = partial(point, method="adam", downsample=4 if kind == "motion" else 16)
        adam = [partial(recipe, rank=rank, steps=25600 // rank) for rank in (1, 2, 4, 8)]
        ours = [partial(point, max_parameters=most) for most in (3_000, 10_000, 30_000, 100_000)]
        for name, fits, usual in ("Structured", ours, 3), ("Adam", adam, 1):
            by_size = [fit(32) for fit in fits]
            by_count = [by_size[usual] if n == 32 else fits[usual](n) for n in (2, 8, 32, 128)]
            print(kind, name, *(f"{p}/{n}: {e:.1e}" for p, n, e in by_size + by_count), flush=True)
            top.loglog(*np.transpose(by_size)[[0, 2]], "o-", label=name)
            bottom.loglog(*np.transpose(by_count)[1:], "o-")
        top.set(title=kind, xlabel="Parameters, from 32 pairs")
        bottom.set(xlabel="Pairs")
    for axes in columns[0]:
        axes.set(ylabel="MSE on unseen images")
    columns[0, 0].legend(frameon=False)
    figure.savefig("learning.png", dpi=100)


def wide(data):
    case = problem("thesis-f5")
    pairs = list(zip(*measured(case, tests(data, case, slice(7)), case.noise), strict=True))

    def score(physics):
        return np.mean([psnr(ps.DPIR(physics).reconstruct(y), x) for x, y in pairs])

    print(f"true: {score(case.physics):.2f} dB")
    for count, noise in (64, 0), (64, case.noise), (32, 0):
        sharp, blurred = measured(case, training_scenes(data, case, count), noise)
        learned, seconds = timed(ps.learn_operator, sharp, blurred, 129)
        print(f"{count} pairs, noise {noise}: {score(learned):.2f} dB, {seconds:.0f} s", flush=True)


def many(data):
    """Pairs from a generator, with the memory that the system cannot take back."""
    case = ReferenceProblem(catalogue.true_operator("seidel", 256, nodes=3), 0)
    scenes, peak, count = training_scenes(data, case, 64), [0], 12288

    def side(which):
        for i in range(count):
            yield case.measure((scenes[i % 64] + scenes[i // 64 % 64]) / 2)[which]

    def watching():
        while True:
            status = Path("/proc/self/status").read_text()
            peak.append(int(re.search(r"RssAnon:\s*(\d+)", status)[1]))
            time.sleep(0.05)

    threading.Thread(target=watching, daemon=True).start()
    learned, seconds = timed(ps.learn_operator, side(0), side(1), 25)
    error = error_of(learned, case, np.stack(tests(data, case, slice(7, 12))))
    print(f"{count} pairs: MSE {error:.1e}, {seconds:.0f} s, {max(peak) / 2**20:.2f} GiB")


if __name__ == "__main__":
    warnings.simplefilter("ignore", ps.physics.PSFWarning)
    sections = {f.__name__: f for f in (search, longer, mask, curves, wide, many)}
    for name in sys.argv[2:] or sections:
        print(f"== {name}")
        sections[name](Path(sys.argv[1]))
