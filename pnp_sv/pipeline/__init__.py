"""Files in, files out: planes, blocks, batches and clusters."""

import lazy_loader

# Names resolve on first use, from __init__.pyi, so that only those who use Dask wait for it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
