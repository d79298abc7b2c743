"""From image files to result files: jobs, batches, blocks and clusters."""

import lazy_loader

# Names resolve on first use, from __init__.pyi, so that only the users of Dask wait for its import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
