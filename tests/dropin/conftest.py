import sys

import pytest
import torch

import tridnn


@pytest.fixture(autouse=True)
def fresh_start():
    """Each test begins with an empty report, with exact float32, and ends with PyTorch's own operators."""
    tridnn.report(reset=True)
    if "torch._dynamo" in sys.modules:  # importing it takes seconds
        torch.compiler.reset()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
    tridnn.disable()


@pytest.fixture
def strictly():
    with tridnn.options(strict=True):
        yield
