"""The steps of `quantize`: trace, fold, calibrate, choose the layers, and measure their errors."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from tridnn.core import compat
from tridnn.core.errors import InvalidArgumentError, NoSolverError
from tridnn.core.tensors import EIGHT_BIT_NAMES, REAL_DTYPE_NAMES
from tridnn.dropin.conversion import convert
from tridnn.dropin.quantization import chaining, folding, restoring
from tridnn.dropin.quantization.calibration import Observer
from tridnn.dropin.quantization.layers import FoldedConv, QuantizedConv
from tridnn.runtime.devices import target_of

Hook = Callable[[Any, tuple[Tensor, ...], Tensor], None]


class LayerRow(NamedTuple):
    name: str  # of the convolution in the original model
    dtype: torch.dtype  # of what it multiplies
    error: float | None  # that it adds on the calibration batches, as a fraction of its output's root mean square
    effect: float | None  # how far it alone moves the model's outputs, measured as their error is
    refusal: str | None  # why it is not in 8 bits


@dataclass(frozen=True, repr=False)
class QuantizationReport:
    """A row for each convolution. It prints as a table."""

    layers: tuple[LayerRow, ...]
    error: float  # of the model's outputs on the first calibration batch, as a fraction of their standard deviation

    def __repr__(self) -> str:
        width = max((len(row.name) for row in self.layers), default=0)
        count = sum(not row.refusal for row in self.layers)
        lines = [f"{count} of {len(self.layers)} convolutions run in 8 bits. The outputs' error is {self.error:.2%}."]
        for name, dtype, error, effect, refusal in self.layers:
            remark = refusal or f"error {error:.2%}, effect {effect:.2%}"
            lines.append(f"{name:{width}}  {REAL_DTYPE_NAMES[dtype]}  {remark}")
        return "\n".join(lines)


class QuantizedModel(nn.Module):
    """What `quantize` returns."""

    error: Tensor

    def __init__(self, model: nn.Module, dtype: torch.dtype, error: Tensor) -> None:
        super().__init__()
        self.model, self._narrow_dtype = model, dtype
        self.register_buffer("error", error)

    def forward(self, *arguments: object, **keywords: object) -> Any:
        return self.model(*arguments, **keywords)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        restoring.follow_choices(self.model, self._narrow_dtype, state_dict, f"{prefix}model")
        super()._load_from_state_dict(state_dict, prefix, *others)

    def report(self) -> QuantizationReport:
        """Each convolution's dtype, and its error or why it is not in 8 bits."""
        rows = []
        for layer in self.modules():
            if isinstance(layer, QuantizedConv):
                rows.append(LayerRow(layer.name, layer.dtype, float(layer.error), float(layer.effect), None))
            elif isinstance(layer, FoldedConv):
                rows.append(LayerRow(layer.name, layer.weight.dtype, None, None, layer.refusal))
        return QuantizationReport(tuple(rows), float(self.error))


def quantize(
    model: nn.Module,
    calibration_batches: Iterable[object],
    dtype: torch.dtype = torch.int8,
    *,
    keep: Collection[str] = (),
    tolerance: float = 0.1,
) -> QuantizedModel:
    """Returns a copy of `model` for inference, whose convolutions run in 8 bits where they gain by it.

    calibration_batches: typical inputs. Each is a tensor, a tuple of arguments or a dict of keyword arguments.
    dtype: torch.int8, torch.float8_e4m3fn or torch.float8_e5m2.
    keep: the names of layers or blocks that stay in the model's own dtype.
    tolerance: so does a layer that alone moves the outputs by more than this fraction of their standard deviation.
    """
    batches = _listed("calibration_batches", calibration_batches, (Tensor, Mapping))
    keep = _listed("keep", keep, (str,))
    _check_model(model)
    _check_arguments(model, batches, dtype, keep)
    if not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise InvalidArgumentError(f"tolerance must be a number that is not negative, not {tolerance!r}")
    with torch.inference_mode(False), torch.no_grad():
        model = _folded(model, batches[0], keep)
        graphs = [each for each in model.modules() if isinstance(each, fx.GraphModule)]
        layers = [layer for graph in graphs for layer in chaining.calls_of(FoldedConv, graph).values()]
        observers = _calibrate(model, layers, batches)
        twins = {}
        for chosen in map(chaining.choose, graphs):
            for node, layer in chosen.items():
                twins[layer] = QuantizedConv(layer, observers[layer], dtype)
                twins[layer].writes_8_bits = chaining.passes_8_bits(node, chosen)
        expected = _flat_outputs(model, batches[0])
        _measure_errors(model, twins, batches)
        _measure_effects(model, twins, batches[0], expected)
        if tolerance < torch.inf and any(twin.effect.isnan() for twin in twins.values()):
            cause = "the first batch gives no floating-point outputs, or their number changes"
            warnings.warn(f"quantize cannot hold every layer to `tolerance`: {cause}", stacklevel=2)
        for layer, twin in twins.items():
            if twin.effect > tolerance:
                layer.refusal = "alone it would move the outputs by more than `tolerance`"
        for graph in graphs:
            for node, layer in chaining.choose(graph).items():
                setattr(graph, str(node.target), twins[layer])
            chaining.rewire(graph)
        error = _distance(_flat_outputs(model, batches[0]), expected)
    return QuantizedModel(convert(model), dtype, error).eval().requires_grad_(False)


