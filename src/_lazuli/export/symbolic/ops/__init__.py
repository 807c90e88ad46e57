"""The rules, one file a family."""

from . import indexing, pointwise, products, reductions, shapes, windows

__all__ = ["indexing", "pointwise", "products", "reductions", "shapes", "windows"]
