"""The scores that a run of a suite collects."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np

from pnp_sv.base.storage import load_tensors
from pnp_sv.evaluation.suite import Suite

Record = TypeVar("Record")


@dataclass(frozen=True)
class CaseResult:
    """One image, restored by one method through one assumed operator, with its scores.

    Attributes:
        true, assumed, method, image: The names of what was combined.
        applications: The number of times that the solver applied A or its adjoint.
        file: The file that holds the restored image.
        repeat: The index of the seed, for a method that is trained several times.
        mode: Whether the solver ran with its "defaults" or as in the "textbook".
    """

    true: str
    assumed: str
    noise: float
    method: str
    image: str
    psnr: float
    ssim: float
    lpips: float | None
    seconds: float
    applications: int
    file: Path
    repeat: int = 0
    mode: str = ""

    def pictures(self) -> tuple[np.ndarray, np.ndarray]:
        """Load the restored image and the sharp frame."""
        tensors, _ = load_tensors(self.file, "case")
        return tensors["result"].float().numpy(), tensors["sharp"].float().numpy()


@dataclass(frozen=True)
class OperatorScore:
    """How well an assumed operator predicts the noise-free measurements of the test images."""

    true: str
    assumed: str
    mse: float
    parameters: int | None = None
    seconds: float | None = None


@dataclass(frozen=True)
class Training:
    """A network that the suite trained. ``score`` is its PSNR on held-out training images."""

    method: str
    repeat: int
    parameters: int
    steps: int
    seconds: float
    score: float
    file: Path


@dataclass(frozen=True)
class PriorScore:
    """The score of a method's prior as a denoiser of the test images, with the time per image."""

    method: str
    repeat: int
    psnr: float
    seconds: float
    parameters: int


@dataclass
class Results:
    """All scores of one run, which the harness adds as it goes."""

    suite: Suite
    cases: list[CaseResult] = field(default_factory=list)
    scores: list[OperatorScore] = field(default_factory=list)
    trainings: dict[Path, Training] = field(default_factory=dict)
    #: The score of each prior, by its method's name and the index of its seed.
    priors: dict[tuple[str, int], PriorScore] = field(default_factory=dict)
    #: A grid of pictures of each operator's PSFs, by the names of the true and the assumed one.
    psfs: dict[tuple[str, str], np.ndarray] = field(default_factory=dict)
    #: For each true operator of volumes that knows it, a voxel's depth over its width.
    aspects: dict[str, float] = field(default_factory=dict)
    #: The number of cases that came from an earlier run.
    reused: int = 0


def group_by(records: Iterable[Record], *names: str) -> dict[tuple, list[Record]]:
    """Group records by the values of the attributes of these ``names``, in order of appearance."""
    groups = defaultdict(list)
    for record in records:
        groups[tuple(getattr(record, name) for name in names)].append(record)
    return groups
