"""A plain PyTorch evaluation of a graph's JSON, by hipDNN's definitions. It shares nothing with tridnn."""

import json
import math

import torch
from torch.nn import functional

DTYPES = {"half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32, "double": torch.float64}
EXACT_DTYPES = {"int32": torch.int32, "int64": torch.int64, "boolean": torch.bool}
FP8_DTYPES = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
BINARY = {"add": torch.add, "sub": torch.sub, "mul": torch.mul, "div": torch.div}
BINARY |= {"min_op": torch.minimum, "max_op": torch.maximum}
UNARY = {"abs": torch.abs, "neg": torch.neg, "exp": torch.exp, "identity": torch.clone}
COMPARISONS = {f"cmp_{name}": getattr(torch, name) for name in ("eq", "ge", "gt", "le", "lt")} | {"cmp_neq": torch.ne}
OTHER_UNARY = ("ceil", "floor", "erf", "log", "reciprocal", "rsqrt", "sqrt", "sin", "tan", "logical_not")
OTHERS = {name: getattr(torch, name) for name in (*OTHER_UNARY, "logical_and", "logical_or")} | COMPARISONS
OTHERS |= {"add_square": lambda a, b: a + b**2, "binary_select": lambda a, b, mask: a.where(mask.bool(), b)}
REDUCTIONS = {
    "add": torch.sum,
    "mul": torch.prod,
    "min": torch.amin,
    "max": torch.amax,
    "amax": lambda x, dim: x.abs().amax(dim),
    "avg": torch.mean,
    "norm1": lambda x, dim: x.abs().sum(dim),
    "norm2": lambda x, dim: x.square().sum(dim).sqrt(),
    "mul_no_zeros": lambda x, dim: x.where(x != 0, 1).prod(dim),
}


def _relu(x, relu_lower_clip=0.0, relu_upper_clip=torch.inf, relu_lower_clip_slope=0.0):
    leaky = functional.leaky_relu(x - relu_lower_clip, relu_lower_clip_slope) + relu_lower_clip
    return torch.where(x <= relu_upper_clip, leaky, relu_upper_clip)


ACTIVATIONS = {
    "relu": _relu,
    "elu": lambda x, elu_alpha=1.0: functional.elu(x, elu_alpha),
    "gelu": functional.gelu,
    "gelu_approx_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "softplus": lambda x, softplus_beta=1.0: functional.softplus(x, softplus_beta),
    "swish": lambda x, swish_beta=1.0: x * torch.sigmoid(swish_beta * x),
    "tanh": torch.tanh,
}


def _uids(entry):
    found = {key.removesuffix("_tensor_uid"): uid for key, uid in entry.items() if key.endswith("_tensor_uid")}
    return {role: uid for role, uid in found.items() if isinstance(uid, int) and role != "axis"}


def outputs_of(node):
    if "outputs" in node:
        return _uids(node["outputs"])
    written = ("dx",) if node["type"] == "ResampleBwdAttributes" else ("y", "index", "out")
    return {role: uid for role, uid in _uids(node).items() if role in written}


def inputs_of(node):
    found = _uids(node.get("inputs", node))
    return {role: uid for role, uid in found.items() if role not in outputs_of(node)}


def evaluate(text, given):
    """Every tensor that a node writes, by uid, in float64 and on the CPU."""
    document = json.loads(text)
    tensors = {each["uid"]: each for each in document["tensors"]}
    writers = {uid: node for node in document["nodes"] for uid in outputs_of(node).values()}
    values = {uid: tensor.double().cpu() for uid, tensor in given.items() if uid not in writers}
    for uid, each in tensors.items():
        if "value" in each:
            dtype = (DTYPES | EXACT_DTYPES)[each["data_type"]]
            values[uid] = torch.full(each["dims"], each["value"], dtype=dtype).double()

    def value(uid):
        if uid not in values:
            node, outputs = writers[uid], outputs_of(writers[uid])
            operands = {role: value(each) for role, each in inputs_of(node).items()}
            definition = next(each for prefix, each in _DEFINITIONS.items() if node["type"].startswith(prefix))
            found = definition(node, tensors[uid]["dims"], operands)
            for role, each in outputs.items():
                result = found[role] if isinstance(found, dict) else found
                values[each] = _stored(result.detach().reshape(tensors[each]["dims"]), tensors[each]["data_type"])
        return values[uid]

    return {uid: value(uid) for uid in writers}


def _stored(values, data_type):
    if data_type == "int8":
        return values.double().round().clamp(-128, 127)
    if dtype := FP8_DTYPES.get(data_type):
        return values.double().clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype).double()
    return values.to(EXACT_DTYPES.get(data_type, torch.float64)).double()


def _gradient(function, at, dy):
    at = at.detach().clone().requires_grad_()
    return torch.autograd.grad(function(at), at, dy)[0]


def _pointwise(node, dims, operands):
    operation, axis = node["inputs"]["operation"], node["inputs"].get("axis_tensor_uid")
    operands = [operands[role] for role in sorted(operands)]
    if operation == "gen_index":
        return torch.meshgrid([*map(torch.arange, dims)], indexing="ij")[axis]
    if operation in BINARY | UNARY | OTHERS:
        return (BINARY | UNARY | OTHERS)[operation](*operands)
    activation = ACTIVATIONS[operation[:-4]]
    parameters = {key: each for key, each in node["inputs"].items() if each is not None and "uid" not in key}
    del parameters["operation"]
    if operation.endswith("_fwd"):
        return activation(*operands, **parameters)
    dy, x = torch.broadcast_tensors(*operands)
    return _gradient(lambda x: activation(x, **parameters), x, dy)


