"""What tridnn costs the host, on a GPU: importing it, first calls, new shapes, and warm calls beside cuDNN's.

python benchmarks/host.py
"""

import importlib
import os
import statistics
import tempfile
import time
from functools import partial

import torch
from torch.nn import functional

FORMATS = {"channels-last": torch.channels_last, "NCHW": torch.contiguous_format}
DIRECTIONS = ("forward", "backward_data", "backward_weights")


def seconds(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def host_us(call, calls=100):
    """Few enough calls that the launch queue never fills, so that the host never waits for the GPU."""
    call()
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - started) / calls * 1e6


def layer(layout, batch=8):
    """The input, weight and output gradient of a 3x3 layer of ResNet-50."""
    shapes = [(batch, 256, 14, 14), (256, 256, 3, 3), (batch, 256, 14, 14)]
    return [
        torch.randn(shape, device="cuda", dtype=torch.bfloat16).contiguous(memory_format=FORMATS[layout])
        for shape in shapes
    ]


def call_of(direction, x, w, dy):
    if direction == "forward":
        return partial(functional.conv2d, x, w, None, 1, 1)
    mask = [direction == "backward_data", direction == "backward_weights", False]
    settings = ([1, 1], [1, 1], [1, 1], False, [0, 0], 1)
    return partial(torch.ops.aten.convolution_backward.default, dy, x, w, None, *settings, mask)


def first_calls(tridnn):
    print("First call, cold compile cache (the very first also imports Triton)")
    for layout in FORMATS:
        tensors = layer(layout)
        with tridnn.enable():
            for direction in DIRECTIONS:
                print(f"  {layout:14}{direction:17}{seconds(call_of(direction, *tensors)):6.2f} s", flush=True)


def warm_calls(tridnn):
    print("Warm call through enable(), host time in us")
    for layout in FORMATS:
        x, w, dy = layer(layout)
        cases = [(direction, direction, call_of(direction, x, w, dy)) for direction in DIRECTIONS]
        cases.insert(1, ("forward, recorded", "forward", call_of("forward", x, torch.nn.Parameter(w), dy)))
        for name, direction, call in cases:
            ours, cudnn = [], []
            for _ in range(7):
                cudnn.append(host_us(call))
                with tridnn.enable():
                    ours.append(host_us(call))
            problem = tridnn.ConvProblem.from_tensors(x, w, direction, padding=1)
            launches = len(tridnn.plan(problem).candidate.schedule.launches)
            ours, cudnn = statistics.median(ours), statistics.median(cudnn)
            aim = 1.5 * cudnn + 12 * (launches - 1)
            print(
                f"  {layout:14}{name:18}{ours:6.1f}  cuDNN {cudnn:5.1f}  launches {launches}  aim {aim:5.1f}",
                flush=True,
            )


def new_shapes(tridnn):
    from tridnn.core.options import current_options
    from tridnn.planner.calls import forget_plans
    from tridnn.planner.choice import choose
    from tridnn.runtime.devices import resolve_target
    from tridnn.runtime.signature import Signature

    print("Kernels that 200 batch sizes need, and the first call of a shape whose kernels are compiled")
    for layout in FORMATS:
        x, w, _ = layer(layout, batch=200)
        for direction in DIRECTIONS:
            problems = [tridnn.ConvProblem.from_tensors(x[:batch], w, direction, padding=1) for batch in range(1, 201)]
            schedules = [choose(problem, resolve_target(), current_options()).schedule for problem in problems]
            kernels = {Signature.of(launch) for schedule in schedules for launch in schedule.launches}
            call, times = call_of(direction, *layer(layout)), []
            with tridnn.enable():
                for _ in range(9):
                    forget_plans()
                    times.append(seconds(call))
            print(
                f"  {layout:14}{direction:17}{len(kernels):3} kernels {statistics.median(times) * 1e3:6.1f} ms",
                flush=True,
            )


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRITON_CACHE_DIR"] = os.environ["TRIDNN_CACHE_DIR"] = folder
        importing = seconds(partial(importlib.import_module, "tridnn"))
        print(f"Importing tridnn after torch: {importing:.3f} s; CUDA started: {torch.cuda.is_initialized()}")
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
        for measure in (first_calls, warm_calls, new_shapes):
            measure(importlib.import_module("tridnn"))


if __name__ == "__main__":
    main()
