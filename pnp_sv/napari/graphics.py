"""What PyTorch needs in a process that draws with OpenGL."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec


def load_triton() -> None:
    """Import Triton, PyTorch's GPU compiler, so that it binds to the LLVM that it ships with.

    Mesa's drivers put the symbols of another LLVM among the global ones. Triton would bind to
    those, and the process would crash when PyTorch imports it, as it does sooner or later.
    """
    if "triton" in sys.modules or not hasattr(os, "RTLD_DEEPBIND") or not find_spec("triton"):
        return
    flags = sys.getdlopenflags()
    sys.setdlopenflags(flags | os.RTLD_DEEPBIND)
    try:
        import_module("triton")
    finally:
        sys.setdlopenflags(flags)
