"""Reads and writes what a node has besides its operands. Each kind keeps that in a place of its own."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import msgspec

from tridnn.core.errors import InvalidArgumentError
from tridnn.formats.hipdnn.fields import Json, converted
from tridnn.ir.blame import blamed_on
from tridnn.ir.nodes.batch_norm import BackwardNode, TrainingNode
from tridnn.ir.nodes.layer_norm import LayerNormNode
from tridnn.ir.nodes.node import Node
from tridnn.ir.nodes.pointwise import PARAMETERS, PointwiseNode
from tridnn.ir.nodes.products import ConvolutionNode
from tridnn.ir.nodes.reductions import ReductionNode, ResampleNode, Resampling
from tridnn.ops.conv.geometry import Geometry

_CONV_MODES = ("CROSS_CORRELATION", "CONVOLUTION")
_AXIS = "axis_tensor_uid"  # an axis, whatever its name says
_PEERS = "peer_stats_tensor_uid"


class _ConvolutionParameters(msgspec.Struct):
    pre_padding: tuple[int, ...]
    post_padding: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    conv_mode: str = _CONV_MODES[0]


NESTED_SETTINGS = ("operation", *PARAMETERS, *_ConvolutionParameters.__struct_fields__)


def read_settings(kind: type[Node], entry: dict[str, Any]) -> Json:
    """The node's own fields. `entry` has its `inputs`, `outputs` and `parameters`, even if empty."""
    inputs = entry["inputs"]
    if kind is ConvolutionNode:
        return {"geometry": _geometry(converted(entry["parameters"], _ConvolutionParameters))}
    if kind is PointwiseNode:
        parameters = {key: _field(inputs, key, float) for key in PARAMETERS if inputs.get(key) is not None}
        axis = _field(inputs, _AXIS, int | None)
        return {"operation": _field(inputs, "operation", str), "parameters": parameters, "axis": axis}
    if kind is ResampleNode:
        return {"resampling": converted(entry, Resampling)}
    if kind is ReductionNode:
        return {"mode": _field(entry, "mode", str)}
    if kind is LayerNormNode and entry["type"].startswith("Layernorm"):
        return {"normalized_dim_count": _field(entry, "normalized_dim_count", int)}
    if kind in (TrainingNode, BackwardNode) and inputs.get(_PEERS):
        raise InvalidArgumentError(f"{_PEERS} must be empty: a graph runs on one GPU")
    return {}


def with_settings(node: Node, body: dict[str, Any]) -> Json:
    """Adds them to `body`, which has the operands."""
    match node:
        case ConvolutionNode(geometry=geometry):
            per_axis = (geometry.pad_before, geometry.pad_after, geometry.stride, geometry.dilation)
            parameters = _ConvolutionParameters(*per_axis, _CONV_MODES[geometry.flip])
            return body | {"parameters": msgspec.structs.asdict(parameters)}
        case PointwiseNode():
            # JSON has no infinity, and an upper clip there is the same as none.
            finite = {key: value for key, value in node.parameters.items() if value != math.inf}
            settings = {_AXIS: node.axis, **dict.fromkeys(PARAMETERS), **finite}
            return body | {"inputs": {"operation": node.operation, **body["inputs"], **settings}}
        case ResampleNode():
            return body | dataclasses.asdict(node.resampling)
        case ReductionNode():
            return body | {"mode": node.mode}
        case LayerNormNode(rms=False):
            return body | {"normalized_dim_count": node.normalized_dim_count}
        case TrainingNode() | BackwardNode():
            return body | {"inputs": {**body["inputs"], _PEERS: []}}
    return body


def implied_keys(node: Node) -> Json:
    """Keys that change no result here. What a file said of them is written back in their place."""
    match node:
        case LayerNormNode(direction="forward", rms=True):
            return {"forward_phase": "TRAINING" if len(node.outputs) > 1 else "INFERENCE"}
        case LayerNormNode(direction="forward"):
            return {"forward_phase": 2 if len(node.outputs) > 1 else 1}
        case ResampleNode() if "index" in node.outputs:
            return {"generate_index": True}
        case ReductionNode():
            return {"is_deterministic": True}
    return {}


def _field(entry: Json, key: str, kind: Any) -> Any:
    with blamed_on(key):
        return converted(entry.get(key), kind)


def _geometry(given: _ConvolutionParameters) -> Geometry:
    if given.conv_mode not in _CONV_MODES:
        raise InvalidArgumentError(f"conv_mode must be {' or '.join(_CONV_MODES)}, not {given.conv_mode!r}")
    per_axis = (given.stride, given.pre_padding, given.post_padding, given.dilation, (0,) * len(given.stride))
    return Geometry(*per_axis, flip=given.conv_mode == "CONVOLUTION")
