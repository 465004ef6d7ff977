"""8-bit layers beside cuDNN's bf16, and a quantised ResNet-50 beside our own bf16. It needs a GPU.

    python benchmarks/eight_bits.py layers [--dtype e4m3] [--rows 0 9 22] [--out bf16] [--tune] [--check] [--list]
    python benchmarks/eight_bits.py model [--dtype e4m3] [--batch 256] [--keep BLOCK ...] [--compile]

The layers are the forward ones of ResNet-50 and of diffusion in layers.txt with 64 channels or more. Ours apply both
scales and write 8 bits, and cuDNN's have no epilogue. The model's weights are random. By default its first block stays
in bf16, as `quantize` chooses for the pretrained weights of quantized_logits.py.
"""

import argparse
import copy
import math
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from quantized_logits import ResNet50

import tridnn
from tridnn.cli import measuring
from tridnn.core import registry
from tridnn.core.epilogue import Epilogue
from tridnn.core.tensors import EIGHT_BIT_DTYPES, REAL_DTYPES, TensorSpec
from tridnn.tuning.timing import replay_us
from tridnn.tuning.verification import Verifier, laid_out


def bf16_layers():
    families = Path(__file__).with_name("layers.txt").read_text().split("\n# ")[1:3]
    problems = [tridnn.ConvProblem.parse(line) for each in families for line in each.strip().splitlines()[1:]]
    return [each for each in problems if each.direction == "forward" and min(each.w.shape[:2]) >= 64]


def in_8_bits(problem, dtype, out_dtype):
    one, per_filter = (TensorSpec.dense((size,), torch.float32) for size in (1, problem.w.shape[0]))
    epilogue = Epilogue(per_filter, input_scale=one, output_scale=one if out_dtype.itemsize == 1 else None)
    x, w, y = replace(problem.x, dtype=dtype), replace(problem.w, dtype=dtype), replace(problem.y, dtype=out_dtype)
    return replace(problem, x=x, w=w, y=y, epilogue=epilogue)


def times(plan):
    *_, real_data = registry.test_inputs(plan.problem, torch.Generator(plan.device))
    return measuring.times(plan, [*map(laid_out, real_data.inputs, plan.problem.inputs.values())])


def layers(arguments):
    dtype, wide = EIGHT_BIT_DTYPES[arguments.dtype], dict(enumerate(bf16_layers()))
    wide = {row: wide[row] for row in arguments.rows or wide}
    if arguments.list:
        print("\n".join(f"{row:3}  {problem}" for row, problem in wide.items()))
        return
    narrow = {row: in_8_bits(problem, dtype, REAL_DTYPES.get(arguments.out, dtype)) for row, problem in wide.items()}
    with ThreadPoolExecutor() as compilers:
        list(compilers.map(tridnn.plan, [*narrow.values(), *wide.values()]))
    print(f"row  {arguments.dtype} us  bf16 us  cuDNN us  speed-up")
    speedups = []
    for row, problem in narrow.items():
        with tridnn.options(tune=arguments.tune):
            plan = tridnn.plan(problem)
        if arguments.check:
            Verifier(problem, plan.device, repeats=1).check(plan)
        ours, (ours_bf16, vendor) = times(plan).ours_us, times(tridnn.plan(wide[row]))
        speedups.append((vendor or float("nan")) / ours)
        cells = f"{row:3} {ours:8.1f} {ours_bf16:8.1f} {vendor or 0:9.1f} {speedups[-1]:9.2f}"
        print(cells, " ".join(str(wide[row]).split()[3:]), plan.candidate, sep="  ", flush=True)
    print(f"Over cuDNN's bf16: geometric mean {statistics.geometric_mean(speedups):.2f}, worst {min(speedups):.2f}.")


def batch_ms(name, model, x):
    """The quicker of eager calls and a graph's replay."""
    model(x)
    tridnn.wait()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(13)]
    for event in events:
        model(x)
        event.record()
    events[-1].synchronize()
    eager = statistics.median(map(torch.cuda.Event.elapsed_time, events[2:], events[3:]))
    replayed = replay_us([lambda: model(x)]) / 1e3
    print(f"{name:26} eager {eager:6.2f} ms   graph replay {replayed:6.2f} ms", flush=True)
    return min(eager, replayed)


@torch.no_grad()
def model(arguments):
    original = ResNet50().eval().to(torch.bfloat16, memory_format=torch.channels_last)
    x = torch.randn(arguments.batch, 3, 224, 224).to(torch.bfloat16, memory_format=torch.channels_last)
    # On the CPU, calibration compiles nothing.
    dtype = EIGHT_BIT_DTYPES[arguments.dtype]
    quantized = tridnn.quantize(original, [x[:1]], dtype, keep=arguments.keep, tolerance=math.inf).cuda()
    converted, x = tridnn.convert(copy.deepcopy(original).cuda()), x.cuda()
    for each in (quantized, converted):
        tridnn.prepare(each, x)
    ours, best = batch_ms(arguments.dtype, quantized, x), batch_ms("bf16, convert", converted, x)
    if arguments.compile:
        with tridnn.enable():
            best = min(best, batch_ms("bf16, enable and compile", torch.compile(original.cuda()), x))
    expected = converted(x).float()
    error = (quantized(x) - expected).norm() / expected.norm()
    print(f"Over our best bf16: {best / ours:.2f}. With these random weights, the logits differ by {error:.1%}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["layers", "model"])
    parser.add_argument("--dtype", choices=EIGHT_BIT_DTYPES, default="int8")
    parser.add_argument("--rows", type=int, nargs="+", help="only these layers, as --list numbers them")
    parser.add_argument("--list", action="store_true")
    parser.add_argument("--out", choices=REAL_DTYPES, help="what the layers write, if not their own type")
    parser.add_argument("--tune", action="store_true", help="search the 8-bit layers first")
    parser.add_argument("--check", action="store_true", help="verify the 8-bit layers against float64")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--keep", nargs="*", default=["layer1.0"], help="blocks that stay in bf16")
    parser.add_argument("--compile", action="store_true", help="try bf16 under torch.compile too")
    arguments = parser.parse_args()
    (layers if arguments.what == "layers" else model)(arguments)


if __name__ == "__main__":
    main()
