"""Launches on NVIDIA GPUs, straight through the driver.

Triton's launcher would need a C compiler, a build per signature, and several times the host time per call.
It also fixes a TMA box at compile time, and cannot step one by a convolution's stride.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Mapping, Sequence
from ctypes import Structure, addressof, byref, c_float, c_uint32, c_uint64, c_void_p

import torch

from tridnn.core.errors import KernelError
from tridnn.core.schedule import TensorMap
from tridnn.core.tensors import EIGHT_BIT_NAMES
from tridnn.runtime.commands import MAP_BYTES, Commands
from tridnn.runtime.kernel_store import Binary
from tridnn.runtime.signature import swizzle_bytes

# From cuda.h.
_MAX_DYNAMIC_SHARED_BYTES = 8
_MAP_TYPES = {torch.float16: 6, torch.float32: 7, torch.float64: 8, torch.bfloat16: 9}
_MAP_TYPES |= dict.fromkeys(EIGHT_BIT_NAMES, 0)  # TMA moves them as unsigned bytes
_MAP_TF32, _L2_PROMOTION_128B = 11, 2
_SWIZZLES = {32: 1, 64: 2, 128: 3}

_NATIVE_FUNCTIONS = ("cuLaunchKernelEx", "cuTensorMapReplaceAddress", "cuCtxGetCurrent", "cuCtxSetCurrent")


class LaunchConfig(Structure):
    _fields_ = (
        ("geometry", c_uint32 * 7),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint32),
    )


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int, doing: str) -> None:
    if status:
        message = ctypes.c_char_p()
        driver().cuGetErrorString(status, byref(message))
        raise KernelError(f"CUDA error {status} while {doing}: {(message.value or b'unknown').decode()}")


@functools.cache
def _primary_context(gpu: int) -> c_void_p:
    context = c_void_p()
    _check(driver().cuDevicePrimaryCtxRetain(byref(context), gpu), "opening the device")
    return context


def _ensure_context(gpu: int) -> None:
    """A new thread has no context until its first call into CUDA, and a cached allocation makes none."""
    context = c_void_p()
    driver().cuCtxGetCurrent(byref(context))
    if not context:
        _check(driver().cuCtxSetCurrent(_primary_context(gpu)), "opening the device")


@functools.cache
def _load(binary: Binary, gpu: int) -> int:
    module, function, doing = c_void_p(), c_void_p(), f"loading {binary.name}"
    _check(driver().cuModuleLoadData(byref(module), binary.cubin), doing)
    _check(driver().cuModuleGetFunction(byref(function), module, binary.name.encode()), doing)
    _check(driver().cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_BYTES, binary.shared_bytes), doing)
    return function.value or 0


def _aligned_copy(data: bytes) -> ctypes.Array[ctypes.c_char]:
    storage = ctypes.create_string_buffer(len(data) + MAP_BYTES)
    copy = (ctypes.c_char * len(data)).from_buffer(storage, -addressof(storage) % MAP_BYTES)
    copy.raw = data
    return copy


def _encode_map(described: TensorMap) -> bytes:
    """A CUtensorMap with a placeholder for its address, which each call replaces."""
    view, steps, rank = described.view, described.steps, len(described.box)
    size, swizzle, encoded = view.dtype.itemsize, swizzle_bytes(described), _aligned_copy(bytes(MAP_BYTES))
    box = (*described.box[:-1], swizzle // size)  # a kernel fetches a wider box in several copies
    status = driver().cuTensorMapEncodeTiled(
        encoded,
        _MAP_TF32 if described.round_to_tf32 else _MAP_TYPES[view.dtype],
        rank,
        c_void_p(2**32),
        (c_uint64 * rank)(*reversed(view.shape)),
        (c_uint64 * rank)(*(stride * size for stride in reversed(view.strides[:-1]))),
        (c_uint32 * rank)(*reversed([extent * step for extent, step in zip(box, steps, strict=True)])),
        (c_uint32 * rank)(*reversed(steps)),
        0,  # not interleaved
        _SWIZZLES[swizzle],
        _L2_PROMOTION_128B,
        0,  # zeros past the edges
    )
    _check(status, "describing a tensor to TMA")
    return encoded.raw


def _linked(commands: Commands, binaries: Sequence[Binary], gpu: int) -> Commands:
    """Fills in what only the driver knows: the functions and the tensor maps."""
    parameters = bytearray(commands.parameters)
    for slot, described in zip(commands.tensor_maps, commands.map_descriptions, strict=True):
        parameters[slot.at : slot.at + MAP_BYTES] = _encode_map(described)
    pairs = zip(commands.kernels, binaries, strict=True)
    kernels = [kernel._replace(function=_load(binary, gpu)) for kernel, binary in pairs]
    return commands._replace(parameters=bytes(parameters), kernels=kernels)


class CudaLauncher:
    """The Python replay of a schedule's commands."""

    def __init__(self, commands: Commands, binaries: Sequence[Binary], gpu: int) -> None:
        _ensure_context(gpu)
        self.commands = commands = _linked(commands, binaries, gpu)
        self._gpu, self._lock = gpu, threading.Lock()  # every call rewrites the parameters and the configs
        self._parameters = _aligned_copy(commands.parameters)
        base = addressof(self._parameters)
        self._store_pointers = struct.Struct(f"{len(commands.pointers)}Q").pack_into
        self._maps = [(c_void_p(base + at), buffer, offset) for at, buffer, offset in commands.tensor_maps]
        self._scalars = [(c_float.from_address(base + at), scalar) for at, scalar in commands.scalars]
        self._kernels = []
        for kernel in commands.kernels:
            config = LaunchConfig(kernel.geometry, None, base + kernel.attributes_at, kernel.attribute_count)
            addresses = (c_void_p * len(kernel.parameters_at))(*(base + at for at in kernel.parameters_at))
            self._kernels.append((kernel, config, (byref(config), c_void_p(kernel.function), addresses, None)))

    def driver_addresses(self) -> list[int]:
        """What the native replay needs of the driver: four functions and the context. So it links to no CUDA."""
        handles = [*(getattr(driver(), name) for name in _NATIVE_FUNCTIONS), _primary_context(self._gpu)]
        return [ctypes.cast(handle, c_void_p).value or 0 for handle in handles]

    def __call__(self, values: Mapping[str, int], stream: int) -> None:
        cuda = driver()
        _ensure_context(self._gpu)
        with self._lock:
            addresses = [values[buffer] + offset for _, buffer, offset in self.commands.pointers]
            self._store_pointers(self._parameters, 0, *addresses)
            for tensor_map, buffer, offset in self._maps:
                if status := cuda.cuTensorMapReplaceAddress(tensor_map, c_void_p(values[buffer] + offset)):
                    _check(status, "describing a tensor to TMA")
            for slot, scalar in self._scalars:
                slot.value = scalar.value(values)
            for kernel, config, arguments in self._kernels:
                config.stream = stream
                for _ in range(kernel.repeats):
                    if status := cuda.cuLaunchKernelEx(*arguments):
                        _check(status, f"launching {kernel.name}")
