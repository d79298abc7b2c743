"""Compiling a kernel with LLVM, keeping its machine code on disk, and running it on all cores."""

import ctypes
import hashlib
import inspect
import os
import threading
from collections.abc import Callable, Iterator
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
from pnp_sv.kernels.language import TRACE, Index, Machine, Pointer, Trace, Value, shared_loop

#: The annotations of a kernel's arguments: tensors of float32 and of int64, and one integer.
Floats = Annotated[Pointer, "float"]
Integers = Annotated[Pointer, "i64"]
Integer = Value

_COMPILING = threading.Lock()
_ENABLED: ContextVar[bool] = ContextVar("enabled", default=True)
_FAILED = threading.Event()
# A kernel's result must be that of torch to within this share of its largest value.
_TOLERANCE = 1e-4

# GNU OpenMP's threads do not survive a fork, and a child that waited for them would hang.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


class KernelError(RuntimeError):
    """A kernel could not be compiled or loaded, and has not run. All kernels are now off."""


@dataclass(frozen=True)
class Thread:
    """One of those that run a kernel. Its ``number`` is below torch's number of threads."""

    number: Value
    counter: Pointer

    def tasks(self, count: Index) -> Iterator[Value]:
        """This thread's share of ``range(count)``. A kernel has one such loop."""
        return shared_loop(self.counter, count)


@dataclass(frozen=True)
class Kernel:
    """Decorates a function that writes a kernel, whose first argument is the `Thread`.

    Positional arguments are passed when it runs. Keywords are constants, and each set of them is
    compiled once. A tensor stands for its first element, and None for an array that is not read.
    """

    write: Callable[..., None]

    def __call__(self, *arguments: Tensor | int | None, **constants: Any) -> None:
        try:
            address, _ = _compiled(self.write, machine(), tuple(sorted(constants.items())))
        except Exception as error:  # LLVM and the system refuse with errors of every kind.
            _turn_off(error)
            raise KernelError(str(error)) from error
        words = [a.data_ptr() if isinstance(a, Tensor) else a or 0 for a in arguments]
        # The first two words count the threads that have begun, and the tasks that are taken.
        block = (ctypes.c_int64 * (len(words) + 2))(0, 0, *words)
        _team()(ctypes.c_void_p(address), block, torch.get_num_threads(), 0)


def serves(*tensors: Tensor) -> bool:
    """Whether kernels can work on these: plain float32 in the CPU's memory, outside any tracing."""
    return (
        all(type(t) in (Tensor, torch.nn.Parameter) for t in tensors)
        and all(t.is_cpu and t.dtype == torch.float32 and t.numel() > 0 for t in tensors)
        and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        and not (torch._C._are_functorch_transforms_active() or torch.is_autocast_enabled("cpu"))
        and switched_on()
        and not _FAILED.is_set()
        and _team() is not None
    )


def switched_on() -> bool:
    """False under `torch_only`, and where the environment has ``PNP_SV_KERNELS=0``."""
    return _ENABLED.get() and os.environ.get("PNP_SV_KERNELS") != "0"


def first_use_check(compare: Callable[..., Iterator[tuple[Tensor, Tensor]]]) -> Callable[..., bool]:
    """Decorates a function that yields results of some kernels, each with that of torch.

    The decorated one runs it once in a process, and says whether they agree. If they do not, or if
    anything fails, all kernels are turned off.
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


def trial_values(*shape: int) -> Tensor:
    """Random ones for a check, which leave the user's generator alone."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _turn_off(cause: Exception) -> None:
    if not _FAILED.is_set():
        _FAILED.set()
        reason = str(cause).partition("\n")[0] or type(cause).__name__
        note(f"the compiled kernels do not work here ({reason}), so torch's slower ones are used")


@contextmanager
def torch_only() -> Iterator[None]:
    """Use torch's own operations within this block, as a GPU does."""
    token = _ENABLED.set(False)
    try:
        yield
    finally:
        _ENABLED.reset(token)


@cache
def _llvm() -> Any:
    """Loaded on first use, so that all else works on a machine where it cannot be."""
    return import_module("llvmlite.binding")


@cache
def machine() -> Machine:
    llvm = _llvm()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    widths = [(16, 32)] * features.get("avx512f", 0) + [(8, 16)] * features.get("avx", 0)
    lanes, registers = (*widths, (4, 16 if "sse2" in features else 32))[0]
    return Machine(llvm.get_host_cpu_name(), features.flatten(), lanes, registers)


@cache
def _team() -> Any:
    """The call by which torch's own OpenMP threads run a function, where its build has one.

    Threads of our own would compete with those, which go on spinning after each operation.
    """
    try:
        return ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None


@cache
def _compiled(
    write: Callable[..., None], target: Machine, constants: tuple[tuple[str, Any], ...]
) -> tuple[int, object]:
    """The kernel's address, and the engine that owns that memory."""
    llvm, version = _llvm(), import_module("llvmlite").__version__
    identity = _sources(), version, write.__module__, write.__name__, target, constants
    name = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
    path = platformdirs.user_cache_path("pnp-sv") / "kernels" / name
    with _COMPILING:
        if (code := _kept(path)) is None:
            code = _machine_code(_instructions(write, target, dict(constants)), target)
            # Without a cache, each process compiles for itself.
            with suppress(OSError), atomic(path) as partial:
                partial.write_bytes(hashlib.sha256(code).digest() + code)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _processor(target))
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return engine.get_function_address("kernel"), engine


def _kept(path: Path) -> bytes | None:
    """The machine code in a file of the cache, if that is there and whole."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    return stored[32:] if hashlib.sha256(stored[32:]).digest() == stored[:32] else None


@cache
def _sources() -> bytes:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def _instructions(write: Callable[..., None], target: Machine, constants: dict[str, Any]) -> str:
    token = TRACE.set(trace := Trace(target))
    try:
        block = Pointer("%block", "i64")
        _, *parameters = inspect.signature(write).parameters.values()
        kinds = [p.annotation for p in parameters if p.kind != p.KEYWORD_ONLY]
        arguments = [
            block[place] if kind is Integer else block.pointer(place, *kind.__metadata__)
            for place, kind in enumerate(kinds, 2)
        ]
        write(Thread(block.ticket(), block + 1), *arguments, **constants)
    finally:
        TRACE.reset(token)
    body = "\n".join([*trace.variables, *trace.lines])
    return (
        "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)\n"
        f'define void @kernel(ptr %block) nounwind "no-builtins" {{\n{body}\nret void\n}}'
    )


def _machine_code(instructions: str, target: Machine) -> bytes:
    llvm = _llvm()
    module, processor = llvm.parse_assembly(instructions), _processor(target)
    module.triple, module.data_layout = processor.triple, str(processor.target_data)
    module.verify()
    # The kernels are unrolled and vectorised as they are written.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(processor, options)
    passes.getModulePassManager().run(module, passes)
    return processor.emit_object(module)


def _processor(target: Machine) -> Any:
    llvm = _llvm()
    family = llvm.Target.from_triple(llvm.get_process_triple())
    return family.create_target_machine(target.name, target.features, opt=2, jit=True)
