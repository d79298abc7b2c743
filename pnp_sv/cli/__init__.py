"""The ``pnp-sv`` command: arguments and messages.

Heavy imports wait until a command runs: ``ps.name`` loads on first use, and the other imports are
inside the functions.
"""

import gc
import os
from typing import Any

import typer

from pnp_sv.base.resources import usable_cores
from pnp_sv.cli import bench, images, info, operators, pictures, train
from pnp_sv.cli.messages import OneLineErrors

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
    """A command as its parser has it, for the plugin's form to be read by the same rules."""
    return vars(typer.main.get_command(app))["commands"][name]


def main() -> None:
    # PyTorch then asks Linux for huge pages, without which each large tensor is slow to first use.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    os.environ.setdefault("PNP_SV_WITHOUT_DEEPINV", "1")
    if (cores := usable_cores()) < (os.cpu_count() or 1):  # Torch would start a thread for each.
        os.environ.setdefault("OMP_NUM_THREADS", str(cores))
    # Imports make many objects and no garbage. Searching them for it, then and again at the exit,
    # would slow a short run.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        app(prog_name="pnp-sv")
    finally:
        gc.freeze()
