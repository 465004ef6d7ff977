"""The rules of deterministic mode, as `explain` shows them. tests/conv/test_bits.py has the bits themselves."""

from dataclasses import replace

import pytest

import tridnn
from support.conv_cases import problem_of
from support.random_layers import random_problem
from support.solving import runnable, solver_names
from tridnn.core.target import TARGETS

WEIGHT_GRADIENT = problem_of("bf16 x=64x64x14x14:last w=64x64x3x3:last padding=1", "backward_weights")


def atomic_refusals(arch, **options):
    with tridnn.options(solver="atomic", **options):
        found = [each for each in tridnn.explain(WEIGHT_GRADIENT, arch) if each.solver == "atomic"]
    assert all(each.deterministic == (each.config.splits <= 2) for each in found)
    return {each.config.splits: each.refusal for each in found}


@pytest.mark.parametrize("arch", TARGETS)
def test_two_addends_may_meet_in_atomics_and_four_may_not(arch):
    outside, inside = atomic_refusals(arch), atomic_refusals(arch, deterministic=True)
    assert outside[2] is None and outside[4] is None
    assert inside[2] is None and "4 addends meet in atomic additions" in inside[4]


def order_of(problem, target, **options):
    """The one summation order that every runnable candidate has, so that no record can pick another."""
    found = runnable(problem, target, **options)
    assert found, f"no solver for `{problem}` under {options}"
    assert all(candidate.deterministic for candidate in found), problem
    (order,) = {candidate.schedule.order for candidate in found}
    return order


def with_alignment(problem, aligned):
    return replace(problem, **{name: replace(getattr(problem, name), aligned=aligned) for name in "xwy"})


def problems_for(arch):
    """Hopper has the most solvers to get wrong. Each other target gets its own problems."""
    first = 1000 * list(TARGETS).index(arch)
    return map(random_problem, range(first, first + (200 if arch == "sm_90" else 25)))


@pytest.mark.parametrize("arch", TARGETS)
def test_the_order_ignores_alignment_and_multiprocessors(arch):
    for problem in problems_for(arch):
        order = order_of(problem, arch, deterministic=True)
        assert order_of(with_alignment(problem, not problem.x.aligned), arch, deterministic=True) == order, problem
        assert order_of(problem, replace(TARGETS[arch], multiprocessors=14), deterministic=True) == order, problem


def test_the_order_ignores_gaps_in_the_result():
    layer = "bf16 x=2x32x64x64 w=32x32x3x3 padding=1"
    problems = (problem_of(f"{layer} {y}", "forward") for y in ("", "y=2x32x64x64:262144,8192,128,2"))
    dense, gapped = (runnable(problem, "sm_90", deterministic=True)[0] for problem in problems)
    assert dense.schedule.order == gapped.schedule.order


@pytest.mark.parametrize("arch", TARGETS)
def test_under_batch_invariant_the_order_ignores_the_batch(arch):
    for problem in problems_for(arch):
        order = order_of(problem, arch, batch_invariant=True)
        if problem.direction in ("forward", "backward_data"):
            for batch in (1, 100):
                assert order_of(problem.with_batch(batch), arch, batch_invariant=True) == order, (problem, batch)


def test_under_batch_invariant_a_small_batch_of_a_deep_layer_still_fills_the_gpu():
    problem = problem_of("bf16 x=2x1280x8x8:last w=1280x1280x3x3:last padding=1", "forward")
    gemm, _reduce = runnable(problem, "sm_90", batch_invariant=True)[0].schedule.launches
    assert gemm.grid[0] > TARGETS["sm_90"].multiprocessors / 2


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_a_forced_solver_brings_its_own_order(arch):
    for problem in map(random_problem, range(30)):
        for name in solver_names(problem, arch):
            order = order_of(problem, arch, deterministic=True, solver=name)
            smaller = replace(TARGETS[arch], multiprocessors=14)
            assert order_of(with_alignment(problem, False), smaller, deterministic=True, solver=name) == order, problem


def test_a_workspace_limit_never_changes_the_order():
    for problem in map(random_problem, range(60)):
        order = order_of(problem, "sm_90", deterministic=True)
        limited = runnable(problem, "sm_90", deterministic=True, workspace_limit=0)
        assert all(candidate.schedule.order == order for candidate in limited), problem


def test_where_those_bits_do_not_fit_the_limit_that_is_an_error(device):
    with tridnn.options(deterministic=True, workspace_limit=0), pytest.raises(tridnn.TridnnError) as raised:
        tridnn.plan(problem_of("bf16 x=256x16x32x32:last w=16x16x1x1:last", "backward_weights"), device)
    assert "the limit is 0" in str(raised.value) and "summation order" in str(raised.value)
