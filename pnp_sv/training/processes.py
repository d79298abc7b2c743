"""Data-parallel training in the processes that ``torchrun`` starts."""

import atexit
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, distributed, nn


@dataclass(frozen=True)
class Processes:
    """The ``count`` processes that train together, of which this is number ``rank``."""

    rank: int
    count: int

    @classmethod
    def from_launcher(cls) -> Self:
        """The processes that ``torchrun`` started, or this one alone."""
        if not distributed.is_available() or not distributed.is_torchelastic_launched():
            return cls(0, 1)
        return cls(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))

    @property
    def is_main(self) -> bool:
        """Whether this is the one process that writes files and reports."""
        return self.rank == 0

    def connect(self, device: torch.device) -> None:
        """Form the process group. It is kept until exit, since a launcher can form only one."""
        if self.count > 1 and not distributed.is_initialized():
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
            atexit.register(distributed.destroy_process_group)

    def average_gradients(self, model: nn.Module) -> None:
        """Average the gradients. A weight that one process's batch did not use has zeros there."""
        if self.count == 1:
            return
        gradients = []
        for weight in model.parameters():
            if weight.requires_grad:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                gradients.append(weight.grad)
        self.average(gradients)

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite each tensor with its mean over the processes, in a single all-reduce."""
        if self.count == 1:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors]) / self.count
        distributed.all_reduce(flat)
        means = flat.split([tensor.numel() for tensor in tensors])
        for tensor, mean in zip(tensors, means, strict=True):
            tensor.copy_(mean.view(tensor.shape))
