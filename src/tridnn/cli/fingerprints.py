"""Writes a checksum of all that enters and leaves each module, forward and backward, for `--check-determinism`."""

from __future__ import annotations

import functools
import multiprocessing
import os
import weakref
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import unserializable_hook

from tridnn.core import compat
from tridnn.runtime.devices import is_capturing

VARIABLE = "_TRIDNN_FINGERPRINTS"  # the file that all processes of a run append to
_CHUNK = 2**22  # elements
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}

Kind = Literal[
    "initial value",
    "input",
    "keyword input",
    "output",
    "output gradient",
    "input gradient",
    "gradient",
    "updated value",
]


class Fingerprint(NamedTuple):
    process: str  # empty for the main one
    step: int  # one more than the optimizer steps before it
    kind: Kind
    owner: str  # a module or a parameter
    checksum: int


def record_if_asked() -> None:
    if path := os.environ.get(VARIABLE):
        recorder = _Recorder(Path(path))
        nn.modules.module.register_module_forward_pre_hook(recorder.before_module)
        nn.modules.module.register_module_forward_hook(recorder.after_module, with_kwargs=True)
        register_optimizer_step_post_hook(recorder.after_step)


def read(path: Path) -> list[Fingerprint]:
    return msgspec.json.Decoder(Fingerprint).decode_lines(path.read_bytes())


class _Recorder:
    """A compiled region is recorded only from outside, so that it compiles as it does without us."""

    def __init__(self, path: Path) -> None:
        self._path, self._step = path, 1
        # By module, since PyTorch refuses to swap a parameter that has a weak reference.
        self._paths: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()

    def before_module(self, module: nn.Module, inputs: object) -> None:
        if torch.compiler.is_compiling():
            return
        if module not in self._paths:
            self._meet(module)
        self._write("input", self._name(module), inputs)
        if next(module.children(), None) is None:
            self._watch_gradients("input gradient", self._name(module), inputs)

    def after_module(self, module: nn.Module, inputs: object, keywords: object, outputs: object) -> None:
        if not torch.compiler.is_compiling() and module in self._paths:
            self._write("keyword input", self._name(module), keywords)  # no global hook sees it before the call
            self._write("output", self._name(module), outputs)
            self._watch_gradients("output gradient", self._name(module), outputs)

    def after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        paths = self._parameters()
        for number, parameter in enumerate(each for group in optimizer.param_groups for each in group["params"]):
            self._write("updated value", paths.get(parameter, f"parameter {number}"), parameter)
        self._step += 1

    def _meet(self, model: nn.Module) -> None:
        """Names a model's layers and parameters by their paths in it."""
        root, known = type(model).__name__, self._parameters() if list(model.parameters()) else {}
        for path, module in model.named_modules(prefix=root):
            self._paths.setdefault(module, path)
        for path, parameter in model.named_parameters(prefix=root):
            if parameter in known or nn.parameter.is_lazy(parameter):
                continue
            self._write("initial value", path, parameter)
            if parameter.requires_grad:
                parameter.register_hook(unserializable_hook(functools.partial(self._write, "gradient", path)))

    def _name(self, module: nn.Module) -> str:
        path = self._paths[module]
        return f"{path} ({type(module).__name__})" if "." in path else path

    def _parameters(self) -> dict[Tensor, str]:
        """The path of each parameter of the known modules. A shared one has its first."""
        modules = [module for ref in self._paths.keyrefs() if (module := ref()) is not None]  # threads may add some
        named = [pair for module in modules for pair in module.named_parameters(self._paths[module], recurse=False)]
        return {parameter: path for path, parameter in reversed(named)}

    def _watch_gradients(self, kind: Kind, owner: str, tensors: object) -> None:
        """A tensor has one hook. Its gradient is put down to the last layer that read it, or else to its maker."""
        for tensor in _readable(tensors):
            if tensor.grad_fn is None:
                continue
            labels: dict[object, tuple[Kind, str]] = tensor.grad_fn.metadata  # type: ignore[assignment]
            is_new = (key := (VARIABLE, tensor.output_nr)) not in labels
            if is_new or kind == "input gradient":
                labels[key] = kind, owner
            if is_new:
                tensor.register_hook(unserializable_hook(functools.partial(self._write_gradient, labels, key)))

    def _write_gradient(self, labels: dict[object, tuple[Kind, str]], key: object, gradient: Tensor) -> None:
        self._write(*labels[key], gradient)

    @compat.untraced
    def _write(self, kind: Kind, owner: str, tensors: object) -> None:
        if checksums := tuple(map(_checksum, _readable(tensors))):
            line = msgspec.json.encode(Fingerprint(_process_name(), self._step, kind, owner, hash(checksums)))
            with self._path.open("ab") as file:
                file.write(line + b"\n")


def _readable(tensors: object) -> list[Tensor]:
    if compat.is_transforming():
        return []
    plain = (each for each in compat.tensors_in(tensors) if not nn.parameter.is_lazy(each) and compat.is_plain(each))
    return [each for each in plain if not (each.is_quantized or is_capturing(each.device))]


def _process_name() -> str:
    """What a process is called in both runs, as its id is not."""
    rank, name = os.environ.get("RANK"), multiprocessing.current_process().name
    return ", ".join([f"rank {rank}"] * (rank is not None) + [name] * (name != "MainProcess"))


def _checksum(tensor: Tensor) -> int:
    """A weighted sum of its bits, taken on its device. Integers add up alike in any order."""
    flat = tensor.detach().resolve_conj().contiguous().as_strided((tensor.numel(),), (1,))
    words, weights = flat.view(_INTEGERS.get(tensor.itemsize, torch.int32)), _weights(tensor.device)
    return hash((*tensor.shape, *(int((chunk * weights[: len(chunk)]).sum()) for chunk in words.split(_CHUNK))))


@functools.cache
def _weights(device: torch.device) -> Tensor:
    """Odd, so that a change in one word always shows. They leave the script's random numbers alone."""
    return (torch.randint(2**62, (_CHUNK,), generator=torch.Generator().manual_seed(0), device="cpu") | 1).to(device)
