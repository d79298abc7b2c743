"""Where to compute."""

import os
from typing import Any

import numpy as np
import torch
from torch import Tensor


def pick_device(name: torch.device | str) -> torch.device:
    """``"auto"`` is CUDA if there is one, and otherwise the CPU.

    Under ``torchrun``, each process on a machine takes a GPU of its own.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and "LOCAL_RANK" in os.environ:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(f"cannot use the device {name!r} ({reason}); try auto or cpu") from error


def has_double(device: torch.device) -> bool:
    """Whether the device can hold float64, which Apple's GPUs cannot."""
    return device.type != "mps"


def has_bfloat16(device: torch.device) -> bool:
    """Whether it computes in bfloat16 itself. Emulation is slower than single precision."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def tensor_like(values: Any, like: Tensor) -> Tensor:
    """``values`` with the dtype and the device of ``like``, without waiting for a GPU."""
    return torch.as_tensor(values, dtype=like.dtype).to(like.device, non_blocking=like.is_cuda)


def white_noise(rng: np.random.Generator, like: Tensor) -> Tensor:
    """White noise of σ = 1. A GPU draws its own, since the CPU could not keep up."""
    if not like.is_cuda:
        return torch.from_numpy(rng.standard_normal(like.shape, dtype=np.float32)).to(like)
    generator = torch.Generator(like.device).manual_seed(int(rng.integers(2**63)))
    return like.new_empty(like.shape).normal_(generator=generator)
