"""The table and the chart of docs/performance.md, from runs of `tridnn bench benchmarks/layers.txt --json`.

    python benchmarks/by_family.py CHART.png FAST.jsonl DETERMINISTIC.jsonl

A family is the problems under one comment of that file.
"""

import json
import sys
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

from tridnn.core.problem import Problem

DIRECTIONS = {"forward": "o", "backward_data": "s", "backward_weights": "^"}


def families():
    blocks = Path(__file__).with_name("layers.txt").read_text().split("\n# ")[1:]
    lines = (block.strip().splitlines() for block in blocks)
    return {name: [*map(Problem.parse, problems)] for name, *problems in lines}


def read(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8-sig").splitlines() if line.strip()]


def speedups(rows, problems, direction=None):
    found = {row["problem"]: row["speedup"] for row in rows}
    return [found[str(problem)] for problem in problems if direction in (None, problem.direction)]


def print_table(fast, deterministic):
    by_family = families()
    for name, problems in {**by_family, "All": [each for family in by_family.values() for each in family]}.items():
        means = [f"{geometric_mean(speedups(fast, problems, each)):.2f}" for each in (*DIRECTIONS, None)]
        ratios, repeatable = speedups(fast, problems), speedups(deterministic, problems)
        losses = (f"{min(ratios):.2f}", sum(ratio < 1 for ratio in ratios))
        cells = (name, len(problems), *means, *losses, f"{geometric_mean(repeatable):.2f}, {min(repeatable):.2f}")
        print("|", " | ".join(map(str, cells)), "|")


def draw(rows, path):
    figure, by_family = Figure(figsize=(10, 3.8), layout="tight"), families()
    axes, ticks = figure.subplots(), (0.7, 1, 1.5, 2, 3, 5, 10, 20)
    for shift, (direction, marker) in enumerate(DIRECTIONS.items(), start=-1):
        ratios = [speedups(rows, problems, direction) for problems in by_family.values()]
        points = [(ratio, place + shift / 4) for place, family in enumerate(ratios) for ratio in family]
        axes.scatter(*zip(*points, strict=True), s=12, marker=marker, alpha=0.7, label=direction)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel=f"cuDNN's time over tridnn's, on an {rows[0]['device']}")
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_yticks(range(len(by_family)), by_family)
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.legend(loc="upper right", fontsize=8)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    chart, *runs = sys.argv[1:]
    print_table(*map(read, runs))
    draw(read(runs[0]), chart)
