"""The one container for operators, weights and checkpoints."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pnp_sv.base.atomic import StrPath, atomic

FORMAT_VERSION = 1
MAX_SAVED_BYTES = 2**34


def save_tensors(
    path: StrPath, kind: str, tensors: Mapping[str, Tensor], settings: Mapping[str, Any]
) -> None:
    """Write a safetensors file whose header says what it holds and how to rebuild it."""
    header = {"pnp_sv_format": str(FORMAT_VERSION), "kind": kind, "settings": json.dumps(settings)}
    plain = {name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()}
    with atomic(path) as partial:
        partial.write_bytes(safetensors.torch.save(plain, header))


def load_tensors(path: StrPath, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read the tensors and settings that `save_tensors` wrote as ``kind``."""
    with opened(path, kind) as (file, settings):
        # Copies, so that the tensors outlive a later change to the mapped file.
        return {name: file.get_tensor(name).clone() for name in list(file.keys())}, settings


@contextmanager
def opened(path: StrPath, kind: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The safetensors file, from which parts can be read, and its settings."""
    if Path(path).stat().st_size > MAX_SAVED_BYTES:
        raise ValueError(f"{path} is larger than 16 GiB, the limit for a saved {kind}")
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            version = header.get("pnp_sv_format")
            if version is None:
                raise ValueError(f"{path} was not saved by pnp-sv: it has no format version")
            if version != str(FORMAT_VERSION):
                raise ValueError(
                    f"{path} has format version {version}, and this release reads version "
                    f"{FORMAT_VERSION}; upgrade pnp-sv"
                )
            if header.get("kind") != kind:
                raise ValueError(f"{path} holds a saved {header.get('kind')}, not a saved {kind}")
            yield file, json.loads(header.get("settings", "{}"))
    except (SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged or is not a safetensors file ({error})") from error