def _convolution(operands, dims, pre_padding, post_padding, stride, dilation, conv_mode):
    def forward(x, w):
        amounts = [amount for pair in reversed([*zip(pre_padding, post_padding, strict=True)]) for amount in pair]
        w = w.flip(list(range(2, w.dim()))) if conv_mode == "CONVOLUTION" else w
        convolve = getattr(functional, f"conv{len(stride)}d")
        return convolve(functional.pad(x, amounts), w, None, stride, 0, dilation, x.shape[1] // w.shape[1])

    x, w, dy, blank = *map(operands.get, ("x", "w", "dy")), torch.zeros(dims, dtype=torch.float64)
    if dy is None:
        return forward(x, w)
    return _gradient((lambda x: forward(x, w)) if x is None else (lambda w: forward(x, w)), blank, dy)


def _matmul(node, dims, operands):
    a, b = operands["a"], operands["b"]
    for dim in range(-min(a.dim(), b.dim()), -2):
        a, b = (each.repeat_interleave(dims[dim] // each.shape[dim], dim) for each in (a, b))
    return a @ b


def _reduction(node, dims, operands):
    kept = [dim for dim, size in enumerate(dims) if size > 1]
    rows = operands["in"].permute(*kept, *(dim for dim in range(len(dims)) if dim not in kept))
    return REDUCTIONS[node["mode"]](rows.reshape(math.prod(dims), -1), 1)


def _resample(node, dims, operands):
    rank, mode = len(node["window"]), node["resample_mode"]

    def windows(x, padding):
        sides = zip(node["pre_padding"][::-1], node["post_padding"][::-1], strict=True)
        x = functional.pad(x, [amount for pair in sides for amount in pair], value=padding)
        for dim, (size, step) in enumerate(zip(node["window"], node["stride"], strict=True), 2):
            x = x.unfold(dim, size, step)
        return x.flatten(-rank)

    def average(x):
        return windows(x, 0).sum(-1) / windows(torch.ones_like(x), mode == "avgpool_include_padding").sum(-1)

    x = operands.get("x", torch.zeros(dims, dtype=torch.float64))
    if mode != "maxpool":
        return _gradient(average, x, operands["dy"]) if "dy" in operands else average(x)
    if "dy" in operands:  # the padding's index of -1 goes to a place that is cut off
        places, dy = operands["index"].long().flatten(2) + 1, operands["dy"].flatten(2)
        return functional.pad(x.flatten(2), (1, 0)).scatter_add(2, places, dy)[..., 1:]
    y, taps = windows(x, -math.inf if node["padding_mode"] == "neg_inf_pad" else 0).max(-1, keepdim=True)
    pixels = torch.arange(x[0, 0].numel()).view(x.shape[2:]).expand(x.shape)
    return {"y": y, "index": windows(pixels, -1).gather(-1, taps)}


def _norm(node, _, operands):
    x, is_rms, rank = operands["x"], node["type"].startswith("RMS"), operands["x"].dim()
    if node["type"].startswith("Batchnorm"):
        axes = shared = [0, *range(2, rank)]
    else:
        spanned = max(count for count, size in enumerate(operands["scale"].shape[::-1], 1) if size > 1)
        first = rank - node.get("normalized_dim_count", spanned)
        shared, axes = [*range(first)], [*range(first, rank)]

    def operand(role, repeats_along, default=None):
        shape = [1 if dim in repeats_along else size for dim, size in enumerate(x.shape)]
        return operands[role].reshape(shape) if role in operands else default

    mean = operand("mean", axes, 0 if is_rms else x.mean(axes, keepdim=True))
    variance = operand("variance", axes, (x - mean).square().mean(axes, keepdim=True))
    measured = (variance + float(operands.get("epsilon", 1e-5))).rsqrt()
    invstd, scale = operand("inv_rms" if is_rms else "inv_variance", axes, measured), operand("scale", shared)
    x_hat = (x - mean) * invstd
    if "dy" in operands:
        dy = operands["dy"]
        centred = dy * scale - (0 if is_rms else (dy * scale).mean(axes, keepdim=True))
        dx = invstd * (centred - x_hat * (dy * scale * x_hat).mean(axes, keepdim=True))
        return {"dx": dx, "dscale": (dy * x_hat).sum(shared), "dbias": dy.sum(shared)}
    found = {"y": x_hat * scale + operand("bias", shared, 0), "mean": mean, "inv_variance": invstd, "inv_rms": invstd}
    if "momentum" in operands:
        for name, measure in (("mean", mean), ("variance", x.var(axes, keepdim=True))):
            before = operand(f"prev_running_{name}", axes)
            found[f"next_running_{name}"] = before.lerp(measure, operands["momentum"].item())
    return found


_DEFINITIONS = {
    "Pointwise": _pointwise,
    "Convolution": lambda node, dims, operands: _convolution(operands, dims, **node["parameters"]),
    "Matmul": _matmul,
    "Reduction": _reduction,
    "Resample": _resample,
    **dict.fromkeys(("Batchnorm", "Layernorm", "RMSNorm"), _norm),
}
