"""The devices that code can run on, and the CPU's threads."""

import os

from indexfuse._errors import DeviceError
from indexfuse.backends.cpu import _native


def devices() -> list[str]:
    """The names that `device=` accepts on this machine."""
    return ["cpu"]


def check_device(device: str | None) -> None:
    if device in ("vulkan", "cuda"):
        raise DeviceError(f"This version of indexfuse has no {device} back end. Leave `device` out to run on the CPU.")
    if device not in (None, "cpu"):
        raise ValueError(f"device must be 'cpu', 'vulkan' or 'cuda', not {device!r}")


def set_num_threads(n: int) -> None:
    """Sets how many threads a call may use, the caller's included. Results do not depend on it."""
    _native.set_num_threads(n)


def get_num_threads() -> int:
    """How many threads a call may use."""
    return _native.get_num_threads()


def _initial_threads() -> int:
    setting = os.environ.get("INDEXFUSE_NUM_THREADS")
    if not setting:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not setting.strip().isdecimal() or int(setting) < 1:
        raise ValueError(f"INDEXFUSE_NUM_THREADS must be a positive integer, not {setting!r}")
    return int(setting)


set_num_threads(_initial_threads())
