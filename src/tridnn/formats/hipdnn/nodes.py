"""Reads and writes a node."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from tridnn.core.errors import InvalidArgumentError
from tridnn.formats.hipdnn.fields import TYPE_NAMES, Json, converted, dtype_named, is_reference, refuse_keys, without
from tridnn.formats.hipdnn.settings import NESTED_SETTINGS, implied_keys, read_settings, with_settings
from tridnn.ir.blame import blamed_on
from tridnn.ir.nodes.batch_norm import BackwardNode, InferenceNode, TrainingNode
from tridnn.ir.nodes.layer_norm import LayerNormNode
from tridnn.ir.nodes.node import Node, node_label
from tridnn.ir.nodes.pointwise import PointwiseNode
from tridnn.ir.nodes.products import ConvolutionNode, MatmulNode
from tridnn.ir.nodes.reductions import ReductionNode, ResampleNode


class _Kind(NamedTuple):
    """A type of node. An operand's key is its role and `_tensor_uid`, and a role with `?` is optional."""

    node: type[Node]
    inputs: str
    outputs: str
    fields: Mapping[str, object] = {}  # that the type implies
    omits_unused: bool = False  # hipDNN's reader takes no null for these, and needs one for the others
    is_flat: bool = False  # its operands lie in the node itself, and not under `inputs` and `outputs`


_FORWARD, _BACKWARD = {"direction": "forward"}, {"direction": "backward"}
_KINDS = {
    "ConvolutionFwdAttributes": _Kind(ConvolutionNode, "x w", "y", _FORWARD),
    "ConvolutionBwdAttributes": _Kind(ConvolutionNode, "dy w", "dx", {"direction": "backward_data"}),
    "ConvolutionWrwAttributes": _Kind(ConvolutionNode, "x dy", "dw", {"direction": "backward_weights"}),
    "MatmulAttributes": _Kind(MatmulNode, "a b", "c"),
    "PointwiseAttributes": _Kind(PointwiseNode, "in_0 in_1? in_2?", "out_0"),
    "BatchnormInferenceAttributes": _Kind(InferenceNode, "x mean inv_variance scale bias", "y"),
    "BatchnormInferenceAttributesVarianceExt": _Kind(InferenceNode, "x mean variance scale bias epsilon", "y"),
    "BatchnormAttributes": _Kind(
        TrainingNode,
        "x scale bias epsilon prev_running_mean? prev_running_variance? momentum?",
        "y mean? inv_variance? next_running_mean? next_running_variance?",
    ),
    "BatchnormBackwardAttributes": _Kind(BackwardNode, "dy x mean? inv_variance? scale", "dx dscale dbias"),
    "LayernormAttributes": _Kind(
        LayerNormNode, "x scale bias epsilon", "y mean? inv_variance?", {**_FORWARD, "rms": False}
    ),
    "LayernormBackwardAttributes": _Kind(
        LayerNormNode, "dy x scale? mean inv_variance", "dx dscale? dbias?", {**_BACKWARD, "rms": False}
    ),
    "RMSNormAttributes": _Kind(
        LayerNormNode, "x scale bias? epsilon", "y inv_rms?", {**_FORWARD, "rms": True}, omits_unused=True
    ),
    "RMSNormBackwardAttributes": _Kind(
        LayerNormNode, "dy x scale inv_rms", "dx dscale dbias?", {**_BACKWARD, "rms": True}, omits_unused=True
    ),
    "ResampleFwdAttributes": _Kind(ResampleNode, "x", "y index?", _FORWARD, omits_unused=True, is_flat=True),
    "ResampleBwdAttributes": _Kind(ResampleNode, "dy index?", "dx", _BACKWARD, omits_unused=True, is_flat=True),
    "ReductionAttributes": _Kind(ReductionNode, "in", "out", is_flat=True),
}


class _Node(msgspec.Struct):
    type: str
    name: str = ""
    compute_data_type: str = "unset"
    inputs: Json = {}
    outputs: Json = {}
    parameters: Json = {}


def read_node(entry: Json, position: int, compute_type: str) -> Node:
    with blamed_on(node_label(str(entry.get("name") or ""), position)):
        if entry.get("type") not in tuple(_KINDS):
            raise InvalidArgumentError(f"tridnn has no node of type {entry.get('type')!r}; it has {', '.join(_KINDS)}")
        fields = converted(entry, _Node)
        kind, entry = _KINDS[fields.type], entry | msgspec.structs.asdict(fields)
        own: dict[str, Any] = {**kind.fields, **read_settings(kind.node, entry)}
        node = kind.node(
            name=fields.name,
            position=position,
            inputs=_read_uids(entry if kind.is_flat else fields.inputs, kind.inputs),
            outputs=_read_uids(entry if kind.is_flat else fields.outputs, kind.outputs),
            compute_dtype=dtype_named(fields.compute_data_type, compute_type),
            **own,
        )
        understood = _body(node, kind._replace(omits_unused=False))
        other_keys = without(entry, {*_Node.__struct_fields__, *understood})
        refuse_keys(other_keys, lambda key: is_reference(key) or key in NESTED_SETTINGS)
        _check_nothing_is_ignored(fields, understood)
        return replace(node, other_keys=other_keys)


def write_node(node: Node) -> Json:
    type_name, kind = next((name, kind) for name, kind in _KINDS.items() if _describes(kind, node))
    header = {"name": node.name, "type": type_name, "compute_data_type": TYPE_NAMES[node.compute_dtype]}
    return {**header, **_body(node, kind), **implied_keys(node), **node.other_keys}


def _describes(kind: _Kind, node: Node) -> bool:
    has_fields = type(node) is kind.node and all(getattr(node, key) == value for key, value in kind.fields.items())
    return has_fields and node.inputs.keys() <= _keys(kind.inputs).keys()


def _keys(roles: str) -> dict[str, str]:
    return {role: f"{role}_tensor_uid" for role in roles.replace("?", "").split()}


def _read_uids(entry: Json, roles: str) -> dict[str, int]:
    uids = {}
    for role, key in _keys(roles).items():
        if entry.get(key) is not None:
            with blamed_on(key):
                uids[role] = converted(entry[key], int)
        elif role in roles.split():
            raise InvalidArgumentError(f"an operand is missing: {key} is not set")
    return uids


def _body(node: Node, kind: _Kind) -> dict[str, Any]:
    inputs, outputs = (
        {key: uids.get(role) for role, key in _keys(roles).items() if role in uids or not kind.omits_unused}
        for roles, uids in ((kind.inputs, node.inputs), (kind.outputs, node.outputs))
    )
    return with_settings(node, inputs | outputs if kind.is_flat else {"inputs": inputs, "outputs": outputs})


def _check_nothing_is_ignored(fields: _Node, understood: Mapping[str, Any]) -> None:
    """Refuses a misspelt or misplaced setting, which would otherwise give the result of another graph."""
    for part in ("inputs", "outputs", "parameters"):
        for key, value in without(getattr(fields, part), understood.get(part, ())).items():
            if value is not None:
                raise InvalidArgumentError(f"{fields.type} has no {key!r} among its {part}")
