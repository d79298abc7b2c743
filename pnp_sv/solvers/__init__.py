"""One loop, and one short file for each algorithm."""

import lazy_loader

# Names resolve on first use, from __init__.pyi, so that only its adapter waits for deepinv.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
