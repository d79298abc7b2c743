"""Where to compute."""

import os

import torch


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
