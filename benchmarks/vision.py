"""MobileNetV2, ResNet-50, ViT-B/16 and ConvNeXt-T, as their papers describe them.

Under one seed the first three get the weights and the outputs of torchvision's models of these
names, which cannot be imported beside every build of PyTorch.
"""

import torch
from torch import Tensor, nn

CLASSES = 1000


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1):
    """With its batch norm."""
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
    ]


class Residual(nn.Module):
    def __init__(self, branch: list[nn.Module], shortcut: list[nn.Module]) -> None:
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*branch), nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.shortcut(x)


def _classifier(layers: list[nn.Module], features: int) -> nn.Sequential:
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, CLASSES)
    network = nn.Sequential(*layers, *head)
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out")
    return network


def mobilenetv2() -> nn.Module:
    layers, width = [*_convolution(3, 32, 3, 2), nn.ReLU6(inplace=True)], 32
    # The width of a stage, its number of blocks, and the stride of its first.
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for outputs, blocks, first_stride in stages:
        for block in range(blocks):
            inner = width if outputs == 16 else 6 * width
            branch = [*_convolution(width, inner, 1), nn.ReLU6(True)] if inner != width else []
            branch += _convolution(inner, inner, 3, 1 if block else first_stride, groups=inner)
            branch += [nn.ReLU6(inplace=True), *_convolution(inner, outputs, 1)]
            layers += [Residual(branch, [])] if block else branch
            width = outputs
    network = _classifier([*layers, *_convolution(width, 1280, 1), nn.ReLU6(inplace=True)], 1280)
    nn.init.normal_(network[-1].weight, 0, 0.01)
    return network


def resnet50() -> nn.Module:
    layers, width = [*_convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for inner, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(blocks):
            stride = 1 if block or inner == 64 else 2
            branch = [*_convolution(width, inner, 1), nn.ReLU(inplace=True)]
            branch += [*_convolution(inner, inner, 3, stride), nn.ReLU(inplace=True)]
            branch += _convolution(inner, 4 * inner, 1)
            shortcut = [] if block else _convolution(width, 4 * inner, 1, stride)
            layers += [Residual(branch, shortcut), nn.ReLU(inplace=True)]
            width = 4 * inner
    return _classifier(layers, width)


class EncoderLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.first_norm = nn.LayerNorm(width, eps=1e-6)
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.second_norm = nn.LayerNorm(width, eps=1e-6)
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.first_norm(x)
        x = self.attention(normed, normed, normed, need_weights=False)[0] + x
        return x + self.narrow(nn.functional.gelu(self.widen(self.second_norm(x))))


class Encoder(nn.Module):
    def __init__(self, tokens: int, width: int) -> None:
        super().__init__()
        self.position_embedding = nn.Parameter(torch.zeros(1, tokens, width))
        self.layers = nn.Sequential(*(EncoderLayer(width, heads=12) for _ in range(12)))
        self.norm = nn.LayerNorm(width, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.layers(x + self.position_embedding))


class VisionTransformer(nn.Module):
    def __init__(self, width: int = 768, patch: int = 16, side: int = 224) -> None:
        super().__init__()
        self.width, self.patches = width, (side // patch) ** 2
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.project = nn.Conv2d(3, width, patch, patch)
        self.encoder = Encoder(1 + self.patches, width)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, image: Tensor) -> Tensor:
        batch = image.shape[0]
        patches = self.project(image).reshape(batch, self.width, self.patches).permute(0, 2, 1)
        tokens = torch.cat([self.class_token.expand(batch, -1, -1), patches], dim=1)
        return self.head(self.encoder(tokens)[:, 0])


class ChannelNorm(nn.LayerNorm):
    def forward(self, image: Tensor) -> Tensor:
        return super().forward(image.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNeXtBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.scale = nn.Parameter(torch.ones(width))

    def forward(self, image: Tensor) -> Tensor:
        x = self.norm(self.depthwise(image).permute(0, 2, 3, 1))
        x = self.scale * self.narrow(nn.functional.gelu(self.widen(x)))
        return image + x.permute(0, 3, 1, 2)


def convnext() -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(3, 96, 4, 4), ChannelNorm(96, eps=1e-6)]
    for width, blocks in (96, 3), (192, 3), (384, 9), (768, 3):
        if width > 96:
            layers += [ChannelNorm(width // 2, eps=1e-6), nn.Conv2d(width // 2, width, 2, 2)]
        layers += [ConvNeXtBlock(width) for _ in range(blocks)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(768, eps=1e-6)
    return nn.Sequential(*layers, *head, nn.Linear(768, CLASSES))
