"""The safetensors container in which operators, weights and checkpoints are saved."""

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
    """Write ``tensors`` to a safetensors file.

    The header records the ``kind`` of object, and the ``settings`` that rebuild it, as JSON.
    """
    header = {"pnp_sv_format": str(FORMAT_VERSION), "kind": kind, "settings": json.dumps(settings)}
    # safetensors refuses tensors that are strided, or that share their memory.
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    with atomic(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(copies, header))


def load_tensors(path: StrPath, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read the tensors and the settings that `save_tensors` wrote as ``kind``."""
    with open_tensors(path, kind) as (file, settings):
        # The file is mapped into memory, and only copies survive a later change to it.
        return {name: file.get_tensor(name).clone() for name in list(file.keys())}, settings


@contextmanager
def open_tensors(path: StrPath, kind: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield an open safetensors file and its settings, so that parts of tensors can be read."""
    if Path(path).stat().st_size > MAX_SAVED_BYTES:
        raise ValueError(f"{path} is larger than 16 GiB, the limit for a saved {kind}")
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            _check_header(header, path, kind)
            yield file, json.loads(header.get("settings", "{}"))
    except (SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged or is not a safetensors file ({error})") from error


def _check_header(header: Mapping[str, str], path: StrPath, kind: str) -> None:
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
