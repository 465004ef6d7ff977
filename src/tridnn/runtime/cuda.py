"""Launches on NVIDIA GPUs, straight through the driver.

Triton's launcher would need a C compiler, a build per signature, and several times the host time per call.
It also fixes a TMA box at compile time, and cannot step one by a convolution's stride.
"""

from __future__ import annotations

import ctypes
import functools
import re
import threading
from collections.abc import Mapping
from ctypes import POINTER, Structure, addressof, byref, c_float, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from typing import Any

import torch

from tridnn.core.errors import KernelError
from tridnn.core.schedule import Integer, Launch, TensorMap, View
from tridnn.runtime.signature import run_time_leaves, swizzle_bytes, type_name

# From cuda.h.
_MAX_DYNAMIC_SHARED_BYTES, _COOPERATIVE, _PROGRAMMATIC_SERIALIZATION = 8, 2, 6
_MAP_TYPES = {torch.float16: 6, torch.float32: 7, torch.float64: 8, torch.bfloat16: 9}
_MAP_TF32, _L2_PROMOTION_128B = 11, 2
_SWIZZLES = {32: 1, 64: 2, 128: 3}
_MAP_BYTES = 128


class _Attribute(Structure):
    _fields_ = (("id", c_uint64), ("value", c_uint32 * 16))


class _Config(Structure):
    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("shared_bytes", c_uint32),
        ("stream", c_void_p),
        ("attributes", POINTER(_Attribute)),
        ("attribute_count", c_uint32),
    )


class _ThisThread(threading.local):
    has_context = False


_this_thread = _ThisThread()


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int, doing: str) -> None:
    if status:
        message = ctypes.c_char_p()
        _driver().cuGetErrorString(status, byref(message))
        raise KernelError(f"CUDA error {status} while {doing}: {(message.value or b'unknown').decode()}")


def _ensure_context(device_index: int) -> None:
    """A new thread has no context until its first call into CUDA, and a cached allocation makes none."""
    context = c_void_p()
    _driver().cuCtxGetCurrent(byref(context))
    if not context:
        _check(_driver().cuDevicePrimaryCtxRetain(byref(context), device_index), "opening the device")
        _check(_driver().cuCtxSetCurrent(context), "opening the device")


@functools.cache
def _load(binary: Any, device_index: int) -> c_void_p:
    module, function, doing = c_void_p(), c_void_p(), f"loading {binary.name}"
    _ensure_context(device_index)
    _check(_driver().cuModuleLoadData(byref(module), binary.asm["cubin"]), doing)
    _check(_driver().cuModuleGetFunction(byref(function), module, binary.name.encode()), doing)
    _check(_driver().cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_BYTES, binary.metadata.shared), doing)
    return function


