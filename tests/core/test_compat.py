"""PyTorch's private names stand in one module, and each does on the installed version what we count on."""

import ast
import random
import re
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import tridnn
from tridnn.core import compat

SOURCE = Path(tridnn.__file__).parent


def test_no_other_module_names_one():
    private = re.compile(r"\btorch(\.\w+)*\._(?!_)\w+|from torch\S* import .*\b_\w|\.(_modules|_destroy|_schema)\b")
    others = (path for path in SOURCE.rglob("*.py") if path.name != "compat.py")
    assert not [f"{path.name}: {found[0]}" for path in others if (found := private.search(path.read_text()))]


def test_this_file_tests_each():
    defined = set(compat.__all__)
    for node in ast.parse((SOURCE / "core/compat.py").read_text()).body:
        targets = getattr(node, "targets", [getattr(node, "target", None)])
        defined |= (
            {node.name} if isinstance(node, ast.FunctionDef | ast.ClassDef) else {each.id for each in targets if each}
        )
    tested = set(re.findall(r"compat\.(\w+)", Path(__file__).read_text()))
    assert {name for name in defined if not name.startswith("_")} - tested == {"F"}


def test_switches():
    with torch.backends.cudnn.flags(enabled=False, deterministic=True, allow_tf32=True):
        assert compat.backend_switches()[:6] == (True, False, False, True, "tf32", "tf32")
        assert compat.backend_switches()[6] != "tf32"


def test_kinds_of_tensor():
    x = torch.ones(2)
    fake, zeros = FakeTensorMode().from_tensor(x), torch._efficientzerotensor(2)
    tensors = [x, nn.Parameter(x), x._neg_view(), zeros, fake, x.to("meta"), x.to_sparse()]
    assert [*map(compat.is_plain, tensors)] == [True, True, False, False, False, False, False]
    assert [*map(compat.is_lazy, tensors)] == [False, False, True, True, False, False, False]
    assert [*map(compat.is_foreign, tensors)] == [False] * 6 + [True]
    assert compat.is_fake(fake) and not compat.is_fake(x)
    assert compat.tree_leaves([1, {"a": (2,)}]) == [1, 2]


@pytest.mark.gpu
def test_devices():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert compat.current_stream(compat.current_gpu()) == stream.cuda_stream
        compat.spin_gpu(10**8)
        assert not stream.query()
    assert compat.empty_on_current_gpu((2, 3), (1, 2), torch.half).stride() == (1, 2)


