import os
import subprocess
import sys
from pathlib import Path

import torch

from support.models import assert_near


def test_two_ranks_under_torchrun_share_one_cache_folder(device, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    worker = [Path(__file__).with_name("distributed_worker.py"), device.type, tmp_path]
    shared = {"TRITON_CACHE_DIR": str(tmp_path / "cache"), "TRIDNN_CACHE_DIR": str(tmp_path / "cache")}
    environment = os.environ | shared | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*torchrun, *rendezvous, *worker], env=environment, check=True, timeout=300)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    assert first["calls"] == second["calls"] == 3 * 5
    assert_near(first["found"], first["expected"])
    assert all(map(torch.equal, first["found"], second["found"]))
