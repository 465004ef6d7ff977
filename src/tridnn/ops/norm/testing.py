"""What normalisation solvers are verified and timed against: test inputs, the float64 reference and PyTorch's call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tridnn.core.epilogue import Activation
from tridnn.core.test_inputs import TestInputs, real_values
from tridnn.ops.norm.problem import MASK_BITS, Normalization, NormProblem

Operands = Mapping[str, Tensor]

_SAMPLES = (
    "bf16 batch x=3x24x5x7:last weight=24:fp32 bias=24:fp32 activation=relu",
    "fp16 group x=2x12x5x7 weight=12 bias=12 groups=3",
)


def samples() -> Sequence[NormProblem]:
    return [NormProblem.from_words([way, *layer.split()]) for layer in _SAMPLES for way in ("forward", "backward")]


def reference(problem: NormProblem, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    evaluate = forward if problem.direction == "forward" else backward
    operands = {name: tensor.double() for name, tensor in zip(problem.inputs, inputs, strict=True)}
    outputs = evaluate(problem.layer, operands)
    return [outputs[name] for name in problem.outputs]


def forward(layer: Normalization, operands: Operands) -> dict[str, Tensor]:
    outputs = {}
    if layer.statistics != "running":
        values = _in_sets(layer, operands["x"])
        variance, mean = torch.var_mean(values, (0, 2), correction=0)
        outputs = {"mean": mean, "invstd": (variance + layer.eps).rsqrt()}
        if "running_mean" in operands:
            count = values.numel() / mean.numel()
            outputs["new_running_mean"] = operands["running_mean"].lerp(mean, layer.momentum)
            outputs["new_running_var"] = operands["running_var"].lerp(variance * count / (count - 1), layer.momentum)
    z = _preactivation(layer, {**operands, **outputs})
    if layer.masked:
        bits = (_times_slope(layer, torch.ones_like(z), z) == 1).unflatten(1, (-1, MASK_BITS))
        outputs["mask"] = sum((bits[:, :, bit] * 2.0**bit for bit in range(MASK_BITS)), z.new_zeros(()))
    return outputs | {"y": Activation.parse(layer.activation)(z)}


def _times_slope(layer: Normalization, dy: Tensor, z: Tensor) -> Tensor:
    with torch.inference_mode(False), torch.enable_grad():
        z = z.clone().requires_grad_()
        return torch.autograd.grad(Activation.parse(layer.activation)(z), z, dy.clone())[0]


def backward(layer: Normalization, operands: Operands) -> dict[str, Tensor]:
    if layer.masked:
        bits = torch.stack([operands["mask"] // 2**bit % 2 for bit in range(MASK_BITS)], 2).flatten(1, 2)
        slope = Activation.parse(layer.activation).slope
        dz = torch.where(bits == 1, operands["dy"], operands["dy"] * slope if slope else 0)
    else:
        dz = _times_slope(layer, operands["dy"], _preactivation(layer, operands))
    x_hat, invstd = _standardized(layer, operands)
    grad = _in_sets(layer, dz * _along_channels(operands["weight"], dz) if "weight" in operands else dz)
    if layer.statistics != "running":
        grad = grad - grad.mean((0, 2), keepdim=True) - x_hat * (grad * x_hat).mean((0, 2), keepdim=True)
    others = [0, *range(2, dz.dim())]
    dweight = (dz * x_hat.reshape(dz.shape)).sum(others)
    return {"dx": (grad * invstd).reshape(dz.shape), "dweight": dweight, "dbias": dz.sum(others), "dresidual": dz}


def _in_sets(layer: Normalization, tensor: Tensor) -> Tensor:
    """Reshapes to three dimensions, so that statistics reduce over the first and the last."""
    leading = (1, tensor.shape[0] * layer.groups) if layer.statistics == "group" else tensor.shape[:2]
    return tensor.reshape(*leading, -1)


def _along_channels(vector: Tensor, like: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (like.dim() - 2))


def _standardized(layer: Normalization, operands: Operands) -> tuple[Tensor, Tensor]:
    if "invstd" not in operands:
        mean, invstd = operands["running_mean"], (operands["running_var"] + layer.eps).rsqrt()
    else:
        mean, invstd = operands["mean"], operands["invstd"]
    return (_in_sets(layer, operands["x"]) - mean[:, None]) * invstd[:, None], invstd[:, None]


def _preactivation(layer: Normalization, operands: Operands) -> Tensor:
    z = _standardized(layer, operands)[0].reshape(operands["x"].shape)
    z = z * _along_channels(operands["weight"], z) if "weight" in operands else z
    z = z + _along_channels(operands["bias"], z) if "bias" in operands else z
    return z + operands["residual"] if "residual" in operands else z


def test_inputs(problem: NormProblem, generator: torch.Generator) -> Iterator[TestInputs]:
    operands = real_operands(problem, generator)
    if (
        problem.direction == "forward"
        and problem.layer.statistics != "running"
        and problem.x.numel >= 64 * problem.sets
    ):
        far = operands | {"x": operands["x"] + (60 if problem.x.dtype == torch.bfloat16 else 1000)}
        yield TestInputs("data far from zero", list(clear_of_kinks(problem, far).values()), 8 * tolerance(problem))
    yield TestInputs("real data", list(clear_of_kinks(problem, operands).values()), tolerance(problem))


def tolerance(problem: NormProblem) -> float:
    return 2**-40 if problem.x.dtype == torch.float64 else 2**-13


def real_operands(problem: NormProblem, generator: torch.Generator) -> dict[str, Tensor]:
    operands = {name: real_values(spec, generator) for name, spec in problem.inputs.items() if name != "mask"}
    operands |= {name: operands[name].abs() + 0.5 for name in ("running_var", "invstd") if name in operands}
    if "weight" in operands:
        operands["weight"] += operands["weight"].sign() / 2  # so that x moves each preactivation
    operands["x"] += 2  # so that no sum is small by chance
    if problem.direction == "backward":
        operands["dy"] += 0.5
    if "mask" in problem.inputs:
        operands["mask"] = problem.inputs["mask"].empty(generator.device).random_(generator=generator)
    return operands


def clear_of_kinks(problem: NormProblem, operands: Operands) -> dict[str, Tensor]:
    """Moves each preactivation away from where a rounding would decide the derivative."""
    layer, operands = problem.layer, dict(operands)
    if layer.masked == (problem.direction == "forward"):
        wide = {name: tensor.double() for name, tensor in operands.items()}
        z = _preactivation(layer, wide | forward(layer, wide) if layer.masked else wide)
        moved = "residual" if "residual" in operands else "x"
        for kink in problem.activation.kinks:
            operands[moved] = operands[moved] + ((z - kink).abs() < 2**-10) * (operands[moved].abs() / 4 + 0.25)
    return operands


def vendor_call(problem: NormProblem, inputs: Sequence[Tensor]) -> Callable[[], object] | None:
    layer, operands = problem.layer, dict(zip(problem.inputs, inputs, strict=True))
    if layer.statistics == "running" and "running_var" not in operands:
        return None
    x, weight, bias, activation = operands["x"], operands.get("weight"), operands.get("bias"), problem.activation
    running = [operands[name].clone() if name in operands else None for name in ("running_mean", "running_var")]
    training = layer.statistics != "running"
    if layer.statistics == "group":  # PyTorch's takes one dtype
        weight, bias = (tensor if tensor is None else tensor.to(x.dtype) for tensor in (weight, bias))

    def run_forward() -> Tensor:
        if layer.statistics == "group":
            y = functional.group_norm(x, layer.groups, weight, bias, layer.eps)
        else:
            y = functional.batch_norm(x, running[0], running[1], weight, bias, training, layer.momentum, layer.eps)
        return activation(y.add_(operands["residual"]) if "residual" in operands else y)

    if "dy" not in operands:
        return run_forward
    if "residual" in operands or activation != Activation():
        return None
    aten, dy = torch.ops.aten, operands["dy"]
    needs_grad = [True] + [layer.parameter_gradients and weight is not None] * 2
    if layer.statistics == "group":
        saved = [operands[name].to(x.dtype).view(-1, layer.groups) for name in ("mean", "invstd")]
        sizes = (*x.shape[:2], x[0, 0].numel(), layer.groups)
        return lambda: aten.native_group_norm_backward(
            dy.contiguous(), x.contiguous(), *saved, weight, *sizes, needs_grad
        )
    saved = [operands.get(name, x.new_empty(0, dtype=torch.float32)) for name in ("mean", "invstd")]
    return lambda: aten.native_batch_norm_backward(dy, x, weight, *running, *saved, training, layer.eps, needs_grad)
