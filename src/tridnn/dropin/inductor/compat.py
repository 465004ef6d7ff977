"""The private names of PyTorch's compiler that the passes use. It takes seconds to import, so core/ must not."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch._aot_autograd.schemas import OutputType
from torch._guards import TracingContext
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.pattern_matcher import stable_topological_sort as sort_topologically
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

__all__ = ["CustomGraphPass", "config", "sort_topologically"]

log_api_usage = torch._C._log_api_usage_once  # torchvision's operators leave it in the graph


def has_own_memory(value: Tensor) -> bool:
    """Whether it stands for a plain strided tensor, and not for a subclass or one that torch.func has wrapped."""
    return type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested


def shares_memory(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage()._cdata == other.untyped_storage()._cdata


def has_known_sizes(value: Tensor) -> bool:
    """Whether no size depends on data."""
    return not has_free_unbacked_symbols(value)


def are_known_equal(one: Sequence[int], other: Sequence[int]) -> bool:
    return len(one) == len(other) and all(statically_known_true(a == b) for a, b in zip(one, other, strict=True))


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def can_evaluate_again(node: fx.Node) -> bool:
    """To evaluate a node whose sizes depend on data would make new symbols."""
    is_operator = isinstance(node.target, torch._ops.OpOverload) or node.target is operator.getitem
    has_values = all("val" in each.meta for each in node.all_input_nodes)
    return is_operator and has_values and "unbacked_bindings" not in node.meta


@contextmanager
def evaluating_fakes() -> Iterator[None]:
    with V.fake_mode, enable_python_dispatcher():
        yield


def restores_output_strides(graph: fx.Graph) -> bool:
    """Inductor does so in a whole graph, but not for an intermediate result of which outputs are rebuilt as views."""
    metadata = getattr(TracingContext.try_get(), "fw_metadata", None)
    if not (metadata and config.keep_output_stride and "original_output_strides" in graph.output_node().meta):
        return False
    plain = (OutputType.non_alias, OutputType.unsafe_view_alias, OutputType.alias_of_input, OutputType.is_input)
    return all(output.output_type in plain for output in metadata.output_info)
