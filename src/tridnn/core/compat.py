"""Every private name of PyTorch that tridnn uses. tests/core/test_compat.py checks each on the installed version."""

from __future__ import annotations

import functools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame, guards
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as global_hooks
from torch.nn.modules.conv import _ConvNd as ConvNd
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

__all__ = ["ConvNd", "enable_single_level_autograd_function", "is_fake", "tree_leaves"]

F = TypeVar("F", bound=Callable[..., object])
_C: Any = torch._C


def tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


# Switches


def backend_switches() -> tuple[bool | str, ...]:
    """cuDNN's determinism, PyTorch's determinism, cuDNN, oneDNN, then the fp32 precision of conv, RNN and matmul."""
    precision = _C._get_fp32_precision_getter
    return (
        _C._get_cudnn_deterministic(),
        _C._get_deterministic_algorithms(),
        _C._get_cudnn_enabled(),
        _C._get_mkldnn_enabled(),
        precision("cuda", "conv"),
        precision("cuda", "rnn"),
        precision("cuda", "matmul"),
    )


set_cudnn_benchmark = _C._set_cudnn_benchmark  # the public switch may be frozen
set_deterministic_algorithms = _C._set_deterministic_algorithms  # the public one takes seconds to import Inductor
fills_empty_tensors = _C._get_deterministic_fill_uninitialized_memory
set_fills_empty_tensors = _C._set_deterministic_fill_uninitialized_memory


def inductor_is_deterministic() -> bool:
    return getattr(sys.modules.get("torch._inductor.config"), "deterministic", False)


def set_inductor_deterministic(is_on: bool) -> None:
    if inductor_is_deterministic() != is_on:
        sys.modules["torch._inductor.config"].deterministic = is_on  # type: ignore[attr-defined]


# Tensors and devices

empty_on_current_gpu = guards._empty_strided_cuda  # type: ignore[attr-defined]
_PLAIN_DISPATCH = Tensor.__torch_dispatch__
_has_storage = _C._has_storage


def is_lazy(tensor: Tensor) -> bool:
    """Whether its values are not those in its memory. Autograd makes such tensors: `sgn`'s gradient has no memory."""
    return tensor.is_neg() or tensor._is_zerotensor()


def is_plain(tensor: Tensor) -> bool:
    """Whether it is strided, and its values lie in its memory."""
    if type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH or not _has_storage(tensor):
        return False
    return not (tensor.is_meta or tensor.is_nested or tensor.is_neg() or tensor._is_zerotensor())


def is_foreign(tensor: Tensor) -> bool:
    """Whether it is sparse, nested or of a subclass that handles operators by itself, and so knows only PyTorch's."""
    is_ours = type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH or isinstance(tensor, FakeTensor | FunctionalTensor)
    return not is_ours or tensor.layout is not torch.strided or tensor.is_nested


def current_gpu() -> int:
    return _C._cuda_getDevice()


def current_stream(gpu: int) -> int:
    return _C._cuda_getCurrentRawStream(gpu)


def spin_gpu(cycles: int) -> None:
    torch.cuda._sleep(cycles)


# PyTorch's rules for the strides of a result


def decompositions() -> Any:
    """The module in which torch.nn.functional looks up its deterministic forms, at each call."""
    return torch._decomp.decompositions


def suggests_channels_last(x: Tensor) -> bool:
    """PyTorch's own Python form of this rule imports SymPy, which takes seconds, so only symbolic sizes get that."""
    if x.dim() not in (4, 5) or x.layout is not torch.strided:
        return False
    shape, strides = x.shape, x.stride()
    if any(isinstance(size, torch.SymInt) for size in (*shape, *strides)):
        return torch._prims_common.suggest_memory_format(x) != torch.contiguous_format
    end = 0
    for dim in (1, *range(x.dim() - 1, 1, -1)):
        if strides[dim] < end:
            return False
        end = strides[dim] * shape[dim]
    return 0 not in shape and 0 < strides[1] != end <= strides[0]


