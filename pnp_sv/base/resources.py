"""The memory and the cores that this process may use, and the error when memory runs out.

Dask has functions for these limits, but they do not serve here. They miss a limit on a control
group above the process's, which is where Slurm and systemd set theirs, and they do not read Slurm's
variables. Importing Dask would also slow the start of every command.
"""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Linux limits containers and batch jobs through control groups; see cgroups(7).
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")

# Only CUDA has an exception class for this. Other allocators raise a RuntimeError with these words.
_CPU_FAILURES = "DefaultCPUAllocator", "std::bad_alloc"
_MPS_FAILURE = "MPS backend out of memory"


class DeviceMemoryError(MemoryError):
    """A GPU ran out of memory."""


@contextmanager
def memory_errors() -> Iterator[None]:
    """Turn torch's failures to allocate into a `MemoryError` with one line of advice."""
    try:
        yield
    except RuntimeError as error:
        if any(words in str(error) for words in _CPU_FAILURES):
            advice = "ask for less, or give a smaller --memory"
            raise MemoryError(f"ran out of memory; {advice}") from error
        # Commands that do not need torch must not import it just to look up this class.
        cuda_error = getattr(sys.modules.get("torch"), "OutOfMemoryError", ())
        if isinstance(error, cuda_error) or _MPS_FAILURE in str(error):
            advice = "ask for less, or give --device cpu"
            raise DeviceMemoryError(f"the GPU ran out of memory; {advice}") from error
        raise


def usable_memory() -> float:
    """Return the machine's memory in bytes, or a container's or Slurm job's limit if it is lower.

    The result is infinite where none of these is known, as on Windows.
    """
    limits = [_slurm_memory()]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for folder in _cgroup_folders("memory"):
        limits += _read_limits(folder / "memory.max")  # This is version 2 of control groups.
        limits += _read_limits(folder / "memory.limit_in_bytes")  # This is version 1.
    return min(limits)


def usable_cores() -> int:
    """Count the cores that this process may run on, within a container's or Slurm job's limit."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    limits = [cores, _slurm_limit("SLURM_CPUS_PER_TASK")]
    limits += map(_cgroup_cores, _cgroup_folders("cpu"))
    return math.ceil(min(limits))


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's control group and of its ancestors, which all apply."""
    for line in _read_text(_CGROUP_MEMBERSHIP).splitlines():
        _, controllers, group = line.split(":", 2)
        # Version 2 has one hierarchy for all controllers, and its line names none.
        if not controllers or controller in controllers.split(","):
            innermost = Path(group.lstrip("/"))
            for folder in innermost, *innermost.parents:
                yield _CGROUP_ROOT / controllers / folder


def _cgroup_cores(folder: Path) -> float:
    """Return a control group's quota of processor time over its period, or else infinity."""
    # Version 2 has both numbers in the first file, and version 1 has one in each of the others.
    names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
    numbers = [number for name in names for number in _read_limits(folder / name)]
    if len(numbers) != 2:
        return math.inf
    quota, period = numbers
    return quota / period


def _read_limits(file: Path) -> list[int]:
    """Return the numbers in a control group's file. "max" and -1 mean no limit, and are skipped."""
    return [int(word) for word in _read_text(file).split() if word.isdigit()]


def _read_text(file: Path) -> str:
    """Return a file's text, or an empty string if it cannot be read."""
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""


def _slurm_memory() -> float:
    """Return the bytes that a Slurm job has on this node, or else infinity."""
    by_core = _slurm_limit("SLURM_MEM_PER_CPU") * _slurm_limit("SLURM_CPUS_ON_NODE")
    mebibytes = min(_slurm_limit("SLURM_MEM_PER_NODE"), by_core)
    return mebibytes * 2**20


def _slurm_limit(variable: str) -> float:
    """Return the number in an environment variable, or infinity if that is unset or 0."""
    text = os.environ.get(variable, "")
    return int(text) if text.isdigit() and int(text) > 0 else math.inf
