"""Stands in for kernels/hopper/ in the interpreter, which has no Gluon.

A kernel's own K_STEPS, LOAD and EPILOGUE run as written, over a NumPy model of TMA. So schedules and index arithmetic
are tested with no GPU. Barriers, layouts and the driver's descriptors are not.
"""

import ctypes
import math
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl

from tridnn.core.schedule import TensorMap
from tridnn.core.target import Target
from tridnn.kernels.hopper import epilogue, stream_k
from tridnn.kernels.pdl import pdl_wait
from tridnn.kernels.precision import round_to
from tridnn.ops.conv.solvers.sm90 import conv1x1, fprop_kernel, wgrad_kernel
from tridnn.ops.conv_norm.solvers import kernels as conv_norm_kernels
from tridnn.runtime import interpreter

SMALL_HOPPER = Target("sm_90", 6, 227 * 1024)
HANDED_OVER = {}  # stream-K's accumulators, by program, tile and step


class Descriptor:
    def __init__(self, described, buffers):
        view, self.box, self.steps = described.view, described.box, described.steps
        address, size = buffers[view.buffer] + view.byte_offset, view.dtype.itemsize
        # What cuTensorMapEncodeTiled demands.
        assert address % 16 == 0 and view.strides[-1] == 1
        assert all(stride > 0 and stride * size % 16 == 0 for stride in view.strides[:-1])
        assert all(extent * step <= 256 and step <= 8 for extent, step in zip(self.box, self.steps, strict=True))
        memory = torch.frombuffer((ctypes.c_char * view.nbytes).from_address(address), dtype=view.dtype)
        self.tensor = memory.as_strided(view.shape, view.strides)
        self.block_type = SimpleNamespace(shape=[1] * (len(self.box) - 2) + [math.prod(self.box[:-1]), self.box[-1]])
        self.dtype = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}.get(view.dtype, tl.float32)
        self.block_type.nbytes = math.prod(self.box) * size

    def _overlap(self, corner):
        """The slices of a box, and of the tensor, where the two meet."""
        assert int(corner[-1]) * self.tensor.itemsize % 16 == 0
        in_box, in_tensor = [], []
        for start, extent, step, size in zip(map(int, corner), self.box, self.steps, self.tensor.shape, strict=True):
            inside = [i for i in range(extent) if 0 <= start + i * step < size]
            first, stop = (inside[0], inside[-1] + 1) if inside else (0, 0)
            in_box.append(slice(first, stop))
            in_tensor.append(slice(start + first * step, start + (stop - 1) * step + 1, step) if inside else slice(0))
        return tuple(in_box), tuple(in_tensor)

    def load(self, corner):
        box, (in_box, in_tensor) = torch.zeros(self.box), self._overlap(corner)
        box[in_box] = self.tensor[in_tensor].float()
        return box.flatten(0, -2)

    def store(self, corner, values):
        assert min(map(int, corner)) >= 0
        in_box, in_tensor = self._overlap(corner)
        self.tensor[in_tensor] = values.reshape(self.box)[in_box].to(self.tensor.dtype)


class Pipeline:
    """Multiplies each step as late as the real one may: when the producer needs its stage again."""

    def __init__(self, shape, acc):
        self.a, self.b = defaultdict(list), defaultdict(list)  # the strips of each stage
        self.expected_bytes = 0
        self.shape, self.acc, self.acquired, self.multiplied = shape, acc, 0, 0

    def multiply_until(self, stop):
        assert self.expected_bytes == 0, "a stage would wait for bytes that never come"
        shape = self.shape
        for step in range(self.multiplied, stop):
            a = torch.cat(self.a[step % int(shape.STAGES)], int(bool(shape.A_TRANSPOSED)))
            a, b = a.T if shape.A_TRANSPOSED else a, self._b(step)
            a = torch.nn.functional.pad(a, (0, 0, 0, shape.BLOCK_M - len(a)), value=math.nan)
            for term in range(0, shape.BLOCK_K, 16):
                self.acc += (a[:, term : term + 16] @ b[term : term + 16]).to(self.acc.dtype)
            self.multiplied += 1

    def _b(self, step):
        shape = self.shape
        load, tap = divmod(step, int(shape.TAPS))
        b = torch.cat(self.b[load % int(shape.B_STAGES)], int(not shape.B_TRANSPOSED))
        return b.narrow(0, int(tap * shape.SHIFT), int(shape.BLOCK_N)).T if shape.B_TRANSPOSED else b


def acquire_stage(pipeline, step, shape, expected_bytes):
    assert int(step) == pipeline.acquired
    pipeline.acquired += 1
    pipeline.multiply_until(pipeline.acquired - int(shape.STAGES))
    pipeline.expected_bytes = int(expected_bytes)
    return int(step) % int(shape.STAGES)


def load_a(descriptor, corner, pipeline, stage, box=0):
    pipeline.a[int(stage)][int(box) :] = [descriptor.load(corner)]
    pipeline.expected_bytes -= descriptor.block_type.nbytes


