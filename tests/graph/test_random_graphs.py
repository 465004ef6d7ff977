import json
import random

import pytest
import torch

from support.graphs import ACTIVATIONS, BINARY, UNARY, assert_runs_like_pytorch
from tridnn import Graph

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
        self.results = []
        latest = self.input((self.random.randint(1, 2), self.random.choice([2, 4, 6]), *self.per_axis(3, 5)))
        growths = [self.forward, self.forward, self.backward_data, self.backward_weights]
        growths += [self.binary] * 4 + [self.unary] * 3 + [self.gradient]
        for index in range(self.random.randint(2, 8)):
            source = self.random.choice(self.results) if self.results and self.random.random() < 0.2 else latest
            latest = self.random.choice(growths if index else growths[:3])(source)
            self.results.append(latest)
        read = {uid for node in self.document["nodes"] for key, uid in node["inputs"].items() if "uid" in key}
        for uid in self.results:
            if uid not in read or self.random.random() < 0.1:
                self.graph.output(uid, strides=self.strides(self.dims(uid)))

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


def shuffled(seed, dtype):
    """Read back from JSON whose nodes and tensors are in no order."""
    made = RandomGraph(seed, dtype)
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
@pytest.mark.parametrize("seed", range(40))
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
