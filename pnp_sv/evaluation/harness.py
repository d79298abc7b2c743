"""Runs a suite case by case. Measurements always come from the true operator.

Each finished case and learned operator is kept under a digest of everything that decides it, so a
second run does only what is new.
"""

import time
import zlib
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pnp_sv.base.storage import load_tensors, save_tensors
from pnp_sv.calibration import learn_operator
from pnp_sv.calibration.pairs.learn import best_single_psf
from pnp_sv.digest import digest
from pnp_sv.evaluation import catalogue
from pnp_sv.evaluation.catalogue import Images
from pnp_sv.evaluation.methods import Methods, call_with_settings
from pnp_sv.evaluation.metrics import lpips_metric, mse, psnr, ssim
from pnp_sv.evaluation.problems import PROBLEMS, ReferenceProblem
from pnp_sv.evaluation.results import CaseResult, OperatorScore, Results
from pnp_sv.evaluation.suite import STANDALONE_KINDS, Entry, Suite
from pnp_sv.physics import BlurOperator, ShiftVaryingBlur, load_operator
from pnp_sv.physics.export import without_deepinv
from pnp_sv.registry import make_solver
from pnp_sv.sensor import PoissonGaussian
from pnp_sv.solvers import Solver
from pnp_sv.solvers.inputs import channels_per_part


def run_suite(
    suite: Suite, folder: Path, images: Images, training: Images, progress: Callable[[float], Any]
) -> Results:
    """Run every case of a suite, and keep each under ``folder``.

    The test ``images`` and those for ``training`` are ``(1 or 3, *space)`` in [0, 1]. Where none
    are given, built-in ones are used.
    """
    if not images and not suite.planes:
        images = catalogue.built_in_images(catalogue.TEST_IMAGES[: suite.limit])
    images = dict(islice(images.items(), suite.limit))
    results = Results(suite)
    lpips = None if suite.planes else lpips_metric()
    methods = Methods(results, folder / "cases", training)
    total = suite.cases_per_image * len(images or catalogue.TEST_VOLUMES[: suite.limit])
    for truth in suite.true:
        for case in _TrueOperatorRun(truth, images, methods, lpips).cases():
            results.cases.append(case)
            progress(len(results.cases) / total)
    return results


class _TrueOperatorRun:
    """The part of a suite that has one true operator."""

    def __init__(self, truth: Entry, images: Images, methods: Methods, lpips: Any) -> None:
        self.suite = suite = methods.suite
        self.methods = methods
        self.folder = methods.folder
        self.results = methods.results
        self.name = truth.name
        self.noise_levels = truth.noise or suite.noise
        self.lpips = lpips
        physics = _build_operator(truth, suite)
        self.problem = ReferenceProblem(physics, 0, suite.photons)
        self.key = digest(_operator_identity(truth, physics), suite.size, suite.seed)
        if suite.planes or suite.photons:
            self.key = digest(self.key, suite.planes, suite.photons)
        methods.check(physics)
        images = images or catalogue.built_in_volumes(
            catalogue.TEST_VOLUMES[: suite.limit], physics
        )
        self.layout = self.problem.scene_shape, methods.channels
        self.scenes = {name: catalogue.centre_crop(x, *self.layout) for name, x in images.items()}

    @cached_property
    def training_scenes(self) -> np.ndarray:
        images, suite = self.methods.training, self.suite
        return catalogue.training_scenes(images, *self.layout, suite.pairs, suite.seed)

    def cases(self) -> Iterator[CaseResult]:
        """Yield the measurement itself as a case, and then each method through each operator."""
        physics, results = self.problem.physics, self.results
        scenes = self.scenes.values()
        sharp, clean = zip(*map(self.problem.measure, scenes), strict=True)
        results.psfs[self.name, "true"] = _psf_grid(physics)
        if physics.voxel_size and self.suite.planes:
            results.aspects[self.name] = physics.voxel_size[0] / physics.voxel_size[2]
        results.scores.append(OperatorScore(self.name, "doing nothing", mse(sharp, clean)))
        yield from self._cases_of(Entry("input", "input"), 0, None, "", "")

        for entry in self.suite.assumed:
            assumed, key = self._assumed_operator(entry)
            if entry.kind != "true":
                error = mse([_blur_scene(assumed, physics, scene) for scene in scenes], clean)
                cost = {name: assumed.report.get(name) for name in ("parameters", "seconds")}
                results.scores.append(OperatorScore(self.name, entry.name, error, **cost))
                results.psfs[self.name, entry.name] = _psf_grid(assumed)
            for method, repeat in self.methods.with_weights(entry.name, assumed, key):
                self.methods.score_prior(method, repeat, assumed, self.scenes)
                yield from self._cases_of(method, repeat, assumed, entry.name, key)

    def _assumed_operator(self, entry: Entry) -> tuple[BlurOperator, str]:
        """Build or learn the operator that solvers are given, and return it with its digest."""
        physics = self.problem.physics
        key = digest(self.key, entry.kind, entry.settings)
        if entry.kind == "true":
            return physics, key
        if entry.kind in STANDALONE_KINDS:
            built = _build_operator(entry, self.suite)
            # This digest omits the true operator, so one trained network serves all of them.
            return built, digest(_operator_identity(entry, built), self.suite.size)
        if entry.kind == "centre":
            middle = (np.array([physics.shape]) - 1) / 2
            psfs = physics.psfs_at(middle).detach()
            arguments = {
                name: getattr(physics, name) for name in ("shape", "boundary", "voxel_size")
            }
            return ShiftVaryingBlur.rebuild(arguments | {"psfs": psfs, "positions": middle}), key

        key = digest(key, self.training_scenes)
        if not (file := self.folder / f"{key}.safetensors").exists():
            settings = {"psf_size": max(physics.psf_shape), **entry.settings}
            noise = settings.pop("pair_noise", 0.0)
            seeded = enumerate(self.training_scenes, self.suite.seed)
            pairs = [self.problem.measure(scene, seed=seed, noise=noise) for seed, scene in seeded]
            started = time.perf_counter()
            sharp, blurred = map(np.stack, zip(*pairs, strict=True))
            fit = best_single_psf if entry.kind == "single" else without_deepinv(learn_operator)
            learned = call_with_settings(entry.name, fit, sharp, blurred, settings=settings)
            learned.report["seconds"] = time.perf_counter() - started
            learned.save(file)
        return load_operator(file), key

    def _cases_of(
        self, method: Entry, repeat: int, physics: BlurOperator | None, assumed: str, key: str
    ) -> Iterator[CaseResult]:
        """Score one method on each image at each noise level.

        Without ``physics``, the measurement itself is scored.
        """
        solver = None if physics is None else make_solver(method.kind, physics, **method.settings)
        key = digest(self.key, key, solver and _method_identity(solver, self.methods.channels))
        needs_noise = solver is not None and solver.textbook and solver.noise is None
        for noise, (image, scene) in product(self.noise_levels, self.scenes.items()):
            name = digest(key, noise, scene, self.lpips is None)
            if (file := self.folder / f"{name}.case").exists():
                self.results.reused += 1
            else:
                restorer = (
                    self._solver_with_true_noise(method, physics, noise) if needs_noise else solver
                )
                self._solve(file, restorer, noise, scene)
            _, scores = load_tensors(file, "case")
            scores |= {"file": file, "repeat": repeat, "mode": _mode(solver)}
            yield CaseResult(self.name, assumed, noise, method.name, image, **scores)

    def _solver_with_true_noise(self, method: Entry, physics: Any, noise: float) -> Solver:
        """Build a solver that is given the true noise, as a published algorithm is in its paper."""
        photons = self.suite.photons
        sensor = PoissonGaussian(1 / photons if photons else 0, noise)
        return make_solver(method.kind, physics, **method.settings, noise=sensor)

    def _solve(self, file: Path, solver: Solver | None, noise: float, scene: np.ndarray) -> None:
        # The noise depends on the image alone, so every method meets the same measurement.
        seed = self.suite.seed + zlib.crc32(scene.tobytes())
        sharp, result = self.problem.measure(scene, seed=seed, noise=noise)
        scores: dict[str, Any] = {"seconds": 0.0, "applications": 0}
        if solver is not None:
            started = time.perf_counter()
            solved = solver.solve(result)
            scores["seconds"] = time.perf_counter() - started
            result = solved.image
            scores["applications"] = sum(part["applications"] for part in solved.parts)
        scores |= {"psnr": psnr(result, sharp), "ssim": ssim(result, sharp)}
        scores["lpips"] = self.lpips(result, sharp) if self.lpips else None
        pictures = {"result": torch.tensor(result).half(), "sharp": torch.tensor(sharp).half()}
        save_tensors(file, "case", pictures, scores)


