"""Hands memory on a CUDA device to another library."""

import ctypes
from dataclasses import dataclass
from typing import Any

from indexfuse.backends.cuda.device import CudaDevice
from indexfuse.backends.gpu.device import Block

_CUDA, _BFLOAT = 2, 4  # DLPack's codes
_NO_WAIT = -1
_VERSIONED_HEADER_BYTES = 32

_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))


class _Tensor(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


@dataclass(frozen=True)
class Exported:
    window: Any  # an ndarray at the device's address, which keeps the memory alive; its elements are never touched
    device: CudaDevice
    stream: int  # that last wrote it
    block: Block | None = None  # if it is of our pool

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self.device.ordinal

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        """NumPy makes the capsule, and so looks after its lifetime. Only what it cannot say is changed."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("An array on CUDA is shared only as it is. Call .copy() or .numpy() for a copy.")
        is_bfloat = self.window.dtype.name == "bfloat16"
        capsule = (self.window.view("u2") if is_bfloat else self.window).__dlpack__(max_version=max_version)
        name = _name(capsule)
        tensor = _Tensor.from_address(_contents(capsule, name) + _VERSIONED_HEADER_BYTES * name.endswith(b"versioned"))
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        if is_bfloat:
            tensor.code = _BFLOAT
        if self.block:
            self.device.share(self.block, stream or 0)
        if stream != _NO_WAIT:
            with self.device.lock:
                self.device.order(self.stream, stream or 0)
        return capsule
