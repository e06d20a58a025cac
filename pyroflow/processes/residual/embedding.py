"""The residual FNP's u: a row's input beside its learned features."""

import math

import torch
from torch import Tensor, nn

from pyroflow.core.rows import Rows, named_tensors

MAX_INPUT_SIZE = 128
MAX_IMAGE_SIDE = 14
PIXELS_VARIANCE = 0.3  # pixels say less about likeness than columns do
MEMBERS_SIZE = 32
MAX_FEATURE_SIZE = 256


class Embedding(nn.Module):
    """Keeps distances between inputs, which a network alone would not, and adds what it learned.

    Images are shrunk, and wide parts projected at random. Integer codes stay out.
    """

    of_inputs: Tensor | None
    of_features: Tensor | None

    def __init__(self, x: Rows, features: Tensor) -> None:
        super().__init__()
        inputs = sum(part.shape[1] for part in _coordinates(x))
        width = features.numel() // features.shape[-2]
        size = MEMBERS_SIZE if features.dim() == 3 else MAX_FEATURE_SIZE
        self.sizes = [n for n in (min(inputs, MAX_INPUT_SIZE), min(width, size)) if n]
        images = any(part.dim() == 4 for _, part in named_tensors("x", x))
        self.variances = [PIXELS_VARIANCE if images else 1.0, 1.0][-len(self.sizes) :]
        self.register_buffer("of_inputs", _projection(inputs, MAX_INPUT_SIZE))
        self.register_buffer("of_features", _projection(width, size))

    @torch.no_grad()
    def forward(self, x: Rows, features: Tensor) -> Tensor:
        """``(N, U)``, before :meth:`units`."""
        parts = [_project(features.movedim(-2, 0).flatten(1), self.of_features)]
        if inputs := _coordinates(x):
            parts.insert(0, _project(torch.cat(inputs, -1).to(features), self.of_inputs))
        if [part.shape[1] for part in parts] != self.sizes:
            raise TypeError("x must hold integers where the references do, and floats elsewhere.")
        return torch.cat(parts, -1)

    def units(self, raw: Tensor) -> tuple[Tensor, Tensor]:
        """The centre and scale that give each part its total variance among ``raw``."""
        variance, centre = torch.var_mean(raw, 0, correction=0)
        parts = zip(variance.split(self.sizes), self.variances, strict=True)
        totals = [(part.sum() / wanted).expand_as(part) for part, wanted in parts]
        return centre, torch.cat(totals).sqrt().clamp(min=1e-4)


def _coordinates(x: Rows) -> list[Tensor]:
    parts = (_shrunk(part) for _, part in named_tensors("x", x) if part.is_floating_point())
    return [part.reshape(len(part), math.prod(part.shape[1:])) for part in parts]


def _shrunk(part: Tensor) -> Tensor:
    if part.dim() != 4:
        return part
    height, width = (min(size, MAX_IMAGE_SIDE) for size in part.shape[2:])
    return nn.functional.adaptive_avg_pool2d(part, (height, width))


def _projection(inputs: int, outputs: int) -> Tensor | None:
    return nn.init.orthogonal_(torch.empty(inputs, outputs)) if inputs > outputs else None


def _project(values: Tensor, projection: Tensor | None) -> Tensor:
    return values if projection is None else values @ projection
