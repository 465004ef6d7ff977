"""SyncBatchNorm's steps: the solver against float64, and the overrides against a batch norm of the whole batch."""

from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.nn import functional
from torch.nn.modules._functions import SyncBatchNorm

import tridnn
from support.conformance import compile_each_solver, verify_each_solver
from support.parity import channels_last, results_and_gradients
from tridnn.core.problem import Problem
from tridnn.ops.sync_norm import functional as aten

pytestmark = pytest.mark.usefixtures("fresh_start")

PROBLEMS = [
    "statistics bf16 batch x=3x8x5x7:last",
    "statistics fp32 batch x=3x4x5x7",
    "forward fp16 batch x=3x4x5x7 weight=4:fp32 bias=4:fp32",
    "backward_sums bf16 batch x=3x8x5x7:last weight=8:fp32 dy=3x8x5x7",
    "backward_sums fp32 batch x=3x4x5x7",
    "backward bf16 batch x=3x8x5x7:last weight=8:fp32 ranks=3",
    "backward fp64 batch x=3x4x5x7 weight=4 ranks=2",
]


@pytest.mark.parametrize("problem", PROBLEMS)
def test_the_solver(problem, device):
    verify_each_solver(f"sync_norm {problem}", device)


@pytest.mark.offline
@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_the_solver_compiles(arch):
    assert all(compile_each_solver(f"sync_norm {problem}", arch) for problem in PROBLEMS[4:6])


def test_the_benchmark_plans():
    lines = Path(__file__).parents[2].joinpath("benchmarks/sync_norm.txt").read_text().splitlines()[2:]
    with tridnn.options(deterministic=True):
        assert all(tridnn.explain(Problem.parse(line), "sm_90")[0].refusal is None for line in lines)


def test_two_ranks_of_unequal_batches_make_one_batch_norm(device):
    x, (weight, bias) = torch.randn(5, 3, 4, device=device), torch.randn(2, 3, device=device)
    expected = results_and_gradients(
        lambda x, *both: functional.batch_norm(x, None, None, *both, True), [x, weight, bias]
    )
    dy = torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(x)
    ranks, counts = (
        list(zip(dy.split(3), x.split(3), strict=True)),
        torch.tensor([12, 8], dtype=torch.int32, device=device),
    )
    saved = aten._aten_statistics(x, 1e-5)
    y = torch.cat([aten._aten_forward(own, weight, bias, *saved, 1e-5) for _, own in ranks])
    parts = [aten._aten_backward_sums(*own, *saved, weight, True, True, True) for own in ranks]
    *sums, dweight, dbias = map(sum, zip(*parts, strict=True))
    dx = torch.cat([aten._aten_backward(*own, *saved, weight, *sums, counts[:, None]) for own in ranks])
    torch.testing.assert_close([y, dx, dweight, dbias], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_pytorchs_function_runs_on_our_kernels(layout, tmp_path):
    x, parameters = layout(torch.randn(4, 6, 5, 5, device="cuda")), torch.randn(2, 6, device="cuda")

    def step():
        running = torch.ones(2, 6, device="cuda")
        group = distributed.group.WORLD
        found = results_and_gradients(
            lambda *t: SyncBatchNorm.apply(*t, *running, 1e-3, 0.1, group, 1), [x, *parameters]
        )
        return [*found, running]

    distributed.init_process_group(
        "gloo", store=distributed.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1
    )
    try:
        expected = step()
        with tridnn.enable(strict=True):
            for _ in range(3):  # the later ones may be native replays
                torch.testing.assert_close(step(), expected, rtol=1e-4, atol=1e-4, check_stride=True)
    finally:
        distributed.destroy_process_group()
    assert [row.calls for row in tridnn.report().served] == [3] * 4
