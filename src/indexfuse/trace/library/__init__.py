"""The supported NumPy functions, each defined over a few kinds of Graph node. Importing registers them."""

from indexfuse.trace.library import creation, elementwise, reductions, selection, shapes

__all__ = ["creation", "elementwise", "reductions", "selection", "shapes"]
