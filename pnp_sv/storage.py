"""Safe files: atomic writes, and the one container for operators, weights and checkpoints."""

import glob
import json
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

FORMAT_VERSION = 1
MAX_SAVED_BYTES = 2**34

StrPath = str | os.PathLike[str]


@contextmanager
def atomic(path: StrPath) -> Iterator[Path]:
    """Yield a temporary name beside ``path``, which becomes ``path`` if the block succeeds.

    The block makes a file there, or a folder.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    stem = f".{path.name[:100]}.{zlib.crc32(os.fsencode(path.name)):08x}"
    for stale in path.parent.glob(f"{glob.escape(stem)}.*.partial"):  # Left by a killed run.
        _remove(stale)
    partial, old = (path.with_name(f"{stem}.{secrets.token_hex(4)}.partial") for _ in range(2))
    try:
        yield partial
        if partial.is_file():
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
        elif path.exists():  # A folder cannot be renamed over another.
            path.rename(old)
        partial.replace(path)
    finally:
        _remove(partial)
        _remove(old)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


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
            # Copies, so that the tensors outlive a later change to the mapped file.
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
            return tensors, json.loads(header.get("settings", "{}"))
    except (SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged or is not a safetensors file ({error})") from error
