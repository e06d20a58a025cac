"""Pyro models that know what they don't know."""

import lazy_loader

# The names are in __init__.pyi. Each loads on first use, as scikit-learn and ArviZ are slow to.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
