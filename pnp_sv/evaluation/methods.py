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
from pnp_sv.training.pairs import NOISE
from pnp_sv.training.shivanet import default_rate


class Methods:
    """Keeps what it trains under ``folder``, where a later run finds it."""

    def __init__(self, results: Results, folder: Path, training: Images) -> None:
        self.results, self.suite, self.folder = results, results.suite, folder
        self.images = training or catalogue.built_in_images(catalogue.TRAINING_IMAGES)
        self.training, self.channels = training, 3 if self.suite.colour else 1
        self._patches = lru_cache(1)(partial(Patches, self.images, channels=self.channels))

    def check(self, physics: BlurOperator) -> None:
        """A misspelt setting should not wait for the learning."""
        for method in self.suite.methods:
            # Whether weights suit an operator is judged later, against the assumed one.
            stand_in = {"weights": None, "network": nn.Identity()} if _is_network(method) else {}
            settings = method.settings | stand_in
            checked(method.name, make_solver, method.kind, physics, settings=settings)

    def ready(self, assumed: str, physics: BlurOperator, key: str) -> Iterator[tuple[Entry, int]]:
        """Each method that runs through this operator, with its weights, once for each seed."""
        for method in self.suite.methods:
            for repeat in range(method.seeds if method.uses(assumed) else 0):
                name = "weights" if _is_network(method) else "denoiser"
                own = {name: self._trained(method, repeat, physics, key)} if method.train else {}
                yield replace(method, settings=method.settings | own), repeat

    def score_prior(
        self, method: Entry, repeat: int, physics: BlurOperator, scenes: Images
    ) -> None:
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
        kept = load_tensors(file, "score")[1]
        self.results.priors[method.name, repeat] = PriorScore(method.name, repeat, **kept)

    @cached_property
    def _images_key(self) -> str:
        return digest(list(self.images.values()), self.channels)

    def _trained(self, method: Entry, repeat: int, physics: BlurOperator, key: str) -> Path:
        settings, seed, network = dict(method.train), self.suite.seed + repeat, _is_network(method)
        if network:
            design = settings.get("network", "shivanet"), settings.get("preset", "small")
            noise = NOISE[0], max(NOISE[1], *self.suite.noise)
            settings = {"noise": noise, "learning_rate": default_rate(*map(str, design))} | settings
        name = digest(key * network, settings, seed, self._images_key)
        file, checkpoint = (self.folder / f"{name}.{end}" for end in ("safetensors", "checkpoint"))
        if not file.exists():
            budget = {name: settings.pop(name) for name in SCHEDULE_KEYS if name in settings}
            schedule = checked(method.name, Schedule, settings=budget | {"seed": seed})
            settings["checkpoint"] = checkpoint
            train = partial(self._train_network, physics) if network else self._train_denoiser
            checked(method.name, train, file, schedule, settings=settings)
            checkpoint.unlink()
        if file not in self.results.trainings:
            record = load_tensors(file, "restoration network" if network else "denoiser")[1]
            known = {k: record["training"][k] for k in ("parameters", "steps", "seconds", "score")}
            self.results.trainings[file] = Training(method.name, repeat, file=file, **known)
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


def checked(label: str, function: Callable[..., Any], *arguments: Any, settings: dict) -> Any:
    """Call ``function`` with an entry's settings, of which a wrong one is the user's error."""
    try:
        return function(*arguments, **settings)
    except TypeError as error:
        raise ValueError(f"{label!r} does not take {settings} ({error})") from error
