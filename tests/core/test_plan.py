"""A plan runs on the caller's memory, and refuses tensors that it was not built for."""

import gc
import weakref

import pytest
import torch

import tridnn

PROBLEM = tridnn.ConvProblem.parse("conv backward_weights fp32 x=2x4x8 w=4x4x1")


@pytest.fixture
def plan(device):
    with tridnn.options(solver="atomic"):  # it always has a workspace
        return tridnn.plan(PROBLEM, device)


@pytest.fixture
def given(plan):
    x, dy = (torch.randint(-2, 3, (2, 4, 8), device=plan.device).float() for _ in range(2))
    workspace = torch.full((plan.workspace_bytes,), 0xFF, dtype=torch.uint8, device=plan.device)
    return {"x": x, "dy": dy, "out": x.new_full((4, 4, 1), torch.nan), "workspace": workspace}


def test_inputs_come_in_order_or_by_name_and_the_output_may_be_the_callers(plan, given):
    x, dy = given["x"], given["dy"]
    expected = torch.einsum("nkw,ncw->kc", dy, x).unsqueeze(2)
    assert torch.equal(plan.run(x, dy), expected)
    assert torch.equal(plan.run(x, dy=dy), expected)
    assert plan.run(**given) is given["out"] and torch.equal(given["out"], expected)
    assert (given["workspace"] != 0xFF).any()


def shifted(tensor):
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape)


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("x", lambda t: t[:1], r"x has shape \(1, 4, 8\), not \(2, 4, 8\)"),
        ("x", torch.Tensor.double, "x has dtype torch.float64, not torch.float32"),
        ("x", lambda t: t.mT.contiguous().mT, "x has strides"),
        ("x", lambda t: t.to("meta"), "x is on meta"),
        ("x", torch.Tensor.tolist, "x must be a tensor"),
        ("x", torch._neg_view, "x is sparse or lazily negated"),
        ("x", lambda t: torch._efficientzerotensor(t.shape, device=t.device), "x is .* or zeroed"),
        ("dy", shifted, "dy is not aligned to 16 bytes"),
        ("out", lambda t: t[:1].expand(t.shape), "dw has strides"),
        ("out", lambda t: [t, t], "writes the outputs dw"),
        ("workspace", lambda t: t[:-1], "workspace has 63 bytes, and needs 64"),
        ("workspace", shifted, "workspace must be contiguous, and aligned"),
        ("workspace", lambda t: t.to("meta"), "workspace is on meta"),
    ],
)
def test_a_wrong_tensor_is_named_before_any_launch(plan, given, name, spoil, cause):
    with pytest.raises(tridnn.TridnnError, match=cause):
        plan.run(**given | {name: spoil(given[name])})
    assert given["out"].isnan().all() and (given["workspace"] == 0xFF).all()


def test_what_is_written_may_overlap_nothing(plan, given):
    with pytest.raises(tridnn.TridnnError, match="dw is written, and shares memory with x"):
        plan.run(**given | {"out": given["x"].flatten()[48:].view(4, 4, 1)})
    with pytest.raises(tridnn.TridnnError, match="workspace is written, and shares memory with dy"):
        plan.run(**given | {"workspace": given["dy"].flatten().view(torch.uint8)})
    assert plan.run(given["x"], given["x"]).isfinite().all()


def test_autograd_learns_that_the_callers_output_was_overwritten(plan, given):
    loss = (torch.ones(1, device=plan.device, requires_grad=True) * given["out"]).sum()
    plan.run(**given)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_missing_and_surplus_inputs_are_refused(plan, given):
    x = given["x"]
    for inputs, named in [((x,), {}), ((x, x, x), {}), ((x,), {"w": x}), ((x, x), {"dy": x})]:
        with pytest.raises(tridnn.TridnnError, match="takes the inputs x, dy"):
            plan.run(*inputs, **named)


def test_a_plan_holds_no_tensors(plan, given):
    plan.run(**given)
    alive = [weakref.ref(given.pop(name)) for name in list(given)]
    gc.collect()
    assert not any(reference() is not None for reference in alive)


def test_plans_are_kept_by_problem_and_options(plan):
    assert tridnn.plan(PROBLEM, plan.device) is tridnn.plan(PROBLEM, plan.device) is not plan


def test_a_device_that_runs_no_kernels_is_named():
    with pytest.raises(tridnn.TridnnError, match="TRITON_INTERPRET=1; not on cpu"):
        tridnn.plan(PROBLEM, "cpu")


def test_a_gpu_that_is_not_there_is_named(device):
    with pytest.raises(tridnn.TridnnError, match="cuda:99 was asked for"):
        tridnn.plan(PROBLEM, "cuda:99")