def _listed(name: str, given: object, single: tuple[type, ...]) -> list[Any]:
    if isinstance(given, single):
        return [given]
    if not isinstance(given, Iterable):
        raise InvalidArgumentError(f"{name} must be a list or another iterable, not {given!r}")
    return list(given)


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise InvalidArgumentError(f"quantize takes a torch.nn.Module, not a {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule) or any(map(compat.is_compiled, model.modules())):
        raise InvalidArgumentError("the model is compiled or scripted: quantize it first, and compile the result")
    if any(isinstance(each, QuantizedModel) for each in model.modules()):
        raise InvalidArgumentError("the model is already quantised")
    for name, weight in model.named_parameters():
        if weight.is_meta:
            raise InvalidArgumentError(f"calibration needs values, and {name!r} is on the meta device")
        if weight.dtype == torch.float64 and weight.dim() > 2:
            raise InvalidArgumentError(f"quantize takes filters of 16 or 32 bits, and {name!r} is float64")


def _check_arguments(model: nn.Module, batches: Sequence[object], dtype: torch.dtype, keep: Collection[str]) -> None:
    if dtype not in EIGHT_BIT_NAMES:
        raise InvalidArgumentError(f"dtype must be one of {', '.join(map(str, EIGHT_BIT_NAMES))}, not {dtype!r}")
    if not batches:
        raise InvalidArgumentError("quantize needs at least one calibration batch")
    if unknown := set(keep) - dict(model.named_modules(remove_duplicate=False)).keys():
        raise InvalidArgumentError(f"keep names {min(unknown)!r}, and the model has no such layer")
    for device in {parameter.device for parameter in model.parameters()}:
        if refusal := target_of(device).dtype_refusal(dtype):
            raise NoSolverError(refusal)


def _run(model: nn.Module, batch: Any) -> Any:
    """On copies of the tensors, since each batch runs several times and a model may write to its input."""

    def copied(value: object) -> object:
        return value.clone() if isinstance(value, Tensor) else value

    if isinstance(batch, Mapping):
        return model(**{name: copied(value) for name, value in batch.items()})
    return model(*map(copied, batch if isinstance(batch, tuple | list) else [batch]))


def _copied(model: nn.Module) -> nn.Module:
    """`weight_norm` keeps a result of autograd on its layer, which `deepcopy` would refuse."""
    attributes = [each for layer in model.modules() for each in vars(layer).values() if isinstance(each, Tensor)]
    return copy.deepcopy(model, {id(each): each.detach().clone() for each in attributes if each.grad_fn}).eval()


def _folded(original: nn.Module, batch: object, keep: Collection[str]) -> nn.Module:
    """A trace can be wrong in silence, so it has to give the model's own results. If not, each layer stands alone."""
    model = _copied(original)
    try:
        expected = _tensors_in(_run(model, batch))
    except Exception as error:
        error.add_note("The model itself fails on the first calibration batch. A batch holds arguments, and no labels.")
        raise
    try:
        model = folding.traced(model, keep, whole=True)
        with folding.watching_additions(model) as broadcasts:
            torch.testing.assert_close(_tensors_in(_run(model, batch)), expected, rtol=1e-2, atol=1e-4, equal_nan=True)
    except (AssertionError, AttributeError, RuntimeError, TypeError):
        model, broadcasts = folding.traced(_copied(original), keep, whole=False), set()
        try:
            _run(model, batch)
        except AttributeError as error:
            raise InvalidArgumentError(f"the model looks into a layer: name that layer in `keep` ({error})") from error
        warnings.warn("the model's trace gives other results, so quantize fuses no layers", stacklevel=3)
    folding.fold_convolutions(model, broadcasts, keep)
    return model


def _tensors_in(result: object) -> list[Tensor]:
    tensors = []
    for leaf in compat.tree_leaves(result):
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
        elif is_dataclass(leaf):
            tensors += _tensors_in([getattr(leaf, field.name) for field in fields(leaf)])
    return tensors


def _flat_outputs(model: nn.Module, batch: object) -> Tensor:
    outputs = [each.flatten().float().cpu() for each in _tensors_in(_run(model, batch)) if each.is_floating_point()]
    return torch.cat(outputs) if outputs else torch.zeros(0)


def _distance(found: Tensor, expected: Tensor) -> Tensor:
    """Against their spread, since logits can share an offset that means nothing and would hide the error."""
    is_finite = expected.isfinite()  # a masked logit is not
    if len(found) != len(expected) or not is_finite.any():  # such as a detector's boxes
        return torch.tensor(torch.nan)
    found, expected = found[is_finite], expected[is_finite]
    error = (found - expected).norm().nan_to_num(torch.inf, torch.inf)
    return error / ((expected - expected.mean()).norm() or expected.norm() or 1)


def _watch(model: nn.Module, layers: Iterable[nn.Module], hook: Hook, batches: Sequence[object]) -> None:
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(hook))
        for batch in batches:
            _run(model, batch)