def conv_gives_channels_last(x: Tensor, w: Tensor, *settings: object) -> bool:
    """Takes the settings of aten's `convolution`, and computes nothing."""
    backend = _C._select_conv_backend(x, w, None, *settings)
    return _C._conv_determine_backend_memory_format(x, w, backend) != torch.contiguous_format


def batch_norm_uses_vendor(x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool) -> bool:
    """Whether cuDNN or MIOpen would take the call. Of the running statistics, the rule asks only that they exist."""
    if weight is None or bias is None:
        return False
    return _C._select_batch_norm_backend(x, weight, bias, weight, weight, training, 1e-5) != _C._BatchNormBackend.Native


# Operators with private names

ctc_loss = torch.ops.aten._ctc_loss
ctc_loss_backward = torch.ops.aten._ctc_loss_backward
cudnn_ctc_loss = torch.ops.aten._cudnn_ctc_loss

# Autograd


class SingleLevelFunction(torch.autograd.function._SingleLevelFunction):
    """An autograd.Function without the Python wrapper that looks for torch.func. The dispatcher does that for us."""

    apply: ClassVar[Callable[..., Any]]
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


current_node = _C._current_autograd_node
next_node_number = _C._autograd._get_sequence_nr
backward_keeps_graph = _C._autograd._get_current_graph_task_keep_graph


def node_number(node: torch.autograd.graph.Node) -> int:
    """Each thread numbers the nodes that it records, from zero."""
    return node._sequence_nr()


def threads_in_backward() -> set[int]:
    """The ids of the other threads that wait in `backward` or `grad`, and of this one if it is inside either."""
    engine, frames = torch.autograd.graph._engine_run_backward.__code__, sys._current_frames()
    own = frames.pop(threading.get_ident())
    waiting = {thread for thread, frame in frames.items() if frame.f_code is engine}
    is_caller = any(frame.f_code is engine for frame, _ in traceback.walk_stack(own))
    return waiting | {threading.get_ident()} if is_caller else waiting


def wrap_backward(wrapper: Callable[..., object] | None) -> None:
    """Has `backward` and `grad` call `wrapper(engine, outputs, ...)` in place of the engine. None undoes that."""
    engine = torch.autograd.graph._engine_run_backward
    if wrapper:  # torch.compile skips its frame, as it skips theirs, and not the frames beneath
        actions = eval_frame._FrameAction
        eval_frame.set_code_exec_strategy(
            wrapper.__code__, eval_frame._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
        )
    torch.autograd._engine_run_backward = functools.partial(wrapper, engine) if wrapper else engine  # type: ignore[assignment]


def in_function_forward() -> bool:
    """Whether the `forward` of an autograd.Function is running, as a reentrant checkpoint's does."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def has_saved_tensor_hooks() -> bool:
    """A checkpoint that is not reentrant has them, both in the forward pass and when it recomputes."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def below_autograd(function: Callable[[], Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
    """Binds today's grad modes to `function`: a Function's forward turns them off, and outer transforms need them."""
    backward_mode, forward_mode = torch.is_grad_enabled(), _C._is_fwd_grad_enabled()

    def call(*_: object) -> Sequence[Tensor]:
        with (
            torch.set_grad_enabled(backward_mode),
            forward_ad._set_fwd_grad_enabled(forward_mode),
            _C._AutoDispatchBelowAutograd(),
        ):
            return function()

    return call


@contextmanager
def recording_gradients() -> Iterator[None]:
    """Makes autograd record, even in a kernel beneath it."""
    with _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        yield


# Tracers, transforms and modes

InductorBackend: Any = torch._TorchCompileInductorWrapper  # `torch.compile` calls it with each graph
is_jit_tracing = _C._is_tracing
is_profiling = _C._autograd._profiler_enabled
in_torch_func = _C._are_functorch_transforms_active
dispatch_mode_count = _C._len_torch_dispatch_stack
outside_torch_func = _C._DisableFuncTorch


