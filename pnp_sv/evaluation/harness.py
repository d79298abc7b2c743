"""Runs a suite case by case. Measurements always come from the true operator.

Each finished case and learned operator is kept under a digest of everything that decides it, so a
second run does only what is new.
"""

import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pnp_sv.calibration import learn_operator
from pnp_sv.calibration.pairs import best_single_psf
from pnp_sv.digest import digest
from pnp_sv.evaluation import catalogue
from pnp_sv.evaluation.methods import Images, Methods, checked
from pnp_sv.evaluation.metrics import lpips_metric, psnr, ssim
from pnp_sv.evaluation.problems import PROBLEMS, ReferenceProblem
from pnp_sv.evaluation.results import Case, OperatorScore, Results
from pnp_sv.evaluation.suite import BUILT, Entry, Suite
from pnp_sv.physics import BlurOperator, ShiftVaryingBlur, load_physics
from pnp_sv.registry import make_solver
from pnp_sv.storage import load_tensors, save_tensors

INPUT = "input"


def run_suite(
    suite: Suite,
    folder: Path,
    images: Images | None = None,
    training: Images | None = None,
    *,
    progress: Callable[[float], object] = lambda fraction: None,
) -> Results:
    """``images`` and ``training`` are ``(1 or 3, H, W)`` in [0, 1]; by default, built in."""
    images = dict(
        list((images or catalogue.built_in_images(catalogue.TEST_IMAGES)).items())[: suite.limit]
    )
    results, perceptual = Results(suite), lpips_metric()
    methods, total = Methods(results, folder / "cases", training), suite.size_in_cases * len(images)
    for truth in suite.true:
        run = _Run(truth, training, methods, perceptual)
        for case in run.cases(images):
            results.cases.append(case)
            progress(len(results.cases) / total)
    return results


