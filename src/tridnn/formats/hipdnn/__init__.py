"""Reads and writes hipDNN's JSON form of a graph.

Unknown keys of the graph, a tensor or a node are kept and written back, unless they would change the result.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

import msgspec
import torch

from tridnn.core.errors import InvalidArgumentError
from tridnn.formats.hipdnn.fields import TYPE_NAMES, Json, converted, is_reference, refuse_keys, without
from tridnn.formats.hipdnn.nodes import read_node, write_node
from tridnn.formats.hipdnn.tensors import read_tensor, tensor_label, write_tensor
from tridnn.ir.blame import blamed_on
from tridnn.ir.nodes.node import Node
from tridnn.ir.tensors import GraphTensor
from tridnn.ir.validation import MAX_NODES

MAX_JSON_BYTES = 8 * 2**20


class _Graph(msgspec.Struct):
    tensors: list[Json]
    nodes: list[Json]
    name: str = ""
    compute_data_type: str = "unset"
    io_data_type: str = "unset"
    intermediate_data_type: str = "unset"


def read(text: str | bytes) -> tuple[Json, list[GraphTensor], list[Node]]:
    """Returns the graph's own keys, its tensors and its nodes."""
    if not isinstance(text, str | bytes | bytearray):
        raise InvalidArgumentError(f"a graph is read from the text of its JSON, not from a {type(text).__name__}")
    data = text.encode(errors="replace") if isinstance(text, str) else text
    if len(data) > MAX_JSON_BYTES:
        raise InvalidArgumentError(f"a graph's JSON may have at most {MAX_JSON_BYTES} bytes, and this has {len(data)}")
    try:
        document = json.loads(data)  # from bytes, so that a byte order mark is understood
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"the graph is not valid JSON: {error}") from None
    with blamed_on("the graph"):
        graph = converted(document, _Graph)
    if len(graph.nodes) > MAX_NODES:
        raise InvalidArgumentError(f"a graph may have at most {MAX_NODES} nodes, and this has {len(graph.nodes)}")
    # Nodes come first: where tridnn lacks both a node and the type of one of its tensors, the node says more.
    nodes = [read_node(entry, position, graph.compute_data_type) for position, entry in enumerate(graph.nodes)]
    for entry in graph.tensors:  # likewise, a ragged tensor says more than the type of its offsets
        with blamed_on(tensor_label(entry)):
            refuse_keys(entry, is_reference)
    tensors = [read_tensor(entry, graph.io_data_type, graph.intermediate_data_type) for entry in graph.tensors]
    return without(document, ("tensors", "nodes")), tensors, nodes


def write(header: Mapping[str, object], tensors: Sequence[GraphTensor], nodes: Sequence[Node]) -> str:
    def first_type(virtual: bool) -> str:
        dtypes = (tensor.dtype for tensor in tensors if tensor.virtual == virtual and tensor.is_float)
        return TYPE_NAMES[next(dtypes, torch.float32)]

    types = {
        "compute_data_type": "float",
        "io_data_type": first_type(False),
        "intermediate_data_type": first_type(True),
    }
    lists = {"tensors": [*map(write_tensor, tensors)], "nodes": [*map(write_node, nodes)]}
    return json.dumps({"name": "", **types, **header, **lists}, indent=2) + "\n"
