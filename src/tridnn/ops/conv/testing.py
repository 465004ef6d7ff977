"""What convolution solvers are verified and timed against: test inputs, the float64 reference and PyTorch's call."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from tridnn.core.epilogue import Activation
from tridnn.core.tensors import EIGHT_BIT_NAMES, largest_value, rounded_to
from tridnn.core.test_inputs import TestInputs, real_values, small_integers
from tridnn.ops.conv.geometry import Geometry
from tridnn.ops.conv.problem import OPERANDS, ConvProblem
from tridnn.ops.conv.reference import reference as reference

_INTEGER_VARIANCE = 2.5
_LONGEST_CHAIN = 2**16  # solvers cut longer sums into runs
_GRADIENTS = ("backward_data", "backward_weights", "backward_bias")
_SAMPLE_LAYERS = (
    "bf16 x=2x64x8x8:last w=64x64x3x3:last padding=1",
    "bf16 x=2x64x8x8:last w=64x1x3x3:last padding=1 groups=64",
    "bf16 x=2x64x8x8:last w=64x8x3x3:last padding=1 groups=8",
    "bf16 x=2x3x16x16:last w=64x3x7x7:last stride=2 padding=3",
    "fp16 x=2x64x8x8 w=64x64x3x3 padding=1",
    "fp16 x=2x64x8x8 w=64x1x3x3 padding=1 groups=64",
    "fp16 x=2x64x8x8 w=64x64x1x1",
    "tf32 x=16x32x4x4 w=32x32x3x3 padding=1",
)


def samples() -> Sequence[ConvProblem]:
    return [ConvProblem.from_words([direction, *layer.split()]) for layer in _SAMPLE_LAYERS for direction in OPERANDS]


def test_inputs(problem: ConvProblem, generator: torch.Generator) -> Iterator[TestInputs]:
    """Integers show any misplaced term, and real data shows lost bits."""
    if not problem.epilogue.variance:  # whose root is no integer
        yield integers(problem, generator)
    yield (_quantized_data if problem.is_scaled else _real_data)(problem, generator)


def integers(problem: ConvProblem, generator: torch.Generator) -> TestInputs:
    """Small integers, sparse enough that a sum of eight standard deviations is still exact in the output's dtype."""
    (output,) = problem.outputs.values()
    factors = _factors(problem)
    deviation = (min(2 / torch.finfo(output.dtype).eps, 2**16) if output.dtype.is_floating_point else 128) / 8
    density = min((deviation**2 / _terms(problem)) ** (1 / len(factors)) / _INTEGER_VARIANCE, 1.0)
    inputs = [
        small_integers(spec, generator, density if name in factors else 1.0) for name, spec in problem.inputs.items()
    ]
    return TestInputs(
        "integers", inputs, 0.0 if _keeps_integers(problem.epilogue.activation) else _tolerance(problem), 1.0
    )


def _real_data(problem: ConvProblem, generator: torch.Generator) -> TestInputs:
    """Real values, scaled so that a sum is about one."""
    factors = _factors(problem)
    deviation = _terms(problem) ** (-0.5 / len(factors))
    inputs = [
        real_values(spec, generator, deviation if name in factors else 1.0) for name, spec in problem.inputs.items()
    ]
    if problem.epilogue.variance:
        inputs[list(problem.inputs).index("variance")].abs_().add_(1)
    return TestInputs("real data", inputs, _tolerance(problem), 1.0)


def _quantized_data(problem: ConvProblem, generator: torch.Generator) -> TestInputs:
    """8-bit operands over their whole range, and scales that make a sum about one. Some 8-bit results saturate."""
    operands, output = problem.inputs, problem.result
    deviations = {name: min(largest_value(operands[name].dtype), 128) / 3**0.5 for name in operands}
    deviations = {name: each if operands[name].dtype in EIGHT_BIT_NAMES else 1.0 for name, each in deviations.items()}
    sum_deviation = deviations["x"] * deviations["w"] * math.sqrt(_terms(problem))
    if "scale" in operands and "input_scale" not in operands and operands["scale"].dtype != torch.float16:
        deviations["scale"] = 1 / sum_deviation
    scales = {
        "input_scale": 1 / sum_deviation,
        "residual_scale": 1 / deviations.get("residual", 1),
        "output_scale": 3 / min(largest_value(output.dtype), 448),
    }

    def draw(name: str) -> Tensor:
        values = real_values(replace(operands[name], dtype=torch.float32), generator, deviations[name])
        return rounded_to(values.fill_(scales[name]) if name in scales else values, operands[name].dtype)

    used = {name: scales[name] if name in operands else 1 for name in scales}
    typical = sum_deviation * used["input_scale"] * deviations.get("scale", 1)
    typical = max(typical, deviations.get("residual", 0) * used["residual_scale"], 1) / used["output_scale"]
    return TestInputs("real data", [*map(draw, operands)], _tolerance(problem), typical)