def test_rules_for_strides():
    x, w = torch.ones(2, 4, 3, 3).to(memory_format=torch.channels_last), torch.ones(4, 4, 2, 2)
    assert compat.suggests_channels_last(x) and not compat.suggests_channels_last(w)
    assert compat.conv_gives_channels_last(x, w, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
    assert not compat.batch_norm_uses_vendor(x, torch.ones(4), torch.ones(4), True)


@pytest.mark.parametrize("rank", [3, 4, 5])
def test_the_suggested_format_is_pytorchs(rank):
    draw = random.Random(rank).choices
    for _ in range(3000):
        x = torch.empty_strided(draw((0, 1, 1, 1, 2, 2), k=rank), draw((0, 1, 1, 2, 4, 8), k=rank))
        assert compat.suggests_channels_last(x) == (suggest_memory_format(x) != torch.contiguous_format)


def test_the_tensors_of_a_tree_come_in_order():
    a, b = torch.zeros(1), torch.ones(1)
    assert [*map(id, compat.tensors_in((1, [a, None], {"key": b})))] == [id(a), id(b)]


def test_ctc_operators():
    arguments = (torch.zeros(1, 1, 2), torch.ones(1, 1, dtype=torch.long), [1], [1])
    loss, alpha = compat.ctc_loss(*arguments)
    assert compat.ctc_loss_backward(torch.ones(1), *arguments, loss, alpha, 0).tolist() == [[[1, 0]]]
    assert "Tensor" in compat.cudnn_ctc_loss.overloads()


def test_autograds_nodes():
    seen = []

    class Probe(compat.SingleLevelFunction):
        @staticmethod
        def forward(ctx, x):
            return x + 1

        @staticmethod
        def backward(ctx, dy):
            seen.extend([compat.node_number(compat.current_node()), compat.backward_keeps_graph()])
            assert compat.threads_in_backward() == {threading.get_ident()}
            return dy

    x, number = torch.ones((), requires_grad=True), compat.next_node_number()
    with compat.enable_single_level_autograd_function():
        Probe.apply(x).backward(retain_graph=True)
    assert seen == [number, True]
    assert compat.current_node() is None


def test_beneath_autograd_and_back():
    x = torch.ones(1, requires_grad=True)

    def both():
        with compat.recording_gradients():
            recorded = x * 2
        return x * 2, recorded

    assert [each.requires_grad for each in compat.below_autograd(both)()] == [False, True]


@pytest.mark.filterwarnings("ignore")
def test_transforms_and_tracers():
    seen = []

    def probe(x):
        flags = compat.in_torch_func(), compat.in_forward_mode(), compat.dispatch_mode_count(), compat.is_jit_tracing()
        seen.append(flags)
        assert compat.is_transforming() == any(flags)
        with compat.outside_torch_func():
            assert compat.is_plain(torch.ones(1))
        return x.sum()

    probe(x := torch.ones(1))
    torch.func.grad(probe)(x)
    with forward_ad.dual_level():
        probe(x)
    with FlopCounterMode(display=False):
        probe(x)
    torch.jit.trace(probe, x, check_trace=False)
    assert [[place for place, flag in enumerate(flags) if flag] for flags in seen] == [[], [0], [1], [2], [3]]


def test_the_vmap_behind_batched_gradients():
    def doubled(x):
        level, (whole, absent), dims = compat.legacy_unbatch([x, None])
        assert (whole.shape, absent, dims) == ((3, 2), None, [0, None])
        return compat.legacy_batch(whole * 2, level)

    assert torch._vmap_internals._vmap(doubled)(torch.ones(3, 2)).tolist() == [[2, 2]] * 3


def test_functions_that_the_compiler_leaves_alone():
    calls = []
    constant = compat.constant_when_compiled(lambda: calls.append("constant"))
    compiled = torch.compile(lambda x: (constant(), x + 1)[1], backend="eager", fullgraph=True)
    compiled(compiled(torch.ones(1)))
    assert calls == ["constant"]
    with torch.autograd.graph.saved_tensors_hooks(compat.untraced(lambda x: x), lambda x: x):
        assert torch.ones(1, requires_grad=True).exp().grad_fn


def test_a_flop_counter_learns_a_formula(monkeypatch):
    monkeypatch.setattr("torch.utils.flop_counter.flop_registry", {})
    with FlopCounterMode(display=False) as counter:
        compat.teach_flop_counters(torch.ops.aten.sin, lambda x, out_val: 7)
        torch.ones(1).sin()
    assert counter.get_total_flops() == 7


def test_the_dispatcher():
    assert compat.argument_names("aten::_softmax") == ["self", "dim", "half_to_float"]
    assert compat.has_kernel("aten::convolution", "CPU") and not compat.has_kernel("aten::cudnn_batch_norm", "CPU")
    assert compat.key_set("AutogradCPU").has(torch.DispatchKey.AutogradCPU)
    library = torch.library.Library("tridnn_test", "DEF")
    library.define("probe() -> int")
    compat.unregister(library)
    assert not hasattr(torch.ops.tridnn_test, "probe")


def test_modules():
    layer = nn.Conv1d(1, 1, 1)
    assert isinstance(layer, compat.ConvNd)
    assert list(compat.children(nn.Sequential(layer, layer)).values()) == [layer, layer]
    assert compat.is_compiled(torch.compile(layer, backend="eager")) and not compat.is_compiled(layer)
    assert not compat.is_hooked(layer)
    layer.register_full_backward_hook(lambda *_: None)
    assert compat.is_hooked(layer)
    source, target = nn.utils.parametrizations.weight_norm(nn.GRU(1, 1), "weight_hh_l0"), nn.Module()
    compat.copy_rnn_state(source, target)
    assert torch.equal(target.weight_hh_l0, source.weight_hh_l0)
    assert not hasattr(target, "_flat_weights")


def test_profiling():
    with torch.autograd.profiler.profile():
        assert compat.is_profiling()
    assert not compat.is_profiling()


def test_cudnn_benchmark():
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        compat.set_cudnn_benchmark(False)
        assert not torch.backends.cudnn.benchmark


def test_function_forward():
    class Asks(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + compat.in_function_forward()

    assert Asks.apply(torch.zeros(())) == 1
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert not compat.in_function_forward()


def test_saved_tensor_hooks():
    with torch.autograd.graph.save_on_cpu():
        assert compat.has_saved_tensor_hooks()
    assert not compat.has_saved_tensor_hooks()


def test_torch_nn_functional_calls_these_decompositions():
    for function, name in (
        (torch.nn.functional.interpolate, "_upsample_linear_vec"),
        (torch.nn.functional.pad, "_replication_pad"),
    ):
        assert name in function.__code__.co_names and hasattr(compat.decompositions(), name)


def test_the_switches_beneath_deterministic_algorithms():
    compat.set_deterministic_algorithms(True, warn_only=False)
    try:
        assert compat.fills_empty_tensors() and torch.empty(1).isnan()
        compat.set_fills_empty_tensors(False)
        assert not torch.utils.deterministic.fill_uninitialized_memory
        torch.use_deterministic_algorithms(True)
        assert compat.inductor_is_deterministic()
        compat.set_inductor_deterministic(False)
        assert not torch._inductor.config.deterministic
    finally:
        compat.set_fills_empty_tensors(True)
        torch.use_deterministic_algorithms(False)


def test_backward_and_grad_pass_through_a_wrapper():
    x, seen = torch.ones((), requires_grad=True), []
    compat.wrap_backward(
        lambda engine, outputs, *rest, **named: seen.extend(outputs) or engine(outputs, *rest, **named)
    )
    try:
        (x * 2).backward(), torch.autograd.grad(x * 3, x)
    finally:
        compat.wrap_backward(None)
    (x * 4).backward()
    assert seen == [2, 3] and x.grad == 6


def test_what_the_dispatcher_knows_of_an_operator():
    assert compat.has_autocast_rule("aten::layer_norm") and not compat.has_autocast_rule("aten::relu")
    assert compat.float_arguments("aten::native_layer_norm") == ["eps"]
    assert compat.float_arguments("aten::_fused_rms_norm") == []


def test_torch_compile_makes_a_backend_with_a_config_of_its_own():
    assert compat.InductorBackend(None, {"max_autotune": True}, None).config == {"max_autotune": True}
