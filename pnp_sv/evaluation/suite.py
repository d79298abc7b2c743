"""A suite: which images, operators, noise levels and methods to compare.

`pnp_sv.evaluation.suite_file` reads one from TOML.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from pnp_sv.evaluation.catalogue import KINDS
from pnp_sv.evaluation.problems import PROBLEMS

#: The kinds of operator that are built from their settings alone.
STANDALONE_KINDS = (*KINDS, *PROBLEMS, "file")
#: The kinds of assumed operator that follow from the true one.
DERIVED_KINDS = ("true", "centre", "single", "learned")
#: The keys of a method's ``train`` table that belong to its `Schedule`.
SCHEDULE_KEYS = ("steps", "minutes", "learning_rate", "warmup")
MAX_CASES = 100_000

# A quick run caps these settings, of operators, of their learning and of training.
_QUICK_OPERATOR = {"psf_size": 9, "scale": 0.05, "rms": 0.1, "length": 5, "rank": 8}
_QUICK_LEARNING = {"psf_size": 9, "seconds": 0.5, "rank": 2, "max_parameters": 3000}
_QUICK_TRAINING = {"patch": 24, "batch": 1, "search": 1}


@dataclass(frozen=True)
class Entry:
    """An operator or a method of a suite.

    Attributes:
        name: Its label in the reports.
        kind: The kind of operator, or the name of a solver.
        settings: The keyword arguments with which it is built.
        noise: For a true operator, noise levels that replace the suite's.
        assumed: For a method, the names of the assumed operators that it uses. By default, all.
        train: For a method, the settings with which its network is trained first, if it is.
        seeds: The number of times that this training is repeated.
    """

    name: str
    kind: str
    settings: dict[str, Any] = field(default_factory=dict)
    noise: list[float] = field(default_factory=list)
    assumed: list[str] = field(default_factory=list)
    train: dict[str, Any] = field(default_factory=dict)
    seeds: int = 1

    def uses(self, assumed: str) -> bool:
        """Whether this method runs through the assumed operator of that name."""
        return not self.assumed or assumed in self.assumed


@dataclass(frozen=True, kw_only=True)
class Suite:
    """A comparison to run. Its fields are the keys that ``docs/harness.md`` describes."""

    name: str
    true: list[Entry]
    assumed: list[Entry] = field(default_factory=lambda: [Entry("true", "true")])
    methods: list[Entry] = field(default_factory=lambda: [Entry("dpir", "dpir")])
    noise: list[float] = field(default_factory=lambda: [0.01])
    images: list[Path] = field(default_factory=list)
    training_images: list[Path] = field(default_factory=list)
    size: int = 256
    #: With this many planes, the frames are volumes.
    planes: int = 0
    #: How many photons a value of 1 stands for. With 0 there is no photon noise.
    photons: float = 0.0
    pairs: int = 32
    colour: bool = False
    seed: int = 0
    notes: str = ""
    #: Use only this many test images.
    limit: int = MAX_CASES
    #: Also score each prior as a denoiser at this σ, and rank the priors.
    denoising: float = 0.0
    #: Figures from elsewhere, to show beside the results. The first row is the header.
    quoted: list[list[str]] = field(default_factory=list)

    @property
    def cases_per_image(self) -> int:
        """The number of cases for each test image, counting the unrestored input as a method."""
        runs = sum(m.seeds for entry in self.assumed for m in self.methods if m.uses(entry.name))
        return (1 + runs) * sum(len(truth.noise or self.noise) for truth in self.true)

    def quick(self) -> Self:
        """A version that runs in seconds and shows only that everything works."""
        return replace(
            self,
            true=[_quick_operator(entry) for entry in self.true[:3]],
            assumed=[_quick_operator(entry) for entry in self.assumed],
            methods=[_quick_method(method) for method in self.methods],
            noise=self.noise[:1],
            size=40,
            planes=min(self.planes, 12),
            pairs=6,
            limit=1,
        )


def _quick_operator(entry: Entry) -> Entry:
    if entry.kind in PROBLEMS:  # A reference problem has a fixed size, so its lens stands in.
        scale = _QUICK_OPERATOR["scale"] * entry.settings.get("scale", 1)
        settings = {"scale": scale, "psf_size": _QUICK_OPERATOR["psf_size"]}
        return replace(entry, kind="seidel", settings=settings)
    if entry.kind == "microscope":
        return replace(entry, settings=entry.settings | {"psf_size": 13})
    caps = _QUICK_OPERATOR if entry.kind in STANDALONE_KINDS else _QUICK_LEARNING
    return replace(entry, settings=_cap(entry.settings, caps))


def _quick_method(method: Entry) -> Entry:
    train = _cap(method.train, _QUICK_TRAINING) | {"steps": 2, "scenes": 0} if method.train else {}
    return replace(method, train=train, seeds=1)


def _cap(table: dict[str, Any], caps: dict[str, Any]) -> dict[str, Any]:
    return {key: min(value, caps[key]) if key in caps else value for key, value in table.items()}
