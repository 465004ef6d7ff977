"""A Schedule, compiled for one device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import starmap

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]
from torch.autograd.graph import increment_version

from tridnn.core.errors import InvalidArgumentError, TridnnError
from tridnn.core.limits import validate_launch
from tridnn.core.problem import Candidate, Problem
from tridnn.core.schedule import Launch
from tridnn.core.target import Target
from tridnn.runtime.devices import target_of
from tridnn.runtime.operands import Operand, check_operands
from tridnn.runtime.signature import Signature

Launcher = Callable[[Mapping[str, int], int], None]  # takes each buffer's address, and the stream

_compiled: set[tuple[Signature, Target]] = set()  # these need no threads, which take longer to start than a plan


def launchers(launches: Sequence[Launch], device: torch.device) -> list[Launcher]:
    for launch in launches:
        validate_launch(launch, target_of(device))
    # Each backend is imported only where it runs: they need Triton, and the interpreter needs NumPy.
    if device.type != "cuda":
        from tridnn.runtime.interpreter import interpret

        return [functools.partial(interpret, launch) for launch in launches for _ in range(launch.repeats)]

    from tridnn.runtime.compiler import compile_kernel
    from tridnn.runtime.cuda import CudaLauncher
    from tridnn.runtime.hip import HipLauncher

    target, signatures = target_of(device), [Signature.of(launch) for launch in launches]
    new = {(signature, target) for signature in signatures} - _compiled
    if len(new) > 1:
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda each: compile_kernel(*each), new))
    compiled = [(launch, compile_kernel(each, target)) for launch, each in zip(launches, signatures, strict=True)]
    _compiled.update(new)
    with torch.cuda.device(device):
        if target.is_amd:
            return [each for launch, binary in compiled for each in [HipLauncher(launch, binary)] * launch.repeats]
        return [CudaLauncher(compiled, device.index)]


def _check_allocated(names: Sequence[str], tensors: Sequence[Tensor]) -> None:
    """Sharding and offloading free a tensor's storage and keep its shape. A kernel that read it would lose the GPU."""
    for name, tensor in zip(names, tensors, strict=True):
        if tensor.numel() and not tensor.data_ptr():
            raise TridnnError(f"{name} has shape {tuple(tensor.shape)} and no memory: its storage was freed")


class Plan:
    """One candidate for one problem, ready to launch. It holds no tensors, and threads may share it."""

    def __init__(self, problem: Problem, candidate: Candidate, device: torch.device) -> None:
        schedule = candidate.schedule
        assert schedule is not None
        self.problem, self.candidate, self.device = problem, candidate, device
        self.workspace_bytes = schedule.workspace_bytes
        self.label = (str(problem), candidate.solver)
        self.input_count = len(problem.inputs)
        self._operand_names = (*problem.inputs, *problem.outputs)
        self._output_specs = tuple(problem.outputs.values())
        self._output_layouts = [(tuple(each.shape), tuple(each.strides), each.dtype) for each in self._output_specs]
        self._scratch_offsets = [(view.buffer, offset) for view, offset in schedule.scratch_offsets()]
        self._launchers = launchers(schedule.launches, device)
        self._gpu = device.index if device.type == "cuda" else None

    def __repr__(self) -> str:
        return f"Plan({self.problem}: {self.candidate} on {self.device})"

    def run(
        self,
        *inputs: Tensor,
        out: Tensor | Sequence[Tensor] | None = None,
        workspace: Tensor | None = None,
        **named_inputs: Tensor,
    ) -> Tensor | tuple[Tensor, ...]:
        """Checks the tensors, launches on the current stream, and returns the output, or a tuple of several.

        Inputs come in the order of `problem.inputs`, or by name. Given `out` and `workspace`, it allocates nothing.
        """
        names = list(self.problem.inputs)
        if len(inputs) > len(names) or set(named_inputs) != set(names[len(inputs) :]):
            raise InvalidArgumentError(f"this plan takes the inputs {', '.join(names)}")
        inputs += tuple(named_inputs[name] for name in names[len(inputs) :])
        outputs = self.new_outputs() if out is None else [out] if isinstance(out, Tensor) else list(out)
        self.check(inputs, outputs, workspace)
        increment_version(outputs)  # as after any write in place, autograd must not trust a copy that it saved
        self.execute(inputs, outputs, workspace)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def check(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor | None) -> None:
        """Raises unless these tensors are what the plan was built for."""
        if len(outputs) != len(self._output_specs):
            raise InvalidArgumentError(f"this plan writes the outputs {', '.join(self.problem.outputs)}")
        specs = {**self.problem.inputs, **self.problem.outputs}
        operands = (Operand(name, spec, name in self.problem.outputs) for name, spec in specs.items())
        check_operands(zip(operands, (*inputs, *outputs), strict=True), workspace, self.workspace_bytes, self.device)

    def new_outputs(self, count: int | None = None) -> list[Tensor]:
        """All of them, or the first `count`."""
        return list(starmap(self._allocator(), self._output_layouts[:count]))

    def _allocator(self) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
        if self._gpu is not None and self._gpu == torch._C._cuda_getDevice():
            return _empty_strided_cuda  # Inductor's way, in a third of the time
        return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

    def execute(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor | None = None) -> None:
        """Launches without `check`, for callers that chose this plan by these very tensors."""
        buffers = dict(zip(self._operand_names, map(Tensor.data_ptr, (*inputs, *outputs)), strict=True))
        if 0 in buffers.values():
            _check_allocated(self._operand_names, (*inputs, *outputs))
        if self._scratch_offsets:
            if workspace is None:
                workspace = self._allocator()((self.workspace_bytes,), (1,), torch.uint8)
            start = workspace.data_ptr()
            for name, offset in self._scratch_offsets:
                buffers[name] = start + offset
        self.launch(buffers)

    def launch(self, buffers: Mapping[str, int]) -> None:
        """Launches on the address of each operand and scratch buffer."""
        gpu = self._gpu
        if gpu is not None and gpu != torch._C._cuda_getDevice():
            with torch.cuda.device(gpu):
                self.launch(buffers)
            return
        stream = 0 if gpu is None else torch._C._cuda_getCurrentRawStream(gpu)
        for launcher in self._launchers:
            launcher(buffers, stream)
