"""Ahead-of-time libraries: building one from a function, and calling one from Python."""
