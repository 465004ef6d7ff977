"""Times recurrent layers on packed sequences beside cuDNN, eagerly: python benchmarks/packed.py"""

import functools
import statistics
import time

import torch
from torch.nn.utils.rnn import pack_padded_sequence

import tridnn

# The class, the hidden size, layers, both ways, the dtype, the batch, and the shortest and longest sequence.
LAYERS = [
    ("LSTM", 256, 2, True, torch.float16, 64, 20, 128),
    ("LSTM", 512, 2, False, torch.float16, 16, 300, 750),
    ("GRU", 256, 1, False, torch.float32, 256, 10, 128),
    ("LSTM", 1024, 1, False, torch.float16, 64, 128, 256),
]


def step(layer, x, trains):
    with torch.set_grad_enabled(trains):
        y = layer(x)[0].data
    return torch.autograd.grad(y, [x.data, *layer.parameters()], y.detach()) if trains else y


def median_ms(call):
    times = []
    for _ in range(7):
        started = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[2:]) * 1e3


def compare(kind, size, layers, both_ways, dtype, batch, shortest, longest):
    place = {"device": "cuda", "dtype": dtype}
    lengths = torch.linspace(longest, shortest, batch).long()
    x = pack_padded_sequence(torch.randn(longest, batch, size, requires_grad=True, **place), lengths)
    pair = [getattr(nn, kind)(size, size, layers, bidirectional=both_ways, **place) for nn in (torch.nn, tridnn.nn)]
    for trains in (False, True):
        theirs, ours = (median_ms(functools.partial(step, layer, x, trains)) for layer in pair)
        print(f"{kind} {size} {'training' if trains else 'inference'}: {theirs:.2f} ms, and ours {ours:.2f}")


if __name__ == "__main__":
    with tridnn.options(strict=True):
        for each in LAYERS:
            compare(*each)
