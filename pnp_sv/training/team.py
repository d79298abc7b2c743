"""The processes that ``torchrun`` starts to train one network together."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class Team:
    """This process's place among ``size`` others. Without ``torchrun`` it is a team of one."""

    rank: int
    size: int

    @classmethod
    def of_launcher(cls) -> Self:
        if not distributed.is_available() or not distributed.is_torchelastic_launched():
            return cls(0, 1)
        return cls(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))

    @property
    def leads(self) -> bool:
        """Whether this is the one process that writes files and reports."""
        return self.rank == 0

    @contextmanager
    def joined(self, device: torch.device) -> Iterator[None]:
        ours = self.size > 1 and not distributed.is_initialized()
        if ours:
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        try:
            yield
        finally:
            if ours:
                distributed.destroy_process_group()

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over the team, in one exchange."""
        if self.size == 1:
            return
        joined = torch.cat([tensor.flatten() for tensor in tensors]) / self.size
        distributed.all_reduce(joined)
        for tensor, mean in zip(tensors, joined.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(mean.view(tensor.shape))
