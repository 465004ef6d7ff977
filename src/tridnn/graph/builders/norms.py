"""The calls that add normalisations and their gradients."""

from __future__ import annotations

from dataclasses import replace

from tridnn.core.numbers import as_real
from tridnn.core.tensors import TensorSpec
from tridnn.graph.builders.builder import Builder, given
from tridnn.ir.nodes.batch_norm import BackwardNode, InferenceNode, TrainingNode
from tridnn.ir.nodes.layer_norm import LayerNormNode, dims_spanned

Uids = tuple[int, ...]


class NormBuilder(Builder):
    """As in hipDNN, `inv_variance` is `1 / sqrt(variance + eps)`."""

    def batch_norm(
        self,
        x: int,
        mean: int,
        variance: int,
        scale: int,
        bias: int,
        eps: float | None = 1e-5,
        *,
        name: str = "",
        out: int | None = None,
    ) -> int:
        """Adds `(x - mean) / sqrt(variance + eps) * scale + bias`. With `eps=None`, `variance` is `inv_variance`."""
        with self._adding(name, "batch_norm") as name:
            inputs = {"x": x, "mean": mean, "inv_variance" if eps is None else "variance": variance}
            inputs |= {"scale": scale, "bias": bias}
            if eps is not None:
                inputs["epsilon"] = self._setting(f"{name}_eps", eps, *inputs.values())
            return self._add(InferenceNode, name, inputs, {"y": self._spec(x).densified()}, out)[0]

    def batch_norm_training(
        self,
        x: int,
        scale: int,
        bias: int,
        running_mean: int | None = None,
        running_variance: int | None = None,
        eps: float = 1e-5,
        momentum: float = 0.1,
        *,
        name: str = "",
        out: int | None = None,
    ) -> Uids:
        """Returns y, the batch's mean and inv_variance, and the next value of each running statistic that is given."""
        with self._adding(name, "batch_norm_training") as name:
            inputs = {"x": x, "scale": scale, "bias": bias}
            inputs["epsilon"] = self._setting(f"{name}_eps", eps, *inputs.values())
            saved = replace(self._spec(scale).densified(), dtype=self._arithmetic_dtype(x, scale, bias))
            results = {"y": self._spec(x).densified(), "mean": saved, "inv_variance": saved}
            for role, uid in (("running_mean", running_mean), ("running_variance", running_variance)):
                if uid is not None:
                    inputs[f"prev_{role}"], results[f"next_{role}"] = uid, self._spec(uid).densified()
            if running_mean is not None:
                inputs["momentum"] = self._setting(f"{name}_momentum", momentum, x, scale, bias)
            return self._add(TrainingNode, name, inputs, results, out)

    def batch_norm_backward(
        self,
        dy: int,
        x: int,
        scale: int,
        mean: int | None = None,
        inv_variance: int | None = None,
        *,
        name: str = "",
        out: int | None = None,
    ) -> Uids:
        """Returns dx, dscale and dbias. Without the saved statistics it measures them again, with an eps of 1e-5."""
        with self._adding(name, "batch_norm_backward") as name:
            inputs = {"dy": dy, "x": x, "scale": scale, **given(mean=mean, inv_variance=inv_variance)}
            return self._add(BackwardNode, name, inputs, self._gradients(x, scale), out)

    def layer_norm(
        self, x: int, scale: int, bias: int, eps: float = 1e-5, *, name: str = "", out: int | None = None
    ) -> Uids:
        """Normalises the last dims, which `scale` spans. Returns y, mean and inv_variance."""
        with self._adding(name, "layer_norm") as name:
            inputs = {"x": x, "scale": scale, "bias": bias}
            inputs["epsilon"] = self._setting(f"{name}_eps", eps, *inputs.values())
            results = self._normalized(x, scale, "mean", "inv_variance")
            return self._add(LayerNormNode, name, inputs, results, out, **self._fields("forward", x, scale))

    def layer_norm_backward(
        self, dy: int, x: int, scale: int, mean: int, inv_variance: int, *, name: str = "", out: int | None = None
    ) -> Uids:
        """Returns dx, dscale and dbias."""
        with self._adding(name, "layer_norm_backward") as name:
            inputs = {"dy": dy, "x": x, "scale": scale, "mean": mean, "inv_variance": inv_variance}
            results = self._gradients(x, scale)
            return self._add(LayerNormNode, name, inputs, results, out, **self._fields("backward", x, scale))

    def rms_norm(
        self, x: int, scale: int, bias: int | None = None, eps: float = 1e-5, *, name: str = "", out: int | None = None
    ) -> Uids:
        """Normalises the last dims, which `scale` spans. Returns y and inv_rms."""
        with self._adding(name, "rms_norm") as name:
            inputs = {"x": x, "scale": scale, **given(bias=bias)}
            inputs["epsilon"] = self._setting(f"{name}_eps", eps, *inputs.values())
            results = self._normalized(x, scale, "inv_rms")
            return self._add(LayerNormNode, name, inputs, results, out, direction="forward", rms=True)

    def rms_norm_backward(
        self, dy: int, x: int, scale: int, inv_rms: int, *, name: str = "", out: int | None = None
    ) -> Uids:
        """Returns dx, dscale and dbias."""
        with self._adding(name, "rms_norm_backward") as name:
            inputs, results = {"dy": dy, "x": x, "scale": scale, "inv_rms": inv_rms}, self._gradients(x, scale)
            return self._add(LayerNormNode, name, inputs, results, out, direction="backward", rms=True)

    def _setting(self, name: str, value: float, *operands: int) -> int:
        return self.scalar(as_real(name, value), self._arithmetic_dtype(*operands), name=name)

    def _gradients(self, x: int, scale: int) -> dict[str, TensorSpec]:
        return {"dx": self._spec(x).densified(), **dict.fromkeys(("dscale", "dbias"), self._spec(scale).densified())}

    def _normalized(self, x: int, scale: int, *statistics: str) -> dict[str, TensorSpec]:
        """y, and the statistics, which have a size of 1 on the dims that are normalised."""
        dims, count = self._spec(x).shape, dims_spanned(self._spec(scale).shape, self._spec(x).shape)
        saved = TensorSpec.dense(dims[:-count] + (1,) * count, self._arithmetic_dtype(x, scale))
        return {"y": self._spec(x).densified(), **dict.fromkeys(statistics, saved)}

    def _fields(self, direction: str, x: int, scale: int) -> dict[str, object]:
        count = dims_spanned(self._spec(scale).shape, self._spec(x).shape)
        return {"direction": direction, "rms": False, "normalized_dim_count": count}
