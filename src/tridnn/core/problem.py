"""What every primitive provides: a problem, and solvers for it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol, Self, TypeVar

from tridnn.core.errors import InvalidArgumentError
from tridnn.core.integers import power_of_two
from tridnn.core.schedule import Schedule, View
from tridnn.core.target import Target
from tridnn.core.tensors import REAL_DTYPE_NAMES, TensorSpec

P_contra = TypeVar("P_contra", bound="Problem", contravariant=True)
C = TypeVar("C", bound=Hashable)  # a solver's config


class Solver(Protocol[P_contra, C]):
    """One way to compute a problem. Stateless and pure: it reads neither the device nor the environment."""

    @property
    def name(self) -> str: ...

    @property
    def version(self) -> int:
        """Increase it when a config changes its meaning: that retires the tuning records of this solver."""

    def refusal(self, problem: P_contra, target: Target) -> str | None:
        """Says why the solver cannot run the problem, or returns None."""

    def configs(self, problem: P_contra, target: Target) -> Sequence[C]:
        """Lists configs as frozen dataclasses, best guess first. Each is valid for the layer at any batch size."""

    def schedule(self, problem: P_contra, target: Target, config: C) -> Schedule:
        """Describes the scratch buffers and the launches of one config."""


def nearby(size: int) -> int:
    """Rounds a size up to its bucket in a tuning record's key: 65 to 128 give 128."""
    return power_of_two(size) if size else 0


class Problem(ABC):
    """A frozen description of one call, valid by construction. `str` gives a line that `parse` reads back."""

    primitive: ClassVar[str]  # the first word of the problem string
    direction: str

    @property
    @abstractmethod
    def inputs(self) -> Mapping[str, TensorSpec]:
        """The operands that are read, in the order that a Plan takes them."""

    @property
    @abstractmethod
    def outputs(self) -> Mapping[str, TensorSpec]:
        """The operands that are written, every element of each."""

    @property
    @abstractmethod
    def flops(self) -> int: ...

    @abstractmethod
    def canonical(self, any_batch: bool = False) -> Self:
        """The problem that decides the summation order: this one, with dense and aligned operands.

        With `any_batch` it is the same for every batch size, where the results belong to single samples.
        """

    @classmethod
    @abstractmethod
    def from_words(cls, words: Sequence[str]) -> Self:
        """Parses the words of a problem string that follow the primitive's name."""

    @property
    def precision(self) -> str:
        """The precision of the arithmetic: "fp16", "bf16", "tf32", "fp32", "fp64", or an 8-bit type such as "int8"."""
        return "tf32" if getattr(self, "tf32", False) else REAL_DTYPE_NAMES[next(iter(self.inputs.values())).dtype]

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """The shapes that `explain` prints, by operand."""
        return {name: spec.shape for name, spec in {**self.inputs, **self.outputs}.items()}

    @property
    def least_traffic(self) -> int:
        """The bytes that any solver must read or write: the memory side of the roofline."""
        specs = (*self.inputs.values(), *self.outputs.values())
        return sum(min(spec.numel, spec.span) * spec.dtype.itemsize for spec in specs)

    @property
    def record_key(self) -> str:
        """Problems with one key share a tuning record. Put batch sizes and lengths through `nearby`."""
        return str(self)

    @property
    def parts(self) -> Sequence[tuple[Problem, Mapping[str, str]]]:
        """The problems that this one fuses, in running order, each with the names that its operands have here."""
        return ()

    def gradients(self, needs_grad: Collection[str]) -> Sequence[Problem]:
        """A guess at the backward call that will follow, for the named inputs. It serves only to compile ahead."""
        return ()

    def view(self, operand: str) -> View:
        return View.whole(operand, {**self.inputs, **self.outputs}[operand])

    @staticmethod
    def kinds() -> dict[str, type[Problem]]:
        """Each primitive's problem class, by the first word of its problem string."""
        return {kind.primitive: kind for kind in Problem.__subclasses__()}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self}>"

    @staticmethod
    def parse(text: str) -> Problem:
        kinds = Problem.kinds()
        primitive, *words = text.split() or [""]
        if primitive not in kinds:
            raise InvalidArgumentError(f"{primitive!r} is no primitive: a problem starts with {' or '.join(kinds)}")
        return kinds[primitive].from_words(words)


def check_is_problem(value: object) -> None:
    if not isinstance(value, Problem):
        raise InvalidArgumentError(
            f"expected a problem, as ConvProblem.from_tensors or ConvProblem.parse makes, not a {type(value).__name__}"
        )


@dataclass(frozen=True)
class Candidate:
    """A solver with one of its configs, or with the reason that it may not run."""

    solver: str
    config: Hashable = None
    schedule: Schedule | None = None
    refusal: str | None = None

    @property
    def workspace_bytes(self) -> int:
        return self.schedule.workspace_bytes if self.schedule else 0

    @property
    def deterministic(self) -> bool:
        """Whether every run gives the same bits."""
        return self.schedule is not None and self.schedule.deterministic

    def __repr__(self) -> str:
        described = self.solver if self.config is None else f"{self.solver} {self.config}"
        return f"{described}, refused: {self.refusal}" if self.refusal else described
