"""The ``pnp-sv`` command: its arguments and its messages.

Each command builds a job (`pnp_sv.pipeline.job`) and hands it to a runner. So that ``--help`` is
fast, runners and other heavy modules are imported inside the commands, and ``ps.name`` loads on
first use.
"""

import gc
import os
from typing import Any

import typer

from pnp_sv.base.allocator import keep_freed_memory
from pnp_sv.base.resources import usable_cores
from pnp_sv.cli import bench, images, info, operators, pictures, train
from pnp_sv.cli.messages import OneLineErrors

# The garbage collector runs after this many new objects, far more than by default. A heuristic.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000

app = typer.Typer(
    cls=OneLineErrors,
    help="Restore images whose blur changes across the field of view.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(pictures.demo)
app.command()(images.deblur)
app.command()(images.simulate)
app.command()(info.info)
app.command()(pictures.show)
app.command()(operators.calibrate)
app.command()(operators.learn)
app.command()(bench.bench)
app.add_typer(train.app, name="train")


def command(name: str) -> Any:
    """The Click command of this name, whose ``params`` hold each option's flags and help."""
    group: Any = typer.main.get_command(app)
    return group.commands[name]


def main() -> None:
    """Run the command. This is the only place that changes settings of the whole process."""
    _tune_process()
    try:
        app(prog_name="pnp-sv")
    finally:
        gc.freeze()  # The interpreter then skips its search for garbage on exit.


def _tune_process() -> None:
    """Make the settings that a library must leave to its host. Torch reads some on its import."""
    # PyTorch then asks Linux for huge pages, without which each large tensor is slow to first use.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Torch would start a thread for each of the machine's cores, even those that we may not use.
    cores = usable_cores()
    if cores < (os.cpu_count() or 1):
        os.environ.setdefault("OMP_NUM_THREADS", str(cores))
    keep_freed_memory()
    # Imports make many objects and no garbage, so frequent collections would slow a short run.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
