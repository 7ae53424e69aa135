"""Stable Diffusion's VAE decoder, and its UNet with three widths and one layer in a block."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.sequences import Attention, angle_table
from benchmarks.workloads import TIMESTEPS

GROUPS = 32
TEXT_WIDTH = 768


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, 1)


def _normed_convolution(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.GroupNorm(GROUPS, inputs), nn.SiLU(), _convolution(inputs, outputs))


def _doubling(width: int) -> nn.Sequential:
    return nn.Sequential(nn.Upsample(scale_factor=2.0), _convolution(width, width))


def _tokens(image: Tensor) -> Tensor:
    return image.flatten(2).transpose(1, 2)


def _image(tokens: Tensor, like: Tensor) -> Tensor:
    return tokens.transpose(1, 2).reshape(like.shape)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, time_width: int = 0) -> None:
        super().__init__()
        self.first = _normed_convolution(inputs, outputs)
        self.narrow = _normed_convolution(outputs, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)
        if time_width:
            self.time = nn.Linear(time_width, outputs)

    def forward(self, x: Tensor, time: Tensor | None = None) -> Tensor:
        inner = self.first(x)
        if time is not None:
            inner = inner + self.time(functional.silu(time))[:, :, None, None]
        return self.shortcut(x) + self.narrow(inner)


class PixelAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.attention = nn.GroupNorm(GROUPS, width), Attention(width, heads=1)

    def forward(self, x: Tensor) -> Tensor:
        return x + _image(self.attention(_tokens(self.norm(x))), x)


def vae_decoder() -> nn.Module:
    width = 512
    layers = [nn.Conv2d(4, 4, 1), _convolution(4, width)]
    layers += [Residual(width, width), PixelAttention(width), Residual(width, width)]
    for outputs in 512, 512, 256, 128:
        layers += [Residual(inputs, outputs) for inputs in (width, outputs, outputs)]
        layers += [_doubling(outputs)] if outputs > 128 else []
        width = outputs
    return nn.Sequential(*layers, _normed_convolution(width, 3))


class Transformer(nn.Module):
    def __init__(self, width: int, heads: int = 8) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(GROUPS, width)
        self.in_proj, self.out_proj = nn.Conv2d(width, width, 1), nn.Conv2d(width, width, 1)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.own, self.cross = Attention(width, heads), Attention(width, heads, TEXT_WIDTH)
        self.widen, self.narrow = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)

    def forward(self, image: Tensor, text: Tensor) -> Tensor:
        x = _tokens(self.in_proj(self.norm(image)))
        x = x + self.own(self.norms[0](x))
        x = x + self.cross(self.norms[1](x), text)
        value, gate = self.widen(self.norms[2](x)).chunk(2, dim=-1)
        x = x + self.narrow(value * functional.gelu(gate))
        return image + self.out_proj(_image(x, image))


class Layer(nn.Module):
    def __init__(self, inputs: int, outputs: int, time_width: int, attends: bool) -> None:
        super().__init__()
        self.residual = Residual(inputs, outputs, time_width)
        self.transformer = Transformer(outputs) if attends else None

    def forward(self, x: Tensor, time: Tensor, text: Tensor) -> Tensor:
        x = self.residual(x, time)
        return x if self.transformer is None else self.transformer(x, text)


class UNet(nn.Module):
    """As in Stable Diffusion, the smallest pictures get attention only in the middle block."""

    def __init__(self, widths: tuple[int, ...] = (320, 640, 1280)) -> None:
        super().__init__()
        width, last, time = widths[0], widths[-1], 4 * widths[0]
        angles = angle_table(TIMESTEPS, width // 2, 10_000)
        self.waves = nn.Buffer(torch.cat([angles.cos(), angles.sin()], dim=1))
        self.time = nn.Sequential(nn.Linear(width, time), nn.SiLU(), nn.Linear(time, time))
        self.first, self.last = _convolution(4, width), _normed_convolution(width, 4)
        self.down, self.up, skips = nn.ModuleList(), nn.ModuleList(), [width]
        for outputs in widths:
            self.down.append(Layer(width, outputs, time, outputs != last))
            skips.append(width := outputs)
            if outputs != last:
                self.down.append(_convolution(width, width, stride=2))
                skips.append(width)
        self.middle = nn.ModuleList(Layer(last, last, time, attends) for attends in (True, False))
        for outputs in reversed(widths):
            for _ in range(2):
                self.up.append(Layer(width + skips.pop(), outputs, time, outputs != last))
                width = outputs
            if skips:
                self.up.append(_doubling(width))

    def forward(self, latents: Tensor, timestep: Tensor, text: Tensor) -> Tensor:
        time = self.time(self.waves[timestep])
        skips = [x := self.first(latents)]
        for step in self.down:
            skips.append(x := step(x, time, text) if isinstance(step, Layer) else step(x))
        for step in self.middle:
            x = step(x, time, text)
        for step in self.up:
            if isinstance(step, Layer):
                x = step(torch.cat([x, skips.pop()], dim=1), time, text)
            else:
                x = step(x)
        return self.last(x)
