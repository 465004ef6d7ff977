"""Keeps NVIDIA binaries on disk, and the plans that launch them. Finding one takes a read and a checksum.

    FOLDER/<digest of tridnn>/kernels/<hash>      the format's name, a SHA-256, and the entry in MessagePack
    FOLDER/<digest of tridnn>/plans/<hash>        the same

There are two folders, and either is enough to start warm: one in tridnn's cache, and one in Triton's. Neither need be
writable. The checksum covers the key, so a file under another's name counts as damaged.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec
import torch

from tridnn.core.files import cache_folder, write_atomically
from tridnn.runtime.devices import require_triton

E = TypeVar("E")

_FORMAT = b"tridnn store, version 1\n"
_CHECKSUM_BYTES = 32
_TRITON_VARIABLES = (  # those that change the code that it makes
    *(f"DISABLE_{name}" for name in ("FAST_REDUCTION", "LLVM_OPT", "MMA_V3", "MMA_V5", "PTXAS_OPT")),
    *(f"TRITON_{name}" for name in ("DEBUG", "DISABLE_LINE_INFO", "F32_DEFAULT", "KERNEL_OVERRIDE", "OVERRIDE_ARCH")),
    "PTXAS_OPTIONS",
)


class Binary(msgspec.Struct, eq=False):
    """A cubin, and what launching it needs."""

    name: str
    cubin: bytes
    warps: int
    shared_bytes: int
    parameter_sizes: tuple[int, ...]  # as its PTX declares them


binaries: dict[str, Binary] = {}  # those of this process, by key: the driver is to load each once


def folders() -> tuple[Path, Path]:
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")  # noqa: PTH111 - Path.home raises with no home
    triton_cache = os.environ.get("TRITON_CACHE_DIR") or Path(home, ".triton", "cache")
    return Path(cache_folder(), "store", package_digest()), Path(triton_cache, "tridnn", package_digest())


@functools.cache
def package_digest() -> str:
    """Covers all sources, since a kernel may use a constant from anywhere, and the shipped records."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted([*package.rglob("*.py"), *package.glob("tuning/shipped/*.json")], key=str):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


@functools.cache
def _triton_identity() -> bytes:
    """The file with its version, and the size of its library, which tells development builds apart. Imports nothing."""
    require_triton()
    package = Path(importlib.util.find_spec("triton").origin).parent  # type: ignore[union-attr, arg-type]
    sizes = sorted(path.stat().st_size for path in package.glob("_C/libtriton.*"))
    variables = [os.environ.get(name) for name in _TRITON_VARIABLES]
    return hashlib.sha256((package / "__init__.py").read_bytes() + repr((sizes, variables)).encode()).digest()


def key_of(section: str, *causes: object) -> str:
    """The key of an entry in "kernels" or "plans", from all that decides it beside tridnn and Triton."""
    digest = hashlib.sha256(_triton_identity() + msgspec.msgpack.encode(causes, enc_hook=_dtype_name))
    return f"{section}/{digest.hexdigest()[:32]}"


def _dtype_name(value: object) -> str:
    if not isinstance(value, torch.dtype):
        raise NotImplementedError(f"the store cannot hold a {type(value).__name__}")
    return str(value).removeprefix("torch.")


def _header(key: str, body: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(f"{package_digest()} {key}".encode() + body).digest()


def load(key: str, kind: type[E]) -> E | None:
    """The entry, unless it is absent or damaged."""
    start = len(_FORMAT) + _CHECKSUM_BYTES
    for folder in folders():
        with suppress(OSError):
            data = (folder / key).read_bytes()
            if data[:start] == _header(key, data[start:]):
                return msgspec.msgpack.decode(data[start:], type=kind, dec_hook=lambda _, name: getattr(torch, name))
    return None


def find_binary(key: str) -> Binary | None:
    if key not in binaries and (binary := load(key, Binary)):
        binaries.setdefault(key, binary)
    return binaries.get(key)


def exists(key: str) -> bool:
    """Whether there is such a file, sound or not, or such a section."""
    return any(os.path.exists(folder / key) for folder in folders())  # noqa: PTH110 - Path.exists may raise


def count(section: str) -> int:
    """The entries of a section, in the fuller folder."""
    return max(sum(len(files) for _, _, files in os.walk(folder / section)) for folder in folders())


def save(key: str, entry: object) -> None:
    """Writes it to each folder that can be written."""
    body = msgspec.msgpack.encode(entry, enc_hook=_dtype_name)
    for folder in folders():
        with suppress(OSError):
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / key, _header(key, body) + body)


@contextmanager
def claimed(key: str, seconds: float) -> Iterator[bool]:
    """Keeps other processes from compiling this kernel. Gives False if one of them still had it after `seconds`."""
    import filelock  # a warm process is spared the import

    with ExitStack() as locks:
        is_ours = True
        for file in (folder / "locks" / Path(key).name for folder in folders()):
            try:
                file.parent.mkdir(parents=True, exist_ok=True)
                locks.enter_context(filelock.FileLock(file, timeout=seconds if is_ours else 0))
            except filelock.Timeout:
                is_ours = False
            except (OSError, NotImplementedError):  # the folder is read-only, or its file system has no locks
                pass
        yield is_ours
