"""A name for a piece of work, from everything that decides its result."""

import hashlib
import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn


def digest(*parts: Any) -> str:
    """Arrays, modules and files count by their content, and anything else by its text."""
    text = json.dumps([version("pnp-sv"), *parts], default=_content, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def _content(value: Any) -> Any:
    if isinstance(value, nn.Module):
        return [repr(value), value.state_dict()]
    if isinstance(value, Tensor):
        return value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray):
        return f"{value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
    if isinstance(value, Path) and value.is_file():
        return hashlib.sha256(value.read_bytes()).hexdigest()
    return str(value)