def _mode(solver: Solver | None) -> str:
    if solver is None:
        return ""
    return "textbook" if solver.textbook else "defaults"


def _operator_identity(entry: Entry, physics: BlurOperator) -> Any:
    """Identify a saved operator by its content, and a built-in one by its settings.

    The last bits of a built-in operator's PSFs depend on the number of threads.
    """
    return physics if entry.kind == "file" else (entry.kind, entry.settings)


def _method_identity(solver: Solver, channels: int) -> Any:
    """Identify a solver by its settings and its weights' content, without its operator."""
    loaded = solver.portable(channels_per_part(solver, solver.physics, channels))
    return type(solver), loaded.identity(), solver.frames[0].assumptions, solver.background


def _build_operator(entry: Entry, suite: Suite) -> BlurOperator:
    if entry.kind in PROBLEMS:
        return call_with_settings(entry.name, PROBLEMS[entry.kind], settings=entry.settings).physics
    if entry.kind != "file":
        planes = {"planes": suite.planes} if suite.planes else {}
        return catalogue.true_operator(entry.kind, suite.size, **entry.settings, **planes)
    file = entry.settings["file"]
    physics = load_operator(file)
    if len(physics.shape) == 3 and not suite.planes:
        raise ValueError(f"{file} is for volumes; add planes = {physics.shape[0]} to the suite")
    if len(physics.shape) == 2 and suite.planes:
        raise ValueError(f"{file} is for 2-D frames; take planes out of the suite")
    return physics


def _blur_scene(assumed: BlurOperator, true: BlurOperator, scene: np.ndarray) -> np.ndarray:
    """Blur a scene by the ``assumed`` operator, with its real margin if that has the same size."""
    x = torch.tensor(scene)[None]
    if assumed.shape != true.shape:
        raise ValueError(
            f"an assumed operator is for {assumed.shape} frames, and the true one for {true.shape}"
        )
    if true.boundary == "open" and assumed.psf_shape == true.psf_shape:
        y = assumed.observe(x)
    else:
        y = assumed.A(true.margin.crop(x) if true.boundary == "open" else x)
    return y[0].numpy() + np.reshape(assumed.offset, (-1, *[1] * len(true.shape)))


def _psf_grid(physics: BlurOperator) -> np.ndarray:
    """Return PSFs across a frame, or XZ sections of those down the middle of a volume."""
    if len(physics.shape) == 2:
        return physics.psf_grid((5, 5))[:, :, 0].detach().cpu().numpy()
    psfs = physics.psf_grid((3, 1, 1))[:, 0, :, 0]
    return psfs[..., physics.psf_shape[1] // 2, :].detach().cpu().numpy()
