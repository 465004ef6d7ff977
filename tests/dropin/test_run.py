"""`tridnn run`, in a process of its own as a user starts it."""

import os
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner

import tridnn
from tridnn.cli import comparing, main, measuring
from tridnn.cli.run import run
from tridnn.core.problem import Problem
from tridnn.dropin.reporting import Served

LAYER = "conv forward fp32 x=2x4x5 w=6x4x3 bias=6 padding=1"
TRAINING = """
import os, sys, torch, neighbour
torch.backends.cudnn.conv.fp32_precision = "ieee"
torch.backends.cuda.matmul.fp32_precision = "tf32"
device = "cuda" if torch.cuda.is_available() else "cpu"
layer = torch.nn.Conv1d(4, 6, 3, padding=1, device=device)
for _ in range(3):
    layer(torch.randn(2, 4, 5, device=device))
print(__name__, sys.argv[1:], neighbour.NAME)
os.chdir("..")
"""


def tridnn_run(folder, *arguments, **variables):
    command = [sys.executable, "-P", "-c", "from tridnn.cli import main; main()", "run", *arguments]
    paths = os.pathsep.join(map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    environment = os.environ | {"PYTHONPATH": paths} | variables
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)


def rows(text):
    return [line.split() for line in text.splitlines() if line.endswith(LAYER)]


def check_script_comparison_and_saved_layers(folder):
    (folder / "code").mkdir()
    (folder / "code/train.py").write_text(TRAINING + "sys.exit(7)")
    (folder / "code/neighbour.py").write_text("NAME = 'next door'")
    ended = tridnn_run(folder, "--compare", "--save", "layers.txt", "code/train.py", "--save", "-m", "--help")
    assert ended.stdout == "__main__ ['--save', '-m', '--help'] next door\n", ended.stderr
    assert ended.returncode == 7
    assert "tridnn: 3 calls on its kernels, 0 fallbacks" in ended.stderr
    counted, compared = rows(ended.stderr)
    assert counted[0] == compared[0] == "3"
    assert all(0 < float(error) < 1e-6 for error in compared[4:6])
    assert (folder / "layers.txt").read_text() == f"{LAYER}  # 3 calls\n"
    assert LAYER in CliRunner().invoke(main, ["explain", str(folder / "layers.txt")]).output
    return ended.stderr, compared


@pytest.mark.skipif(torch.cuda.is_available(), reason="is about a machine with no GPU")
def test_without_a_gpu_the_interpreter_is_switched_on(tmp_path):
    messages, _ = check_script_comparison_and_saved_layers(tmp_path)
    assert "times mean nothing" in messages


@pytest.mark.gpu
def test_on_a_gpu_both_libraries_are_timed(tmp_path):
    _, compared = check_script_comparison_and_saved_layers(tmp_path)
    ours, vendor, speedup = map(float, compared[1:4])
    assert speedup == pytest.approx(vendor / ours, rel=0.1)


def test_a_module_that_fails_keeps_its_traceback_and_gets_its_report(tmp_path):
    (tmp_path / "failing.py").write_text(
        "import torch\ntorch.nn.Conv1d(4, 6, 3, padding=1)(torch.randn(2, 4, 5))\nraise EOFError('no more data')"
    )
    ended = tridnn_run(tmp_path, "--save", "layers.txt", "-m", "failing", TRITON_INTERPRET="0")
    assert ended.returncode == 1
    assert "EOFError: no more data" in ended.stderr
    assert ended.stderr.count('  File "') == 1
    assert "Left to PyTorch, because the tensors are on cpu" in ended.stderr
    assert not (tmp_path / "layers.txt").exists()


@pytest.mark.parametrize("script", ["job/__main__.py", "job"])
def test_ctrl_c_ends_a_script_as_it_does_in_python(tmp_path, script):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/__main__.py").write_bytes(
        "import atexit, pickle\r\nclass Checkpoint: pass\r\n"
        "atexit.register(lambda: print(__file__, type(pickle.loads(pickle.dumps(Checkpoint()))).__name__))\r\n"
        "raise KeyboardInterrupt\r\n".encode("utf-8-sig")
    )
    ended = tridnn_run(tmp_path, script)
    assert ended.stdout == f"{tmp_path / 'job/__main__.py'} Checkpoint\n", ended.stderr
    assert ended.returncode == 130
    assert "line 4, in <module>" in ended.stderr
    assert "tridnn: 0 calls" in ended.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "there is no file 'absent.py'"),
        (["-m", "absent"], "there is no module 'absent'"),
        (["--save", "absent/layers.txt", "train.py"], "no folder that can be written"),
        (["--save", "train.py", "train.py"], "would overwrite the script"),
    ],
)
def test_bad_arguments_are_refused_before_the_script_starts(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "train.py").write_text("print('started')")
    result = CliRunner().invoke(run, arguments)
    assert result.exit_code == 2
    assert message in result.output
    assert "started" not in result.output


def test_a_loss_is_shown_as_one(device, monkeypatch, capsys):
    monkeypatch.setattr(measuring, "times", lambda *_: measuring.Times(ours_us=30.0, vendor_us=10.0))
    solver = next(each.solver for each in tridnn.explain(Problem.parse(LAYER)))
    comparing.compare_layers([Served(LAYER, solver, 100), Served(LAYER, "nonesuch", 1)])
    messages = capsys.readouterr().err
    assert rows(messages)[0][:4] == ["100", "30.0", "10.0", "0.33"]
    assert "3.000 ms, and 1.000 ms" in messages
    assert "is quicker on 1 of 1 problem" in messages
    assert "cannot be compared: there is no solver 'nonesuch'" in messages
