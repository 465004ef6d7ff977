"""Times the CTC loss with its gradient against PyTorch's and cuDNN's: python benchmarks/ctc.py

PyTorch's copies lengths from the host, so that no CUDA graph can replay it. These are times of eager calls: the sum of
their kernels, and the time on the clock.
"""

import functools
import time
from pathlib import Path

import torch
from torch.nn import functional

import tridnn
from tridnn.core import registry
from tridnn.tuning.verification import laid_out

CALLS = 20


def step(function, x, *arguments):
    loss = function(x, *arguments)
    return torch.autograd.grad(loss, x) if x.requires_grad else loss


def times_us(call):
    def run():
        for _ in range(CALLS):
            call()
        torch.cuda.synchronize()

    run()
    started = time.perf_counter()
    run()
    clock = (time.perf_counter() - started) * 1e6
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
    on_gpu = [event.time_range for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    busy, end = 0, 0
    for span in sorted(on_gpu, key=lambda span: span.start):  # kernels with PDL overlap
        busy, end = busy + max(span.end - max(span.start, end), 0), max(span.end, end)
    return f"{busy / CALLS:8.0f}{clock / CALLS:7.0f}"


def compare(problem):
    *_, data = registry.test_inputs(problem, torch.Generator("cuda").manual_seed(0))
    x, padded, lengths = data.inputs
    x = laid_out(x, problem.x).requires_grad_(problem.direction == "training")
    joined = padded[torch.arange(problem.labels, device="cuda") < lengths[1, :, None]].int().cpu()
    rest = (*lengths[:2].tolist(), problem.blank, "mean", problem.zero_infinity)
    calls = [(tridnn.ctc_loss, padded), (functional.ctc_loss, padded)]
    if torch._use_cudnn_ctc_loss(x, joined, *rest[:3]):
        calls.append((functional.ctc_loss, joined))
    return "".join(times_us(functools.partial(step, function, x, targets, *rest)) for function, targets in calls)


if __name__ == "__main__":
    print(f"{'tridnn':>15}{'PyTorch':>15}{'cuDNN':>15}\n{'  GPU us  clock' * 3}")
    for line in Path(__file__).with_suffix(".txt").read_text().splitlines():
        if line.startswith("ctc"):
            print(f"{compare(tridnn.CtcProblem.parse(line)):45}  {line}")
