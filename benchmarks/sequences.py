"""Whisper-small's encoder, the first layers of Llama-3.2-1B, and a two-way LSTM."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.workloads import VOCABULARY


def split_heads(x: Tensor, size: int) -> Tensor:
    return x.reshape(x.shape[0], x.shape[1], -1, size).transpose(1, 2)


def attend(q: Tensor, k: Tensor, v: Tensor, size: int, causal: bool = False) -> Tensor:
    """With its heads joined. A scale that is not given would be exported as shape arithmetic."""
    x = functional.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=size**-0.5)
    return x.transpose(1, 2).flatten(2)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, context: int | None = None) -> None:
        super().__init__()
        self.size = width // heads
        self.query, self.out_proj = nn.Linear(width, width), nn.Linear(width, width)
        self.key = nn.Linear(context or width, width, bias=False)
        self.value = nn.Linear(context or width, width)

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        context = x if context is None else context
        parts = self.query(x), self.key(context), self.value(context)
        return self.out_proj(attend(*(split_heads(p, self.size) for p in parts), self.size))


class WhisperLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.first_norm(x))
        return x + self.narrow(functional.gelu(self.widen(self.second_norm(x))))


class WhisperEncoder(nn.Module):
    def __init__(self, width: int = 768, bands: int = 80, positions: int = 1500) -> None:
        super().__init__()
        self.first = nn.Conv1d(bands, width, 3, padding=1)
        self.second = nn.Conv1d(width, width, 3, stride=2, padding=1)
        self.position_embedding = nn.Parameter(torch.zeros(positions, width))
        self.layers = nn.Sequential(*(WhisperLayer(width, heads=12) for _ in range(12)))
        self.norm = nn.LayerNorm(width)

    def forward(self, spectrum: Tensor) -> Tensor:
        x = functional.gelu(self.second(functional.gelu(self.first(spectrum))))
        return self.norm(self.layers(x.transpose(1, 2) + self.position_embedding))


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, True) + 1e-5)).to(x.dtype)


class LlamaLayer(nn.Module):
    def __init__(self, width: int, size: int, shared: int = 4, inner: int = 8192) -> None:
        super().__init__()
        self.size, self.shared = size, shared
        self.first_norm, self.second_norm = RMSNorm(width), RMSNorm(width)
        self.query, self.out_proj = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(width, width // shared, bias=False) for _ in range(2))
        self.gate, self.widen = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.narrow = nn.Linear(inner, width, bias=False)

    def rotated(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        half = self.size // 2
        return x * cos + torch.cat([-x[..., half:], x[..., :half]], dim=-1) * sin

    def repeated(self, x: Tensor) -> Tensor:
        return x.unsqueeze(2).expand(-1, -1, self.shared, -1, -1).flatten(1, 2)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.first_norm(x)
        q, k, v = (split_heads(f(normed), self.size) for f in (self.query, self.key, self.value))
        q, k = self.rotated(q, cos, sin), self.rotated(k, cos, sin)
        x = x + self.out_proj(attend(q, self.repeated(k), self.repeated(v), self.size, True))
        normed = self.second_norm(x)
        return x + self.narrow(functional.silu(self.gate(normed)) * self.widen(normed))


class Llama(nn.Module):
    """The vocabulary is smaller than Llama's, which changes only the time that a build takes."""

    def __init__(self, width: int = 2048, size: int = 64, positions: int = 2048) -> None:
        super().__init__()
        self.word_embedding = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(LlamaLayer(width, size) for _ in range(4))
        self.norm = RMSNorm(width)
        angles = angle_table(positions, size // 2, 500_000).repeat(1, 2)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, tokens: Tensor) -> Tensor:
        x, length = self.word_embedding(tokens), tokens.shape[1]
        for layer in self.layers:
            x = layer(x, self.cos[:length], self.sin[:length])
        return self.norm(x)


def angle_table(positions: int, frequencies: int, base: float) -> Tensor:
    """Made ahead, since halves cannot hold these angles."""
    exponents = torch.arange(frequencies, device="cpu") / frequencies
    return torch.outer(torch.arange(positions, device="cpu"), base**-exponents)


class Recurrent(nn.Module):
    def __init__(self, width: int = 512) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True, bidirectional=True)

    def forward(self, frames: Tensor) -> Tensor:
        return self.lstm(frames)[0]
