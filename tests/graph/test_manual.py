import re
from pathlib import Path

import pytest
import torch

from tridnn.core.problem import Problem

MANUAL = (Path(__file__).parents[2] / "docs" / "graphs.md").read_text(encoding="utf-8")


@pytest.mark.interpreter
def test_the_examples_run_and_say_the_truth(capsys):
    names = {}
    with torch.backends.cudnn.flags(allow_tf32=False):
        for example in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL):
            exec(example, names)
        expected = torch.conv2d(names["x"], names["w"], names["bias"], padding=1).clamp(0, 6) / 2
    printed = capsys.readouterr().out
    assert all(f"{step} (fused)" in printed for step in ("conv + bias + clip", "conv + norm + relu", "drelu + dnorm"))
    assert "conv + x_scale + w_scale + skip + add + relu + y_scale (fused)" in printed
    torch.testing.assert_close(names["y"], expected, rtol=1e-4, atol=1e-4)
    assert torch.equal(names["larger"], torch.maximum(names["x"], names["y"]))


def test_the_problem_lines_parse():
    lines = re.findall(r"^(?:pointwise|reduction|matmul) .*", MANUAL, re.MULTILINE)
    assert lines and all(str(Problem.parse(line)) == line for line in lines)
