"""Under `enable()`, `deterministic` covers PyTorch's own operators: they repeat their bits, or raise."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tridnn
from support.solving import run_python
from tridnn.core.options import current_options

is_on = torch.are_deterministic_algorithms_enabled
REFUSAL = "put_ does not have a deterministic implementation"


def settings():
    fills = torch.utils.deterministic.fill_uninitialized_memory
    return is_on(), torch.is_deterministic_algorithms_warn_only_enabled(), fills


@pytest.fixture(autouse=True)
def restored():
    yield
    tridnn.disable()
    found = settings()
    torch.set_deterministic_debug_mode(0)
    assert found == (False, False, True)


def put(x):
    """PyTorch has no deterministic form of this on any device."""
    return x.clone().put_(torch.zeros(1, dtype=torch.long, device=x.device), x[:1])


class PutInBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, dy: put(dy))


def test_an_operator_with_no_deterministic_form_is_named(device):
    x = torch.ones(2, device=device)
    with pytest.raises(RuntimeError, match=REFUSAL) as caught, tridnn.enable(), tridnn.options(deterministic=True):
        put(x)
    (note,) = caught.value.__notes__
    assert "tridnn.options(deterministic=False)" in note
    with tridnn.options(deterministic=True):  # without `enable`, PyTorch is left alone
        put(x)


@pytest.mark.parametrize("promise", ["deterministic", "batch_invariant"])
def test_the_switch_follows_blocks_and_enable(promise):
    with tridnn.options(**{promise: True}):
        tridnn.enable()
        with tridnn.options(strict=True):
            assert settings() == (True, False, False)
        with tridnn.options(**{promise: False}):
            assert not is_on() and not current_options().deterministic
        assert is_on()
    assert not is_on()
    with tridnn.enable(**{promise: True}):
        assert is_on()
    assert not is_on()


@pytest.mark.parametrize("is_set_before", [True, False])
def test_the_users_own_setting_holds(is_set_before):
    torch.set_deterministic_debug_mode("warn" if is_set_before else "default")
    with tridnn.enable(deterministic=True), pytest.warns(UserWarning, match=REFUSAL):
        if not is_set_before:
            torch.set_deterministic_debug_mode("warn")
        put(torch.ones(2))
    assert settings() == (True, True, True)
    torch.set_deterministic_debug_mode("default")


def test_a_script_that_turns_the_switch_off_does_not_end_the_promise():
    tridnn.enable(deterministic=True)
    torch.set_deterministic_debug_mode("default")
    with tridnn.options(deterministic=True):
        assert settings() == (True, False, False)
    torch.set_deterministic_debug_mode("default")
    with pytest.raises(RuntimeError, match=REFUSAL):
        PutInBackward.apply(torch.ones(2, requires_grad=True)).sum().backward()


def test_it_stays_on_until_the_last_thread_is_done_and_changes_no_other_threads_options():
    entered, done = threading.Event(), threading.Event()

    def hold():
        with tridnn.options(deterministic=True):
            entered.set()
            done.wait(60)

    with tridnn.enable(), ThreadPoolExecutor(1) as pool:
        with tridnn.options(deterministic=True):
            held = pool.submit(hold)
            entered.wait(60)
        found = is_on(), current_options().deterministic
        done.set(), held.result()
        assert found == (True, False) and not is_on()


@pytest.mark.parametrize("wrap", [lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=True)])
def test_a_backward_pass_after_the_block_keeps_the_promise(wrap, device):
    tridnn.enable()
    x = torch.ones(2, device=device, requires_grad=True)
    with tridnn.options(deterministic=True):
        inside = wrap(PutInBackward.apply, x)
    wrap(PutInBackward.apply, x).sum().backward()
    with pytest.raises(RuntimeError, match=REFUSAL) as caught:
        inside.sum().backward()
    assert caught.value.__notes__ and not is_on()


@pytest.mark.parametrize("promise", [tridnn.enable, tridnn.options])
def test_an_inner_block_allows_one_operator_and_its_gradient(promise, device):
    tridnn.enable()
    x = torch.ones(2, device=device, requires_grad=True)

    def allowed(x):
        with tridnn.options(deterministic=False):
            return PutInBackward.apply(x) + put(x.detach())

    with promise(deterministic=True):
        assert torch.autograd.grad(allowed(x * 2).sum(), x)[0].tolist() == [2, 2]
        with pytest.raises(RuntimeError, match=REFUSAL):
            allowed(PutInBackward.apply(x)).sum().backward()
        assert is_on()


def test_a_compiled_step_leaves_inductors_setting_as_it_was():
    x = torch.ones(2, requires_grad=True)
    with tridnn.enable(), tridnn.options(deterministic=True):
        torch.compile(lambda: (x * 3).sum().backward(), backend="eager")()
    assert x.grad.tolist() == [3, 3] and not torch._inductor.config.deterministic


def ctc(x):
    return functional.ctc_loss(x.flatten(2), torch.ones(2, 1, dtype=torch.long, device=x.device), [1, 1], [1, 1])


def nll(x):
    return functional.nll_loss(x, torch.zeros_like(x[:, 0], dtype=torch.long))


def sampled(x):
    return functional.grid_sample(x, x.detach().tanh(), align_corners=False)


@pytest.mark.parametrize("function", [ctc, nll, sampled])
def test_pytorch_keeps_what_it_may_do_quicker_until_a_promise_asks_for_ours(function, device):
    x = torch.randn(1, 2, 2, 2, device=device, requires_grad=True)
    expected = torch.autograd.grad(function(x).sum(), x)
    for options in ({}, {}, {"strict": True}, {"deterministic": True}):
        tridnn.report(reset=True)
        with tridnn.enable(**options):
            torch.testing.assert_close(torch.autograd.grad(function(x).sum(), x), expected)
        assert {"can be quicker" in row.reason for row in tridnn.report().fallbacks} == (set() if options else {True})


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["deeplab", "unet3d", "spatial_transformer", "speech"])
def test_fifty_steps_give_the_same_weights_in_two_processes(model):
    if model == "deeplab":
        pytest.importorskip("torchvision")
    script = Path(__file__).with_name("whole_step_worker.py")
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: run_python(script, model), range(2))
    assert first == second and len(first) == 64


@pytest.mark.gpu
def test_scatters_and_products_repeat_their_bits(monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    x = torch.randn(64, 64, device="cuda", requires_grad=True)
    index, dy = torch.randint(64, (2**16,), device="cuda"), torch.randn(2**16, 64, device="cuda")

    def gradient():
        with tridnn.enable():
            with tridnn.options(deterministic=True):
                y = (x @ x).index_select(0, index)
            return torch.autograd.grad(y, x, dy)[0]

    assert all(torch.equal(gradient(), gradient()) for _ in range(3))
