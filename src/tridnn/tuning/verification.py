"""Runs a candidate inside redzones, on poisoned memory, and compares the result with the problem's reference."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from tridnn.core import registry
from tridnn.core.errors import InvalidArgumentError, TridnnError
from tridnn.core.problem import Candidate, Problem
from tridnn.core.tensors import EIGHT_BIT_NAMES, TensorSpec, rounded_to
from tridnn.core.test_inputs import TestInputs
from tridnn.runtime.devices import resolve_device
from tridnn.runtime.plan import Plan
from tridnn.tuning.redzones import RedzoneAllocator

POISON = 0xFF  # in every floating-point type, these bytes are a NaN
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class VerificationError(TridnnError):
    """A candidate ran, and did something wrong."""


def verify(problem: Problem, candidate: Candidate, device: torch.device | str | None = None) -> None:
    """Raises VerificationError, naming the fault, unless the candidate computes the problem and does nothing else."""
    if candidate.schedule is None:
        raise InvalidArgumentError(f"there is nothing to verify in {candidate}")
    device = resolve_device(device)
    Verifier(problem, device).check(Plan(problem, candidate, device))


class Verifier:
    """Checks plans of one problem. It keeps the test inputs and expected outputs, so the reference runs once."""

    def __init__(self, problem: Problem, device: torch.device, repeats: int | None = None) -> None:
        """`repeats` is how often a deterministic plan must give its bits again. The interpreter has no races."""
        self._repeats = (3 if device.type == "cuda" else 1) if repeats is None else repeats
        generator = torch.Generator(device).manual_seed(0)
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            self._cases = [
                _TestCase(problem, test_inputs, device) for test_inputs in registry.test_inputs(problem, generator)
            ]
        self.real_inputs = [_view(self._cases[-1].inputs[name], spec) for name, spec in problem.inputs.items()]
        self._first_of_order: dict[Hashable, tuple[Candidate, list[Tensor]]] = {}

    def check(self, plan: Plan) -> None:
        """Raises VerificationError at the first fault.

        Deterministic plans that name one summation order must also give the bits of the first of them that passed.
        """
        schedule, buffers = plan.candidate.schedule, _GuardedBuffers(plan)
        assert schedule is not None
        for case in self._cases:
            buffers.load(case.inputs)
            buffers.run()
            buffers.check_inputs_and_gaps(case.inputs)
            case.compare(buffers.outputs)
        if not schedule.deterministic:
            return
        bits = [buffers.bytes[name].clone() for name in buffers.outputs]
        for _ in range(self._repeats):
            buffers.run()  # on the scratch that the last run left
            if name := buffers.first_difference(bits):
                raise VerificationError(f"it claims to be deterministic, and the bits of {name} differ between runs")
        first, first_bits = self._first_of_order.setdefault(schedule.order, (plan.candidate, bits))
        if name := buffers.first_difference(first_bits):
            raise VerificationError(f"it claims the summation order of {first}, and the bits of {name} differ")


def laid_out(values: Tensor, spec: TensorSpec) -> Tensor:
    """Copies `values` to a tensor with the strides and the alignment of `spec`, and NaNs in its gaps."""
    return _view(_bytes_holding(values, spec), spec)


def _misalignment(spec: TensorSpec) -> int:
    """The bytes to skip, so that a tensor that is specified as misaligned is so."""
    return 0 if spec.aligned else spec.dtype.itemsize


def _view(buffer: Tensor, spec: TensorSpec) -> Tensor:
    return buffer[_misalignment(spec) :].view(spec.dtype).as_strided(spec.shape, spec.strides)


def _bytes_holding(values: Tensor, spec: TensorSpec) -> Tensor:
    buffer = torch.full((_misalignment(spec) + spec.nbytes,), POISON, dtype=torch.uint8, device=values.device)
    distinct = tuple(slice(None if stride else 1) for stride in spec.strides)
    _view(buffer, spec)[distinct].copy_(values[distinct])
    return buffer


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(_BITS[tensor.itemsize])


class _TestCase:
    """One set of test inputs as bytes, and the least and the greatest value that each output element may have."""

    def __init__(self, problem: Problem, test_inputs: TestInputs, device: torch.device) -> None:
        self._name, specs = test_inputs.name, problem.inputs
        pairs = zip(specs.items(), test_inputs.inputs, strict=True)
        self.inputs = {name: _bytes_holding(values.to(device), spec) for (name, spec), values in pairs}
        expected = registry.reference(problem, [_view(self.inputs[name], spec) for name, spec in specs.items()])
        self._bounds = [_bounds(*each, test_inputs) for each in zip(expected, problem.outputs.values(), strict=True)]

    def compare(self, outputs: dict[str, Tensor]) -> None:
        for (name, found), (least, greatest) in zip(outputs.items(), self._bounds, strict=True):
            if found.dtype in EIGHT_BIT_NAMES:  # PyTorch does not compare fp8
                found, least, greatest = found.float(), least.float(), greatest.float()
            wrong = ~((least <= found) & (found <= greatest))
            if not wrong.any():
                continue
            unwritten = wrong & (_bits(outputs[name]) == -1)
            if unwritten.any():
                where, _ = _locate(name, unwritten)
                raise VerificationError(f"unwritten, or made of memory that it never wrote: {where}")
            wrong &= ~(least.isnan() & found.isnan())  # the reference has a NaN too: the variance of one value, say
            if not wrong.any():
                continue
            where, at = _locate(name, wrong)
            low, high = least[at].item(), greatest[at].item()
            allowed = low if low == high else f"{low} to {high}"
            raise VerificationError(f"wrong on {self._name}: {where}, which is {found[at].item()} and not {allowed}")


def _bounds(expected: Tensor, spec: TensorSpec, test_inputs: TestInputs) -> tuple[Tensor, Tensor]:
    """Gives each element's bounds. Rounding is monotonic, so rounded bounds allow for the result's one rounding."""

    def rounded(values: Tensor) -> Tensor:
        return spec.empty(expected.device).copy_(rounded_to(values.reshape(spec.shape), spec.dtype))

    if not test_inputs.tolerance or not (spec.dtype.is_floating_point or spec.dtype in EIGHT_BIT_NAMES):
        return (rounded(expected),) * 2
    scale = expected.square().mean().sqrt() if test_inputs.scale is None else test_inputs.scale
    slack = expected.abs().add_(scale).mul_(test_inputs.tolerance).nan_to_num_(nan=0, posinf=0)
    return rounded(expected - slack), rounded(expected + slack)


def _locate(name: str, mask: Tensor) -> tuple[str, tuple[int, ...]]:
    first = torch.unravel_index(mask.flatten().view(torch.uint8).argmax().cpu(), mask.shape)
    index = tuple(map(int, first))
    return f"{int(mask.count_nonzero())} of {mask.numel()} elements, the first {name}{list(index)}", index


class _GuardedBuffers:
    """Every operand and every scratch buffer of a plan, each between its own redzones."""

    def __init__(self, plan: Plan) -> None:
        assert plan.candidate.schedule is not None
        self._plan, problem = plan, plan.problem
        specs = {**problem.inputs, **problem.outputs, **{view.buffer: view for view in plan.candidate.schedule.scratch}}
        zone_bytes = 8 * 2**20 if plan.device.type == "cuda" else 2**16
        self._allocator = RedzoneAllocator(plan.device, zone_bytes, POISON)
        self.bytes = {
            name: self._allocator.allocate(_misalignment(spec) + spec.nbytes, name) for name, spec in specs.items()
        }
        self.outputs = {name: _view(self.bytes[name], spec) for name, spec in problem.outputs.items()}
        # An empty tensor has no address of its own, and a stray write to it must still land in a zone.
        self._addresses = {
            name: buffer.untyped_storage().data_ptr() + int(buffer.storage_offset()) + _misalignment(specs[name])
            for name, buffer in self.bytes.items()
        }

    def load(self, inputs: dict[str, Tensor]) -> None:
        for name, buffer in self.bytes.items():
            if name in inputs:
                buffer.copy_(inputs[name])
            else:
                buffer.fill_(POISON)

    def run(self) -> None:
        for name in self.outputs:
            self.bytes[name].fill_(POISON)
        self._plan.launch(self._addresses)
        if violations := self._allocator.check():
            raise VerificationError(f"it wrote out of bounds: {'; '.join(map(str, violations))}")

    def check_inputs_and_gaps(self, inputs: dict[str, Tensor]) -> None:
        for name, original in inputs.items():
            if not torch.equal(self.bytes[name], original):
                raise VerificationError(f"it changed its input {name}")
        for name, spec in self._plan.problem.outputs.items():
            has_gaps = spec.span > spec.numel or not spec.aligned
            if has_gaps and not torch.equal(self.bytes[name], _bytes_holding(self.outputs[name], spec)):
                raise VerificationError(f"it wrote out of bounds: between the elements of {name}")

    def first_difference(self, bits: Sequence[Tensor]) -> str | None:
        pairs = zip(self.outputs, bits, strict=True)
        return next((name for name, earlier in pairs if not torch.equal(self.bytes[name], earlier)), None)
