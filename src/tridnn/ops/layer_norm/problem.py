"""One direction of a layer norm or an RMS norm, over the rows of a matrix."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from torch import Tensor

from tridnn.core.errors import InvalidArgumentError, UnsupportedError
from tridnn.core.problem import Problem, nearby
from tridnn.core.problem_string import ProblemString
from tridnn.core.tensors import DTYPE_NAMES, DTYPES, TensorSpec, accumulator_dtype

EPS = 1e-5  # unless a call sets another
_OPERANDS = {"forward": ("x", "weight", "bias", "y"), "backward": ("x", "weight", "dy", "dweight", "dbias")}


@dataclass(frozen=True, repr=False)
class LayerNormProblem(Problem):
    """Each tensor has a dtype of its own. An RMS norm subtracts no mean."""

    primitive: ClassVar[str] = "layer_norm"

    direction: str
    rms: bool
    operands: tuple[tuple[str, TensorSpec], ...]  # all but the statistics and dx, which follow from x

    def __post_init__(self) -> None:
        shape = self.x.shape
        if len(shape) != 2 or 0 in shape:
            raise InvalidArgumentError(f"x must be rows of at least one element, such as 8192x768, not {shape}")
        for name, spec in self.operands:
            if spec.dtype not in DTYPE_NAMES:
                raise UnsupportedError(f"{name} has dtype {spec.dtype}; layer norm takes {', '.join(DTYPES)}")
            if spec.shape != (expected := shape if name in ("x", "y", "dy") else shape[1:]):
                raise InvalidArgumentError(f"{name} must have shape {expected}, not {spec.shape}")
            if name in self.outputs and spec.overlaps_itself:
                raise InvalidArgumentError(f"{name} is written, and its strides {spec.strides} make elements overlap")

    @staticmethod
    def of(direction: str, rms: bool, **given: TensorSpec) -> LayerNormProblem:
        """By default, y and dy are contiguous and of x's dtype."""
        if direction not in _OPERANDS:
            raise InvalidArgumentError(f"direction must be forward or backward, not {direction!r}")
        if unknown := given.keys() - _OPERANDS[direction]:
            raise InvalidArgumentError(f"the {direction} direction has no {min(unknown)}")
        given = dict.fromkeys(("y", "dy"), given["x"].densified()) | given
        return LayerNormProblem(
            direction, rms, tuple((name, given[name]) for name in _OPERANDS[direction] if name in given)
        )

    @staticmethod
    def from_tensors(
        x: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        direction: str = "forward",
        rms: bool = False,
    ) -> LayerNormProblem:
        """The rows of `x` are normalised. Backward, each parameter gets a gradient. Meta tensors are enough."""
        given = {name: TensorSpec.of(each) for name, each in (("weight", weight), ("bias", bias)) if each is not None}
        if direction == "backward":
            return LayerNormProblem.from_tensors(x, weight, bias, rms=rms).gradients(given)[0]
        return LayerNormProblem.of(direction, rms, x=TensorSpec.of(x), **given)

    @property
    def x(self) -> TensorSpec:
        return self.operands[0][1]

    @property
    def statistics(self) -> dict[str, TensorSpec]:
        """One value for each row. Kernels read them one at a time, so they may lie anywhere."""
        spec = TensorSpec(self.x.shape[:1], (1,), accumulator_dtype(self.x.dtype), self.direction == "forward")
        return dict.fromkeys(("rstd",) if self.rms else ("mean", "rstd"), spec)

    @cached_property
    def inputs(self) -> Mapping[str, TensorSpec]:
        saved = self.statistics if self.direction == "backward" else {}
        return self._named("x", "weight", "bias", "dy") | saved

    @cached_property
    def outputs(self) -> Mapping[str, TensorSpec]:
        if self.direction == "forward":
            return self._named("y") | self.statistics
        return {"dx": self.x.densified()} | self._named("dweight", "dbias")

    def _named(self, *names: str) -> dict[str, TensorSpec]:
        return {name: spec for name, spec in self.operands if name in names}

    @property
    def flops(self) -> int:
        return self.x.numel * (8 if self.direction == "forward" else 12)

    @property
    def record_key(self) -> str:
        rows, length = self.x.shape
        return str(self).replace(f"={rows}x{length}", f"~{nearby(rows)}x{length}")

    def gradients(self, needs_grad: Collection[str]) -> Sequence[LayerNormProblem]:
        if self.direction != "forward":
            return ()
        wanted = {f"d{name}": spec.densified() for name, spec in self._named(*needs_grad).items() if name != "x"}
        return [self.of("backward", self.rms, **self._named("x", "weight"), dy=self.outputs["y"], **wanted)]

    def canonical(self, any_batch: bool = False) -> LayerNormProblem:
        return self  # shapes alone decide the sums, and a row's length alone those of y and dx

    @classmethod
    def from_words(cls, words: Sequence[str]) -> LayerNormProblem:
        """Reads the likes of `backward bf16 rms x=8192x768 weight=768 dweight=768`."""
        direction, kind, tensors, _ = ProblemString.read(
            words, ("x", "weight", "bias", "y", "dy", "dweight", "dbias"), {}
        )
        if kind not in ("plain", "rms"):
            raise InvalidArgumentError(f"a layer norm is plain or rms, not {kind!r}")
        return cls.of(direction, kind == "rms", **tensors)

    def __str__(self) -> str:
        usual = self.x.densified()
        tensors = {name: spec for name, spec in self.operands if name not in ("y", "dy") or spec != usual}
        return f"{self.primitive} {ProblemString(self.direction, 'rms' if self.rms else 'plain', tensors, {})}"
