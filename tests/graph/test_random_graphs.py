import json
import random

import pytest
import torch

from support.graphs import assert_runs_like_pytorch
from support.hipdnn_reference import ACTIVATIONS, BINARY, COMPARISONS, REDUCTIONS, UNARY, inputs_of
from tridnn import Graph
from tridnn.core.problem import Problem

NETWORKS = range(100, 140)
PARAMETERS = {
    "relu": [{}, {"relu_upper_clip": 0.5}, {"relu_lower_clip": -0.25, "relu_lower_clip_slope": 0.1}],
    "elu": [{}, {"elu_alpha": 0.5}],
    "softplus": [{}, {"softplus_beta": 2.0}],
    "swish": [{}, {"swish_beta": 1.5}],
}


class RandomGraph:
    """Grows a graph from its latest tensors, so that chains, forks and joins all occur."""

    def __init__(self, seed, dtype):
        self.random, self.dtype, self.graph = random.Random(seed), dtype, Graph()
        self.rank = self.random.choice([1, 2, 2, 3])
        self.results, self.by_products = [], []
        latest = self.input((self.random.randint(1, 2), self.random.choice([2, 4, 6]), *self.per_axis(3, 5)))
        growths = self.growths()
        for index in range(self.random.randint(2, 8)):
            source = self.random.choice(self.results) if self.results and self.random.random() < 0.2 else latest
            latest = self.random.choice(growths if index else growths[:3])(source)
            self.results.append(latest)
        read = {uid for node in self.document["nodes"] for uid in inputs_of(node).values()}
        for uid in self.results + self.by_products:
            if uid not in read or self.random.random() < 0.1:
                self.graph.output(uid, strides=self.strides(self.dims(uid)))

    def growths(self):
        """A graph starts with one of the first three."""
        convolutions = [self.forward, self.forward, self.backward_data, self.backward_weights]
        return convolutions + [self.binary] * 4 + [self.unary] * 3 + [self.gradient]

    @property
    def document(self):
        return json.loads(self.graph.to_json())

    def dims(self, uid):
        return self.graph.tensors[uid].dims

    def per_axis(self, least, most):
        return [self.random.randint(least, most) for _ in range(self.rank)]

    def strides(self, dims):
        strides, step = [0] * len(dims), self.random.choice([1, 1, 1, 2])
        for dim in self.random.sample(range(len(dims)), len(dims)):
            strides[dim], step = step, step * dims[dim]
        return strides

    def input(self, dims, narrow=False):
        dtype = self.random.choice([torch.float16, torch.bfloat16]) if narrow else self.dtype
        return self.graph.tensor(dims, dtype, self.strides(dims))

    def layer(self, x_dims):
        """A filter's dims, settings that suit an input of `x_dims`, and the output's dims."""
        groups = self.random.choice([each for each in (1, 1, 2, x_dims[1]) if x_dims[1] % each == 0])
        stride, dilation, padding = (
            self.per_axis(1, 2),
            self.per_axis(1, 2),
            [*zip(*map(self.per_axis, (0, 0), (2, 1)), strict=True)],
        )
        room = [size + sum(pair) - 1 for size, pair in zip(x_dims[2:], padding, strict=True)]
        taps = [self.random.randint(1, min(3, each // step + 1)) for each, step in zip(room, dilation, strict=True)]
        sizes = [(r - d * (t - 1)) // s + 1 for r, d, t, s in zip(room, dilation, taps, stride, strict=True)]
        filters = groups * self.random.randint(1, 2)
        settings = {"stride": stride, "dilation": dilation, "padding": padding, "flip": self.random.random() < 0.3}
        return (filters, x_dims[1] // groups, *taps), settings, (x_dims[0], filters, *sizes)

    def forward(self, x):
        w_dims, settings, _ = self.layer(self.dims(x))
        return self.graph.conv_forward(x, self.input(w_dims, narrow=self.random.random() < 0.3), **settings)

    def backward_data(self, like):
        w_dims, settings, y_dims = self.layer(self.dims(like))
        return self.graph.conv_backward_data(self.alike(y_dims), self.input(w_dims), self.dims(like), **settings)

    def backward_weights(self, x):
        w_dims, settings, y_dims = self.layer(self.dims(x))
        return self.graph.conv_backward_weights(x, self.alike(y_dims), w_dims, **settings)

    def alike(self, dims):
        return self.random.choice([uid for uid in self.results if self.dims(uid) == dims] or [self.input(dims)])

    def partner(self, uid):
        dims, kind = self.dims(uid), self.random.choice(["channel", "channel", "whole", "some", "scalar"])
        if kind == "scalar":
            return self.graph.scalar(self.random.choice([-1.5, 0.3]), self.dtype)
        if kind == "whole":
            return self.alike(dims)
        kept = [dim == 1 if kind == "channel" else self.random.random() < 0.5 for dim in range(len(dims))]
        dims = [size if keep else 1 for size, keep in zip(dims, kept, strict=True)]
        return self.input(dims[self.random.randint(0, 1) :], narrow=self.random.random() < 0.3)

    def binary(self, uid):
        operation = self.random.choice(["add", "add", "add", "mul", *BINARY])
        if operation == "div":
            return self.graph.pointwise("div", uid, self.graph.pointwise("exp", self.input(self.dims(uid))))
        return self.graph.pointwise(operation, *self.random.sample([uid, self.partner(uid)], 2))

    def unary(self, uid):
        name = self.random.choice([*ACTIVATIONS, "relu", *UNARY])
        uid = self.graph.pointwise("tanh", uid) if name == "exp" else uid
        return self.graph.pointwise(name, uid, **self.random.choice(PARAMETERS.get(name, [{}])))

    def gradient(self, dy):
        name = self.random.choice(list(ACTIVATIONS))
        parameters = self.random.choice(PARAMETERS.get(name, [{}]))
        return self.graph.pointwise(f"{name}_bwd", dy, self.input(self.dims(dy)), **parameters)


class RandomNetwork(RandomGraph):
    """It has every other node too."""

    def growths(self):
        norms = [self.batch_norm, self.batch_norm_gradient, self.batch_norm_gradient, self.layer_norm]
        others = [self.resample, self.reduction, self.matmul, self.select, self.curve]
        return [self.forward, self.backward_data, self.matmul, *norms, *others, self.binary, self.binary, self.unary]

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def first(self, uids):
        self.by_products += uids[1:]
        return uids[0]

    def channels(self, x):
        return self.input((1, self.dims(x)[1], *[1] * self.rank))

    def varied(self, x):
        """A norm of very few values magnifies roundings, so such a tensor gives way to a new one."""
        dims = self.dims(x)
        return x if dims[-1] > 2 and min(dims[2:]) > 1 else self.input((*dims[:2], *self.per_axis(3, 4)))

    def batch_norm(self, x):
        x = self.varied(self.forward(x) if self.chance() else x)
        vectors = [self.channels(x) for _ in range(self.random.choice([2, 4]))]
        y = self.first(self.graph.batch_norm_training(x, *vectors, eps=0.25, momentum=0.25))
        return self.unary(self.binary(y)) if self.chance() else y

    def batch_norm_gradient(self, dy):
        dy = self.varied(dy)
        x = self.input(self.dims(dy))
        dy = self.graph.pointwise("add", self.backward_data(dy), dy) if self.chance() else dy
        scale, bias, *saved = (self.channels(x) for _ in range(4))
        if self.chance(0.7):
            z = self.graph.batch_norm(x, *saved, scale, bias, None)
            z = self.graph.pointwise("add", self.input(self.dims(x)), z) if self.chance() else z
            dy = self.graph.pointwise(self.random.choice(["relu_bwd", "swish_bwd"]), dy, z)
            if self.chance(0.3):
                self.graph.output(dy)
        return self.first(self.graph.batch_norm_backward(dy, x, scale, *saved * self.chance(0.8)))

    def layer_norm(self, x):
        x, count = self.varied(x), self.random.randint(1, self.rank + 1)
        scale, bias = (self.input((1,) * (self.rank + 2 - count) + self.dims(x)[-count:]) for _ in range(2))
        name = self.random.choice(["layer_norm", "rms_norm"])
        y, *saved = getattr(self.graph, name)(x, scale, bias, 0.25)
        self.by_products += saved
        return self.first(getattr(self.graph, f"{name}_backward")(y, x, scale, *saved)) if self.chance() else y

    def resample(self, x):
        mode = self.random.choice(["maxpool", "maxpool", "avgpool_include_padding", "avgpool_exclude_padding"])
        window = [self.random.randint(1, min(3, size)) for size in self.dims(x)[2:]]
        padding = [(self.random.randrange(taps), self.random.randrange(taps)) for taps in window]
        settings = {"stride": self.per_axis(1, 2), "padding": padding}
        settings["padding_mode"] = self.random.choice(["neg_inf_pad", "zero_pad"])
        if self.chance():
            return self.graph.resample(mode, x, window, **settings)
        x = self.graph.pointwise("add", x, self.input(self.dims(x)))  # no rounding must decide a tie
        found = self.graph.resample(mode, x, window, generate_index=mode == "maxpool", **settings)
        y, index = found if mode == "maxpool" else (found, None)
        self.by_products += [index] * (mode == "maxpool")
        return self.graph.resample_backward(mode, y, window, self.dims(x), index=index, **settings)

    def reduction(self, x):
        axes = self.random.sample(range(self.rank + 2), self.random.randint(1, 2))
        y = self.graph.reduction(self.random.choice(list(REDUCTIONS)), x, axes)
        return self.graph.pointwise("sub", x, y) if self.chance() else y

    def matmul(self, a):
        *batch, _, depth = self.dims(a)
        batch = [self.random.choice([1, size]) for size in batch] if self.chance() else [1] * len(batch)
        c = self.graph.matmul(a, self.input((*batch, depth, self.random.randint(3, 5)), narrow=self.chance(0.2)))
        return self.graph.pointwise("add", c, self.input(self.dims(c)[-1:])) if self.chance() else c

    def select(self, x):
        pointwise = self.graph.pointwise
        indices = [pointwise("gen_index", x, axis=axis) for axis in self.random.choices(range(self.rank + 2), k=2)]
        mask = pointwise(self.random.choice(list(COMPARISONS)), *indices)
        other = pointwise("logical_not", pointwise("cmp_gt", x, self.input(self.dims(x))))
        mask = pointwise(self.random.choice(["logical_and", "logical_or"]), mask, other)
        self.by_products.append(mask)
        return pointwise("binary_select", x, self.partner(x), mask)

    def curve(self, x):
        name = self.random.choice(["log", "sqrt", "rsqrt", "reciprocal", "erf", "sin", "tan", "ceil", "floor"])
        if name in ("ceil", "floor"):
            return self.graph.pointwise("add", x, self.graph.pointwise(name, self.input(self.dims(x))))
        x = self.graph.pointwise("add_square", self.graph.scalar(0.25, self.dtype), self.graph.pointwise("tanh", x))
        return self.graph.pointwise(name, x)


def shuffled(seed, dtype):
    """Read back from JSON whose nodes and tensors are in no order."""
    made = (RandomNetwork if seed >= NETWORKS.start else RandomGraph)(seed, dtype)
    document = made.document
    made.random.shuffle(document["nodes"])
    made.random.shuffle(document["tensors"])
    graph = Graph.from_json(json.dumps(document))
    assert json.loads(graph.to_json()) == document
    return graph


def check(seed, device):
    dtype, tolerance = (torch.float32, 1e-5) if seed % 2 else (torch.float64, 1e-12)
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_runs_like_pytorch(shuffled(seed, dtype), torch.device(device), tolerance)


@pytest.mark.interpreter
@pytest.mark.parametrize("seed", [*range(40), *NETWORKS])
def test_random_graphs_match_pytorch(seed):
    check(seed, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40, 46))
def test_random_graphs_match_pytorch_on_the_gpu(seed):
    check(seed, "cuda:0")


def test_the_random_graphs_reach_every_kind_of_step():
    steps = [step for seed in range(40) for step in shuffled(seed, torch.float32).explain("interpreter")]
    words = {word.partition("=")[0] for step in steps for word in str(step.problem).split()}
    assert words >= {"backward_data", "backward_weights", "backward", "transposed", "flip", "groups"}
    assert words >= {"scale", "bias", "residual", "activation"}
    assert any(not step.nodes for step in steps)


def test_the_random_networks_reach_every_primitive_and_fusion():
    lines = [str(step.problem) for seed in NETWORKS for step in shuffled(seed, torch.float32).explain("interpreter")]
    assert all(str(Problem.parse(line)) == line for line in lines)
    kinds = {" ".join(line.split()[:2]) for line in lines}
    assert kinds >= {f"{name} backward" for name in ("norm", "layer_norm", "pool")}
    assert kinds >= {f"{name} forward" for name in ("norm", "conv_norm", "layer_norm", "pool", "matmul", "reduction")}
    assert any(line.startswith("conv_norm backward") and "activation" in line for line in lines)
    assert any(line.startswith("pointwise") and "index" in line and "binary_select" in line for line in lines)
