"""Compiles a signature for a target, unless the kernel store has its binary. It needs no GPU."""

from __future__ import annotations

import functools
import re
import uuid
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TypeAlias

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import JITFunction

from tridnn.core.errors import KernelError
from tridnn.core.schedule import Launch
from tridnn.core.target import Target
from tridnn.runtime import kernel_store, nested_constants
from tridnn.runtime.kernel_store import Binary
from tridnn.runtime.signature import Signature
from tridnn.runtime.threads import ThreadPerTask

_REGISTER_OPERAND = re.compile(r"ttng\.warp_group_dot %.*: tensor<[^*]*dot_op")
_PRODUCT_IN_FLIGHT = re.compile(r"ttng\.warp_group_dot_wait .*pendings = [1-9]")

_CLAIM_SECONDS = 120  # how long another process may take over a kernel, before this one compiles it too

Compiled: TypeAlias = Binary | CompiledKernel  # AMD's launches go through Triton, and so need its own object
_compiled: set[tuple[Signature, Target]] = set()  # these need no threads, which take longer to start than a plan


def risks_miscompilation(binary: CompiledKernel) -> bool:
    """Whether a Hopper product stays in flight with its left operand in registers.

    Triton 3.6 may then reuse those registers too early, and the result is now and then slightly wrong
    (triton-lang/triton issue 9433).
    """
    ttgir = binary.asm.get("ttgir", "")
    return bool(_REGISTER_OPERAND.search(ttgir) and _PRODUCT_IN_FLIGHT.search(ttgir))


def _build(signature: Signature, target: Target, afresh: bool) -> CompiledKernel:
    nested_constants.mend()
    kernel = signature.kernel
    attributes = {path: [["tt.divisibility", divisor]] for path, divisor in signature.divisors}
    source_type = GluonASTSource if kernel.is_gluon() else ASTSource
    source = source_type(kernel, dict(signature.types), dict(signature.constants), attributes)
    if afresh:
        source.hash = lambda: uuid.uuid4().hex  # a key that Triton's cache cannot have
    backend, arch = ("hip", target.arch) if target.is_amd else ("cuda", target.capability)
    options = {
        "num_warps": signature.warps,
        "num_stages": signature.stages,
        "launch_cooperative_grid": signature.cooperative,
        # Left free to fuse a multiply into an add, the compiler would round differently from tile to tile.
        "enable_fp_fusion": False,
    }
    try:
        return triton.compile(source, GPUTarget(backend, arch, target.warp_size), options)
    except Exception as error:
        raise KernelError(f"{kernel.__name__} does not compile for {target.arch}: {error}") from error


@functools.cache
def compile_kernel(signature: Signature, target: Target, afresh: bool = False) -> CompiledKernel:
    """A binary that fits the target and is free of the known miscompilation: both cost pipeline stages if need be."""
    name = signature.kernel.__name__
    if not isinstance(signature.kernel, JITFunction):
        raise KernelError(f"{name} cannot run on a GPU: TRITON_INTERPRET was set when Triton was imported")
    binary = _build(signature, target, afresh)
    needed = binary.metadata.shared
    if signature.stages > 1 and risks_miscompilation(binary):
        return compile_kernel(replace(signature, stages=1), target, afresh)
    if signature.stages > 1 and needed > target.shared_memory:
        return compile_kernel(replace(signature, stages=signature.stages - 1), target, afresh)
    if needed > target.shared_memory:
        raise KernelError(f"{name} needs {needed} bytes of shared memory, and {target.arch} has {target.shared_memory}")
    return binary


@functools.cache
def binary_of(kernel: CompiledKernel) -> Binary:
    metadata = kernel.metadata
    if metadata.global_scratch_size or metadata.profile_scratch_size:
        raise KernelError(f"{kernel.name}: this Triton asks for scratch memory, which tridnn does not pass")
    entry = kernel.asm["ptx"].split(".entry", 1)[1].split(")", 1)[0]
    declared = re.findall(r"\.param .*?\.[bsuf](\d+) [^\[,\n]*(?:\[(\d+)\])?", entry)
    sizes = tuple(int(bits) // 8 * int(count or 1) for bits, count in declared)
    return Binary(kernel.name, kernel.asm["cubin"], metadata.num_warps, metadata.shared, sizes)


def store_key(signature: Signature, target: Target) -> str:
    """Shared memory is in the key, since it limits the stages. The number of multiprocessors is not."""
    kernel = signature.kernel
    foreign_source = None if signature.function.__module__.startswith("tridnn.") else kernel.cache_key
    return kernel_store.key_of("kernels", target.arch, target.shared_memory, repr(signature), foreign_source)


def compile_to_store(signature: Signature, target: Target) -> Binary:
    """The caller has claimed the kernel. Another process may have stored it before that."""
    key = store_key(signature, target)
    if binary := kernel_store.find_binary(key):
        return binary
    # What damaged our file may have reached Triton's too, which have no checksum.
    binary = binary_of(compile_kernel(signature, target, kernel_store.exists(key)))
    kernel_store.save(key, binary)
    return kernel_store.binaries.setdefault(key, binary)


def find_or_compile(signature: Signature, target: Target) -> Compiled:
    if not (target.is_nvidia and isinstance(signature.kernel, JITFunction)):
        return compile_kernel(signature, target)
    if binary := kernel_store.find_binary(key := store_key(signature, target)):
        return binary
    with kernel_store.claimed(key, _CLAIM_SECONDS):
        return compile_to_store(signature, target)


def _compile_side_by_side(signatures: Collection[Signature], target: Target) -> None:
    if len(signatures) > 1:
        with ThreadPerTask("tridnn-compile") as threads:  # a fault comes again, when its binary is asked for
            for signature in signatures:
                threads.submit(find_or_compile, signature, target)


def stored_binaries(launches: Sequence[Launch], target: Target) -> list[str]:
    """The key of each launch's binary in `kernel_store.binaries`. New ones are compiled."""
    signatures = [Signature.of(launch) for launch in launches]
    keys = [store_key(signature, target) for signature in signatures]
    new = {key: each for key, each in zip(keys, signatures, strict=True) if not kernel_store.find_binary(key)}
    _compile_side_by_side(new.values(), target)
    for signature in new.values():
        find_or_compile(signature, target)
    return keys


def compile_launches(launches: Sequence[Launch], target: Target) -> list[Compiled]:
    """The binary of each launch."""
    if target.is_nvidia:
        return [kernel_store.binaries[key] for key in stored_binaries(launches, target)]
    jobs = [(Signature.of(launch), target) for launch in launches]
    _compile_side_by_side([signature for signature, _ in set(jobs) - _compiled], target)
    binaries = [compile_kernel(*job) for job in jobs]
    _compiled.update(jobs)
    return binaries
