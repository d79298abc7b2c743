"""Where to compute."""

import torch


def pick_device(name: torch.device | str) -> torch.device:
    """``"auto"`` is CUDA if there is one, and otherwise the CPU."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(f"cannot use the device {name!r} ({reason}); try auto or cpu") from error
