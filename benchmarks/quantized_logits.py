"""How closely the logits of a quantised ResNet-50 follow the original's. It needs no GPU.

    python benchmarks/quantized_logits.py [--crops 32] [--dtype int8 e4m3 e5m2] [--tolerance inf] [--layers]

The weights are timm/resnet50.a1_in1k (Wightman, Touvron and Jegou; Apache 2.0). The images are random crops of
scikit-learn's two photographs: one set calibrates, and another is compared. That is no measure of ImageNet accuracy.
With no GPU, PyTorch computes the 8-bit layers in float64 and rounds as the kernels do.
"""

import argparse
import copy

import torch
from torch import nn

import tridnn
from tridnn.core.tensors import EIGHT_BIT_DTYPES

MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def convolution(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False), nn.BatchNorm2d(outputs)


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.conv1, self.bn1 = convolution(inputs, width, 1)
        self.conv2, self.bn2 = convolution(width, width, 3, stride)
        self.conv3, self.bn3 = convolution(width, 4 * width, 1)
        self.downsample = nn.Sequential(*convolution(inputs, 4 * width, 1, stride)) if inputs != 4 * width else None
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.relu(self.bn1(self.conv1(x)))
        y = self.relu(self.bn2(self.conv2(y)))
        y = self.bn3(self.conv3(y))
        y += x if self.downsample is None else self.downsample(x)
        return self.relu(y)


def stage(inputs, width, stride, blocks):
    return nn.Sequential(
        Bottleneck(inputs, width, stride), *(Bottleneck(4 * width, width, 1) for _ in range(blocks - 1))
    )


class ResNet50(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = convolution(3, 64, 7, stride=2)
        self.relu, self.pool = nn.ReLU(inplace=True), nn.MaxPool2d(3, stride=2, padding=1)
        self.layer1, self.layer2 = stage(64, 64, 1, 3), stage(256, 128, 2, 4)
        self.layer3, self.layer4 = stage(512, 256, 2, 6), stage(1024, 512, 2, 3)
        self.average, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(2048, 1000)

    def forward(self, x):
        x = self.pool(self.relu(self.bn1(self.conv1(x))))
        return self.fc(self.average(self.layer4(self.layer3(self.layer2(self.layer1(x))))).flatten(1))


def pretrained():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = ResNet50()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")))
    return model.eval()


def crops(count, seed):
    """Squares of 160 to 427 pixels from the two photographs in turn, half of them mirrored, scaled to 224."""
    from sklearn.datasets import load_sample_images

    photos, generator = load_sample_images().images, torch.Generator().manual_seed(seed)

    def crop(index):
        photo = ((torch.tensor(photos[index % 2]) / 255 - MEAN) / DEVIATION).permute(2, 0, 1)
        side = int(torch.randint(160, 428, (), generator=generator))
        top, left = (int(torch.randint(size - side + 1, (), generator=generator)) for size in photo.shape[1:])
        square = photo[None, :, top : top + side, left : left + side]
        return nn.functional.interpolate(
            square.flip(3) if index % 4 > 1 else square, 224, mode="bilinear", antialias=True
        )

    return torch.cat([*map(crop, range(count))]).contiguous(memory_format=torch.channels_last)


def compare(name, logits, expected):
    centred, centred_expected = (each - each.mean(1, keepdim=True) for each in (logits.float(), expected))
    cosine = nn.functional.cosine_similarity(centred, centred_expected)
    error = (logits - expected).norm() / centred_expected.norm()
    best = expected.argmax(1, keepdim=True)
    top1, top5 = (int((logits.topk(k).indices == best).sum()) for k in (1, 5))
    count = len(expected)
    print(
        f"{name:17} {cosine.mean():11.4f} {cosine.min():6.4f} {error:10.1%} {top1:6}/{count} {top5:5}/{count}",
        flush=True,
    )


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--crops", type=int, default=32, help="to calibrate on, and as many again to compare")
    parser.add_argument("--dtype", nargs="+", choices=EIGHT_BIT_DTYPES, default=list(EIGHT_BIT_DTYPES))
    parser.add_argument("--tolerance", type=float, default=0.1, help="as for quantize")
    parser.add_argument("--layers", action="store_true", help="print each layer's error too")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = pretrained().to(device, memory_format=torch.channels_last)
    calibration, images = (crops(arguments.crops, seed).to(device).split(4) for seed in (0, 1))
    expected = torch.cat([*map(model, images)])
    print(f"{'':17} mean cosine  least  rms error  same top 1  in top 5   (logits less their mean, against fp32)")
    narrow = copy.deepcopy(model).bfloat16()
    compare("bf16", torch.cat([narrow(batch.bfloat16()) for batch in images]), expected)
    for name in arguments.dtype:
        quantized = tridnn.quantize(model, calibration, EIGHT_BIT_DTYPES[name], tolerance=arguments.tolerance)
        count = sum(not row.refusal for row in quantized.report().layers)
        compare(f"{name}, {count} layers", torch.cat([*map(quantized, images)]), expected)
        if arguments.layers:
            print(quantized.report())


if __name__ == "__main__":
    main()
