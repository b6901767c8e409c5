"""The supported operators, each written in NumPy's functions or a few Graph nodes. Importing registers them."""

from indexfuse.torch import indexing
from indexfuse.torch.operators import creation, layers, losses, pointwise, reductions, selection, views

__all__ = ["creation", "indexing", "layers", "losses", "pointwise", "reductions", "selection", "views"]