def load_b(descriptor, corner, pipeline, step, shape, box):
    pipeline.b[int(step) // int(shape.TAPS) % int(shape.B_STAGES)][int(box) :] = [descriptor.load(corner)]
    pipeline.expected_bytes -= descriptor.block_type.nbytes


def row_indices(acc):
    return acc, tl.arange(0, acc.shape[0])[:, None]


def load_epilogue_smem(descriptor, corners, smem, shape):
    assert smem.arrived == len(smem.loads), "two loads would race"
    assert len(corners) * shape.CHUNK == shape.BLOCK_N
    smem.loads.append([descriptor.load(corner) for corner in corners])


def wait_epilogue_smem(smem, load, loads):
    assert load == smem.arrived == len(smem.loads) - 1, "it would wait for the wrong phase"
    smem.arrived, smem.expected = load + 1, loads


def read_chunk(smem, shape, chunk, like, first=0):
    assert smem.arrived == len(smem.loads) and int(chunk) not in smem.written
    return _tensor(smem.loads[-1][int(chunk)].narrow(0, int(first), int(like.shape[1])).T.contiguous())


def narrowed(values, dtype):
    return round_to(values, dtype)


def _tensor(values):
    dtype = tl.float32 if values.is_floating_point() else tl.int32
    return tl.tensor(interpreter._Handle(values.numpy(), dtype), tl.block_type(dtype, list(values.shape)))


def write_chunk(smem, shape, chunk, values):
    smem.written[int(chunk) % int(shape.BUFFERS)] = torch.from_numpy(np.array(interpreter._widened(values.handle).data))


def read_int8_pairs(smem, shape, chunk, like):
    return read_chunk(smem, shape, chunk, like)


def write_int8_pairs(smem, shape, chunk, values):
    write_chunk(smem, shape, chunk, round_to(values, tl.int8).permute(1, 0))


def store_box(descriptor, corner, smem, shape, chunk, strip=0):
    descriptor.store(corner, smem.written[int(chunk) % int(shape.BUFFERS)].split(descriptor.box[-1], dim=1)[strip])


def persistent_gemm(job, tiles, shape, a_map, b_map, result_map, k_steps, load, epilogue, prefetch=None):
    assert shape.STAGES >= 2
    if a_map.tensor.itemsize == 1:  # such a WGMMA is 32 deep, and transposes nothing
        assert shape.BLOCK_K >= 32 and shape.B_TRANSPOSED and not shape.A_TRANSPOSED
    share, program = stream_k.own_share(job, tiles, shape, k_steps), int(tl.program_id(0))
    for slot in range(program, share.end, tl.num_programs(0)):
        tile, first, stop, finishes = stream_k.piece(job, tiles, share, tl.full((), slot, tl.int32), shape, k_steps)
        dtype = torch.int32 if a_map.tensor.dtype == torch.int8 else torch.float32
        acc = torch.zeros(shape.BLOCK_M, shape.BLOCK_N, dtype=dtype)
        pipeline = Pipeline(shape, HANDED_OVER.pop((program - 1, int(tile), int(first))) if int(first) else acc)
        load(job, tile, first, stop, shape, pipeline, 0)
        assert pipeline.acquired == int((stop - first) * shape.TAPS)
        pipeline.multiply_until(pipeline.acquired)
        if not finishes:
            HANDED_OVER[program, int(tile), int(stop)] = pipeline.acc
            continue
        epilogue_smem = SimpleNamespace(loads=[], arrived=0, expected=0, written={})
        chunks = [_tensor(chunk.contiguous()) for chunk in pipeline.acc.split(int(shape.CHUNK), 1)]
        if prefetch:
            prefetch(job, tile, shape, epilogue_smem)
        epilogue(job, tile, shape, tl.tuple(chunks), epilogue_smem)
        assert len(epilogue_smem.loads) == epilogue_smem.arrived == epilogue_smem.expected


class PlainLanguage:
    """Gluon's names, with the layouts ignored."""

    BlockedLayout = SliceLayout = to_linear_layout = staticmethod(lambda *arguments: None)
    arange = staticmethod(lambda start, stop, layout: tl.arange(start, stop))
    convert_layout = staticmethod(lambda values, layout, assert_trivial=False: values)
    full_like = staticmethod(lambda like, value: tl.full(like.shape, value, like.dtype))
    to_tensor = staticmethod(lambda value: tl.full((), value, tl.int32))
    num_warps = staticmethod(lambda: 4)

    def __getattr__(self, name):
        return getattr(tl, name)


def emulate(monkeypatch):
    plain_argument = interpreter._argument

    def argument(leaf, buffers):
        return Descriptor(leaf, buffers) if isinstance(leaf, TensorMap) else plain_argument(leaf, buffers)

    def start_at_once(PDL, TRIGGERS=True):
        pass

    monkeypatch.setattr(interpreter, "_argument", argument)
    monkeypatch.setattr(pdl_wait, "fn", start_at_once)
    monkeypatch.setattr(tl.block_type, "layout", None, raising=False)
    monkeypatch.setattr(epilogue, "gl", PlainLanguage())
    monkeypatch.setattr(stream_k, "gl", PlainLanguage())
    stand_ins = (acquire_stage, load_a, load_b, row_indices, narrowed, store_box, persistent_gemm)
    stand_ins += (read_int8_pairs, write_int8_pairs)
    for module in (conv1x1, fprop_kernel, wgrad_kernel, conv_norm_kernels):
        monkeypatch.setattr(module, "gl", PlainLanguage())
        for stand_in in (*stand_ins, load_epilogue_smem, wait_epilogue_smem, read_chunk, write_chunk):
            monkeypatch.setattr(module, stand_in.__name__, stand_in, raising=False)
