import re
from pathlib import Path

import pytest
import torch

import tridnn
from tridnn.core.problem import Problem

MANUAL = (Path(__file__).parents[2] / "docs" / "graphs.md").read_text(encoding="utf-8")


@pytest.mark.interpreter
def test_the_examples_run_and_say_the_truth(capsys):
    names = {}
    with torch.backends.cudnn.flags(allow_tf32=False):
        for example in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL):
            exec(example, names)
        expected = torch.conv2d(names["x"], names["w"], names["bias"], padding=1).clamp(0, 6) / 2
    assert "conv + bias + clip (fused)" in capsys.readouterr().out
    torch.testing.assert_close(names["y"], expected, rtol=1e-4, atol=1e-4)
    assert torch.equal(names["larger"], torch.maximum(names["x"], names["y"]))


def test_the_problem_lines_parse():
    lines = re.findall(r"^pointwise .*", MANUAL, re.MULTILINE)
    assert lines and all(isinstance(Problem.parse(line), tridnn.PointwiseProblem) for line in lines)
