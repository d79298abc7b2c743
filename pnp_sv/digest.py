"""A name for a piece of work, from everything that decides its result."""

import hashlib
import json
from dataclasses import is_dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
from torch import Tensor, nn


def digest(*parts: Any) -> str:
    """Arrays, modules, functions and files count by their content, and the rest by its text."""
    text = json.dumps([version("pnp-sv"), *parts], default=_content, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def _content(value: Any) -> Any:
    if isinstance(value, nn.Module):
        return [repr(value), value.state_dict()]
    if isinstance(value, Tensor):
        return value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray):
        return f"{value.shape} {hashlib.sha256(np.ascontiguousarray(value).data).hexdigest()}"
    if isinstance(value, Path) and value.is_file():
        return hashlib.sha256(value.read_bytes()).hexdigest()
    if is_dataclass(value):
        return [type(value).__qualname__, vars(value)]
    if callable(value):  # By its code and what that closes over, where its text is only an address.
        return hashlib.sha256(cloudpickle.dumps(value)).hexdigest()
    return str(value)
