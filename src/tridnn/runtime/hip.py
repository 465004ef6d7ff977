"""Launches on AMD GPUs, through Triton's launcher."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tridnn.core.schedule import Constant, Integer, Launch, View
from tridnn.runtime.signature import Leaf, map_leaves, parameters


class HipLauncher:
    def __init__(self, launch: Launch, binary: Any) -> None:
        self._parameters = tuple(parameters(launch).values())
        self._run = binary[(*launch.grid, 1, 1)[:3]]

    def __call__(self, buffers: Mapping[str, int], stream: int) -> None:
        def argument(leaf: Leaf) -> Any:
            if isinstance(leaf, View):
                return buffers[leaf.buffer] + leaf.byte_offset
            return leaf.value if isinstance(leaf, Integer | Constant) else leaf

        self._run(*map_leaves(argument, self._parameters), stream=stream)
