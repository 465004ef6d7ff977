"""Finds the native replay, or has another process build it. Until it is there, the Python replay serves."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Protocol

import platformdirs
import torch
from torch import Tensor

from tridnn.core.options import is_switched_off

NAME = "tridnn_replay"
_SOURCES = Path(__file__).with_name("csrc")


class NativeProgram(Protocol):
    def run(
        self, tensors: Sequence[Tensor | None], scalars: Sequence[float], workspace: Tensor | None
    ) -> list[Tensor] | None: ...


module: ModuleType | None = None
_absence = "no call has run on an NVIDIA GPU"
_started = threading.Lock()  # taken once, and never released
_builder: threading.Thread | None = None


def status() -> str:
    return "native" if module else f"Python, because {_absence}"


def library_path() -> Path:
    """Beside PyTorch's other extensions, under a name that covers all that the binary depends on."""
    versions = (torch.__version__, torch.version.git_version, sysconfig.get_config_var("EXT_SUFFIX"))
    sources = b"".join(path.read_bytes() for path in sorted(_SOURCES.glob("*.*")))
    digest = hashlib.sha256(sources + repr(versions).encode()).hexdigest()[:16]
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or platformdirs.user_cache_dir("torch_extensions")
    return Path(root, "tridnn", f"{NAME}-{digest}.so").absolute()


def build_command() -> list[str]:
    """The builder is told about PyTorch, since to import it takes seconds."""
    standard = "c++17" if torch.__version__ < "2.12" else "c++20"  # as PyTorch's own extensions
    arguments = (_SOURCES / "build.py", NAME, library_path(), Path(torch.__file__).parent, standard)
    return [sys.executable, "-P", *map(str, arguments)]


def start() -> None:
    """Loads the library, or starts its build in the background. Only the first call does anything."""
    global _absence, _builder
    if not _started.acquire(blocking=False):
        return
    if is_switched_off("TRIDNN_NATIVE"):
        _absence = "TRIDNN_NATIVE is off"
    elif _load():
        pass
    elif not shutil.which(compiler := (os.environ.get("CXX") or "c++").split()[0]):
        _absence = f"there is no C++ compiler `{compiler}` to build the native one"
    else:
        _absence = "the native one is being built"
        with suppress(RuntimeError):  # Python starts no thread while it shuts down
            builder = threading.Thread(target=_build, name="tridnn-build", daemon=True)
            builder.start()
            _builder = builder


def wait() -> None:
    """Returns when the build is over, if one was started."""
    if _builder:
        _builder.join()


def _build() -> None:
    """The build outlives a short job, so that the next one finds it."""
    global _absence
    command = build_command()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        done = subprocess.run(
            command, env=environment, input="", capture_output=True, text=True, errors="replace", start_new_session=True
        )
    except OSError as error:
        _absence = f"the native one could not be built: {error}"
        return
    if done.returncode:
        _absence = f"the native one could not be built: {done.stderr.strip()[-300:]}"
    else:
        _load()


def _load() -> bool:
    global module, _absence
    spec = importlib.util.spec_from_file_location(NAME, path := library_path())
    assert spec and spec.loader
    if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises where the folder may not be read
        return False
    try:
        spec.loader.exec_module(loaded := importlib.util.module_from_spec(spec))
        module = loaded
    except ImportError as error:
        _absence = f"the native one could not be loaded: {error}"
        with suppress(OSError):
            path.unlink()
    return module is not None
