"""The calls that add convolutions, matrix products, pointwise operations, reductions and pooling."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import TypedDict, Unpack

import torch

from tridnn.core.errors import InvalidArgumentError
from tridnn.core.numbers import as_integer, as_integers, as_real
from tridnn.core.tensors import TensorSpec
from tridnn.graph.builders.builder import Builder, given
from tridnn.ir.nodes.pointwise import OPERATIONS, PointwiseNode
from tridnn.ir.nodes.products import ConvolutionNode, MatmulNode, with_groups
from tridnn.ir.nodes.reductions import ReductionNode, ResampleNode, Resampling
from tridnn.ir.tensors import INTEGERS, look_up
from tridnn.ops.conv.geometry import Geometry, Padding, Sizes
from tridnn.ops.conv.problem import OPERANDS
from tridnn.ops.matmul.problem import product_shape
from tridnn.ops.pointwise.expression import PREDICATES
from tridnn.ops.pointwise.problem import usual_result
from tridnn.ops.reduction.problem import reduced_shape


class _ConvSettings(TypedDict, total=False):
    stride: Sizes
    padding: Padding
    dilation: Sizes
    flip: bool
    name: str
    out: int | None


class _ResampleSettings(TypedDict, total=False):
    stride: Sizes | None
    padding: Padding
    padding_mode: str


class LayerBuilder(Builder):
    def conv_forward(self, x: int, w: int, **settings: Unpack[_ConvSettings]) -> int:
        """Adds a convolution. Its group count follows from the channels."""
        return self._convolution("forward", (x, w), None, **settings)

    def conv_backward_data(
        self, dy: int, w: int, x_dims: Sequence[int] | None = None, **settings: Unpack[_ConvSettings]
    ) -> int:
        """Adds dgrad: the gradient of an input with `x_dims`, or with those of `out`."""
        return self._convolution("backward_data", (dy, w), x_dims, **settings)

    def conv_backward_weights(
        self, x: int, dy: int, w_dims: Sequence[int] | None = None, **settings: Unpack[_ConvSettings]
    ) -> int:
        """Adds wgrad: the gradient of a filter with `w_dims`, or with those of `out`."""
        return self._convolution("backward_weights", (x, dy), w_dims, **settings)

    def matmul(self, a: int, b: int, *, name: str = "", out: int | None = None) -> int:
        """Adds the product of matrices (..., M, K) and (..., K, N). Their batches broadcast."""
        with self._adding(name, "matmul") as name:
            c = TensorSpec.dense(product_shape(self._spec(a).shape, self._spec(b).shape), self._promoted(a, b))
            return self._add(MatmulNode, name, {"a": a, "b": b}, {"c": c}, out)[0]

    def pointwise(
        self,
        operation: str,
        *operands: int,
        axis: int | None = None,
        name: str = "",
        out: int | None = None,
        **parameters: float,
    ) -> int:
        """Adds a pointwise operation, by hipDNN's names. `_fwd` may be left out, and `_bwd` takes dy and then x."""
        operation = f"{operation}_fwd" if f"{operation}_fwd" in OPERATIONS else operation
        with self._adding(name, operation) as name:
            if not operands:
                raise InvalidArgumentError(f"an operand is missing: {operation!r} was given none")
            result = usual_result([*map(self._spec, operands)])
            dtypes = {"gen_index": torch.int32 if max(result.shape) <= 2**31 else torch.int64}
            dtype = torch.bool if operation in PREDICATES else dtypes.get(operation) or self._promoted(*operands[:2])
            if axis is not None and -len(result.shape) <= (axis := as_integer("axis", axis)) < 0:
                axis += len(result.shape)
            inputs = {f"in_{place}": uid for place, uid in enumerate(operands)}
            parameters = {key: as_real(key, value) for key, value in parameters.items()}
            fields = {"operation": operation, "parameters": parameters, "axis": axis}
            return self._add(PointwiseNode, name, inputs, {"out_0": replace(result, dtype=dtype)}, out, **fields)[0]

    def reduction(self, mode: str, x: int, axes: Sizes, *, name: str = "", out: int | None = None) -> int:
        """Adds a reduction, by hipDNN's names. Each of `axes` stays, with a size of 1."""
        with self._adding(name, "reduction") as name:
            y = self._spec(x).densified(reduced_shape(self._spec(x).shape, axes))
            return self._add(ReductionNode, name, {"in": x}, {"out": y}, out, mode=mode)[0]

    def resample(
        self,
        mode: str,
        x: int,
        window: Sizes,
        *,
        generate_index: bool = False,
        name: str = "",
        out: int | None = None,
        **settings: Unpack[_ResampleSettings],
    ) -> int | tuple[int, ...]:
        """Adds pooling, by hipDNN's names. With `generate_index` it returns y, and the place of each maximum."""
        with self._adding(name, "resample") as name:
            spec = self._spec(x)
            resampling = _resampling(mode, len(spec.shape) - 2, window, **settings)
            results = {"y": spec.densified(resampling.pool_window(len(spec.shape) - 2).output_shape(spec.shape))}
            if generate_index:
                fits_int32 = spec.permute(*range(2, len(spec.shape))).numel <= 2**31
                results["index"] = replace(results["y"], dtype=torch.int32 if fits_int32 else torch.int64)
            uids = self._add(ResampleNode, name, {"x": x}, results, out, direction="forward", resampling=resampling)
            return uids if generate_index else uids[0]

    def resample_backward(
        self,
        mode: str,
        dy: int,
        window: Sizes,
        x_dims: Sequence[int] | None = None,
        *,
        index: int | None = None,
        name: str = "",
        out: int | None = None,
        **settings: Unpack[_ResampleSettings],
    ) -> int:
        """Adds the gradient of pooling an input with `x_dims`, or with those of `out`. A maximum needs its `index`."""
        with self._adding(name, "resample_backward") as name:
            dx = self._spec(dy).densified(self._gradient_dims(x_dims, out))
            fields = {"direction": "backward", "resampling": _resampling(mode, len(dx.shape) - 2, window, **settings)}
            return self._add(ResampleNode, name, {"dy": dy, **given(index=index)}, {"dx": dx}, out, **fields)[0]

    def _convolution(
        self,
        direction: str,
        operands: tuple[int, int],
        dims: Sequence[int] | None,
        *,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        flip: bool = False,
        name: str = "",
        out: int | None = None,
    ) -> int:
        with self._adding(name, f"conv_{direction}") as name:
            (first, second), (read, written) = map(self._spec, operands), OPERANDS[direction]
            dims = None if direction == "forward" else self._gradient_dims(dims, out)
            w_dims = dims if dims and direction == "backward_weights" else second.shape
            geometry = Geometry.of(w_dims, stride, padding, dilation, flip=bool(flip))
            dims = dims or with_groups(geometry, first.shape, w_dims).output_shape(first.shape, w_dims)
            inputs = dict(zip(read, operands, strict=True))
            results = {written: replace(first.densified(dims), dtype=self._promoted(*operands))}
            return self._add(ConvolutionNode, name, inputs, results, out, direction=direction, geometry=geometry)[0]

    def _gradient_dims(self, dims: Sequence[int] | None, out: int | None) -> Sequence[int]:
        if out is not None:
            return self._spec(out).shape
        if dims is None:
            raise InvalidArgumentError("a gradient's dims do not follow from its operands: give them, or `out`")
        return as_integers("dims", dims)

    def _promoted(self, *uids: int) -> torch.dtype:
        """A float of 16 bits or more, in which scalars count only among themselves. fp64 holds integers exactly."""
        floats = [tensor for uid in uids if (tensor := look_up(uid, self._tensors)).is_float]
        if deciding := [tensor for tensor in floats if not tensor.is_scalar] or floats:
            return functools.reduce(torch.promote_types, [tensor.dtype for tensor in deciding])
        return torch.float64 if any(self._spec(uid).dtype in INTEGERS for uid in uids) else torch.float32


def _resampling(
    mode: str,
    rank: int,
    window: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    padding_mode: str = "neg_inf_pad",
) -> Resampling:
    """A window moves as a filter does, but by default a whole window at a time."""
    if not 1 <= rank <= 3:
        raise InvalidArgumentError(f"pooling has 1 to 3 spatial dims, not {rank}")
    taps = as_integers("window", window)
    taps = taps * rank if len(taps) == 1 else taps
    moves = Geometry.of((1, 1, *taps), taps if stride is None else stride, padding)
    return Resampling(moves.pad_before, moves.pad_after, moves.stride, taps, mode, padding_mode)