def _factors(problem: ConvProblem) -> list[str]:
    return [name for name in problem.inputs if name not in problem.epilogue.operands]


def _terms(problem: ConvProblem) -> float:
    """The number of terms in the average sum."""
    (output,) = problem.outputs.values()
    return max(problem.flops / len(_factors(problem)) / max(output.numel, 1), 1.0)


def _keeps_integers(activation: Activation) -> bool:
    is_linear_in_pieces = activation.name in ("identity", "relu", "abs")
    return is_linear_in_pieces and all(value.is_integer() for value in activation.parameters.values())


def _tolerance(problem: ConvProblem) -> float:
    """The error of the sum, before it is rounded to the output's dtype."""
    if problem.dtype == torch.int8:
        return 2**-17  # the sum is exact, and the epilogue is in fp32
    if problem.is_scaled:
        return 2**-7  # an fp8 MMA cuts each of up to 128 terms at 2^-13 of the largest partial sum
    if problem.tf32:
        return 2**-8  # each factor is rounded to 11 bits: this is about ten deviations of the sum's error
    if problem.dtype.itemsize == 2:
        return 2**-11  # products are exact, and matrix units round their fp32 sum towards zero
    # Roundings add up like a random walk. At its widest, this is well under the errors that TF32 makes.
    return torch.finfo(problem.dtype).eps * (64 + 4 * math.sqrt(min(_terms(problem), _LONGEST_CHAIN)))


def _padded(x: Tensor, geometry: Geometry) -> Tensor:
    return functional.pad(x, [amount for amount in reversed(geometry.pad_before) for _ in "ab"], geometry.padding_mode)


def vendor_call(problem: ConvProblem, inputs: Sequence[Tensor]) -> Callable[[], object] | None:
    """Returns None where aten's convolution has no such setting."""
    operands = dict(zip(problem.inputs, inputs, strict=True))
    geometry, specs = problem.geometry, (*problem.inputs.values(), *problem.outputs.values())
    is_plain = geometry.pad_before == geometry.pad_after and not geometry.flip
    if not is_plain or problem.is_scaled or any(spec.dtype != problem.dtype for spec in specs):
        return None
    device = next(iter(operands.values())).device
    # A gradient takes only the layout from the operand that it is the gradient of.
    x, w = (operands[name] if name in operands else getattr(problem, name).empty(device) for name in "xw")
    stride, padding, _, dilation, output_padding, groups, transposed, *_ = geometry
    has_zeros = geometry.padding_mode == "zeros"
    settings = (stride, padding if has_zeros else [0] * len(padding), dilation, transposed, output_padding, groups)
    if not has_zeros and problem.direction == "backward_weights":
        x = _padded(x, geometry)  # PyTorch's forward pass has saved this
    if problem.direction != "forward":
        mask = [problem.direction == direction for direction in _GRADIENTS]
        backward = torch.ops.aten.convolution_backward

        def gradient() -> Tensor:
            found = backward(operands["dy"], x, w, problem.y.shape[1:2], *settings, mask)[mask.index(True)]
            return found.add_(operands["residual"]) if "residual" in operands else found

        return gradient

    activation, per_channel = problem.epilogue.activation, (-1,) + (1,) * len(stride)

    def forward() -> Tensor:
        y = torch.ops.aten.convolution(x if has_zeros else _padded(x, geometry), w, None, *settings)
        if "mean" in operands:
            y = functional.batch_norm(
                y, operands["mean"], operands["variance"], operands.get("scale"), operands.get("bias")
            )
        elif "scale" in operands:
            y *= operands["scale"].reshape(per_channel)
        if "bias" in operands and "mean" not in operands:
            y += operands["bias"].reshape(per_channel)
        if "residual" in operands:
            y += operands["residual"]
        return y.relu_() if activation == Activation("relu") else activation(y)

    return forward
