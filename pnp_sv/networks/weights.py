"""A trained network's file, which records the operator and the noise that it was trained for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pnp_sv.base.atomic import StrPath
from pnp_sv.base.storage import load_tensors, save_tensors
from pnp_sv.networks.restorer import Restorer
from pnp_sv.physics.operator import BlurOperator

# Operators count as the same if their fingerprints differ by less than this fraction, a heuristic.
_FINGERPRINT_TOLERANCE = 0.01
_FINGERPRINT_SIDE = 48


@torch.no_grad()
def noise_response(physics: BlurOperator) -> Tensor:
    """The operator's ``(1, C, *space)`` response to a fixed white noise pattern."""
    # Saved weights and checkpoints depend on this pattern. NumPy promises never to change
    # RandomState.
    pattern = np.random.RandomState(0).standard_normal((1, physics.channels, *physics.shape))
    return physics.A(torch.from_numpy(pattern))


def fingerprint(physics: BlurOperator) -> Tensor:
    """Samples of the operator's `noise_response`, as ``(C, 48, 48)``.

    They depend on what the operator does, and not on its class, its file or its precision.
    """
    response = noise_response(physics)[0].float()
    rows, cols = (
        np.linspace(0, n - 1, _FINGERPRINT_SIDE).round().astype(int) for n in physics.shape
    )
    return response[:, rows][:, :, cols]


@dataclass(frozen=True)
class TrainedNetwork:
    """A restoration network, with what it was trained for.

    Attributes:
        shape: The height and the width of the operator's frame.
        response: The operator's `fingerprint`.
        noise: The largest σ in training, as a fraction of the intensity range.
        training: A record of the run, such as its steps and its score.
    """

    network: Restorer
    shape: tuple[int, ...]
    response: Tensor
    noise: float
    training: Mapping[str, Any]

    def mismatch(self, physics: BlurOperator) -> str | None:
        """How ``physics`` differs from the operator of the training, if it does."""
        if physics.shape != self.shape:
            return "it is for {}×{} frames, not {}×{}".format(*physics.shape, *self.shape)
        response = fingerprint(physics)
        if len(response) != len(self.response):
            return f"it has {len(response)} channel(s), not {len(self.response)}"
        error = float((response - self.response).norm() / self.response.norm())
        return (
            None
            if error < _FINGERPRINT_TOLERANCE
            else f"its PSFs or its boundary differ, by {error:.0%}"
        )

    def save(self, path: StrPath) -> None:
        tensors = {**self.network.state_dict(), "response": self.response}
        settings = {"network": self.network.settings, "shape": self.shape, "noise": self.noise}
        save_tensors(path, "restoration network", tensors, settings | {"training": self.training})

    @classmethod
    def load(cls, path: StrPath) -> Self:
        tensors, settings = load_tensors(path, "restoration network")
        try:
            response = tensors.pop("response")
            # The meta device allocates nothing, so a false header cannot exhaust the memory.
            with torch.device("meta"):
                network = Restorer(**settings["network"])
            network.load_state_dict(tensors, assign=True)
            shape = tuple(settings["shape"])
            noise = float(settings["noise"])
            return cls(network.eval(), shape, response, noise, settings["training"])
        except (LookupError, TypeError, RuntimeError) as error:
            raise ValueError(f"the weights in {path} do not fit its header") from error
