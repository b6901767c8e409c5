"""Turns what a failed check reports into an exception: at once, or at `ix.synchronize()`."""

from dataclasses import dataclass

from indexfuse.backends.cpu import _native
from indexfuse.backends.gpu.device import STATUS, Device, Memory
from indexfuse.backends.gpu.runner import CheckFailedError, raise_if_failed
from indexfuse.backends.vulkan import device as vulkan
from indexfuse.ir.expr import Site
from indexfuse.ir.graph import Graph
from indexfuse.ir.signature import Signature
from indexfuse.trace.location import with_line

_MAX_UNREAD = 256  # statuses; then they are read, and only the first error is kept


@dataclass
class Checks:
    """What a variant keeps for reporting its errors."""

    graph: Graph
    signature: Signature
    sites: tuple[Site, ...]
    device: str
    in_order: _native.Variant | None = None  # compiled at the first failure

    def error(self, site_number: int, first: int, second: int) -> Exception:
        site = self.sites[site_number]
        return site.error(with_line(site.message.format(first % 2**64 if site.unsigned else first, second), site.line))


class _Deferred:
    def __init__(self) -> None:
        self._unread: list[tuple[Memory, Checks]] = []
        self._device: Device | None = None
        self._error: Exception | None = None

    def add(self, device: Device, checks: Checks, status: Memory) -> None:
        """The caller holds the device's lock."""
        self._device = device
        self._unread.append((status, checks))
        if len(self._unread) >= _MAX_UNREAD:
            self._read(device)

    def _read(self, device: Device) -> None:
        unread, self._unread = self._unread, []
        statuses = device.submit([(status, 0, STATUS.itemsize) for status, _ in unread])
        for status, (_, checks) in zip(statuses, unread, strict=True):
            try:
                raise_if_failed(status)
            except CheckFailedError as failed:
                self._error = self._error or checks.error(*failed.failure)

    def take_error(self) -> Exception | None:
        if self._device is None:
            return None
        with self._device.lock:
            self._read(self._device)
            error, self._error = self._error, None
            return error


deferred = _Deferred()


def synchronize() -> None:
    """Waits for the work that GPUs were given, and raises the first error that `errors="defer"` put off."""
    for device in vulkan.OPENED:
        with device.lock:
            device.submit([(device.allocate(4), 0, 4)])
    if error := deferred.take_error():
        raise error
