"""Restore images whose blur changes across the field of view."""

import lazy_loader

# Names resolve on first use, from __init__.pyi, so that importing the package does not load torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
