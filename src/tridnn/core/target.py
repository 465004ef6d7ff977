"""A GPU as a value, so that solvers can plan for one that is not there."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

import torch

from tridnn.core.errors import InvalidArgumentError
from tridnn.core.tensors import is_fp8

KIB = 1024


@dataclass(frozen=True)
class Target:
    arch: str  # "sm_90", "gfx942" or "interpreter"
    multiprocessors: int
    shared_memory: int  # bytes that one program may use

    @property
    def is_nvidia(self) -> bool:
        return self.arch.startswith("sm_")

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def is_hopper(self) -> bool:
        return self.arch == "sm_90"

    @property
    def is_untimed(self) -> bool:
        """Whether it is a GPU on which nothing has been measured."""
        return (self.is_nvidia or self.is_amd) and not self.is_hopper

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, such as 90; zero on other targets."""
        return int(self.arch.removeprefix("sm_")) if self.is_nvidia else 0

    @property
    def warp_size(self) -> int:
        return 64 if self.arch.startswith("gfx9") else 32

    @property
    def has_tf32(self) -> bool:
        return self.capability >= 80 or self.arch == "gfx942"

    def dtype_refusal(self, dtype: torch.dtype) -> str | None:
        """Only fp8 can be missing. gfx942's is another format, and on gfx12's the compiler of Triton 3.6 can crash."""
        has_fp8 = self.capability >= 89 or self.arch.startswith(("gfx95", "interpreter"))
        if is_fp8(dtype) and not has_fp8:
            return f"there is no {dtype} on {self.arch}: fp8 needs sm_89 or later, or gfx950. int8 runs on any GPU"
        return None

    def nominal(self) -> Target:
        """The one device that stands for this architecture wherever a choice decides the bits."""
        return TARGETS.get(self.arch) or Target(self.arch, 64, self.shared_memory)

    @staticmethod
    def named(name: str) -> Target:
        """Looks up an architecture, such as "sm_90", "sm90a", "9.0" or "gfx942", or a GPU, such as "H100"."""
        text = str(name).strip().lower()
        capability = re.fullmatch(r"(?:sm|compute)?[_-]?(\d+)\.?(\d)[af]?", text)
        arch = f"sm_{capability[1]}{capability[2]}" if capability else text.partition(":")[0]
        if arch in TARGETS:
            return TARGETS[arch]
        words = " ".join(re.findall(r"[a-z0-9]+", text))  # PyTorch's names look like "NVIDIA A100-SXM4-80GB"
        for gpu, (arch, multiprocessors) in GPUS.items():
            if re.search(rf"\b{gpu.lower().replace(' ', ' ?')}\b", words):
                return replace(TARGETS[arch], multiprocessors=multiprocessors)
        raise InvalidArgumentError(
            f"unknown target {name!r}: name an architecture ({', '.join(TARGETS)}) or a GPU ({', '.join(GPUS)}), "
            "or leave the target out for this machine's GPU"
        )


# Few multiprocessors, so that the small problems that it can afford still take more than one wave.
INTERPRETER = Target("interpreter", 4, 227 * KIB)

TARGETS = {
    target.arch: target
    for target in (
        Target("sm_80", 108, 163 * KIB),
        Target("sm_86", 84, 99 * KIB),
        Target("sm_89", 128, 99 * KIB),
        Target("sm_90", 132, 227 * KIB),
        Target("sm_100", 148, 227 * KIB),
        Target("sm_120", 170, 99 * KIB),
        Target("gfx90a", 104, 64 * KIB),
        Target("gfx942", 304, 64 * KIB),
        Target("gfx950", 256, 160 * KIB),
        Target("gfx1100", 48, 64 * KIB),
        Target("gfx1201", 32, 64 * KIB),
        INTERPRETER,
    )
}

# Each GPU's architecture and multiprocessors. A name comes before any other that it contains.
GPUS = {
    "A100": ("sm_80", 108),
    "A30": ("sm_80", 56),
    "A10": ("sm_86", 72),
    "A10G": ("sm_86", 80),
    "A40": ("sm_86", 84),
    "RTX 3090": ("sm_86", 82),
    "L4": ("sm_89", 58),
    "L40": ("sm_89", 142),
    "L40S": ("sm_89", 142),
    "RTX 4090": ("sm_89", 128),
    "H100 PCIe": ("sm_90", 114),
    "H100": ("sm_90", 132),
    "H200": ("sm_90", 132),
    "GH200": ("sm_90", 132),
    "B200": ("sm_100", 148),
    "RTX 5090": ("sm_120", 170),
    "MI210": ("gfx90a", 104),
    "MI250": ("gfx90a", 104),
    "MI250X": ("gfx90a", 110),
    "MI300A": ("gfx942", 228),
    "MI300X": ("gfx942", 304),
    "MI300": ("gfx942", 304),
    "MI325X": ("gfx942", 304),
    "MI350X": ("gfx950", 256),
    "MI355X": ("gfx950", 256),
}