def _calibrate(model: nn.Module, layers: Sequence[FoldedConv], batches: Sequence[object]) -> dict[FoldedConv, Observer]:
    """A layer that does not run gets a refusal, and no observer."""
    observers: dict[FoldedConv, Observer] = {}

    def observe(layer: FoldedConv, inputs: tuple[Tensor, ...], y: Tensor) -> None:
        if y.numel():
            observer = observers.setdefault(layer, Observer(rank=layer.weight.dim() - 2))
            observer.add(inputs[0], y)
            if not (observer.input.is_finite and observer.output.is_finite):
                raise InvalidArgumentError(f"a calibration batch brings a NaN or an infinity to {layer.name!r}")

    _watch(model, layers, observe, batches)
    for layer in layers:
        if layer not in observers:
            layer.refusal = "no calibration batch reached it"
    return observers


def _measure_errors(model: nn.Module, twins: Mapping[FoldedConv, QuantizedConv], batches: Sequence[object]) -> None:
    """Runs each 8-bit layer beside its wide twin, on the twin's input. So no layer bears the errors of those before."""
    squares = {layer: torch.zeros(2, dtype=torch.float64, device=layer.weight.device) for layer in twins}

    def compare(layer: FoldedConv, inputs: tuple[Tensor, ...], expected: Tensor) -> None:
        y = twins[layer].on_wide(*inputs).float()
        squares[layer] += torch.stack([(y - expected).square().sum(), expected.float().square().sum()])

    _watch(model, twins, compare, batches)
    for layer, (error, signal) in squares.items():
        twins[layer].error.copy_((error / signal.clamp(min=1e-30)).sqrt())


def _measure_effects(
    model: nn.Module, twins: Mapping[FoldedConv, QuantizedConv], batch: object, expected: Tensor
) -> None:
    """Runs the model with one 8-bit layer at a time. A small error can grow on its way to the outputs."""

    def replace(layer: FoldedConv, inputs: tuple[Tensor, ...], y: Tensor) -> Tensor:
        return y.copy_(twins[layer].on_wide(*inputs))

    for layer, twin in twins.items():
        with layer.register_forward_hook(replace):
            twin.effect.copy_(_distance(_flat_outputs(model, batch), expected))
