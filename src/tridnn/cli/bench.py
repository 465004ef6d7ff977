"""`tridnn bench`."""

from __future__ import annotations

import importlib.util
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path

import click
import torch

from tridnn.cli import measuring
from tridnn.cli.common import affordable, device_name, problem_command, working_device
from tridnn.cli.measuring import Row
from tridnn.cli.networks import DIRECTIONS
from tridnn.cli.terminal import columns, counted, emit, figure, notice, progress, say
from tridnn.cli.workload import Workload
from tridnn.core import registry
from tridnn.core.errors import InvalidArgumentError, TridnnError
from tridnn.core.options import current_options, options
from tridnn.core.problem import Problem
from tridnn.core.tensors import EIGHT_BIT_DTYPES
from tridnn.planner.choice import choose
from tridnn.planner.plans import plan
from tridnn.runtime.devices import target_of
from tridnn.runtime.plan import Plan
from tridnn.tuning.search import compile_ahead
from tridnn.tuning.verification import VerificationError, laid_out

_SMALL_LAYER = "bf16 x=2x16x8x8:last w=32x16x3x3:last padding=1"
_WIDTHS = (5, 9, 7, 8, 9, 8, -18, -1)


@problem_command(default_network="resnet50")
@click.option("--tune", is_flag=True, help="Search first, where there is no record.")
@click.option(
    "--plot", type=click.Path(dir_okay=False, path_type=Path), help="Draw the comparison: .png, .svg or .pdf."
)
def bench(workload: Workload, as_json: bool, tune: bool, plot: Path | None) -> None:
    """Check problems, and time them beside PyTorch's vendor library.

    With no problem, it runs the layers of resnet50. With no GPU, it runs a small one in the interpreter.
    """
    if plot:
        _check_can_draw(plot)
    device = working_device()
    if not (counts := affordable(workload.counts, device)):
        notice("A small problem runs instead.")
        counts = Counter(Problem.parse(f"conv {direction} {_SMALL_LAYER}") for direction in DIRECTIONS)
    _compile_together(counts, workload, device)
    if not as_json:
        vendor = f"{measuring.vendor_name()} us"
        say(columns(("calls", "tridnn us", "TFLOP/s", "of floor", vendor, "speed-up", "solver", "problem"), _WIDTHS))
    rows = []
    with options(tune=tune or current_options().tune):
        for problem, count in progress(counts.items(), "timing", len(counts)):
            with workload.options_for(problem):
                rows.append(_measure(problem, count, device))
            _report(rows[-1], device, as_json)
    for line in _summary(rows, counts, device):
        say(line, err=as_json)
    if plot:
        from tridnn.cli.plot import draw

        draw(rows, device_name(device), measuring.vendor_name(), plot)
    if failed := sum(row.failure is not None for row in rows):
        raise click.ClickException(f"{failed} of {counted(len(rows), 'problem')} failed")


def _check_can_draw(path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise InvalidArgumentError("--plot needs matplotlib: install tridnn with its plot extra, tridnn[plot]")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InvalidArgumentError(f"--plot writes .png, .svg or .pdf, and not {path.name!r}")
    from tridnn.cli.plot import KIND

    KIND.check(path)


def _compile_together(problems: Iterable[Problem], workload: Workload, device: torch.device) -> None:
    """Compiles every problem's kernels in parallel. A failure is reported later, when that problem is measured."""
    chosen = []
    for problem in problems if device.type == "cuda" else ():
        with suppress(TridnnError), workload.options_for(problem):
            chosen.append(choose(problem, target_of(device), current_options()))
    with ThreadPoolExecutor() as compilers:
        builds = set().union(*compile_ahead(chosen, device, compilers))
        for _ in progress(as_completed(builds), "compiling", len(builds)):
            pass


def _measure(problem: Problem, count: int, device: torch.device) -> Row:
    row = Row(str(problem), count)
    try:
        found = plan(problem, device)
        row = row._replace(solver=found.candidate.solver)
        correct, (ours, vendor) = _checked_if_it_fits(found)
        floor = measuring.floor_us(problem) if device.type == "cuda" else None
    except VerificationError as error:
        return row._replace(correct=False, failure=str(error))
    except (TridnnError, torch.OutOfMemoryError) as error:
        return row._replace(failure=str(error))
    ours = max(ours, 1e-3)  # an empty problem launches nothing
    return row._replace(
        correct=correct,
        time_us=ours,
        tflops=problem.flops / ours / 1e6,
        floor_share=floor and floor / ours,
        vendor_us=vendor,
        speedup=vendor and vendor / ours,
    )


def _checked_if_it_fits(found: Plan) -> tuple[bool | None, measuring.Times]:
    with suppress(torch.OutOfMemoryError):
        return True, measuring.checked_times(found)
    notice(f"NOT CHECKED, since its float64 reference does not fit in memory: {found.problem}")
    *_, real_data = registry.test_inputs(found.problem, torch.Generator(found.device))
    return None, measuring.times(found, [*map(laid_out, real_data.inputs, found.problem.inputs.values())])


def _report(row: Row, device: torch.device, as_json: bool) -> None:
    if as_json:
        fields = {"count" if name == "calls" else name: value for name, value in row._asdict().items()}
        emit(fields | {"device": device_name(device)})
        return
    values = zip((row.time_us, row.tflops, row.floor_share, row.vendor_us), (".1f", ".1f", ".0%", ".1f"), strict=True)
    cells = (row.calls, *(figure(*each) for each in values), figure(row.speedup, ".2f"), row.solver or "-", row.problem)
    say(columns(cells, _WIDTHS))
    if row.failure:
        say(click.style(f"    FAILED: {row.failure}", fg="red"))


def _summary(rows: Sequence[Row], problems: Iterable[Problem], device: torch.device) -> Iterable[str]:
    passed = sum(bool(row.correct) for row in rows)
    yield f"\n{passed} of {counted(len(rows), 'result')} match the float64 reference, on {device_name(device)}."
    if device.type != "cuda":
        return
    rates = (
        f"{measuring.peak_flops(each) / 1e12:.0f} TFLOP/s in {each}" + " (as twice bf16)" * (each in EIGHT_BIT_DTYPES)
        for each in sorted({p.precision for p in problems})
    )
    yield f"The floor takes this GPU's measured {', '.join(rates)} and {measuring.peak_bandwidth() / 1e12:.2f} TB/s."
    if compared := [row for row in rows if row.speedup]:
        vendor, speedups = measuring.vendor_name(), [row.speedup for row in compared if row.speedup]
        ours_ms = sum(row.calls * (row.time_us or 0) for row in compared) / 1e3
        vendor_ms = sum(row.calls * (row.vendor_us or 0) for row in compared) / 1e3
        yield (
            f"Speed-up over {vendor}: geometric mean {statistics.geometric_mean(speedups):.2f}, "
            f"worst {min(speedups):.2f}, best {max(speedups):.2f}."
        )
        calls = counted(sum(row.calls for row in compared), "call")
        yield f"In all, for {calls}: {ours_ms:.3f} ms, and {vendor_ms:.3f} ms on {vendor}."
