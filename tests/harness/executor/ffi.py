"""A custom call for XLA's CPU backend that hands the addresses of its buffers to a Python function.

JAX's own callbacks copy their operands, and crash under `custom_partitioning`. The structures are the
leading fields of those in XLA's `ffi/api/c_api.h`.
"""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, c_int, c_int64, c_size_t, c_void_p

import jax

API_VERSION = 0, 4
_METADATA_REQUEST = 1


def _structure(**fields: type) -> type:
    header = [("struct_size", c_size_t), ("extension", c_void_p)]
    return type("Structure", (ctypes.Structure,), {"_fields_": [*header, *fields.items()]})


class _Scalar(ctypes.Structure):
    _fields_ = (("dtype", c_int), ("value", POINTER(c_int64)))


_Version = _structure(major=c_int, minor=c_int)


class _Metadata(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("version", _Version))


class _Extension(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("type", c_int), ("next", c_void_p), ("metadata", POINTER(_Metadata)))


_Buffer = _structure(dtype=c_int, data=c_void_p)
_Buffers = _structure(size=c_int64, types=c_void_p, items=POINTER(POINTER(_Buffer)))
_Attributes = _structure(size=c_int64, types=c_void_p, names=c_void_p, items=POINTER(POINTER(_Scalar)))
_Frame = _structure(
    api=c_void_p, context=c_void_p, stage=c_int, operands=_Buffers, results=_Buffers, attributes=_Attributes
)
_handlers = []  # XLA keeps only their addresses.


def register(name: str, call: Callable[[int, list[int], list[int]], None]) -> None:
    """`call(attribute, operands, results)` gets the call's one int64 attribute. It must not raise."""

    @ctypes.CFUNCTYPE(c_void_p, POINTER(_Frame))
    def handler(pointer):
        frame = pointer.contents
        extension = frame.extension and _Extension.from_address(frame.extension)
        if extension and extension.type == _METADATA_REQUEST:
            version = extension.metadata.contents.version
            version.major, version.minor = API_VERSION
            return
        addresses = lambda buffers: [x.contents.data or 0 for x in buffers.items[: buffers.size]]
        call(frame.attributes.items[0].contents.value[0], addresses(frame.operands), addresses(frame.results))

    _handlers.append(handler)
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
