"""The two exceptions that are ours. All else raises what NumPy raises."""


class TraceError(Exception):
    """Code that cannot be compiled. The message names the line and the remedy."""

    __module__ = "indexfuse"


class DeviceError(RuntimeError):
    """A device that is missing, or cannot do what was asked."""

    __module__ = "indexfuse"
