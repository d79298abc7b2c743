"""Compiling a kernel with LLVM, caching its machine code on disk, and running it on all cores.

Kernels are only a faster route. If one fails to compile or disagrees with torch, all are turned off
for the rest of the process, and their callers use torch's operations.
"""

import ctypes
import hashlib
import inspect
import os
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, wraps
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import platformdirs
import torch
from torch import Tensor

from pnp_sv.base.atomic import atomic
from pnp_sv.base.notes import note
from pnp_sv.kernels.language import (
    Index,
    Machine,
    Pointer,
    Value,
    ceil_divide,
    loop,
    minimum,
    shared_loop,
    tracing,
)

#: The annotations of a kernel's arguments: tensors of float32 and of int64, and one integer.
Floats = Annotated[Pointer, "float"]
Integers = Annotated[Pointer, "i64"]
Integer = Value

# A kernel gets one array of 64-bit words. It begins with two counters, of the threads that have
# started and of the tasks that they have taken, and the arguments follow.
_COUNTERS = 2
# A kernel must agree with torch to within this fraction of the largest value. That is far above
# single precision's rounding, and far below the effect of a wrong instruction.
_TOLERANCE = 1e-4
# A file in the cache begins with the SHA-256 of the machine code that follows.
_CHECKSUM_BYTES = 32

_COMPILING = threading.Lock()
_ENABLED: ContextVar[bool] = ContextVar("enabled", default=True)
_FAILED = threading.Event()

# GNU OpenMP's threads do not survive a fork, and a child that waited for them would hang.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


class KernelError(RuntimeError):
    """A kernel could not be compiled or loaded, and has not run. All kernels are turned off."""


@dataclass(frozen=True)
class KernelThread:
    """One of the threads that run a kernel. Its ``number`` is below torch's number of threads."""

    number: Value
    task_counter: Pointer

    def tasks(self, count: Index) -> Iterator[Value]:
        """Loop over this thread's share of ``range(count)``. A kernel may have one such loop."""
        return shared_loop(self.task_counter, count)

    def rows(self, count: Value, per_task: int) -> Iterator[Value]:
        """Loop over this thread's share of ``count`` rows, taken ``per_task`` at a time."""
        for task in self.tasks(ceil_divide(count, per_task)):
            first = task * per_task
            yield from loop(minimum(first + per_task, count), start=first)


@dataclass(frozen=True)
class Kernel:
    """A decorator that turns a function in the tracing language into a compiled kernel.

    The function's first parameter is the `KernelThread`, which the caller does not pass. The other
    positional ones are passed at run time: a tensor as its address, and None for an array that is
    not read. Keywords are constants, and each combination of them is compiled once.
    """

    definition: Callable[..., None]

    def __call__(self, *arguments: Tensor | int | None, **constants: Any) -> None:
        try:
            address, _ = _compiled(self.definition, machine(), tuple(sorted(constants.items())))
        except Exception as error:  # LLVM and the system refuse with errors of every kind.
            _turn_off(error)
            raise KernelError(str(error)) from error
        words = [0] * _COUNTERS
        words += [a.data_ptr() if isinstance(a, Tensor) else a or 0 for a in arguments]
        packed = (ctypes.c_int64 * len(words))(*words)
        _openmp_parallel()(ctypes.c_void_p(address), packed, torch.get_num_threads(), 0)


def can_use_kernels(*tensors: Tensor, dtypes: Collection[torch.dtype] = (torch.float32,)) -> bool:
    """Whether kernels can work on these tensors: plain ones on the CPU, outside any tracing."""
    return (
        all(type(t) in (Tensor, torch.nn.Parameter) for t in tensors)
        and all(t.is_cpu and t.dtype in dtypes and t.numel() > 0 for t in tensors)
        and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        and not (torch._C._are_functorch_transforms_active() or torch.is_autocast_enabled("cpu"))
        and kernels_enabled()
        and not _FAILED.is_set()
        and _openmp_parallel() is not None
    )


def kernels_enabled() -> bool:
    """Whether the user allows kernels. `torch_only` and ``PNP_SV_KERNELS=0`` forbid them."""
    return _ENABLED.get() and os.environ.get("PNP_SV_KERNELS") != "0"


@contextmanager
def torch_only() -> Iterator[None]:
    """Use torch's own operations within this block, as a GPU does."""
    token = _ENABLED.set(False)
    try:
        yield
    finally:
        _ENABLED.reset(token)


