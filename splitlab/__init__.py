"""Autograd is a graph that you can look at, cut and carry somewhere else.

The public names are listed in ``__init__.pyi``. Each is imported when first used.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
