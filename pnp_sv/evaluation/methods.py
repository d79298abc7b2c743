"""From a suite's methods to solvers: trains the networks that they ask for, and scores priors."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from pnp_sv.base.storage import load_tensors, save_tensors
from pnp_sv.digest import digest
from pnp_sv.evaluation import catalogue
from pnp_sv.evaluation.catalogue import Images
from pnp_sv.evaluation.metrics import psnr
from pnp_sv.evaluation.results import PriorScore, Results, Training
from pnp_sv.evaluation.suite import SCHEDULE_KEYS, Entry
from pnp_sv.networks import ShiVaNet
from pnp_sv.physics import BlurOperator
from pnp_sv.registry import make_solver, solver_class
from pnp_sv.solvers.plug_and_play import PlugAndPlay
from pnp_sv.training import Schedule, SimulatedPairs, train_denoiser, train_shivanet
from pnp_sv.training.images import Patches
from pnp_sv.training.pairs import DEFAULT_NOISE_RANGE
from pnp_sv.training.shivanet import default_learning_rate


class Methods:
    """The methods of a suite. Trained weights are kept under ``folder`` for later runs."""

    def __init__(self, results: Results, folder: Path, training: Images) -> None:
        self.results = results
        self.suite = results.suite
        self.folder = folder
        self.images = training or catalogue.built_in_images(catalogue.TRAINING_IMAGES)
        self.training = training
        self.channels = 3 if self.suite.colour else 1
        self._patches = lru_cache(1)(partial(Patches, self.images, channels=self.channels))

    def check(self, physics: BlurOperator) -> None:
        """Build each solver once, so that a misspelt setting is refused before any training."""
        for method in self.suite.methods:
            # Whether weights suit an operator is judged later, against the assumed one.
            stand_in = {"weights": None, "network": nn.Identity()} if _is_network(method) else {}
            settings = method.settings | stand_in
            call_with_settings(method.name, make_solver, method.kind, physics, settings=settings)

    def with_weights(
        self, assumed: str, physics: BlurOperator, key: str
    ) -> Iterator[tuple[Entry, int]]:
        """Yield each method that uses this operator, trained if need be, once for each seed."""
        for method in self.suite.methods:
            if not method.uses(assumed):
                continue
            for repeat in range(method.seeds):
                settings = dict(method.settings)
                if method.train:
                    name = "weights" if _is_network(method) else "denoiser"
                    settings[name] = self._weights_file(method, repeat, physics, key)
                yield replace(method, settings=settings), repeat

    def score_prior(
        self, method: Entry, repeat: int, physics: BlurOperator, scenes: Images
    ) -> None:
        """Score a method's prior as a plain denoiser, if the suite asks for that."""
        if not (sigma := self.suite.denoising):
            return
        solver = make_solver(method.kind, physics, **method.settings)
        if not isinstance(solver, PlugAndPlay) or solver.denoiser is None:
            return
        prior = solver.prior(self.channels)
        name = digest(prior, sigma, list(scenes.values()), self.suite.seed)
        if not (file := self.folder / f"{name}.prior").exists():
            rng = np.random.default_rng(self.suite.seed)
            clean = torch.from_numpy(np.stack(list(scenes.values())))
            noisy = clean + sigma * torch.from_numpy(rng.standard_normal(clean.shape, np.float32))
            started = time.perf_counter()
            with torch.no_grad():
                restored = [prior(image, sigma)[0] for image in noisy.split(1)]
            scores = {"seconds": (time.perf_counter() - started) / len(clean)}
            scores["psnr"] = float(np.mean(list(map(psnr, restored, clean))))
            weights = prior.parameters() if isinstance(prior, nn.Module) else ()
            save_tensors(file, "score", {}, scores | {"parameters": sum(map(torch.numel, weights))})
        _, saved = load_tensors(file, "score")
        self.results.priors[method.name, repeat] = PriorScore(method.name, repeat, **saved)

    @cached_property
    def _images_key(self) -> str:
        return digest(list(self.images.values()), self.channels)

    def _weights_file(self, method: Entry, repeat: int, physics: BlurOperator, key: str) -> Path:
        """Return the file of a method's weights, after training them unless it exists."""
        settings = dict(method.train)
        seed = self.suite.seed + repeat
        is_network = _is_network(method)
        if is_network:
            design = settings.get("network", "shivanet"), settings.get("preset", "small")
            noise = DEFAULT_NOISE_RANGE[0], max(DEFAULT_NOISE_RANGE[1], *self.suite.noise)
            settings = {
                "noise": noise,
                "learning_rate": default_learning_rate(*map(str, design)),
            } | settings
        # A denoiser does not depend on the operator, so all operators share its weights.
        name = digest(key if is_network else "", settings, seed, self._images_key)
        file = self.folder / f"{name}.safetensors"
        checkpoint = file.with_suffix(".checkpoint")
        if not file.exists():
            budget = {name: settings.pop(name) for name in SCHEDULE_KEYS if name in settings}
            schedule = call_with_settings(method.name, Schedule, settings=budget | {"seed": seed})
            settings["checkpoint"] = checkpoint
            train = partial(self._train_network, physics) if is_network else self._train_denoiser
            call_with_settings(method.name, train, file, schedule, settings=settings)
            checkpoint.unlink()
        if file not in self.results.trainings:
            record = load_tensors(file, "restoration network" if is_network else "denoiser")[1]
            totals = {k: record["training"][k] for k in ("parameters", "steps", "seconds", "score")}
            self.results.trainings[file] = Training(method.name, repeat, file=file, **totals)
        return file

    def _train_denoiser(
        self, file: Path, schedule: Schedule, *, patch: int = 80, scenes: int = 160, **settings: Any
    ) -> None:
        patches = self._patches(size=patch, scenes=scenes)
        train_denoiser(patches, file, schedule, channels=self.channels, **settings)

    def _train_network(
        self, physics: BlurOperator, file: Path, schedule: Schedule, **settings: Any
    ) -> None:
        simulated = {"noise": settings.pop("noise"), "scenes": settings.pop("scenes", 40)}
        pairs = SimulatedPairs([physics], self.images, channels=self.channels, **simulated)
        train_shivanet(physics, pairs, file, schedule, **settings)


def _is_network(method: Entry) -> bool:
    return solver_class(method.kind) is ShiVaNet


def call_with_settings(
    label: str, function: Callable[..., Any], *arguments: Any, settings: dict
) -> Any:
    """Call ``function`` with an entry's settings, and report one that it lacks as bad input."""
    try:
        return function(*arguments, **settings)
    except TypeError as error:
        raise ValueError(f"{label!r} does not take {settings} ({error})") from error
