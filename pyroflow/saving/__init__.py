"""Models in files that hold data only: ``save``, ``load`` and the format between them."""
