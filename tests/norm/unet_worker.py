"""Trains a small 3-D U-Net under PyTorch's deterministic switch, and prints a digest of its weights."""

import hashlib
import sys

import torch
from torch import nn

import tridnn


def block(inputs, outputs):
    return nn.Sequential(nn.Conv3d(inputs, outputs, 3, padding=1), nn.InstanceNorm3d(outputs, affine=True), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.top, self.bottom, self.head = block(1, width), block(width, width), nn.Conv3d(2 * width, 3, 1)
        self.down, self.up = nn.MaxPool3d(3, 2, 1), nn.ConvTranspose3d(width, width, 2, 2)

    def forward(self, x):
        skip = self.top(x)
        return self.head(torch.cat([skip, self.up(self.bottom(self.down(skip)))], 1)).log_softmax(1)


def train(device):
    width, size, steps = (16, 24, 10) if device == "cuda" else (2, 4, 2)
    torch.manual_seed(0)
    model, x = UNet(width).to(device), torch.randn(2, 1, size, size, size).to(device)
    target, optimizer = torch.cat([x < -1, x.abs() <= 1, x > 1], 1), torch.optim.SGD(model.parameters(), 0.1)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(-(model(x) * target).mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    return hashlib.sha256(repr([each.tolist() for each in model.parameters()]).encode()).hexdigest()


if __name__ == "__main__":
    torch.use_deterministic_algorithms(True)
    with tridnn.enable(), tridnn.options(strict=True):
        sys.stdout.write(train(sys.argv[1]))
