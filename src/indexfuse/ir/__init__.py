"""The data that the stages pass to one another: Expr, Graph, Kernel and Plan."""