@functools.cache
def _parameter_bytes(binary: Any) -> list[int]:
    entry = binary.asm["ptx"].split(".entry", 1)[1].split(")", 1)[0]
    declared = re.findall(r"\.param .*?\.[bsuf](\d+) [^\[,\n]*(?:\[(\d+)\])?", entry)
    return [int(bits) // 8 * int(count or 1) for bits, count in declared]


class _MapSlot:
    """A CUtensorMap, which follows its tensor from address to address."""

    def __init__(self, described: TensorMap) -> None:
        self._described, self._address = described, 0
        self._storage = ctypes.create_string_buffer(2 * _MAP_BYTES)
        self.map = (ctypes.c_char * _MAP_BYTES).from_buffer(self._storage, -addressof(self._storage) % _MAP_BYTES)

    def point_at(self, address: int) -> None:
        if address != self._address:
            replace = _driver().cuTensorMapReplaceAddress
            status = replace(self.map, c_void_p(address)) if self._address else self._encode(address)
            _check(status, "describing a tensor to TMA")
            self._address = address

    def _encode(self, address: int) -> int:
        view, steps, rank = self._described.view, self._described.steps, len(self._described.box)
        size, swizzle = view.dtype.itemsize, swizzle_bytes(self._described)
        # A kernel fetches a wider box in several copies, each one swizzle wide.
        box = (*self._described.box[:-1], swizzle // size)
        return _driver().cuTensorMapEncodeTiled(
            self.map,
            _MAP_TF32 if self._described.round_to_tf32 else _MAP_TYPES[view.dtype],
            rank,
            c_void_p(address),
            (c_uint64 * rank)(*reversed(view.shape)),
            (c_uint64 * rank)(*(stride * size for stride in reversed(view.strides[:-1]))),
            (c_uint32 * rank)(*reversed([extent * step for extent, step in zip(box, steps, strict=True)])),
            (c_uint32 * rank)(*reversed(steps)),
            0,  # not interleaved
            _SWIZZLES[swizzle],
            _L2_PROMOTION_128B,
            0,  # zeros past the edges
        )


class Parameters:
    """A launch's arguments as the driver takes them. Only the addresses change from call to call."""

    def __init__(self, launch: Launch, binary: Any) -> None:
        self._pointers: list[tuple[c_uint64, str, int]] = []
        self._maps: list[tuple[_MapSlot, str, int]] = []
        self._values: list[Any] = []
        for leaf in run_time_leaves(launch):
            if isinstance(leaf, View):
                self._values.append(c_uint64())
                self._pointers.append((self._values[-1], leaf.buffer, leaf.byte_offset))
            elif isinstance(leaf, TensorMap):
                slot, view = _MapSlot(leaf), leaf.view
                self._maps.append((slot, view.buffer, view.byte_offset))
                self._values += [slot.map, *map(c_int32, view.shape), *map(c_int64, view.strides)]
            elif isinstance(leaf, Integer):
                self._values.append((c_int64 if type_name(leaf) == "i64" else c_int32)(leaf.value))
            elif isinstance(leaf, float):
                self._values.append(c_float(leaf))
        self._values += [c_uint64(), c_uint64()]  # Triton's own two scratch buffers, which our kernels do without
        needs_scratch = binary.metadata.global_scratch_size or binary.metadata.profile_scratch_size
        if needs_scratch or list(map(ctypes.sizeof, self._values)) != _parameter_bytes(binary):
            raise KernelError(f"{launch.name}: this Triton passes arguments in a way that tridnn does not know")
        self.addresses = (c_void_p * len(self._values))(*map(addressof, self._values))

    def point_at(self, buffers: Mapping[str, int]) -> None:
        for pointer, buffer, offset in self._pointers:
            pointer.value = buffers[buffer] + offset
        for slot, buffer, offset in self._maps:
            slot.point_at(buffers[buffer] + offset)


class CudaLauncher:
    def __init__(self, launch: Launch, binary: Any, device_index: int) -> None:
        self._device_index, self._doing = device_index, f"launching {launch.name}"
        self._function, self._parameters = _load(binary, device_index), Parameters(launch, binary)
        flags = {_COOPERATIVE: launch.cooperative, _PROGRAMMATIC_SERIALIZATION: launch.early_start}
        attributes = [_Attribute(flag, (1,)) for flag, wanted in flags.items() if wanted]
        self._config = _Config(
            grid=(*launch.grid, 1, 1)[:3],
            block=(32 * binary.metadata.num_warps, 1, 1),
            shared_bytes=binary.metadata.shared,
            attributes=(_Attribute * len(flags))(*attributes),
            attribute_count=len(attributes),
        )
        self._lock = threading.Lock()  # the parameters and the config are rewritten by every call
        self._launch = functools.partial(
            _driver().cuLaunchKernelEx, byref(self._config), self._function, self._parameters.addresses, None
        )

    def __call__(self, buffers: Mapping[str, int], stream: int) -> None:
        if not _this_thread.has_context:
            _ensure_context(self._device_index)
            _this_thread.has_context = True
        with self._lock:
            self._parameters.point_at(buffers)
            self._config.stream = stream
            if status := self._launch():
                _check(status, self._doing)
