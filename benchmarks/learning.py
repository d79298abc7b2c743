"""The figures for learned operators. Usage: python benchmarks/learning.py DATA [SECTION ...]

DATA is a folder with test/set12, test/bsd68 and train/cid22.
"""

import sys
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from measuring import WITH_PEAK, timed

import pnp_sv as ps
from pnp_sv.calibration.adam import Recipe
from pnp_sv.calibration.pairs import checked_pairs
from pnp_sv.evaluation import catalogue, problem, psnr
from pnp_sv.evaluation.problems import ReferenceProblem
from pnp_sv.io.files import read_planes

# Each setting in turn takes its best value, and the others keep theirs.
FIRST = Recipe(rank=4, downsample=32, kernel_rate=0.5, map_rate=0.02, spread=0.1, border=1)
CHOICES = [
    ("border", [1, 0.1, 0]),
    ("kernel_rate", [0.015, 0.05, 0.15, 0.5, 3]),
    ("map_rate", [0.002, 0.006, 0.02, 0.1]),
    ("start", ["random", "point"]),
    ("spread", [0.01, 0.1, 0.5]),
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


def error_of(physics, case, scenes):
    """The MSE of the measurements, with each scene's real margin."""
    x = torch.from_numpy(scenes)
    wider = torch.nn.functional.pad(x, [(physics.margin.scene[0] - x.shape[2]) // 2] * 4, "reflect")
    return float((physics.observe(wider) - case.physics.observe(x)).square().mean())


def searched(data, best, choices, work):
    """Each trial has the same ``work``, in terms × steps. Eight further scenes judge it."""
    case, errors = ReferenceProblem(catalogue.true_operator("seidel", 256), 0), {}
    scenes = training_scenes(data, case, 40)
    used, x_unit, y_unit = checked_pairs(*measured(case, scenes[:32]), 25)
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
    searched(data, Recipe(), [("rank", [2, 4, 8])], 51200)


if __name__ == "__main__":
    warnings.simplefilter("ignore", ps.physics.PSFWarning)
    sections = {f.__name__: f for f in (search, longer)}
    for name in sys.argv[2:] or sections:
        print(f"== {name}")
        sections[name](Path(sys.argv[1]))
