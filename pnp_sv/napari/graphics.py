"""What PyTorch needs in a process that draws with OpenGL."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec


def load_triton() -> None:
    """Import PyTorch's GPU compiler with its own symbols first.

    Mesa's drivers put another LLVM among the global ones. Triton's then binds to that, and the
    process crashes at the import that PyTorch makes sooner or later.
    """
    if "triton" in sys.modules or not hasattr(os, "RTLD_DEEPBIND") or not find_spec("triton"):
        return
    flags = sys.getdlopenflags()
    sys.setdlopenflags(flags | os.RTLD_DEEPBIND)
    try:
        import_module("triton")
    finally:
        sys.setdlopenflags(flags)
