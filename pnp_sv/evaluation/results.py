"""What a run of a suite finds."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np

from pnp_sv.base.storage import load_tensors
from pnp_sv.evaluation.suite import Suite

Scored = TypeVar("Scored")


@dataclass(frozen=True)
class Case:
    """One image restored by one method through one assumed operator. ``file`` holds the result.

    ``repeat`` counts the seeds of a method that is trained several times. ``mode`` says whether
    the solver ran with its "defaults" or as in the "textbook".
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
        """The result, and the sharp frame."""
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
    """A method's prior on its own, as a denoiser of the test images. ``seconds`` is for one."""

    method: str
    repeat: int
    psnr: float
    seconds: float
    parameters: int


@dataclass
class Results:
    suite: Suite
    cases: list[Case] = field(default_factory=list)
    scores: list[OperatorScore] = field(default_factory=list)
    trainings: dict[Path, Training] = field(default_factory=dict)
    priors: dict[tuple[str, int], PriorScore] = field(default_factory=dict)
    #: A grid of pictures of each operator's PSFs, by the names of the true and the assumed one.
    psfs: dict[tuple[str, str], np.ndarray] = field(default_factory=dict)
    #: For each true operator of volumes that knows it, a voxel's depth over its width.
    aspects: dict[str, float] = field(default_factory=dict)
    reused: int = 0


def grouped(cases: Iterable[Scored], *keys: str) -> dict[tuple, list[Scored]]:
    groups = defaultdict(list)
    for case in cases:
        groups[tuple(getattr(case, key) for key in keys)].append(case)
    return groups