def first_use_check(compare: Callable[..., Iterator[tuple[Tensor, Tensor]]]) -> Callable[..., bool]:
    """Turn a function that yields pairs of a kernel's result and torch's into a self-test.

    The self-test runs once in a process for each set of arguments, and returns whether all pairs
    agree. If they do not, or if anything fails, all kernels are turned off.
    """

    @cache
    @wraps(compare)
    def agrees(*arguments: Any) -> bool:
        try:
            with torch.inference_mode(False), torch.no_grad():
                for result, expected in compare(*arguments):
                    if not (result - expected).abs().max() < _TOLERANCE * expected.abs().max():
                        raise KernelError("their results differ from those of torch")
        except Exception as error:
            _turn_off(error)
            return False
        return True

    return agrees


def random_input(*shape: int) -> Tensor:
    """A random tensor for a self-test. It leaves the state of torch's generator alone."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _turn_off(cause: Exception) -> None:
    if not _FAILED.is_set():
        _FAILED.set()
        reason = str(cause).partition("\n")[0] or type(cause).__name__
        note(f"the compiled kernels do not work here ({reason}), so torch's slower ones are used")


@cache
def _llvm() -> Any:
    """Import LLVM on first use, so that all else works on a machine where that fails."""
    return import_module("llvmlite.binding")


@cache
def machine() -> Machine:
    """The processor that this process runs on."""
    llvm = _llvm()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    if features.get("avx512f"):
        lanes, registers = 16, 32
    elif features.get("avx"):
        lanes, registers = 8, 16
    elif "sse2" in features:
        lanes, registers = 4, 16
    else:  # Any other processor is taken to be like ARM with NEON.
        lanes, registers = 4, 32
    return Machine(llvm.get_host_cpu_name(), features.flatten(), lanes, registers)


@cache
def _openmp_parallel() -> Any:
    """The C function that runs another on torch's OpenMP threads, or None if torch lacks it.

    Separate threads would compete with torch's, which go on spinning after each operation.
    """
    try:
        return ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None


@cache
def _compiled(
    definition: Callable[..., None], target: Machine, constants: tuple[tuple[str, Any], ...]
) -> tuple[int, object]:
    """Load or compile a kernel. Returns its address, and the engine that keeps its memory alive."""
    llvm = _llvm()
    versions = _source_digest(), import_module("llvmlite").__version__
    identity = *versions, definition.__module__, definition.__name__, target, constants
    name = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
    path = platformdirs.user_cache_path("pnp-sv") / "kernels" / name
    with _COMPILING:
        code = _read_cached(path)
        if code is None:
            code = _machine_code(_trace(definition, target, dict(constants)), target)
            # If the cache cannot be written, each process compiles for itself.
            with suppress(OSError), atomic(path) as partial:
                partial.write_bytes(hashlib.sha256(code).digest() + code)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(target))
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return engine.get_function_address("kernel"), engine


def _read_cached(path: Path) -> bytes | None:
    """The machine code in a file of the cache, or None if the file is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return code if hashlib.sha256(code).digest() == checksum else None


@cache
def _source_digest() -> bytes:
    """A hash of this package's source, so that any change to it invalidates the cache."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def _trace(definition: Callable[..., None], target: Machine, constants: dict[str, Any]) -> str:
    """Run a kernel's definition, and return the text of the LLVM module that it records."""
    _, *parameters = inspect.signature(definition).parameters.values()
    annotations = [p.annotation for p in parameters if p.kind != p.KEYWORD_ONLY]
    with tracing(target) as trace:
        words = Pointer("%block", "i64")
        arguments: list[Value | Pointer] = []
        for index, annotation in enumerate(annotations, _COUNTERS):
            if annotation is Integer:
                arguments.append(words[index])
            else:
                arguments.append(words.load_pointer(index, *annotation.__metadata__))
        thread = KernelThread(number=words.fetch_and_increment(), task_counter=words + 1)
        definition(thread, *arguments, **constants)
    body = "\n".join([*trace.allocations, *trace.instructions])
    vector = f"<{target.lanes} x float>"
    return (
        f"declare {vector} @llvm.sqrt.v{target.lanes}f32({vector})\n"
        "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)\n"
        f'define void @kernel(ptr %block) nounwind "no-builtins" {{\n{body}\nret void\n}}'
    )


def _machine_code(module_text: str, target: Machine) -> bytes:
    llvm = _llvm()
    module, target_machine = llvm.parse_assembly(module_text), _target_machine(target)
    module.triple = target_machine.triple
    module.data_layout = str(target_machine.target_data)
    module.verify()
    # The kernels are already unrolled and vectorised as they are traced.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(target_machine, options)
    passes.getModulePassManager().run(module, passes)
    return target_machine.emit_object(module)


def _target_machine(target: Machine) -> Any:
    llvm = _llvm()
    family = llvm.Target.from_triple(llvm.get_process_triple())
    return family.create_target_machine(target.name, target.features, opt=2, jit=True)
