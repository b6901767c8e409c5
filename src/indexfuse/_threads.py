"""How many of the CPU's threads a call may use."""

import os

import threadpoolctl

from indexfuse.backends.cpu import _native


def set_num_threads(n: int) -> None:
    """Sets how many threads a call may use, the caller's included. Results do not depend on it."""
    _native.set_num_threads(n)


def get_num_threads() -> int:
    """How many threads a call may use. Until it is set, that is the number of cores in the caller's affinity."""
    return _native.get_num_threads()


class _Controller(threadpoolctl.LibController):  # type: ignore[misc]
    user_api = internal_api = "indexfuse"
    filename_prefixes, check_symbols = ("_native",), ("indexfuse_native",)
    get_num_threads, set_num_threads = staticmethod(get_num_threads), staticmethod(set_num_threads)

    def get_version(self) -> str:
        from indexfuse import __version__

        return __version__


threadpoolctl.register(_Controller)
if _setting := os.environ.get("INDEXFUSE_NUM_THREADS"):
    if not _setting.strip().isdecimal() or int(_setting) < 1:
        raise ValueError(f"INDEXFUSE_NUM_THREADS must be a positive integer, not {_setting!r}")
    set_num_threads(int(_setting))
