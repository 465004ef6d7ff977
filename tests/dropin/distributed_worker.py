"""One rank of test_distributed.py: trains under DistributedDataParallel, and saves what came of it."""

import copy
import sys
import warnings
from pathlib import Path

import torch
from torch import distributed, nn

import tridnn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(4, 6, 3, padding=1).to(memory_format=torch.channels_last)
        self.lstm = nn.LSTM(6, 6, batch_first=True)

    def forward(self, images):
        return self.lstm(self.convolution(images).mean(2).mT)[0]


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return [parameter.detach().cpu() for parameter in model.parameters()]


def synchronised_norm(rank, batch):
    """This rank's part of a batch norm's result and gradient: by SyncBatchNorm, and over the whole batch."""

    def outcome(layer, x):
        y = layer.to(x.device)(x.requires_grad_())
        return y.detach(), *torch.autograd.grad(y.sin().sum(), x)

    expected = [each.chunk(2)[rank] for each in outcome(nn.BatchNorm2d(4), batch.clone())]
    with tridnn.enable(strict=True):
        return outcome(nn.SyncBatchNorm(4), batch.chunk(2)[rank].clone()), expected


def main(device, folder):
    warnings.filterwarnings("error", "Grad strides do not match")
    torch.backends.cudnn.allow_tf32 = False
    distributed.init_process_group("gloo")  # which, unlike NCCL, lets two ranks share one GPU
    rank = distributed.get_rank()
    torch.manual_seed(0)
    model = Model().to(device)
    batches = torch.randn(3, 4, 4, 5, 5, device=device)
    expected = train(copy.deepcopy(model), batches)
    if rank == 0:  # a rank for each way
        tridnn.enable()
    else:
        model = tridnn.convert(model)
    with tridnn.options(strict=True):
        found = train(nn.parallel.DistributedDataParallel(model), batches.chunk(2, dim=1)[rank])
    calls = sum(row.calls for row in tridnn.report().served)
    torch.save({"found": found, "expected": expected, "calls": calls}, Path(folder) / f"rank{rank}.pt")
    if device == "cuda":  # PyTorch's layer refuses the CPU
        torch.testing.assert_close(*synchronised_norm(rank, batches[0]), rtol=1e-4, atol=1e-4)
        assert sum(row.layer.startswith("sync_norm") for row in tridnn.report().served) == 4
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
