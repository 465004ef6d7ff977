import gc
import os
import sys

import pytest
import torch
from hypothesis import settings

# Kernels that are defined under TRITON_INTERPRET cannot be compiled, and one process runs every tier.
os.environ.pop("TRITON_INTERPRET", None)

import tridnn
from support.absent_gpu import empty_store, nvidia  # noqa: F401 - fixtures
from tridnn.core import registry
from tridnn.core.problem import Problem
from tridnn.core.target import Target
from tridnn.planner import requests
from tridnn.planner.plans import forget_plans

for variable in [name for name in os.environ if name.startswith("TRIDNN_")]:
    del os.environ[variable]
os.environ["TRIDNN_BACKGROUND"] = "0"  # tests count calls, and most need no worker processes
for kind in Problem.kinds().values():
    registry.solvers_by_direction(kind)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
torch.compiler.config.force_cudagraph_gc = True  # to free an earlier test's graph during a capture would spoil that
if not torch.cuda.is_available():  # with a GPU, garbage may hold memory that the next test needs
    gc.set_threshold(500_000)  # at the default of 700, the collector walks PyTorch's objects again and again


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def isolated(request, monkeypatch, tmp_path):
    """Each test has its own seed, tuning records and plans, and the interpreter if it is marked for it."""
    torch.manual_seed(0)
    monkeypatch.setenv("TRIDNN_CACHE_DIR", str(tmp_path / "records"))
    monkeypatch.setattr(Target, "is_untimed", False)  # so that on any GPU, it is our kernels that are tested
    forget_plans()
    if not request.node.get_closest_marker("stored_plans"):  # tests plant solvers, and watch the planner
        monkeypatch.setattr(requests, "MAX_STORED_PLANS", 0)
        monkeypatch.setattr(requests, "load", lambda key: None)
    if request.node.get_closest_marker("interpreter"):
        monkeypatch.setenv("TRITON_INTERPRET", "1")


@pytest.fixture(
    params=[pytest.param("cpu", marks=pytest.mark.interpreter), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request):
    """Runs a test in the interpreter, and on the GPU where there is one."""
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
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