def is_transforming() -> bool:
    """Whether a tracer, a dispatch mode, forward mode or torch.func is at work."""
    return in_torch_func() or dispatch_mode_count() > 0 or is_jit_tracing() or forward_ad._current_level >= 0


def legacy_unbatch(tensors: Sequence[Tensor | None]) -> tuple[int, list[Tensor | None], list[int | None]]:
    """The level of the vmap behind `is_grads_batched`, the tensors without it, and where its dimension lies in each."""
    is_batched = _C._functorch.is_legacy_batchedtensor
    first = next(each for each in tensors if each is not None and is_batched(each))
    level = next(level for level in range(1, 64) if not is_batched(torch._remove_batch_dim(first, level, 1, 0)))
    dims = [0 if each is not None and is_batched(each) else None for each in tensors]
    pairs = zip(tensors, dims, strict=True)
    return level, [t if t is None or dim is None else torch._remove_batch_dim(t, level, 1, 0) for t, dim in pairs], dims


def legacy_batch(tensor: Tensor, level: int) -> Tensor:
    return torch._add_batch_dim(tensor, 0, level)


def untraced(function: F) -> F:
    """Keeps torch.compile out of a function that PyTorch calls back, without importing the compiler."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def constant_when_compiled(function: F) -> F:
    """As `torch.compiler.assume_constant_result`, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def teach_flop_counters(operator: object, formula: Callable[..., int]) -> None:
    """Gives a formula to the FlopCounterModes in force and to later ones. Their module would import Triton."""
    if module := sys.modules.get("torch.utils.flop_counter"):
        modes: list[Any] = _get_current_dispatch_mode_stack()
        for owner in (module, *(mode.counter for mode in modes if isinstance(mode, module._FlopCounterMode))):
            owner.flop_registry.setdefault(operator, formula)


# The dispatcher


def argument_names(operator: str) -> list[str]:
    name, _, overload = operator.partition(".")
    return [argument.name for argument in _C._get_schema(name, overload).arguments]


def has_kernel(operator: str, key: str) -> bool:
    return _C._dispatch_has_computed_kernel_for_dispatch_key(operator, key)


def has_autocast_rule(operator: str) -> bool:
    return _C._dispatch_has_kernel_for_dispatch_key(operator, "AutocastCUDA")


def float_arguments(operator: str) -> list[str]:
    """Those that are always a float, and never None."""
    name, _, overload = operator.partition(".")
    return [argument.name for argument in _C._get_schema(name, overload).arguments if str(argument.type) == "float"]


def key_set(key: str) -> torch.DispatchKeySet:
    return _C.DispatchKeySet(_C._dispatch_key_parse(key))


def unregister(library: torch.library.Library) -> None:
    """PyTorch's Python dispatcher remembers our keys, and under torch.compile would then lose gradients in silence."""
    overridden = [entry.split("/")[1].partition(".") for entry in library._op_impls]
    library._destroy()
    for name, _, overload in overridden:
        getattr(getattr(getattr(torch.ops, library.ns), name), overload or "default")._dispatch_cache.clear()


# Modules

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    """The module's own table, in which a child that has two names stands twice."""
    return module._modules


def is_compiled(module: nn.Module) -> bool:
    """Whether it is the wrapper that `torch.compile` returns."""
    return "_orig_mod" in children(module).keys()  # noqa: SIM118 - a scripted module's table is no dict


def is_hooked(module: nn.Module) -> bool:
    return any(getattr(module, hooks) or getattr(global_hooks, f"_global{hooks}") for hooks in _HOOKS)


def copy_rnn_state(source: nn.Module, target: nn.Module) -> None:
    """Shares a torch.nn recurrent layer's settings, parameters, hooks and parametrizations with a blank module."""
    cudnn_only = ("_flat_weights", "_flat_weight_refs", "_all_weights")
    vars(target).update({name: value for name, value in vars(source).items() if name not in cudnn_only})
    if parametrize.is_parametrized(source):
        parametrize._inject_new_class(target)
        for name in source.parametrizations:  # type: ignore[union-attr]
            parametrize._inject_property(target, name)
