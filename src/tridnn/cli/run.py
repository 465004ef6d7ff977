"""`tridnn run`."""

from __future__ import annotations

import importlib.util
import os
import pkgutil
import runpy
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import click
import torch

from tridnn.cli.common import working_device
from tridnn.cli.comparing import compare_layers
from tridnn.cli.terminal import counted, notice, plain_messages, say
from tridnn.dropin import enable, report
from tridnn.dropin.reporting import Served
from tridnn.planner.ledger import FURTHER_LAYERS


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--compare", is_flag=True, help="Then give each layer's time and error beside the vendor library's.")
@click.option(
    "--save",
    type=click.Path(dir_okay=False, writable=True, resolve_path=True, path_type=Path),
    help="Write the layers that ran to this file, for tridnn tune.",
)
@click.option("-m", "is_module", is_flag=True, help="SCRIPT names a module, as with python -m.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(compare: bool, save: Path | None, is_module: bool, script: str, arguments: Sequence[str]) -> None:
    """Run a Python script with tridnn enabled, and report what ran where.

    The report goes to standard error, also when the script fails. The exit status is the script's.
    """
    sys.path.insert(0, str(Path.cwd() if is_module else Path(script).resolve().parent))
    if not (importlib.util.find_spec(script.partition(".")[0]) if is_module else Path(script).exists()):
        raise click.BadParameter(f"there is no {'module' if is_module else 'file'} {script!r}", param_hint="SCRIPT")
    if save and not os.access(save.parent, os.W_OK):  # now, and not after hours of training
        raise click.BadParameter(f"{save.parent} is no folder that can be written", param_hint="--save")
    if save and save == Path(script).resolve():
        raise click.BadParameter("it would overwrite the script", param_hint="--save")
    _use_the_interpreter_without_a_gpu()
    sys.argv = [script, *arguments]
    enable()
    try:
        _run_as_main(script, is_module)
    except (Exception, KeyboardInterrupt) as error:
        compare = False  # the device may be in no state for it
        _show_as_python_would(error)
        raise SystemExit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1) from None
    finally:
        _conclude(compare, save)


def _run_as_main(script: str, is_module: bool) -> None:
    """runpy's public functions take `__main__` back at the end, when a thread or an exit handler may yet pickle it."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    path = Path(script).absolute()
    if is_module:
        runpy._run_module_as_main(script)  # type: ignore[attr-defined]
    elif pkgutil.get_importer(script):  # a folder or a zip file
        sys.path[0] = str(path)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
    else:
        main.__file__ = str(path)
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(main))


def _use_the_interpreter_without_a_gpu() -> None:
    # Counting devices, unlike asking whether there is one, leaves the script free to choose its GPUs and to fork.
    if not torch.cuda.device_count() and "TRITON_INTERPRET" not in os.environ:
        with plain_messages():
            working_device()
        notice("That is slow. With TRITON_INTERPRET=0, CPU tensors are left to PyTorch.")


def _show_as_python_would(error: BaseException) -> None:
    """Without our frames and runpy's. Left to click, an EOFError would lose its traceback."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, runpy.__name__):
        trace = trace.tb_next
    sys.excepthook(type(error), error.with_traceback(trace), trace)


def _conclude(compare: bool, save: Path | None) -> None:
    ran = report()
    sys.stdout.flush()
    say(f"\n{ran}", err=True)
    layers = [row for row in ran.served if row.layer != FURTHER_LAYERS]
    with plain_messages():
        if save:
            _save(layers, save)
        if compare:
            compare_layers(layers)


def _save(layers: Sequence[Served], path: Path) -> None:
    if not layers:
        notice(f"No layer ran on our kernels, so {path} is not written.")
        return
    path.write_text("".join(f"{row.layer}  # {counted(row.calls, 'call')}\n" for row in layers), encoding="utf-8")
    say(f"\nSaved {counted(len(layers), 'problem')}. To search for quicker kernels: tridnn tune {path}", err=True)
