"""QUANTIZE keeps its input's memory format, so that the kernel sees two vectors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tridnn.bindings.dispatcher import Operator
from tridnn.bindings.op import Meta, Specs, Tensors
from tridnn.core.errors import InvalidArgumentError
from tridnn.core.options import Env
from tridnn.core.tensors import TensorSpec, rounded_to
from tridnn.ops.quantize.problem import QuantizeProblem


class Inputs(NamedTuple):
    x: Tensor
    scale: Tensor


class Quantize(NamedTuple):
    dtype: torch.dtype


def _infer(t: Inputs, attrs: Quantize) -> dict[str, Meta]:
    if t.scale.dtype != torch.float32 or t.scale.dim():
        raise InvalidArgumentError(f"scales must be float32, not {t.scale.dtype}, and this one a scalar")
    return {"y": Meta.like(t.x)._replace(dtype=attrs.dtype)}


def _problems(specs: Specs, attrs: Quantize, env: Env) -> list[QuantizeProblem]:
    return [QuantizeProblem(replace(specs["x"], shape=(specs["x"].numel,), strides=(1,)), attrs.dtype)]


def _eager(t: Inputs, attrs: Quantize) -> Tensors:
    return [rounded_to(t.x.float() * (1 / t.scale), attrs.dtype)]


def _without_gaps(launch: Callable[[Inputs, Quantize], Tensors], t: Inputs, attrs: Quantize) -> Tensors:
    spec = TensorSpec.of(t.x)
    return launch(t if spec.span == spec.numel and not spec.overlaps_itself else t._replace(x=t.x.clone()), attrs)


QUANTIZE: Operator[Inputs, Quantize] = Operator(
    "quantize", Inputs, Quantize, _infer, _problems, _eager, stage=_without_gaps
)
