"""A compiled schedule as plain data for NVIDIA's driver: parameter bytes, and tables of the slots that a call patches.

The Python replay (cuda.py) and the native one (csrc/program.cpp) both run this.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tridnn.core.errors import KernelError
from tridnn.core.schedule import Integer, Launch, Scalar, TensorMap, View
from tridnn.runtime.kernel_store import Binary
from tridnn.runtime.signature import Leaf, run_time_leaves, type_name

MAP_BYTES = 128  # the size of a CUtensorMap, and the alignment of the parameter bytes
_ATTRIBUTE = struct.Struct("QI60x")  # a CUlaunchAttribute
_COOPERATIVE, _PROGRAMMATIC_SERIALIZATION = 2, 6  # from cuda.h


class AddressSlot(NamedTuple):
    at: int  # in the parameter bytes
    buffer: str
    byte_offset: int


class ScalarSlot(NamedTuple):
    at: int
    scalar: Scalar


class KernelCommand(NamedTuple):
    name: str
    function: int  # a CUfunction, once a launcher has loaded the binary
    geometry: tuple[int, ...]  # the grid, the block and the bytes of shared memory, as CUlaunchConfig begins
    attributes_at: int
    attribute_count: int
    parameters_at: tuple[int, ...]
    repeats: int


class Commands(NamedTuple):
    parameters: bytes
    pointers: Sequence[AddressSlot]  # side by side from byte 0, so that one write patches them all
    tensor_maps: Sequence[AddressSlot]
    scalars: Sequence[ScalarSlot]
    kernels: Sequence[KernelCommand]
    map_descriptions: Sequence[TensorMap]  # of each of `tensor_maps`, which only the driver can encode


class EncodedSchedule(NamedTuple):
    """All that a Program needs of a schedule, as data that the kernel store can hold."""

    commands: Commands
    binaries: Sequence[str]  # each kernel's key in the store
    scratch_places: Mapping[str, int]
    workspace_bytes: int


def encode(compiled: Sequence[tuple[Launch, Binary]]) -> Commands:
    """Lays out the arguments of launches. Each pointer, tensor map and scalar is stored once, for all that use it."""
    data = bytearray()

    def append(value: bytes, alignment: int = 8) -> int:
        data.extend(bytes(-len(data) % alignment) + value)
        return len(data) - len(value)

    leaves = [run_time_leaves(launch) for launch, _ in compiled]
    distinct = list(dict.fromkeys(leaf for own in leaves for leaf in own))
    places = dict.fromkeys((leaf.buffer, leaf.byte_offset) for leaf in distinct if isinstance(leaf, View))
    pointers = {place: append(bytes(8)) for place in places}
    maps = {leaf: append(bytes(MAP_BYTES), MAP_BYTES) for leaf in distinct if isinstance(leaf, TensorMap)}
    scalars = {leaf: append(struct.pack("f", leaf.value({}))) for leaf in distinct if isinstance(leaf, Scalar)}

    def number(code: str, value: float) -> tuple[int, int]:
        return append(struct.pack(code, value)), struct.calcsize(code)

    def parameters(leaf: Leaf) -> list[tuple[int, int]]:
        """The place and size of each kernel parameter that the leaf becomes."""
        if isinstance(leaf, View):
            return [(pointers[leaf.buffer, leaf.byte_offset], 8)]
        if isinstance(leaf, TensorMap):
            sizes = [number("I", size % 2**32) for size in leaf.view.shape]
            return [(maps[leaf], MAP_BYTES), *sizes, *(number("q", stride) for stride in leaf.view.strides)]
        if isinstance(leaf, Integer):
            return [number("q" if type_name(leaf) == "i64" else "i", leaf.value)]
        return [(scalars[leaf], 4)] if isinstance(leaf, Scalar) else [number("f", leaf)]  # type: ignore[arg-type]

    kernels = []
    for (launch, binary), own in zip(compiled, leaves, strict=True):
        unused = number("Q", 0)  # Triton's own two scratch buffers, which our kernels do without
        at, sizes = zip(*(each for leaf in own for each in parameters(leaf)), unused, unused, strict=True)
        if sizes != binary.parameter_sizes:
            raise KernelError(f"{launch.name}: this Triton passes arguments in a way that tridnn does not know")
        flags = [_COOPERATIVE] * launch.cooperative + [_PROGRAMMATIC_SERIALIZATION] * launch.pdl
        attributes_at = append(b"".join(_ATTRIBUTE.pack(flag, 1) for flag in flags))
        geometry = (*(*launch.grid, 1, 1)[:3], 32 * binary.warps, 1, 1, binary.shared_bytes)
        kernels.append(KernelCommand(launch.name, 0, geometry, attributes_at, len(flags), at, launch.repeats))
    return Commands(
        bytes(data),
        [AddressSlot(at, *place) for place, at in pointers.items()],
        [AddressSlot(at, leaf.view.buffer, leaf.view.byte_offset) for leaf, at in maps.items()],
        [ScalarSlot(at, leaf) for leaf, at in scalars.items()],
        kernels,
        list(maps),
    )
