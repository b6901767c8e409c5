"""Turns user code into a Graph, the guards that it holds under, and the way to call it."""
