"""One process of test_whole_step.py: trains the named model, and prints a digest of its weights."""

import hashlib
import sys

import torch
from torch import nn
from torch.nn import functional

import tridnn


def deeplab():
    from torchvision.models.segmentation import deeplabv3_resnet50

    model = deeplabv3_resnet50(weights_backbone=None).to(memory_format=torch.channels_last)
    x, labels = torch.randn(4, 3, 128, 128), torch.randint(21, (4, 128, 128))
    return model, lambda: functional.cross_entropy(model(x)["out"], labels)


def unet3d():
    def stage(inputs, outputs, stride):
        conv = nn.Conv3d(inputs, outputs, 3, stride, 1)
        return nn.Sequential(conv, nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU())

    stem, down, up, head = model = nn.ModuleList(
        [stage(1, 16, 1), stage(16, 32, 2), stage(48, 16, 1), nn.Conv3d(16, 4, 1)]
    )
    x, labels = torch.randn(2, 1, 32, 32, 32), torch.randint(4, (2, 32, 32, 32))

    def loss():
        coarse = functional.interpolate(down(fine := stem(x)), scale_factor=2, mode="trilinear")
        return functional.cross_entropy(head(up(torch.cat([coarse, fine], 1))), labels)

    return model, loss


def spatial_transformer():
    features, locate, classify = model = nn.ModuleList(
        [
            nn.Conv2d(3, 16, 3, padding=1, padding_mode="reflect"),
            nn.Sequential(nn.AdaptiveMaxPool2d(3), nn.Flatten(), nn.Linear(144, 6)),
            nn.Sequential(nn.MaxPool2d(4), nn.Flatten(), nn.Linear(1024, 10)),
        ]
    )
    x, labels = torch.randn(32, 3, 32, 32), torch.randint(10, (32,))

    def loss():
        grid = functional.affine_grid(locate(y := features(x)).view(-1, 2, 3), y.shape, align_corners=False)
        return functional.cross_entropy(classify(functional.grid_sample(y, grid, align_corners=False)), labels)

    return model, loss


def speech():
    conv, lstm, head = model = nn.ModuleList([nn.Conv1d(40, 64, 5, 2), nn.LSTM(64, 64), nn.Linear(64, 29)])
    x, targets = torch.randn(8, 40, 203), torch.randint(1, 29, (8, 30))

    def loss():
        log_probs = head(lstm(conv(x).relu().permute(2, 0, 1))[0]).log_softmax(2)
        return functional.ctc_loss(log_probs, targets, [100] * 8, [*range(23, 31)])

    return model, loss


def main(name):
    torch.manual_seed(0)
    tridnn.enable(deterministic=True, strict=True)
    with torch.device("cuda"):
        model, loss = {each.__name__: each for each in (deeplab, unet3d, spatial_transformer, speech)}[name]()
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
    for _ in range(50):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            losses.append(loss())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    weights = torch.cat([each.flatten().float() for each in model.state_dict().values()])
    sys.stdout.write(hashlib.sha256(weights.cpu().numpy()).hexdigest())


if __name__ == "__main__":
    main(*sys.argv[1:])
