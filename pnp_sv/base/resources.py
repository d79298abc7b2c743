"""The memory and the cores that this process may use, and what happens when memory runs out."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# Torch has a class of error only for CUDA. Its other allocators say this in a RuntimeError.
_CPU_FAILURES = "DefaultCPUAllocator", "std::bad_alloc"
_MPS_FAILURE = "MPS backend out of memory"


class DeviceMemoryError(MemoryError):
    """A GPU ran out of memory."""


@contextmanager
def memory_errors() -> Iterator[None]:
    """Raise torch's failures to allocate as a `MemoryError`, with one line of advice."""
    try:
        yield
    except RuntimeError as error:
        if any(words in str(error) for words in _CPU_FAILURES):
            raise MemoryError(
                "ran out of memory; ask for less, or give a smaller --memory"
            ) from error
        of_cuda = getattr(sys.modules.get("torch"), "OutOfMemoryError", ())
        if isinstance(error, of_cuda) or _MPS_FAILURE in str(error):
            advice = "ask for less, or give --device cpu"
            raise DeviceMemoryError(f"the GPU ran out of memory; {advice}") from error
        raise


def usable_memory() -> float:
    """The machine's memory in bytes, or the lower limit of a container or a Slurm job."""
    limits = [math.inf]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for folder in _groups("memory"):
        limits += _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
    per_core = _variable("SLURM_MEM_PER_CPU") * _variable("SLURM_CPUS_ON_NODE")
    return min(*limits, 2**20 * min(_variable("SLURM_MEM_PER_NODE"), per_core))


def usable_cores() -> int:
    """Those that the process may run on, or the lower limit of a container or a Slurm job."""
    bound = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if bound else os.cpu_count() or 1
    limits = [cores, _variable("SLURM_CPUS_PER_TASK")]
    for folder in _groups("cpu"):
        files = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
        if len(share := [n for name in files for n in _numbers(folder / name)]) == 2:
            limits.append(share[0] / share[1])  # So much processor time in each period.
    return math.ceil(min(limits))


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it; see cgroups(7)."""
    for line in _text(_MEMBERSHIP).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            inner = Path(group.lstrip("/"))
            yield from (_CGROUPS / controllers / folder for folder in (inner, *inner.parents))


def _numbers(file: Path) -> list[int]:
    """Those in a file, less the "max" and -1 that stand for no limit."""
    return [int(word) for word in _text(file).split() if word.isdigit()]


def _variable(name: str) -> float:
    value = os.environ.get(name, "")
    return (value.isdigit() and int(value)) or math.inf


def _text(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
