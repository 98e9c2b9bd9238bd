"""The models of the GPU benchmark and their rows. They are written out, so that nothing is downloaded."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional

Batch = dict[str, torch.Tensor]
VOCABULARY = 50304


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]  # from a batch to its loss
    rows: Callable[[int], dict[str, np.ndarray]]
    batch_size: int
    steps: int  # in a turn, of about a second


class TableMlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(10_000, 16)
        hidden = [
            part for size in (64 + 8 * 16, width, width) for part in (nn.Linear(size, width), nn.ReLU())
        ]
        self.layers = nn.Sequential(*hidden, nn.Linear(width, 2))

    def forward(self, batch: Batch) -> torch.Tensor:
        inputs = torch.cat([batch["numbers"], self.embedding(batch["categories"]).flatten(1)], 1)
        return functional.cross_entropy(self.layers(inputs), batch["label"])


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.path = nn.Sequential(
            *(_convolution(inputs, width, 1), nn.ReLU(inplace=True)),
            *(_convolution(width, width, 3, stride), nn.ReLU(inplace=True)),
            _convolution(width, 4 * width, 1),
        )
        self.shortcut = nn.Identity() if inputs == 4 * width else _convolution(inputs, 4 * width, 1, stride)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return (self.path(hidden) + self.shortcut(hidden)).relu_()


class ResNet(nn.Module):
    def __init__(self, depths: tuple[int, ...], width: int) -> None:
        super().__init__()
        layers, inputs = [_convolution(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], width
        for stage, depth in enumerate(depths):
            for block in range(depth):
                layers.append(Bottleneck(inputs, width << stage, 2 if stage and not block else 1))
                inputs = 4 * width << stage
        self.layers = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))
        self.to(memory_format=torch.channels_last)

    def forward(self, batch: Batch) -> torch.Tensor:
        return functional.cross_entropy(self.layers(batch["image"].permute(0, 3, 1, 2) / 255), batch["label"])


class DecoderBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        heads = self.project(hidden).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed(hidden)


class Gpt(nn.Module):
    def __init__(self, depth: int, width: int, length: int) -> None:
        super().__init__()
        self.words = nn.Parameter(torch.randn(VOCABULARY, width) * 0.02)
        self.places = nn.Parameter(torch.randn(length, width) * 0.02)
        self.blocks = nn.Sequential(*(DecoderBlock(width) for _ in range(depth)), nn.LayerNorm(width))

    def forward(self, batch: Batch) -> torch.Tensor:
        ids = batch["ids"]
        hidden = self.blocks(functional.embedding(ids[:, :-1], self.words) + self.places)
        scores = functional.linear(hidden, self.words)
        return functional.cross_entropy(scores.flatten(0, 1), ids[:, 1:].flatten())


def workloads(*, small: bool) -> dict[str, Workload]:
    """`small` keeps only their shape, for a run on the CPU."""
    random = np.random.default_rng(0)
    side, length = (32, 8) if small else (224, 1024)

    def table(count: int) -> dict[str, np.ndarray]:
        return {
            "numbers": random.random((count, 64), np.float32),
            "categories": random.integers(10_000, size=(count, 8)),
            "label": random.integers(2, size=count),
        }

    def images(count: int) -> dict[str, np.ndarray]:
        pixels = random.integers(256, size=(count, side, side, 3), dtype=np.uint8)
        return {"image": pixels, "label": random.integers(1000, size=count)}

    def text(count: int) -> dict[str, np.ndarray]:
        return {"ids": random.integers(VOCABULARY, size=(count, length + 1))}

    if small:
        return {
            "mlp": Workload(lambda: TableMlp(16), table, 8, 2),
            "resnet": Workload(lambda: ResNet((1, 1), 4), images, 2, 2),
            "gpt": Workload(lambda: Gpt(1, 64, length), text, 1, 1),
        }
    return {
        "mlp": Workload(lambda: TableMlp(1024), table, 4096, 300),
        "resnet": Workload(lambda: ResNet((3, 4, 6, 3), 64), images, 128, 25),
        "gpt": Workload(lambda: Gpt(12, 768, length), text, 16, 20),
    }