class _Run:
    """The part of a suite that has one true operator."""

    def __init__(
        self, truth: Entry, training: Images | None, methods: Methods, perceptual: Any
    ) -> None:
        self.suite = suite = methods.suite
        self.methods, self.folder, self.results = methods, methods.folder, methods.results
        self.name, self.noise = truth.name, truth.noise or suite.noise
        self.perceptual, self.channels = perceptual, methods.channels
        self.problem = ReferenceProblem(_built(truth, suite.size), 0)
        self.key = digest(truth.kind, truth.settings, suite.size, suite.seed)
        self.scenes = cache(
            lambda: catalogue.training_scenes(
                training, self.problem.scene_shape, self.channels, suite.pairs, suite.seed
            )
        )
        methods.check(self.problem.physics)

    def cases(self, images: Images) -> Iterator[Case]:
        suite, physics = self.suite, self.problem.physics
        scenes = {
            name: catalogue.fitted(image, self.problem.scene_shape, self.channels)
            for name, image in images.items()
        }
        sharp, clean = zip(*(self.problem.measure(scene) for scene in scenes.values()), strict=True)
        self.results.psfs[self.name, "true"] = _psf_grid(physics)
        self.results.scores.append(OperatorScore(self.name, "doing nothing", _mse(sharp, clean)))
        for noise, name in product(self.noise, scenes):
            yield self._case(None, "", "", Entry(INPUT, INPUT), noise, name, scenes[name])

        for entry in suite.assumed:
            assumed, key = self._assumed(entry)
            if entry.kind != "true":
                predicted = [_observed(assumed, physics, scene) for scene in scenes.values()]
                known = {name: assumed.report.get(name) for name in ("parameters", "seconds")}
                self.results.scores.append(
                    OperatorScore(self.name, entry.name, _mse(predicted, clean), **known)
                )
                self.results.psfs[self.name, entry.name] = _psf_grid(assumed)
            for method, repeat in self.methods.ready(entry.name, assumed, key):
                self.methods.score_prior(method, repeat, assumed, scenes)
                for noise, name in product(self.noise, scenes):
                    case = self._case(assumed, entry.name, key, method, noise, name, scenes[name])
                    yield replace(case, repeat=repeat)

    def _assumed(self, entry: Entry) -> tuple[BlurOperator, str]:
        physics, key = self.problem.physics, digest(self.key, entry.kind, entry.settings)
        if entry.kind == "true":
            return physics, key
        if entry.kind in BUILT:  # The same under every true operator, and so trained for once.
            return _built(entry, self.suite.size), digest(
                entry.kind, entry.settings, self.suite.size
            )
        if entry.kind == "centre":
            psf = physics.psfs_at((np.array([physics.shape]) - 1) / 2)
            return ShiftVaryingBlur.rebuild(
                {"psfs": psf[None].detach(), "shape": physics.shape, "boundary": physics.boundary}
            ), key

        key = digest(key, self.scenes())
        if not (file := self.folder / f"{key}.safetensors").exists():
            settings = {"psf_size": max(physics.psf_shape), **entry.settings}
            noise = settings.pop("pair_noise", 0.0)
            pairs = [
                self.problem.measure(s, seed=self.suite.seed + i, noise=noise)
                for i, s in enumerate(self.scenes())
            ]
            started = time.perf_counter()
            fit = best_single_psf if entry.kind == "single" else learn_operator
            learned = checked(
                Entry(entry.name, entry.kind, settings),
                fit,
                *map(np.stack, zip(*pairs, strict=True)),
            )
            learned.report["seconds"] = time.perf_counter() - started
            learned.save(file)
        return load_physics(file), key

    def _case(
        self,
        physics: BlurOperator | None,
        assumed: str,
        key: str,
        method: Entry,
        noise: float,
        image: str,
        scene: np.ndarray,
    ) -> Case:
        file = (
            self.folder
            / f"{digest(self.key, key, method.kind, method.settings, noise, scene)}.case"
        )
        if file.exists():
            self.results.reused += 1
        else:
            # The noise depends on the image alone, so every method meets the same measurement.
            sharp, result = self.problem.measure(
                scene, seed=self.suite.seed + zlib.crc32(scene.tobytes()), noise=noise
            )
            seconds, applications = 0.0, 0
            if physics is not None:
                solver, started = (
                    make_solver(method.kind, physics, **method.settings),
                    time.perf_counter(),
                )
                solved = solver.solve(result)
                result, seconds = solved.image, time.perf_counter() - started
                applications = sum(part["applications"] for part in solved.parts)
            scores = {
                "psnr": psnr(result, sharp),
                "ssim": ssim(result, sharp),
                "lpips": self.perceptual(result, sharp) if self.perceptual else None,
                "seconds": seconds,
                "applications": applications,
            }
            save_tensors(
                file,
                "case",
                {"result": torch.tensor(result).half(), "sharp": torch.tensor(sharp).half()},
                scores,
            )
        return Case(
            self.name,
            assumed,
            noise,
            method.name,
            image,
            **load_tensors(file, "case")[1],
            file=file,
        )


def _built(entry: Entry, size: int) -> BlurOperator:
    if entry.kind in PROBLEMS:
        return checked(entry, PROBLEMS[entry.kind]).physics
    if entry.kind == "file":
        return load_physics(entry.settings["file"])
    return catalogue.true_operator(entry.kind, size, **entry.settings)


def _observed(assumed: BlurOperator, true: BlurOperator, scene: np.ndarray) -> np.ndarray:
    """What ``assumed`` makes of the scene, with as much of its real margin as both can hold."""
    x = torch.tensor(scene)[None]
    if assumed.shape != true.shape:
        raise ValueError(
            f"an assumed operator is for {assumed.shape} frames, and the true one for {true.shape}"
        )
    if true.boundary == "open" and assumed.psf_shape == true.psf_shape:
        y = assumed.observe(x)
    else:
        y = assumed.A(true.margin.crop(x) if true.boundary == "open" else x)
    return y[0].numpy() + np.reshape(assumed.offset, (-1, 1, 1))


def _mse(first: Any, second: Any) -> float:
    return float(np.mean(np.square(np.subtract(first, second, dtype=float))))


def _psf_grid(physics: BlurOperator) -> np.ndarray:
    return physics.psf_grid((5, 5))[:, :, 0].detach().cpu().numpy()
