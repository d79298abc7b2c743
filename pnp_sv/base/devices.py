"""Choosing the device to compute on, and creating tensors there."""

import os
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def pick_device(name: torch.device | str) -> torch.device:
    """Return the named device, after checking that it works.

    ``"auto"`` means CUDA if it is available, and otherwise the CPU. Under ``torchrun``, each
    process on a machine takes a different GPU.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and "LOCAL_RANK" in os.environ:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        first_line = str(error).partition("\n")[0]
        reason = first_line.partition(". ")[0]
        raise ValueError(f"cannot use the device {name!r} ({reason}); try auto or cpu") from error


def has_double(device: torch.device) -> bool:
    """Whether the device supports float64, which Apple's GPUs do not."""
    return device.type != "mps"


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device has bfloat16 in hardware. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def tensor_like(values: Any, like: Tensor) -> Tensor:
    """Convert ``values`` to the dtype and the device of ``like``, without waiting for a GPU."""
    return torch.as_tensor(values, dtype=like.dtype).to(like.device, non_blocking=like.is_cuda)


def tensors_of(module: nn.Module) -> list[Tensor]:
    """A module's parameters and buffers. Its own methods for them take several times as long."""
    own = *module._parameters.values(), *module._buffers.values()
    children = (child for child in module._modules.values() if child is not None)
    return [t for t in own if t is not None] + [t for child in children for t in tensors_of(child)]


def white_noise(rng: np.random.Generator, like: Tensor) -> Tensor:
    """Draw standard normal noise with the shape, the dtype and the device of ``like``.

    On CUDA, ``rng`` only seeds the GPU's generator, because the CPU could not draw fast enough.
    """
    if not like.is_cuda:
        return torch.from_numpy(rng.standard_normal(like.shape, dtype=np.float32)).to(like)
    seed = int(rng.integers(2**63))
    generator = torch.Generator(like.device).manual_seed(seed)
    return like.new_empty(like.shape).normal_(generator=generator)
