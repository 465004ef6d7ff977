"""`tridnn run`."""

from __future__ import annotations

import atexit
import importlib.util
import io
import os
import pkgutil
import re
import runpy
import shutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import click
import torch

from tridnn.cli import saved_layers
from tridnn.cli.common import start_interpreter
from tridnn.cli.comparing import compare_layers
from tridnn.cli.determinism import run_twice
from tridnn.cli.job import Job
from tridnn.cli.step_timer import StepTimer
from tridnn.cli.terminal import notice, plain_messages
from tridnn.core.errors import InvalidArgumentError
from tridnn.core.options import current_options


class _Program(NamedTuple):
    name: str  # of a file, a folder or a module
    is_module: bool
    arguments: Sequence[str]
    is_unbuffered: bool = False


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--compare", is_flag=True, help="Compare whole steps, and then each layer, with the vendor library.")
@click.option(
    "--save",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the layers that ran to this file, for tridnn tune and bench.",
)
@click.option("--deterministic", is_flag=True, help="The same bits in every run.")
@click.option(
    "--check-determinism", is_flag=True, help="Run the script twice, and name the first layer whose bits differ."
)
@click.option("--batch-invariant", is_flag=True, help="The same bits for a sample in every batch.")
@click.option("--strict", is_flag=True, help="Raise where a call would fall back to PyTorch.")
@click.option("-m", "is_module", is_flag=True, help="SCRIPT names a module, as with python -m.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(
    compare: bool,
    save: Path | None,
    check_determinism: bool,
    is_module: bool,
    script: str,
    arguments: Sequence[str],
    **switches: bool,
) -> None:
    """Run a Python script and its child processes with tridnn enabled, and report what ran where.

    The report goes to standard error, also when the script fails or is terminated. The exit status is the script's.
    """
    program = _unwrap(_Program(script, is_module, arguments))
    sys.path.insert(0, str(Path.cwd() if program.is_module else Path(program.name).resolve().parent))
    _check_exists(program)
    if check_determinism and (compare or save):
        raise click.UsageError("--check-determinism goes with neither --compare nor --save")
    if save:
        _check_can_save(save := save.absolute(), program)
    # The options are set as variables, so that children inherit them.
    os.environ.update({f"TRIDNN_{name.upper()}": "1" for name, is_on in switches.items() if is_on})
    if save or compare:  # both list only the calls that ran on our kernels
        os.environ["TRIDNN_BACKGROUND"] = "0"
    with plain_messages():
        current_options()  # a bad variable is reported now, and not by the first layer
        _use_interpreter_without_gpu()

    if check_determinism:
        raise SystemExit(run_twice([*["-m"] * is_module, "--", script, *arguments]))

    timer = StepTimer() if compare else None

    def compare_at_exit() -> None:
        if timer and os.getpid() == job.root:
            with plain_messages():
                timer.show()
                compare_layers(job.layers)

    if compare:
        atexit.register(compare_at_exit)  # exit handlers run last to first, so this one follows the job's report
    job = Job.start(save)
    try:
        _run_as_main(program)
    except (Exception, KeyboardInterrupt) as error:
        atexit.unregister(compare_at_exit)  # the device may be in no state for it
        _show_as_python_would(error)
        raise SystemExit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1) from None
    finally:
        if timer:
            timer.stop()


def _unwrap(program: _Program) -> _Program:
    """Finds what `python train.py`, `python -m train` or `torchrun train.py` would run."""
    name, words = program.name, list(program.arguments)
    if program.is_module or Path(name, "__main__.py").exists():
        return program
    if name == "torchrun":
        return _Program("torch.distributed.run", True, words)
    if not re.fullmatch(r"python[\d.]*", Path(name).name):
        return program
    if os.sep in name and Path(name).absolute().parent.resolve() != Path(sys.executable).parent.resolve():
        raise click.UsageError(f"{name} is not the Python that runs tridnn. Use: {name} -m tridnn run SCRIPT")
    flags = []
    while words and words[0] in ("-u", "-m") and "-m" not in flags:
        flags.append(words.pop(0))
    if not words or words[0] == "-c":
        raise click.UsageError("tridnn run needs a file or a module: tridnn run train.py, or tridnn run -m train")
    if words[0].startswith("-"):
        raise click.UsageError(f"Python's own flags go first: {name} {words[0]} ... -m tridnn run SCRIPT")
    return _Program(words[0], "-m" in flags, words[1:], "-u" in flags)


def _check_exists(program: _Program) -> None:
    name = program.name
    if program.is_module:
        package = name.partition(".")[0]
        if not package or not importlib.util.find_spec(package):
            hint = f". To run a file: tridnn run {name}" if Path(name).is_file() else ""
            raise click.BadParameter(f"there is no module {name!r}{hint}", param_hint="SCRIPT")
    elif not Path(name).exists():
        hint = ""
        if name.isidentifier() and importlib.util.find_spec(name):
            hint = f". To run the module: tridnn run -m {name}"
        elif shutil.which(name):
            hint = ". tridnn run takes a Python file or -m MODULE, and not a command"
        raise click.BadParameter(f"there is no file {name!r}{hint}", param_hint="SCRIPT")


def _check_can_save(path: Path, program: _Program) -> None:
    if path.resolve() == Path(program.name).resolve():  # the script may be empty
        raise click.BadParameter("it would overwrite the script", param_hint="--save")
    try:
        saved_layers.KIND.check(path)
    except (InvalidArgumentError, OSError) as error:
        raise click.BadParameter(str(error), param_hint="--save") from None


def _use_interpreter_without_gpu() -> None:
    # Counting devices, unlike asking whether there is one, leaves the script free to choose its GPUs and to fork.
    if not torch.cuda.device_count() and "TRITON_INTERPRET" not in os.environ:
        start_interpreter("There is no GPU")
        notice("That is slow. With TRITON_INTERPRET=0, CPU tensors are left to PyTorch.")


def _run_as_main(program: _Program) -> None:
    """Runs it as `__main__` for good. runpy's public functions restore `__main__`, which a thread may still need."""
    # Classes that a spawned child sends back are looked up in `__mp_main__`.
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    sys.argv = [program.name, *program.arguments]
    if program.is_unbuffered and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
        os.environ["PYTHONUNBUFFERED"] = "1"
    path = Path(program.name).absolute()
    if program.is_module:
        runpy._run_module_as_main(program.name)  # type: ignore[attr-defined]
    elif pkgutil.get_importer(program.name):  # a folder or a zip file
        sys.path[0] = str(path)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
    else:
        main.__file__ = str(path)
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(main))


def _show_as_python_would(error: BaseException) -> None:
    """Prints the traceback without our frames and runpy's. Left to click, an EOFError would lose it."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, runpy.__name__):
        trace = trace.tb_next
    sys.excepthook(type(error), error.with_traceback(trace), trace)
